"""A store with added fields behaves as one that was written with them."""

import copy
import json
import pickle
import sys
import tracemalloc
from collections import OrderedDict, UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data, HeteroData

import shardstore
from shardstore import Pad, ShardDataset
from shardstore.store.store import view_of
from tests import launch
from tests.golden.release_0_2 import stores
from tests.promises.test_03_memory_is_bounded import MIB, rise_of
from tests.store.test_versions import GOLDEN
from tests.stores import assert_same, ids_of, numbered, write

COUNT = 24
SIDES = {
    "plain": lambda n, key: {key: np.full(3, n), "both": key},
    "ragged": lambda n, key: {"both": np.ones(n % 4), key: {"in": np.arange(n % 5), "words": ["a"] * (1 + n % 2)}},
    "choices": lambda n, key: {key: [None, n, "a", [0.5, None]][n % 4]} | ({"both": [{}, n][n % 2]} if n % 3 else {}),
    "layouts": lambda n, key: {key: np.full(30, n, "f4" if n < 9 else "i8"), "both": n},
    "pool": lambda n, key: {"both": n, key: {f"{n}/{inner}": np.arange(inner % 3) for inner in range(40)}},
    "wide pool": lambda n, key: {"both": [n], key: {str(inner): np.full(1, n) for inner in range(140)}},
    "orders": lambda n, key: {key: n, "both": 1} if n % 2 else {"both": 2, key: -n},
}
PAIRS = [*zip(SIDES, [*list(SIDES)[1:], "plain"]), ("choices", "choices"), ("layouts", "layouts"), ("pool", "orders")]
PARTS = [slice(None), slice(3, 20), slice(1, None, 3), [7, 2, 20, 3], [5, 1, 5, 5, 2]]


def joined_by_hand(sample, fields):
    return by_key({key: value for key, value in sample.items() if key != "both"} | fields)


def by_key(sample):
    return dict(sorted(sample.items()))


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    return {
        (name, key): write(folder / f"{name} {key}", (make(n, key) for n in range(COUNT)), shard_size=size)
        for name, make in SIDES.items()
        for key, size in (("a", 2000), ("b", 1200))
        for size in [size if name == "layouts" else "1MB"]
    }


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_any_two_encodings_join(sides, tmp_path, ours, theirs):
    for part in PARTS:
        base, added = sides[ours, "a"].subset(part), sides[theirs, "b"].subset(part)
        store, expected = base.with_fields(added), list(map(joined_by_hand, base, added))
        assert_same(list(map(by_key, store)), expected)
        assert_same(store.indices, base.indices)
        assert len(store.sizes("bytes")) == len(base)
    store = sides[ours, "a"].with_fields(sides[theirs, "b"])
    expected = list(map(joined_by_hand, sides[ours, "a"], sides[theirs, "b"]))
    copied = shardstore.convert(store, tmp_path, workers=1)
    assert_same(list(map(by_key, copied)), expected)
    if "choices" not in (ours, theirs):  # whose gaps count
        assert_same(store.sizes("bytes"), copied.sizes("bytes"))
    assert_same(list(store.column("both")), list(copied.column("both")))
    assert_same(list(shardstore.open(store, fields=["b"])[::5]), [{"b": sample["b"]} for sample in expected[::5]])
    got = list(ShardDataset(store, batch_size=5, shuffle=True, shuffle_window=999, with_index=True, collate=list))
    assert sorted(torch.cat([indices for indices, _ in got]).tolist()) == list(range(COUNT))
    for indices, samples in got:
        assert_same(samples, next(iter(ShardDataset(copied.subset(indices), batch_size=5, collate=list))))


