import numpy as np
import torch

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
