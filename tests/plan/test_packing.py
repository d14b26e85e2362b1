"""Packing to limits: its rules against plain loops, its bounds, and what it costs."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstore.base import permutations
from shardstore.plan import packing
from shardstore.plan.packing import PackedLine, Packer, divide
from shardstore.plan.planner import Planner
from shardstore.plan.position import Batching, Position, Segment
from shardstore.plan.sizes import Sizes
from tests.plan.synthetic import batches_of, calls_of, entry, peak_of, planner

SIZES = st.lists(st.tuples(st.sampled_from([0, 0, 1, 2, 5, 40, 127]), st.integers(0, 9)), min_size=1, max_size=150)
LIMITS = st.tuples(st.integers(1, 300), st.sampled_from([4, 50, 2**60]))
MARKS = st.lists(st.floats(0, 1), max_size=12)


def filled(sizes, limits, padded):
    bounds = [0]
    for stop in range(2, len(sizes) + 1):
        batch = sizes[bounds[-1] : stop].astype(int)
        if (
            len(batch) > 1
            and ((len(batch) * batch.max(axis=0, initial=1) if padded else batch.sum(axis=0)) > limits).any()
        ):
            bounds.append(stop - 1)
    return [*bounds, len(sizes)] if len(sizes) else bounds


@given(SIZES, LIMITS, st.booleans(), st.lists(MARKS, max_size=3))
def test_what_is_left_of_a_line_packs_as_a_plain_loop_does(sizes, limits, padded, legs):
    sizes = np.array(sizes, np.int8)
    with mock.patch.object(packing, "_STEP", 8):
        line = PackedLine(np.arange(len(sizes)), Packer(sizes.T, limits, 1, padded))
        for marks in [[0, 1], *legs]:
            cuts = sorted(int(mark * len(line)) for mark in [0, *marks, 1])
            line.keep(list(pairwise(cuts))[len(marks) % 2 == 0 :: 2] or [(0, 0)])
            assert line.pack(np.array([0, len(line)])).tolist() == filled(sizes[line.samples], limits, padded)


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=6), min_size=1, max_size=4), st.integers(0, 30))
def test_dividing_halves_the_largest_batch_again_and_again(shares, more):
    shares = [[*share[:-1], share[-1] + max(0, 6 + more - sum(share))] for share in shares]
    bounds, cuts = np.cumsum([0, *(size for share in shares for size in share)]), np.cumsum([0, *map(sum, shares)])
    for share in shares:
        while len(share) < 6 + more:
            at = share.index(max(share))
            share[at : at + 1] = (share[at] + 1) // 2, share[at] // 2
    with mock.patch.object(packing, "SLICE", 4):
        assert np.diff(divide(bounds, cuts, 6 + more)).tolist() == [size for share in shares for size in share]


def sized(rows, limits, block=2000, **options):
    """Return the sizes of a store, and its planner."""
    order = planner([entry(len(rows["bytes"]), block, 100)], **{"window": 1 << 20, **options}).order
    sizes = Sizes(lambda names: np.array([rows[name] for name in names]), order, limits)
    return sizes, Planner(order, sizes.table)


@given(SIZES, st.integers(1, 300), st.sampled_from([0, 1, 8]), st.sampled_from([None, 400]), st.booleans())
def test_no_batch_exceeds_the_bounds(sizes, limit, padding, epoch_size, counted):
    rows, limits = dict(zip(["n", "bytes"], np.array(sizes).T)), (("", 9),) * counted + (("n", limit),)
    sizes, plans = sized(rows, limits, 7, padding=padding, epoch_size=epoch_size)
    batches = batches_of(plans.schedule(Position(0), Batching(1, 1, limits, "even"), 0))
    assert max(map(len, batches)) <= sizes.most_samples()
    assert max(rows["bytes"][batch].sum() for batch in batches) <= sizes.most_bytes()
    assert epoch_size is None or len(batches) <= sizes._most_batches()
    lengths = -(-rows["n"] // (padding or 1)) * (padding or 1)
    found, broken = sizes.oversized()
    assert (found.tolist(), broken) == (np.flatnonzero(lengths > limit).tolist(), {"n": limit} if len(found) else {})
    if padding and lengths.all():
        assert max(len(batch) * rows["bytes"][batch].max() for batch in batches) <= sizes.most_padded_bytes() + 1


COUNT, TOKENS = 100_000, (("n", 400),)
ROWS = {"n": (lengths := np.random.default_rng(0).integers(1, 100, COUNT)), "bytes": 2 * lengths + 8}
KINDS = {
    "shuffled": {},
    "small blocks": {"block": 20},
    "single": {"block": 1},
    "sequential": {"shuffle": False},
    "padded": {"padding": 1},
    "buckets": {"padding": 1, "bucket": "n"},
    "single in buckets": {"block": 1, "padding": 1, "bucket": "n"},
    "weights": {"weights": lengths / 99},
}


def test_the_bounds_are_those_of_the_smallest_samples():
    sizes, _ = sized(ROWS, TOKENS)
    assert (sizes.most_samples(), sizes.most_bytes(), sizes.most_padded_bytes()) == (400, 4000, 4000)


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_a_rank_more_costs_a_few_calls_and_no_work_for_each_sample(options):
    def hashed_and_calls(world):
        with mock.patch.object(permutations, "mix", side_effect=permutations.mix) as mix:
            plans = sized(ROWS, TOKENS, **options)[1]
            calls = calls_of(plans.schedule, Position(0), Batching(world, 1, TOKENS, "even"), 0)
        return sum(call.args[0].size for call in mix.call_args_list), calls

    (few, _), (many, calls) = hashed_and_calls(8), hashed_and_calls(2048)
    assert many <= 4 * few + COUNT
    assert calls < 100 * 2048 + 8 * COUNT // 7  # a batch takes a call whenever it is packed


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_a_leg_more_measures_only_the_batches_around_its_gaps(options):
    def measured(legs):
        earlier = tuple(Segment(Batching(8 + leg % 2, 1, TOKENS, "even"), 3) for leg in range(legs))
        with mock.patch.object(Packer, "reach", autospec=True, side_effect=Packer.reach) as reach:
            plans.schedule(Position(0, earlier), Batching(5, 1, TOKENS, "even"), 0)
        return sum(len(call.args[1]) for call in reach.call_args_list)

    plans = sized(ROWS, TOKENS, **options)[1]
    plans.length(Batching(8, 1, TOKENS, "even"), 0, 0)
    assert COUNT <= measured(16) < measured(1) + (COUNT if "bucket" in options else COUNT // 10) * 1.5


@pytest.mark.parametrize("limit", [1, 400, 40_000])
@pytest.mark.parametrize("options", [{}, {"padding": 1, "bucket": "n"}])
def test_planning_holds_no_more_than_it_says(options, limit):
    count, limits = 300_000 if limit == 1 else 1_000_000, (("n", limit),)
    sizes, plans = sized({name: np.resize(row, count) for name, row in ROWS.items()}, limits, **options)

    def plan():
        sizes.most_samples(), sizes.most_bytes(), sizes.most_padded_bytes()
        plans.schedule(Position(0, (Segment(Batching(8, 1, limits, "even"), 3),)), Batching(5, 1, limits, "even"), 0)

    assert peak_of(plan)[1] < sizes.nbytes + 4e6
    assert sizes.nbytes <= count * (50 if limit == 1 else 45 if options else 26)
