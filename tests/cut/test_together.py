"""Windows, patches and packed rows are samples like any others, in every order and on any ranks."""

import json
import pickle
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

import shardstore
from shardstore import ShardDataset
from tests import launch
from tests.cut.stores import KINDS, cut_store
from tests.promises.test_03_memory_is_bounded import MIB, rise_of
from tests.stores import assert_same, numbered

SHUFFLED = {"shuffle": True, "shuffle_window": "40kB", "with_index": True}


@pytest.fixture(scope="module", params=KINDS)
def cut(request, tmp_path_factory):
    return cut_store(
        request.param, tmp_path_factory.mktemp("cut"), chunks={"x": (4, 4)} if request.param == "crops" else None
    )


def checked(batches, store):
    """Return the batches' indices, once they are seen to hold those samples."""
    key = next(iter(store.schema))
    every, found = store.column(key), []
    for index, batch in batches:
        assert np.array_equal(batch[key], every[index.numpy()])
        found += index.tolist()
    return found


@pytest.mark.parametrize(
    "size", [{"batch_size": 5}, {"global_batch_size": 12}, {"batch_limit": {"bytes": 3000}}], ids=str
)
def test_an_epoch_that_moves_to_other_ranks_has_every_sample_once(cut, size):
    store, seen = shardstore.open([cut[3:], cut.subset(np.arange(0, len(cut), 3))]), []
    for rank in range(2):
        data = ShardDataset(store, rank=rank, world_size=2, tail="exact", **size, **SHUFFLED)
        seen += checked(islice(data, 4), store)
    for rank in range(3):
        later = ShardDataset(
            pickle.loads(pickle.dumps(store)), rank=rank, world_size=3, tail="exact", **size, **SHUFFLED
        )
        later.load_state_dict(data.state_dict())
        seen += checked(later, store)
    assert sorted(seen) == list(range(len(store)))


def test_weights_count_the_cut_samples(cut):
    both = shardstore.open([cut, cut[:20]])
    seen = checked(ShardDataset([cut, cut[:20]], batch_size=10, weights=[0.7, 0.3], epoch_size=200, **SHUFFLED), both)
    assert sum(index < len(cut) for index in seen) == 140
    weights = np.arange(len(cut)) % 3
    data = ShardDataset(cut, batch_size=10, weights=weights, epoch_size=int(weights.sum()), **SHUFFLED)
    assert Counter(checked(data, cut)) == Counter(dict(enumerate(weights)))


def test_workers_a_cache_and_a_copy_give_the_same(cut, tmp_path):
    batches = list(ShardDataset(cut, batch_size=32, **SHUFFLED))
    assert_same(list(ShardDataset(cut, batch_size=32, num_workers=1, transform=dict, **SHUFFLED)), batches)
    cached = shardstore.open(cut, cache_dir=tmp_path / "cache")
    assert_same(list(ShardDataset(cached, batch_size=32, **SHUFFLED)), batches)
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
    assert_same(list(shardstore.convert(cut, tmp_path / "copy", workers=0)), list(cut))
    order = np.random.default_rng(0).integers(len(cut), size=30)
    assert_same(list(cut.subset(order)), [cut[at] for at in order])
    assert shardstore.open(cut.subset(order)).indices.tolist() == cut.indices[order].tolist()
    assert cut.sizes("bytes")[5] == sum(torch.as_tensor(value).nbytes for value in cut[5].values())


def test_a_random_split_is_refused(cut):
    for store in (cut, cut[1:], shardstore.open([cut, cut])):
        with pytest.raises(ValueError, match="Split first"):
            store.random_split([0.5, 0.5])


def test_the_state_of_another_cut_is_refused(tmp_path):
    stored = numbered(tmp_path, 100)
    data = ShardDataset(stored[:97].windows(4), batch_size=5)
    next(batches := iter(data))
    with pytest.raises(ValueError, match="store"):
        ShardDataset(stored.windows(7), batch_size=5).load_state_dict(data.state_dict())
    assert next(batches)["id"][0, 0] == 5


def rises(folder):
    rows, scans, documents = (shardstore.open(f"{folder}/{name}") for name in ("rows", "scans", "documents"))
    cases = [
        (rows.windows(64, stride=16), {"batch_size": 256, "shuffle_window": "16MiB"}),
        (shardstore.open(scans, fields=["plain"]).patches((64, 64, 64), of="plain"), {"batch_size": 8}),
        (shardstore.open(scans, fields=["tiled"]).patches((64, 64, 64), of="tiled"), {"batch_size": 8}),
        (documents.packed(2048), {"batch_size": 8, "shuffle_window": "16MiB"}),
        (documents.packed(512, cut=True), {"batch_size": 8, "shuffle_window": "16MiB"}),
    ]
    return [rise_of(store, {"shuffle": True} | options) for store, options in cases]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_least_budget_follows_what_is_read_and_holds(tmp_path):
    with shardstore.Writer(tmp_path / "rows") as writer:
        writer.add_rows({"x": np.ones((2_000_000, 16), "f4")})
    with shardstore.Writer(tmp_path / "scans", chunks={"tiled": (32, 32, 32)}) as writer:
        writer.add({name: np.ones((300, 300, 300), "f4") for name in ("plain", "tiled")})
    with shardstore.Writer(tmp_path / "documents") as writer:
        writer.add_rows({"input_ids": np.ones((40_000, 400), "u2")})
    script = f"import json, {__name__} as t; print(json.dumps(t.rises({str(tmp_path)!r})))"
    for risen, least in json.loads(launch.python("-c", script, timeout=200).stdout):
        assert risen <= least + 32 * MIB
        assert least <= 48 * MIB


def test_fields_are_added_to_cut_samples(cut):
    marked = cut.with_fields({"mark": -np.arange(len(cut))})
    for index, batch in (batches := list(ShardDataset(marked, batch_size=16, **SHUFFLED))):
        assert torch.equal(batch["mark"], -index)
    assert sorted(checked(batches, cut)) == list(range(len(cut)))


def test_added_fields_are_cut(tmp_path):
    values = np.arange(30 * 8).reshape(30, 8)
    store = numbered(tmp_path, 30).with_fields({"new": values})
    assert np.array_equal(store.windows(2, stride=2).column("new"), values.reshape(15, 2, 8))
    assert np.array_equal(store.patches(4, of=["x", "new"]).column("new"), values.reshape(60, 4))
    rows = shardstore.open(store, fields=["x", "new"]).packed(5, of="new", cut=True)
    assert np.array_equal(rows.column("new"), values.reshape(48, 5))
