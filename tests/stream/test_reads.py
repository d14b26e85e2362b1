"""How much is read, counted at the files."""

import time

import numpy as np
import pytest

import shardstore
from shardstore import ShardDataset
from tests.stores import assert_same, write
from tests.stream.jobs import ranks, take
from tools.bench.plan import bytes_read, counting_reads, index_only, peak_bytes, plan_epoch

pytestmark = pytest.mark.usefixtures("engine")

ROWS = 60_001


@pytest.fixture(scope="module", params=["zarr", "webdataset"])
def table(request, tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("table") / "store", np.random.default_rng(0)
    with shardstore.Writer(path, format=request.param, shard_size="1MB") as writer:
        writer.add_rows({"id": rng.integers(0, 2**63, ROWS), "x": rng.integers(0, 256, (ROWS, 56), np.uint8)})
    return path


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"batch_size": size} for size in (100, 1001, 1100, 7001)] + [{"batch_limit": {"bytes": 70_000}}],
)
def test_each_rank_reads_its_own_share(table, options, shuffle):
    for rank in range(3):
        read = bytes_read(table, rank=rank, world_size=3, shuffle=shuffle, shuffle_window="500kB", **options)
        assert 0.7 < read / (size_of(table) / 3) <= 1.1


def test_a_range_reads_only_itself(table):
    read = bytes_read(shardstore.open(table)[10_000:40_000], batch_size=500, shuffle=True, rank=1, world_size=2)
    assert read <= 1.1 * size_of(table) / 4


@pytest.mark.filterwarnings("ignore:.*of them repeat")
def test_a_repeated_sample_does_not_read_its_window_again(table):
    even, exact = (
        bytes_read(shardstore.open(table)[:8001], shuffle=True, rank=1, world_size=2, tail=tail)
        for tail in ("even", "exact")
    )
    assert even < 1.1 * exact


def test_fields_reads_only_those(table):
    assert bytes_read(table, fields=["id"], batch_size=1000) < 0.25 * size_of(table)


def test_resuming_late_reads_only_what_is_left(table):
    options = {"batch_size": 1000, "shuffle": True, "shuffle_window": "200kB"}
    data = ShardDataset(table, **options)
    take([data], 56)
    with counting_reads() as reads:
        assert len(take(ranks(table, 1, data.state_dict(), **options))[0]) == 5
    assert sum(length for _, length in reads) < 0.2 * size_of(table)


def test_10_000_shards_are_opened_and_planned_from_the_manifest_alone(table, tmp_path):
    data = ShardDataset(index_only(tmp_path / "many", table, 10_000), batch_size=100, shuffle=True)
    assert len(data) == -(-data.num_samples // 100) > 10**6


def test_planning_a_billion_rows_takes_little_memory(tmp_path):
    with shardstore.Writer(tmp_path / "model") as writer:
        writer.add_rows({"x": np.zeros((1_000_000, 11), np.float32)})
    huge = index_only(tmp_path / "huge", tmp_path / "model", 1000)
    assert plan_epoch(huge, 1023) == 10**9 // 1024
    assert peak_bytes(plan_epoch, huge, 700) < 100e6


def test_a_load_that_comes_again_is_not_planned_again_and_is_still_checked(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    samples = [{"big": rng.random((150_000 + n, 1)), "none": np.zeros((0, n)), "n": n} for n in range(3)]
    store = write(tmp_path, samples)
    assert_same(list(store), samples)
    assert_same([store[1], shardstore.open(tmp_path, fields=["n"])[1]], [samples[1], {"n": 1}])
    assert store.column("n").tolist() == [0, 1, 2]
    first = [store[n] for n in range(3)]
    first[1]["big"][:] = 0

    monkeypatch.setattr("shardstore.read.load.plan_reads", None)
    assert_same([store[n] for n in range(3)], samples)
    damaged = max(tmp_path.rglob("*"), key=lambda file: file.stat().st_size)
    data = bytearray(damaged.read_bytes())
    data[100] ^= 1
    damaged.write_bytes(data)
    with pytest.raises(shardstore.CorruptStoreError, match="checksum"):
        store[0]


def test_samples_that_a_function_works_on_count_as_read(tmp_path):
    """With room for one batch, the next is not read beside them."""
    store, read = write(tmp_path, [np.ones(400_000)] * 3, codec="none"), []

    def note(sample):
        time.sleep(0.03)
        read.append(data.stats["bytes_read"] // 3_200_000)
        return 0

    list(data := ShardDataset(store, batch_size=1, memory="4MiB", sample_transform=note))
    assert read == [1, 2, 3]
