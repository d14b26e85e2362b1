import numpy as np
import torch

import shardstore
from shardstore.stream import buffers
from shardstore.stream.buffers import BufferPool

SIZE = 1 << 20


def test_memory_is_used_again_only_once_every_view_of_it_is_gone():
    pool = BufferPool(8 * SIZE)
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
        pool = BufferPool(limit)
        pool.allocate(SIZE)[:] = 7
        larger = pool.allocate(SIZE * 3 // 2)
        assert (len(larger), larger[0], larger[-1]) == (SIZE * 3 // 2, kept, 0)


def test_memory_over_the_limit_is_kept_only_while_a_batch_is_expected():
    for called_off, kept in ((False, 7), (True, 0)):
        pool = BufferPool(SIZE)
        before, _handed_out = pool.allocate(SIZE), pool.allocate(SIZE)
        before[:] = 7
        pool.expect(True)
        del before
        if called_off:
            pool.expect(False)
        assert pool.allocate(SIZE)[0] == kept


def test_a_loop_over_batches_that_fill_the_budget_alternates_between_two_buffers(tmp_path, monkeypatch):
    with shardstore.Writer(tmp_path) as writer:
        for number in range(6):
            writer.add(np.full(4 * SIZE, number, np.uint8))
    mapped, fresh = [], BufferPool._map
    monkeypatch.setattr(BufferPool, "_map", lambda pool, size: mapped.append(size) or fresh(pool, size))
    monkeypatch.setattr(buffers, "_AWAITED_FROM", SIZE)
    monkeypatch.setattr(buffers, "_PATIENCE", 1)  # so that a busy machine changes nothing
    values = [batch.unique().tolist() for batch in shardstore.ShardDataset(tmp_path, memory=6 * SIZE)]
    assert (values, mapped) == ([[number] for number in range(6)], [4 * SIZE] * 2)
