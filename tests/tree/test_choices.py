"""Samples that differ in places share columns, come back exactly, and cost about what clean ones do."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import webdataset
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstore
from shardstore import ShardDataset
from shardstore.columns import assemble, rows, unpack
from shardstore.conversion.verify import Comparison
from shardstore.stream.batch.batcher import Batcher
from tests.stores import assert_same, write

NUMBERS = st.integers(-(2**64), 2**64) | st.integers(0, 3) | st.floats() | st.booleans()
WORDS = st.sampled_from(["", "a", "two words", "\0", "é", "\ud800"])
CELLS = st.none() | NUMBERS | WORDS | st.lists(WORDS, max_size=3) | st.lists(NUMBERS | st.none(), max_size=3)
CELLS |= st.integers(0, 2).map(np.ones) | st.just(np.float32(2)) | st.dates()
KEYS = st.sampled_from(["a", "b", "c", "d"])
TREES = st.recursive(
    CELLS, lambda inner: st.dictionaries(KEYS | st.integers(0, 1), inner, max_size=3) | st.tuples(inner), max_leaves=5
)
FORMATS = st.sampled_from(["zarr", "webdataset"])


@settings(max_examples=150)
@given(st.lists(st.dictionaries(KEYS, TREES), min_size=1, max_size=8), st.lists(CELLS, max_size=6), FORMATS)
def test_any_mix_comes_back_whole_in_part_and_from_a_copy(samples, cells, format):
    with tempfile.TemporaryDirectory() as folder:
        with shardstore.Writer(f"{folder}/s", format=format) as writer:
            for sample in samples:
                writer.add(sample)
            writer.add_rows({"b": cells, "a": np.arange(len(cells))})
        samples = [*samples, *({"b": cell, "a": np.int64(n)} for n, cell in enumerate(cells))]
        assert_same(list(shardstore.open(f"{folder}/s")), samples)
        assert_same(list(shardstore.convert(f"{folder}/s", f"{folder}/t", shard_size=4000)), samples)
        if any("b" in sample for sample in samples):
            chosen = [{key: sample[key] for key in sample if key == "b"} for sample in samples]
            assert_same(list(shardstore.open(f"{folder}/s", fields=["b"])), chosen)


def untidy(count, columns=20):
    rng = np.random.default_rng(0)
    labels = {f"t{n}": [None if r < 0.1 else f"k{int(r * 9)}" for r in rng.random(count)] for n in range(columns)}
    return pd.DataFrame({"id": np.arange(count), **labels})


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(1) or original(*args, **options))
    return calls


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_missing_text_takes_no_work_for_each_row(tmp_path, monkeypatch, format):
    frame, flattened = untidy(5000), calls_of(monkeypatch, rows, "flatten")
    frame.to_pickle(tmp_path / "a.pkl")
    frame.fillna("k0").to_pickle(tmp_path / "b.pkl")
    store, _ = (shardstore.convert(tmp_path / f"{n}.pkl", tmp_path / n, split="rows", format=format) for n in "ab")
    assert len(flattened) < 1000
    assert size_of(tmp_path / "a") < 2 * size_of(tmp_path / "b")
    built, compiled = calls_of(monkeypatch, unpack, "build"), calls_of(monkeypatch, assemble.Assembler, "_compile")
    for batch in ShardDataset(store, batch_size=500, shuffle=True):
        assert batch["t7"] == [None if pd.isna(cell) else cell for cell in frame["t7"].iloc[batch["id"]]]
    assert not built
    assert len(compiled) < 5
    assert not list(Comparison(store, None, False).problems(tmp_path / "a.pkl"))


def test_stock_readers_get_nullable_numbers_with_their_mask(tmp_path):
    frame = pd.DataFrame({"n": pd.array([5, None, 7], "Int32")})
    for format in ("zarr", "webdataset"):
        with shardstore.Writer(tmp_path / format, format=format) as writer:
            writer.add_rows(frame)
        assert_same([row["n"] for row in shardstore.open(tmp_path / format)], [np.int32(5), None, np.int32(7)])
    group = zarr.open_group(next(tmp_path.glob("zarr/shards/*.zarr")), mode="r")
    [block] = webdataset.WebDataset([str(next(tmp_path.glob("*/shards/*.tar")))], shardshuffle=False).decode()
    for values, chosen in ((group["n"][:], group["_choices"][:]), (block["n.npy.gz"], block["_choices.npy.gz"])):
        assert (values.tolist(), chosen.tolist()) == ([5, 0, 7], [[0], [1], [0]])


@pytest.mark.parametrize(
    ("samples", "features"),
    [([{"a": [1.0]}, {"a": [2.0, 3.0]}], []), ([["a"], ["b", "c"]], ["lists"]), ([{"a": 1}, {}], ["choices"])],
)
def test_a_feature_is_required_only_where_it_is_used(tmp_path, samples, features):
    write(tmp_path, samples)
    assert json.loads(Path(tmp_path, "manifest.json").read_text())["requires"] == ["zarr", *features]


def test_lists_batch_by_place_without_building_samples(tmp_path, monkeypatch):
    samples = [{"v": v, "w": ["a", str(v)]} for v in ([0, 0.5], [1, 2], [3, 4], [0.5, 1.5], [True, 0.5], [6, 7])]
    store, built = write(tmp_path, samples), calls_of(monkeypatch, unpack, "build")
    for step, batch in enumerate(ShardDataset(store, batch_size=2)):
        pair = samples[2 * step : 2 * step + 2]
        assert_same(batch["v"], list(torch.tensor([one["v"] for one in pair], dtype=torch.float64).T))
        assert batch["w"] == [["a", "a"], [one["w"][1] for one in pair]]
    assert not built


def test_a_limit_counts_the_words_of_a_list(tmp_path):
    store = write(tmp_path, [{"w": ["long word"] * n} for n in (2, 3, 1, 4, 2)])
    batches = ShardDataset(store, batch_limit={"w": 5}, collate=lambda samples: [len(one["w"]) for one in samples])
    assert list(batches) == [[2, 3], [1, 4], [2]]


def test_optional_fields_in_any_combination_need_no_structures(tmp_path):
    rng = np.random.default_rng(0)
    samples = [{key: int(n) for n, key in enumerate("abcdefghijkl") if rng.random() < 0.5} for _ in range(500)]
    assert_same(list(write(tmp_path, samples)), samples)
    names = {path.name for path in tmp_path.glob("shards/*.zarr/*")}
    assert names == {*"abcdefghijkl", "_choices", "zarr.json"}


@pytest.mark.parametrize("odd", [[0, True, 0.5], [2**60, 1, 1], [2**70, True, 0.5]])
def test_each_place_of_a_list_has_one_dtype(tmp_path, odd):
    lists = [[3, True, 0.5], [7, False, 1], [1, True, 2], [2, False, 3], [4, True, 1], odd]
    batches = list(ShardDataset(write(tmp_path, [{"box": one} for one in lists]), batch_size=2))
    flag = torch.bool if odd[1] is True else torch.int64
    for batch in batches[: 2 if odd[0] == 2**70 else 3]:
        assert [place.dtype for place in batch["box"]] == [torch.int64, flag, torch.float64]
    assert [[place[row] for place in batch["box"]] for batch in batches for row in (0, 1)] == lists


def test_nested_lists_of_ints_and_floats_share_one_recipe(tmp_path, monkeypatch):
    pairs = np.random.default_rng(0).choice(np.array([0, 0.5], object), (300, 8, 2)).tolist()
    store, compiled = write(tmp_path, pairs), calls_of(monkeypatch, assemble.Assembler, "_compile")
    (batch,) = ShardDataset(store, batch_size=300)
    assert torch.stack([torch.stack(pair) for pair in batch]).permute(2, 0, 1).tolist() == pairs
    assert len(compiled) < 5


def test_a_wide_table_with_stray_ints_is_tried_in_few_batches(tmp_path, monkeypatch):
    cells = np.random.default_rng(0).random((150, 50)).tolist()
    store = write(tmp_path, [{f"c{n}": 0 if cell < 0.02 else cell for n, cell in enumerate(row)} for row in cells])
    tried = calls_of(monkeypatch, Batcher, "__call__")
    ShardDataset(store, batch_size=64, shuffle=True)
    assert 0 < len(tried) < 4


def test_fields_that_the_schema_has_no_room_for_batch_alike(tmp_path):
    wide = {f"c{n}": 0.5 for n in range(501)}
    rows = [{"n": 1 if row < 64 else 0.5, "t": None if row < 64 else "a", **wide} for row in range(128)]
    batches = list(ShardDataset(write(tmp_path, rows), batch_size=64))
    assert [(batch["n"].dtype, batch["t"][0]) for batch in batches] == [(torch.float64, None), (torch.float64, "a")]


@pytest.mark.parametrize("odd", [{"v": [0, 0.5]}, {"rare": np.ones(20)}])
def test_one_odd_row_leaves_a_tar_in_blocks(tmp_path, odd):
    rows = [{"v": [n / 7, 0.5]} | (odd if n == 7 else {}) for n in range(1000)]
    assert_same(list(write(tmp_path, rows, format="webdataset")), rows)
    assert size_of(tmp_path) < 60_000
    block, *_ = webdataset.WebDataset([str(next(tmp_path.glob("shards/*.tar")))], shardshuffle=False).decode()
    assert "rare" not in odd or block["rare.shapes.npy.gz"][6:9].tolist() == [[0], [20], [0]]


def test_the_budget_counts_each_word_of_a_batch(tmp_path):
    store = write(tmp_path, [{"w": ["word"] * 2000}] * 1000)
    with pytest.raises(ValueError, match="the least that works"):
        ShardDataset(store, batch_size=1000, memory="64MiB")
