import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import shardstore
from shardstore.read import buffers, load
from shardstore.read.buffers import BufferPool

SIZE = 1 << 20


@pytest.fixture(autouse=True)
def _empty_pool(monkeypatch):
    monkeypatch.setattr(buffers, "_pools", {})


def pool_of(memory):
    (pool := BufferPool()).set_budget("a pass", memory)
    return pool


def test_memory_is_used_again_only_once_every_view_of_it_is_gone():
    pool = pool_of(8 * SIZE)
    first = pool.allocate(SIZE)
    first[:] = 7
    kept = torch.from_numpy(first.view(np.int32).reshape(4, -1))[2]
    del first
    second = pool.allocate(SIZE)
    assert not second.any()  # fresh pages
    del kept
    assert (pool.allocate(SIZE) == 7).all()


def test_idle_memory_is_resized_to_fit_and_dropped_over_the_limit():
    for limit, kept in ((8 * SIZE, 7), (SIZE // 2, 0)):
        pool = pool_of(limit)
        pool.allocate(SIZE)[:] = 7
        larger = pool.allocate(SIZE * 3 // 2)
        assert (len(larger), larger[0], larger[-1]) == (SIZE * 3 // 2, kept, 0)


def test_memory_over_the_limit_is_kept_only_while_a_batch_is_expected():
    for called_off, kept in ((False, 7), (True, 0)):
        pool = pool_of(SIZE)
        before, _handed_out = pool.allocate(SIZE), pool.allocate(SIZE)
        before[:] = 7
        pool.expect(True)
        del before
        if called_off:
            pool.expect(False)
        assert pool.allocate(SIZE)[0] == kept


@pytest.mark.parametrize("sizes", [[6], [3, 3], [1, 5]])
def test_a_loop_over_batches_that_fill_the_budget_alternates_between_two(tmp_path, monkeypatch, sizes):
    with shardstore.Writer(tmp_path) as writer:
        for number in range(6):
            writer.add([np.full(size * SIZE, number, np.uint8) for size in sizes])
    mapped, fresh = [], BufferPool._map
    monkeypatch.setattr(BufferPool, "_map", lambda pool, size: mapped.append(size) or fresh(pool, size))
    monkeypatch.setattr(buffers, "_AWAITED_FROM", SIZE)
    monkeypatch.setattr(buffers, "_PATIENCE", 1)  # so that a busy machine changes nothing
    values = [torch.cat(batch).unique().tolist() for batch in shardstore.ShardDataset(tmp_path, memory=8 * SIZE)]
    assert (values, mapped) == ([[number] for number in range(6)], [size * SIZE for size in sizes] * 2)


@pytest.mark.parametrize("failing", [False, True])
@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"memory": 34 * SIZE}])
def test_a_pass_that_ends_during_a_read_leaves_no_buffer_to_the_collector(tmp_path, monkeypatch, options, failing):
    with shardstore.Writer(tmp_path) as writer:
        for number in range(6):
            writer.add(np.full(32 * SIZE, number, np.uint8))
    made, fresh, run, slow = [], BufferPool._map, load.execute, threading.Event()

    def tracked(pool, size):
        made.append(weakref.ref(memory := fresh(pool, size)))
        return memory

    def read(*job):
        if slow.is_set():
            time.sleep(0.01)
            if failing:
                raise OSError("no disk")
        run(*job)

    monkeypatch.setattr(BufferPool, "_map", tracked)
    monkeypatch.setattr(load, "execute", read)
    monkeypatch.setattr(buffers, "_RESTING", 0)
    data = shardstore.ShardDataset(tmp_path, **options)
    gc.disable()
    try:
        for _ in range(3):
            slow.clear()
            for _ in data:
                slow.set()
                time.sleep(0.04)
                break
        assert made
        _ = data = None
        assert not any(memory() for memory in made)
    finally:
        gc.enable()


def test_a_few_buffers_wait_for_the_next_pass(tmp_path, monkeypatch):
    with shardstore.Writer(tmp_path) as writer:
        for number in range(40):
            writer.add(np.full(2 * SIZE, number, np.uint8))
    kept = list(shardstore.ShardDataset(tmp_path))
    kept.clear()
    assert 16 * SIZE < sum(map(len, buffers.process_pool()._idle)) <= 32 * SIZE
    monkeypatch.setattr(BufferPool, "_map", None)
    assert [int(sample[0]) for sample in shardstore.ShardDataset(tmp_path)] == list(range(40))