@pytest.mark.parametrize("part", PARTS)
def test_arrays_and_lists(sides, part):
    base = sides["plain", "a"].subset(part)
    numbers = np.arange(len(base))
    fields = {
        "both": numbers,
        "tensor": torch.rand(len(base), 2),
        "strided": np.ones((len(base), 4))[:, ::2],
        "gaps": [None if n % 2 else str(n) for n in numbers],
        "tokens": tuple([1] * (1 + n) for n in numbers),
        "range": range(len(base)),
    }
    for more in ({}, {"boxes": [{"n": n} for n in numbers]}):
        given = fields | more
        expected = [sample | {key: values[n] for key, values in given.items()} for n, sample in enumerate(base)]
        assert_same(list(pickle.loads(pickle.dumps(base.with_fields(given)))), expected)
    assert base.with_fields({"n": pd.Series(numbers)}).column("n").tolist() == numbers.tolist()


def test_an_array_is_not_copied(tmp_path):
    base, values = numbered(tmp_path / "s", 1000), np.memmap(tmp_path / "values", "f4", "w+", shape=(1000, 5000))
    tracemalloc.start()
    store = base.with_fields({"wide": values})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 10
    assert_same(store[999]["wide"], np.zeros(5000, "f4"))


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Items(dict):
    pass


@pytest.mark.parametrize("kind", [OrderedDict, SimpleNamespace, UserDict, Attributes, Items, Data])
def test_samples_keep_their_class(tmp_path, kind):
    one, values = torch.ones(2, 1), torch.rand(3, 2, 1)
    write(tmp_path / "s", [kind(y=0.5, z=one)] * 3)
    write(tmp_path / "expected", [kind(y=n, z=one, zz=values[n]) for n in range(3)])
    base, expected = (shardstore.open(tmp_path / name, classes=[kind] * (kind != Data)) for name in ("s", "expected"))
    store = base.with_fields({"zz": values}).with_fields({"y": range(3)})
    assert_same(list(store), list(expected))
    assert_same(*(list(ShardDataset(one, batch_size=2)) for one in (store, expected)))
    assert_same(*(shardstore.open(one, fields=["zz"])[1] for one in (store, expected)))
    assert store.schema == expected.schema


def test_graphs_are_counted_by_their_new_fields(tmp_path):
    graphs = write(tmp_path / "graphs", stores.graphs()[:9])
    sizes = graphs.sizes("nodes")
    assert_same(graphs.with_fields({"x": [torch.ones(size + 1, 4) for size in sizes]}).sizes("nodes"), sizes + 1)
    counted = shardstore.open(graphs.with_fields({"num_nodes": [50] * 9}), fields=["edge_index"])
    assert [batch.num_nodes for batch in ShardDataset(counted, batch_limit={"nodes": 250})] == [250, 200]
    graph = HeteroData()
    graph["paper"].x = torch.ones(2, 1)
    mixed = write(tmp_path / "hetero", [graph])
    graph = copy.copy(graph)
    graph.y = torch.ones(1)
    assert_same(mixed.with_fields({"y": torch.ones(1, 1)})[0], graph)
    with pytest.raises(ValueError, match="node type"):
        mixed.with_fields({"paper": [1]})


def test_each_side_keeps_the_fields_that_it_was_opened_with(sides):
    base, added = sides["plain", "a"], sides["ragged", "b"]
    assert list(shardstore.open(base, fields=["a"]).with_fields({"n": range(COUNT)})[0]) == ["a", "n"]
    store = base.with_fields(shardstore.open(added, fields=["b.in"]))
    assert_same(store[2], base[2] | {"b": {"in": np.arange(2)}})
    assert list(store.schema) == ["a", "both", "b.in"]


