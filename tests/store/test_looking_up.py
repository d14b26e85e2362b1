"""Columns, sizes, indices, splits by a field, and lists of open stores."""

import pickle
from datetime import date

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import shardstore
from shardstore import ShardDataset
from tests.stores import assert_same, ids_of, numbered, write
from tools.bench.plan import counting_reads


def test_a_column_reads_only_its_own_array(tmp_path, format):
    rng = np.random.default_rng(0)
    rows = [{"x": rng.random(300 + n % 7), "meta": {"label": n % 3}} for n in range(500)]
    store = write(tmp_path, rows, format=format, shard_size="400kB")
    with counting_reads() as reads:
        assert_same(store.column("meta.label"), np.arange(500) % 3)
    assert format != "zarr" or {name.split("/")[-2] for name, _ in reads if ".zarr" in name} == {"meta.label"}
    assert_same(store.subset([7, 2, 7]).column("x"), [rows[n]["x"] for n in (7, 2, 7)])
    assert_same(store[3:9].sizes("x"), 300 + np.arange(3, 9) % 7)
    with pytest.raises(ValueError, match=r"no field 'label'.*meta\.label"):
        store.column("label")


@pytest.mark.parametrize("shard_size", [1, "1MB"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a", None, "c"], np.array(["a", None, "c"], object)),
        ([1, 2.5, 3], np.array([1, 2.5, 3])),
        ([2**60 + 1, 2.5], np.array([2**60 + 1, 2.5], object)),
        ([1, ..., 3], np.array([1, None, 3], object)),
        ([[1, 2], [3], []], [[1, 2], [3], []]),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([torch.ones(2).bfloat16()] * 2, np.ones((2, 2), np.float32)),
        ([{"a": 1}, {"a": 2}], [{"a": 1}, {"a": 2}]),
    ],
)
def test_untidy_columns(tmp_path, values, expected, shard_size):
    store = write(tmp_path, [{"k": 0} | ({} if one is ... else {"v": one}) for one in values], shard_size=shard_size)
    found = store.column("v")
    if isinstance(expected, list):
        assert [one.tolist() if isinstance(one, np.ndarray) else one for one in found] == expected
    else:
        assert_same(found, expected)


def test_the_fields_of_graphs_and_tuples(tmp_path):
    store = write(tmp_path, [(Data(x=torch.ones(n, 2), y=torch.tensor([n])), f"no. {n}") for n in range(1, 5)])
    assert store.column("0.y").tolist() == [[1], [2], [3], [4]]
    assert store.column(1)[2] == "no. 3"
    assert store.sizes("nodes").tolist() == [1, 2, 3, 4]
    with pytest.warns(UserWarning, match=r"those at 2, 3\..*store.subset\(store.sizes\('nodes'\) <= 2\)"):
        ShardDataset(store, batch_limit={"nodes": 2})


@pytest.mark.parametrize("spell", [int, float, str, np.int16, lambda n: torch.tensor([n])])
def test_a_group_stays_in_its_part_whatever_else_the_store_holds(tmp_path, spell):
    store = write(tmp_path, [{"patient": spell(n % 200), "n": n % 200} for n in range(1000)])
    parts = [set(part.column("n")) for part in store.random_split([0.7, 0.3], seed=1, by="patient")]
    assert parts[0].isdisjoint(parts[1])
    assert 120 < len(parts[0]) == 200 - len(parts[1]) < 160
    others = store.subset(np.arange(300, 0, -7)).random_split(
        [0.7, 0.3], seed=1, by="n" if spell is not str else "patient"
    )
    assert all(set(other.column("n")) < part for other, part in zip(others, parts))
    assert set(store.random_split([0.7, 0.3], by="patient")[0].column("n")) != parts[0]


@pytest.mark.parametrize(
    ("values", "lengths", "cause"),
    [([1, 1], [0.5, 0.5], "too few values"), ([1, None], [0.5, 0.5], "no value"), ([1, 2], [1, 1], "fractions")],
)
def test_a_split_by_groups_that_cannot_be_made(tmp_path, values, lengths, cause):
    with pytest.raises(ValueError, match=cause):
        write(tmp_path, [{"p": one} for one in values]).random_split(lengths, by="p")


@pytest.mark.parametrize(
    "choose",
    [lambda s: s, lambda s: s[100:900], lambda s: s.random_split([0.5, 0.5])[0], lambda s: s.subset([9, 3, 9])],
)
def test_open_stores_and_subsets_join(tmp_path, choose):
    first, second = choose(numbered(tmp_path / "a", 1000, 300)), numbered(tmp_path / "b", 50, 300)[10:]
    both = pickle.loads(pickle.dumps(shardstore.open([first, tmp_path / "b", second])))
    ids = [*first.indices.tolist(), *range(50), *range(10, 50)]
    assert [sample["id"] for sample in both] == both.column("id").tolist() == ids
    assert sum(ids_of(ShardDataset(both, batch_size=64)), []) == ids  # noqa: RUF017
    for part in (both, both[2:].subset([5, 0]), *both.random_split([0.5, 0.5])):
        assert np.array(ids)[part.indices].tolist() == part.column("id").tolist()
    batches = list(ShardDataset([first, tmp_path / "b", second], batch_size=64, shuffle=True, with_index=True))
    assert all(torch.tensor(ids)[indices].equal(batch["id"]) for indices, batch in batches)
    assert torch.cat([indices for indices, _ in batches]).sort().values.tolist() == list(range(len(ids)))


def test_stores_in_a_list_agree_on_their_fields(tmp_path):
    numbered(tmp_path, 3)
    narrow = shardstore.open(tmp_path, fields=["id"])
    assert shardstore.open([narrow, narrow])[4] == shardstore.open([narrow, tmp_path], fields=["id"])[4] == {"id": 1}
    with pytest.raises(ValueError, match="different fields"):
        shardstore.open([narrow, tmp_path])


def test_a_part_splits_again_by_the_same_field_and_seed(tmp_path):
    rest, _ = numbered(tmp_path, 10_000).random_split([0.8, 0.2], by="id")
    assert [round(len(part) / 400) for part in rest[5:].random_split([0.8, 0.2], by="id")] == [16, 4]


@pytest.mark.parametrize(
    "spellings", [(int, str, lambda n: b"%d" % n), (date.fromordinal, lambda n: np.datetime64(date.fromordinal(n)))]
)
def test_a_group_is_one_however_files_spell_it(tmp_path, spellings):
    store = write(tmp_path, [{"p": spell(n), "n": n} for spell in spellings for n in range(730_000, 730_040)])
    first, second = store.random_split([0.5, 0.5], by="p")
    assert set(first.column("n")).isdisjoint(second.column("n"))


def test_a_column_keeps_dates_that_no_one_unit_holds(tmp_path):
    dates = [np.datetime64("9999-12-31"), np.datetime64(1, "ns")]
    assert_same(list(write(tmp_path, [{"d": one} for one in dates]).column("d")), dates)


@pytest.mark.parametrize("texts", [["", "é", "", "\ud800", "\udc00", ""], ["a\0", "", "b"], ["ab", "cd"], [""]])
def test_a_column_of_text_has_each_string_as_it_was(tmp_path, texts):
    store = write(tmp_path, [{"text": text} for text in texts])
    assert store.column("text").tolist() == texts
    assert store.subset([-1, 0, -1]).column("text").tolist() == [texts[-1], texts[0], texts[-1]]
