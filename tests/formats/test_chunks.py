"""Minor arrays that are read once, and items larger than a chunk."""

import numpy as np
import pytest
import zarr

import shardstore
from shardstore import CorruptStoreError
from shardstore.formats.base import MAX_CHUNK_BYTES
from tests.stores import assert_same, write
from tools.bench.plan import counting_reads

pytestmark = pytest.mark.usefixtures("engine")


def scans():
    rng = np.random.default_rng(0)
    return [
        {"image": rng.integers(0, 9, 400_000 + 30_000 * n), "label": n, "name": "x" * n, "box": rng.random((n % 3, 4))}
        for n in range(6)
    ]


def test_the_minor_arrays_of_large_samples_are_read_once(tmp_path):
    store = write(tmp_path, scans())
    with counting_reads() as reads:
        for number in (3, 0, 5, 1, 4, 2, 3):
            sample = store[number]
            assert_same(sample, scans()[number])
            sample["box"][:] = -1  # which must not reach what is kept
    names = [name.split("/")[-2] for name, _ in reads if ".zarr" in name]
    assert sorted(name for name in names if name != "image") == ["_extents", "box", "label", "name"]
    assert zarr.open_group(next(tmp_path.glob("shards/*.zarr")), mode="r")["label"][:].tolist() == list(range(6))


def test_the_samples_of_one_load_share_the_read_of_a_minor_array(tmp_path):
    write(tmp_path, scans())
    store = shardstore.open(tmp_path, fields=["label", "name", "box"])
    with counting_reads() as reads:
        samples = list(store)
    assert_same(samples, [{key: scan[key] for key in ("label", "name", "box")} for scan in scans()])
    assert sorted(name.split("/")[-2] for name, _ in reads if ".zarr" in name) == ["_extents", "box", "label", "name"]


def test_an_array_that_matters_beside_a_block_is_not_read_whole(tmp_path):
    samples = [{"zeros": np.zeros(100_000), "noise": np.random.default_rng(n).random(400)} for n in range(8)]
    store = write(tmp_path, samples)
    with counting_reads() as reads:
        assert_same(store[2], samples[2])
    assert 2400 < sum(length for name, length in reads if "noise" in name) < 3300


def test_a_damaged_minor_array_is_not_kept(tmp_path):
    store = write(tmp_path, scans())
    (file,) = tmp_path.glob("shards/*.zarr/label/c.*")
    good = file.read_bytes()
    file.write_bytes(good[:20] + b"\xff" + good[21:])
    for _ in range(2):
        with pytest.raises(CorruptStoreError, match="label"):
            store[1]
    file.write_bytes(good)
    assert store[1]["label"] == 1


def test_a_ragged_item_may_be_larger_than_any_chunk(tmp_path):
    item = np.dtype([("volume", "u1", (MAX_CHUNK_BYTES + 1,))])
    samples = [np.resize(np.arange(251 - n, dtype="u1"), n * item.itemsize).view(item) for n in (1, 0, 2)]
    store = write(tmp_path, samples)
    assert_same(list(store), samples)
    assert_same(store[2], samples[2])
    stock = zarr.open_group(next(tmp_path.glob("shards/*.zarr")), mode="r")
    assert stock["_extents"][:].tolist() == [[0, 1], [1, 0], [1, 2]]
    assert stock["data"][item.itemsize :].tobytes() == samples[2].tobytes()