def test_it_is_a_store_like_any_other(tmp_path, engine):
    parts = [numbered(tmp_path / name, 100, shard_size=1500) for name in "ab"]
    base, tokens = shardstore.open(parts), [np.arange(1 + n % 7) for n in range(200)]
    store = base.with_fields(shardstore.map(lambda b: {"id": b[0]}, _batches(base, with_index=True), tmp_path / "ids"))
    store = shardstore.open([store], cache_dir=tmp_path / "cache")[:200] if engine == "python" else store
    store = store.with_fields({"tokens": tokens})
    store.verify()
    padded = ShardDataset(store, batch_limit={"tokens": 40}, shuffle=True, collate=Pad(bucket="tokens", values=-1))
    assert sorted(n for batch in padded for n in batch["id"].tolist()) == list(range(200))
    assert all(((batch["tokens"] >= 0).sum(1) == 1 + batch["id"] % 7).all() for batch in padded)
    train, test = store.random_split([0.5, 0.5], by="id")
    both = shardstore.open([shardstore.open(one, fields=["id"]) for one in (test, train, parts[0])])
    assert sorted(both.column("id").tolist()) == sorted([*range(200), *range(100)])
    if engine == "native":
        mixed = ShardDataset(store, batch_size=10, shuffle=True, weights=[0, 1], collate=Pad())
        assert set(np.concatenate(ids_of(mixed))) == set(range(100, 200))
        data = ShardDataset(store, batch_size=50, collate=Pad(), transform=dict, num_workers=1)
        assert np.concatenate(ids_of(data)).tolist() == list(range(200))


def _batches(store, **options):
    return ShardDataset(store, batch_size=64, **options)


