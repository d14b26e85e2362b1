import errno
import fcntl
import multiprocessing
import os
import shutil
import signal
from types import SimpleNamespace

import pytest

import shardstore
from tests.remote.rows import assert_epoch, data_requests, fill, open_at


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def test_a_second_epoch_or_job_makes_no_data_request(s3, cache, format):
    fill(s3, format=format)
    store = open_at(s3, cache_dir=cache)
    assert_epoch(store)
    assert data_requests(s3)
    s3.front.requests.clear()
    assert_epoch(store, shuffle=True)
    assert_epoch(open_at(s3, cache_dir=cache), shuffle=True, seed=1)
    assert not data_requests(s3)
    assert size_of(cache) <= s3.fs.du(s3.url)


def read_share(web, cache, rank, limit=None):
    store = open_at(web, cache_dir=cache, cache_size=limit)
    list(shardstore.ShardDataset(store, batch_size=100, shuffle=True, rank=rank, world_size=3))


def in_processes(target, *calls):
    children = [multiprocessing.get_context("fork").Process(target=target, args=call, daemon=True) for call in calls]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


def test_ranks_fill_one_cache(web, cache):
    fill(web)
    assert in_processes(read_share, *[(web, cache, rank) for rank in range(3)]) == [0, 0, 0]
    web.front.requests.clear()
    assert_epoch(open_at(web, cache_dir=cache))
    assert not data_requests(web)


def test_the_size_holds_when_it_is_smaller_than_the_store_and_the_cache_still_helps(web, cache):
    fill(web, shard_size="100kB")
    assert in_processes(read_share, *[(web, cache, rank, 400_000) for rank in range(3)]) == [0, 0, 0]
    assert 200_000 < size_of(cache) <= 400_000
    requests = []
    for options in ({}, {"cache_dir": cache, "cache_size": 400_000}):
        store = open_at(web, **options)
        for _ in range(2):
            web.front.requests.clear()
            assert_epoch(store, shuffle=True)
        requests.append(len(data_requests(web)))
    assert requests[1] < 0.8 * requests[0]
    assert size_of(cache) <= 400_000
    open_at(web, cache_dir=cache, cache_size="100kB")
    assert size_of(cache) <= 100_000


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1], lambda data: data * 2]
)
def test_a_damaged_entry_is_fetched_again(web, cache, damage):
    fill(web)
    assert_epoch(open_at(web, cache_dir=cache))
    for path in files_in(cache):
        path.write_bytes(damage(path.read_bytes()))
    assert_epoch(open_at(web, cache_dir=cache))
    web.front.requests.clear()
    assert_epoch(open_at(web, cache_dir=cache))
    assert not data_requests(web)


def test_a_store_rewritten_at_the_same_url_is_not_served_stale(web, cache):
    fill(web)
    assert_epoch(open_at(web, cache_dir=cache))
    web.path.rename(web.path.with_name("old"))
    fill(web, first=9)  # the same file names
    assert_epoch(open_at(web, cache_dir=cache), first=9)


def die_at_write(web, cache, number):
    write, calls = os.pwrite, iter(range(10**6))

    def torn(descriptor, data, offset):
        if next(calls) < number:
            return write(descriptor, data, offset)
        write(descriptor, data[: len(data) // 2], offset)
        os.kill(os.getpid(), signal.SIGKILL)

    os.pwrite = torn
    assert_epoch(open_at(web, cache_dir=cache, cache_size="10MB"))


def test_a_killed_process_leaves_nothing_that_misleads_or_blocks(web, cache):
    fill(web)
    for number in (0, 1, 2, 3, 4, 9):
        assert in_processes(die_at_write, (web, cache / str(number), number)) == [-signal.SIGKILL]
        for _ in range(2):
            web.front.requests.clear()
            assert_epoch(open_at(web, cache_dir=cache / str(number), cache_size="10MB"))
        assert not data_requests(web)


def test_verify_looks_past_the_cache_and_other_files_are_left_alone(web, cache):
    fill(web)
    store = open_at(web, cache_dir=cache)
    assert_epoch(store)
    (cache / "mine.txt").write_text("mine")
    next(web.path.glob("shards/*.index")).unlink()
    with pytest.raises(shardstore.CorruptStoreError, match="index"):
        store.verify()
    open_at(web, cache_dir=cache, cache_size=1)
    assert (cache / "mine.txt").read_text() == "mine"


def test_wrong_cache_arguments(web, tmp_path):
    fill(web)
    with pytest.raises(ValueError, match="needs a cache_dir"):
        open_at(web, cache_size="1GB")
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot be written"):
        assert_epoch(open_at(web, cache_dir=tmp_path / "file"))


def test_a_disk_without_locks_costs_no_descriptors(web, cache, monkeypatch):
    fill(web)
    refused = set()

    def flock(descriptor, operation):
        refused.add(descriptor)
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(UserWarning, match="No locks available"):
        assert_epoch(open_at(web, cache_dir=cache))
    assert refused
    assert not any("shardstore-cache" in os.path.realpath(f"/proc/self/fd/{number}") for number in refused)


def test_a_lock_that_is_never_released_is_not_waited_for_at_every_read(web, cache, monkeypatch):
    fill(web, shard_size="100kB")
    store, waits = open_at(web, cache_dir=cache), []

    def time_out(lock, **_):
        waits.append(lock.lock_file)
        raise TimeoutError

    monkeypatch.setattr("filelock.FileLock.acquire", time_out)
    assert [int(store[row]["id"]) for row in (0, 3000)] == [0, 3000]
    first = len(waits)
    assert_epoch(store)
    assert 0 < first == len(waits)


def test_a_cache_without_a_size_leaves_room_on_the_disk(web, cache, monkeypatch):
    fill(web)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**7))
    assert_epoch(open_at(web, cache_dir=cache))
    assert size_of(cache) < 100
    assert_epoch(open_at(web, cache_dir=cache, cache_size="5MB"))
    assert size_of(cache) > 500_000
