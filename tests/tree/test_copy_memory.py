"""What copying ragged values needs besides its destination."""

import tracemalloc

import numpy as np

from shardstore.tree.column import copy_runs, running_total


def test_one_long_run_among_many_short_ones_gets_no_index():
    sizes = np.full(100_000, 11)
    sizes[5000] = 8_000_000
    bounds = running_total(sizes)
    source, out = np.resize(np.arange(251, dtype=np.uint8), bounds[-1]), np.empty(bounds[-1], np.uint8)
    tracemalloc.start()
    try:
        copy_runs(source, bounds[:-1], sizes, out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000
    assert np.array_equal(out, source)