def test_a_state_knows_the_added_values(tmp_path):
    base = numbered(tmp_path, 300)
    running = iter(data := _batches(base.with_fields({"y": np.arange(300)}), shuffle=True))
    next(running)
    again = _batches(base.with_fields({"y": np.arange(300)}), shuffle=True)
    again.load_state_dict(state := data.state_dict())
    assert ids_of(again) == ids_of(running)
    with pytest.raises(ValueError, match="another order"):
        _batches(base.with_fields({"y": np.arange(300)[::-1]}), shuffle=True).load_state_dict(state)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Stores that do not compress, by the bytes of a row."""
    folder, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for width in (8, 200, 8000):
        with shardstore.Writer(folder / str(width), shard_size="9MB") as writer:
            writer.add_rows({f"x{width}": rng.integers(0, 256, (4000, width), np.uint8)})
    return {width: shardstore.open(folder / str(width)) for width in (8, 200, 8000)}


def read_by_an_epoch(store, **options):
    data = _batches(store, shuffle=True, shuffle_window="1MB", **options)
    assert sum(len(next(iter(batch.values()))) for batch in data) == len(store)
    return data.stats["bytes_read"]


@pytest.mark.parametrize(("ours", "theirs"), [(8, 8000), (8000, 8), (200, 8000), (8000, 200), (8, 200)])
def test_whichever_side_is_wider_little_is_read_twice(noise, ours, theirs):
    both = read_by_an_epoch(noise[ours]) + read_by_an_epoch(noise[theirs])
    assert read_by_an_epoch(noise[ours].with_fields(noise[theirs]), memory="12MB") < 2 * both


def test_nothing_is_read_twice_or_in_vain(noise, tmp_path):
    def narrow(batch):
        return {"narrow": batch["x8000"][:, :500]}

    base, alone = noise[8000], read_by_an_epoch(noise[8000])
    result = shardstore.map(narrow, _batches(base), tmp_path)
    assert read_by_an_epoch(base.with_fields(result)) < alone + 1.1 * 500 * len(base)
    assert read_by_an_epoch(base.with_fields({"y": np.zeros((4000, 100))})) < 1.01 * alone
    assert read_by_an_epoch(base.with_fields({"x8000": np.zeros(4000)})) < 0.01 * alone


def rises(folder):
    wide, narrow = (shardstore.open(f"{folder}/{name}") for name in ("wide", "narrow"))
    sides = wide, {"wide": np.zeros((2000, 100_000), np.uint8)}
    return [rise_of(narrow.with_fields(added), {"batch_size": 32, "shuffle": True}) for added in sides]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_bounded_where_the_new_fields_are_the_wider(tmp_path):
    numbered(tmp_path / "narrow", 2000)
    with shardstore.Writer(tmp_path / "wide") as writer:
        writer.add_rows({"wide": np.zeros((2000, 100_000), np.uint8)})
    script = f"import {__name__} as t; print(t.json.dumps(t.rises({str(tmp_path)!r})))"
    for risen, least in json.loads(launch.python("-c", script, timeout=200).stdout):
        assert risen <= least + 32 * MIB < 150 * MIB


def test_fields_in_another_order_get_a_warning(noise, monkeypatch):
    monkeypatch.setattr("shardstore.store.with_fields._LOAD_BYTES", 100_000)
    with pytest.warns(UserWarning, match="another order"):
        noise[8000].with_fields(noise[8].subset(np.random.default_rng(0).permutation(4000)))


def test_a_result_of_map_joins_only_the_samples_that_it_was_made_from(tmp_path):
    def made(name, store):
        return shardstore.map(lambda batch: {"y": batch["id"]}, _batches(store), tmp_path / name)

    def check(store):
        assert_same(store.column("y"), store.column("id"))

    base, other = numbered(tmp_path / "base", 40, shard_size=500), numbered(tmp_path / "other", 40, width=9)
    train, test = base.random_split([20, 20])
    whole, of_train, of_other = made("whole", base), made("train", train), made("of other", other)
    check(train.with_fields(whole.subset(train.indices)))
    check(train.with_fields({"z": range(20)}).with_fields(of_train))
    check(shardstore.open([train, other]).with_fields(shardstore.open([of_train, of_other])))
    check(whole.with_fields(base))
    check(whole.with_fields(shardstore.map(dict, _batches(base), tmp_path / "second")))
    check(train.with_fields(shardstore.map(dict, _batches(of_train), tmp_path / "of a result")))
    check(base.windows(2).with_fields(whole.windows(2)))
    for store, fields in [
        (of_train, test),
        (of_other, whole),
        (other.windows(2), whole.windows(2)),
        (shardstore.open([base, other]), shardstore.open([of_other.with_fields({"z": range(40)}), whole])),
        (other, whole),
        (base[::-1], whole),
        (test, of_train),
        (base[:20], whole[20:]),
        (other, whole.with_fields({"z": range(40)})),
        (shardstore.open([base, other]), shardstore.open([of_other, whole])),
    ]:
        with pytest.raises(ValueError, match="was not made from these samples"):
            store.with_fields(fields)
    grown = numbered(tmp_path / "base", 5, append=True)
    for store, fields in [(grown, whole), (grown, {"y": range(40)}), (grown.random_split([20, 25])[0], of_train)]:
        with pytest.raises(ValueError, match=f'has grown since.*version="{base.version}"'):
            store.with_fields(fields)
    check(shardstore.open(tmp_path / "base", version=base.version).with_fields(whole))
    check(grown.with_fields(shardstore.open([whole, made("rest", grown[40:])])))


@pytest.mark.parametrize(
    ("sample", "fields", "message"),
    [
        ({"x": 1}, {"y": [1, 2]}, "'y' has 2 values"),
        ({"x": 1}, {"y": "a"}, "must be an array or a list"),
        ({"x": 1}, {"y": np.array(1)}, "must be an array or a list"),
        ({"x": 1}, {"y": [1], "z": {1}}, "must be an array or a list"),
        ({"x": 1}, {0: [1]}, "must be text"),
        ({"x": 1}, [1], "must be a Store"),
        ({"obs": {"x": 1}}, {"obs.x": [1]}, "inside another field"),
        ((1, "a"), {"y": [1]}, "is a tuple"),
        (np.ones(2), {"y": [1]}, "single value"),
        (namedtuple("Row", "x")(1), {"y": [1]}, "only dicts, objects and PyG graphs"),
        (SimpleNamespace(data={"y": 1}, id=0), {"y": [1]}, "could mean"),
    ],
)
def test_what_does_not_fit_is_refused_at_once(tmp_path, sample, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write(tmp_path, [sample]).with_fields(fields)


def test_the_added_samples_must_be_dicts(tmp_path):
    with pytest.raises(ValueError, match="must be a dict"):
        numbered(tmp_path / "a", 1).with_fields(write(tmp_path / "b", [np.ones(2)]))


@pytest.mark.parametrize("folder", ["v1/{}", "release_0_2/files/stores/{}-appended"])
def test_the_stores_of_earlier_releases_take_new_fields(tmp_path, folder, format):
    base = shardstore.open(GOLDEN / folder.format(format))[:45]
    result = shardstore.map(lambda pair: {"at": pair[0]}, ShardDataset(base, with_index=True), tmp_path)
    assert_same(list(base.with_fields(result)), [sample | {"at": n} for n, sample in enumerate(base)])
    assert view_of(result).catalog.stores[0][1].made_from.version == base.version


CUTS = {
    "windows": lambda store: shardstore.open(store, fields=["id", "new"]).windows(4, stride=3),
    "patches": lambda store: store.patches((4, 4), of=["image", "new"], stride=3),
    "packed": lambda store: shardstore.open(store, fields=["tokens", "marks"]).packed(16, of="tokens", cut=True),
}


@pytest.mark.parametrize("part", [slice(None), slice(2, None), [*range(9), *range(11, 20)]])
@pytest.mark.parametrize("name", CUTS)
def test_cut_samples_have_added_fields_and_take_more(tmp_path, name, part):
    def fields(n):
        return {"new": np.arange(48.0).reshape(6, 8) + n, "marks": np.full(1 + n % 5, n)}

    samples = [{"id": n, "image": np.arange(48).reshape(6, 8) * n, "tokens": np.arange(1 + n % 5)} for n in range(20)]
    base = write(tmp_path / "base", samples, shard_size=4000).subset(part)
    data = ShardDataset(base, transform=lambda sample: fields(sample["id"]))
    added = shardstore.map(dict, data, tmp_path / "added", chunks={"new": (3, 3)})
    one = write(tmp_path / "one", [sample | fields(n) for n, sample in enumerate(samples)]).subset(part)
    cut, expected = CUTS[name](base.with_fields(added)), CUTS[name](one)
    assert_same(list(cut), list(expected))
    places = shardstore.map(lambda pair: {"at": pair[0]}, _batches(cut, with_index=True, collate=list), tmp_path / "at")
    store = cut.with_fields(places).with_fields({"wide": np.ones((len(cut), 3))})
    assert_same(store.indices, expected.indices)
    assert name != "patches" or np.array_equal(store.corners, expected.corners)
    for indices, batch in ShardDataset(store, batch_size=4, shuffle=True, with_index=True, collate=Pad()):
        (plain,) = ShardDataset(expected.subset(indices), batch_size=4, collate=Pad())
        assert_same(batch, plain | {"at": indices, "wide": torch.ones(len(indices), 3).double()})
    with pytest.raises(ValueError, match="not made from these"):
        cut[::-1].with_fields(places)


def test_patches_of_either_side_read_only_their_tiles(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (2, 512, 512), np.uint8)
    base, added = (write(tmp_path / key, ({key: one} for one in values), chunks={key: (64, 64)}) for key in "ab")
    data = _batches(base.with_fields(added).patches((64, 64), of=["a", "b"], at=[(1, 64, 128)]))
    assert_same(next(iter(data))["b"][0].numpy(), values[1, 64:128, 128:192])
    assert data.stats["bytes_read"] < 4 * 64 * 64


def test_a_patch_of_an_array_in_memory_copies_no_more(tmp_path):
    masks = np.random.default_rng(0).integers(0, 256, (2, 512, 512), np.uint8)
    patches = numbered(tmp_path, 2).with_fields({"mask": masks}).patches((64, 64), of="mask")
    tracemalloc.start()
    found = patches.column("mask")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(found[-1], masks[1, -64:, -64:])
    assert peak < 10 * masks.nbytes


@pytest.mark.parametrize("make", [CUTS["windows"], lambda store: store])
def test_a_state_names_the_version_under_added_fields_and_cuts(tmp_path, make):
    def dataset():
        base = numbered(tmp_path / "base", 300, append=True)
        return base, _batches(make(base.with_fields(write(tmp_path / "new", [{"new": 1}] * 300, append=True))))

    before, data = dataset()
    running = iter(data)
    next(running)
    with pytest.raises(ValueError, match=f'version="{before.version}"'):
        dataset()[1].load_state_dict(data.state_dict())
