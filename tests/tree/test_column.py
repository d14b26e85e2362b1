"""Each way of copying ragged values, against plain slices, and what it needs besides its destination."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstore.columns.gather import Gather, run_gathers, running_total

pytestmark = pytest.mark.usefixtures("engine")


@given(
    unit=st.sampled_from([1, 3, 8, 36]),
    longest=st.sampled_from([1, 20, 1000, 400_000]),
    runs=st.sampled_from([0, 1, 5, 2500]),
    seed=st.integers(0, 9),
)
def test_runs_are_copied_in_order(unit, longest, runs, seed):
    rng, longest = np.random.default_rng(seed), min(longest, 2_000_000 // unit // max(1, runs))
    starts, sizes = unit * rng.integers(0, 500, runs), unit * rng.integers(0, longest + 1, runs)
    source, out = rng.integers(0, 256, unit * (500 + longest) + 1, np.uint8), np.empty(sizes.sum(), np.uint8)
    gather = Gather(source, unit, starts // unit, sizes // unit, running_total(sizes // unit)[:-1])
    run_gathers([gather], [np.split(out, [len(out) // unit // 3 * unit])], 16)
    assert out.tobytes() == b"".join(source[start : start + size].tobytes() for start, size in zip(starts, sizes))


def test_one_long_run_among_many_short_ones_gets_no_index():
    sizes = np.full(100_000, 11)
    sizes[5000] = 8_000_000
    bounds = running_total(sizes)
    source, out = np.resize(np.arange(251, dtype=np.uint8), bounds[-1]), np.empty(bounds[-1], np.uint8)
    tracemalloc.start()
    try:
        run_gathers([Gather(source, 1, bounds[:-1], sizes, bounds[:-1])], [[out]])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000
    assert np.array_equal(out, source)


@given(st.sampled_from([1, 4, 8]), st.sampled_from([3, 60_000]), st.booleans(), st.integers(0, 9))
def test_runs_are_shifted_and_the_gaps_between_them_filled(width, longest, has_source, seed):
    rng, dtype = np.random.default_rng(seed), f"u{width}"
    starts, counts, gaps, shifts = rng.integers(0, [[50], [longest], [longest], [99]], (4, 12))
    source, places = rng.integers(0, 99, 50 + longest).astype(dtype), (counts + gaps).cumsum() - counts
    expected = np.full(places[-1] + counts[-1] + 5, 7, dtype)
    for start, count, place, shift in zip(starts, counts, places, shifts.tolist()):
        expected[place : place + count] = source[start : start + count] * has_source + shift
    out, fill = np.zeros_like(expected), expected[-1].tobytes()
    gather = Gather(source.view(np.uint8) if has_source else None, width, starts, counts, places, shifts, fill)
    run_gathers([gather], [np.array_split(out, 3)], 16)
    assert np.array_equal(out, expected)
