"""The paths that only large stores take."""

import numpy as np
import pytest

from shardstore.plan.position import Batching, Position, Segment
from shardstore.plan.spread import spread_at
from tests.plan.synthetic import batches_of, entry, planner, samples_of, spans_of


def held(span):
    return int((span.runs.stops - span.runs.starts).sum())


@pytest.mark.parametrize("block", [1, 3])
@pytest.mark.parametrize("blocks", [65_535, 65_536, 131_072, 200_001])
def test_more_blocks_than_are_held_at_once_are_each_visited_once(blocks, block):
    plan, batching = planner([entry(blocks * block, block)], window=10**6), Batching(3, 1000, (), "exact")
    schedules = [plan.schedule(Position(0), batching, rank) for rank in range(3)]
    shares = [samples_of(schedule, 0, schedule.steps) for schedule in schedules]
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(plan.order.length))
    late = plan.schedule(Position(0, (Segment(batching, 19),)), batching, 2)
    assert np.array_equal(samples_of(late, late.first, late.steps), shares[2][19_000:])


def test_a_sparse_subset_of_many_blocks_is_covered():
    selection = np.sort(np.random.default_rng(0).choice(600_000, 500, replace=False))
    plan, batching = planner([entry(600_000, 4)], selection=selection), Batching(4, 10, (), "exact")
    schedules = [plan.schedule(Position(0), batching, rank) for rank in range(4)]
    assert sorted(np.concatenate([samples_of(s, 0, s.steps) for s in schedules])) == list(range(500))


def test_giant_blocks_overfill_a_window_by_one_block_at_most():
    giants = [(number, 300_000) for number in range(0, 1000, 97)]
    plan = planner([entry(10_000, 10, large_blocks=giants)], window=20_000)
    spans = spans_of(plan.schedule(Position(0), Batching(1, 50, (), "even"), 0))
    assert sum(span.length for span in spans) == 10_000
    for span in spans:
        weights = plan.order.blocks.at(span.runs.starts // 10)[1]
        assert weights[:-1].sum() <= 20_000
    assert np.median([span.length for span in spans]) > 250  # the giants do not shrink the other windows


def test_a_rank_reads_no_more_than_the_two_blocks_that_it_shares():
    plan, batching = planner([entry(100_003, 100)] * 3, window=200_000), Batching(7, 64, (), "even")
    for rank in range(7):
        spans = spans_of(plan.schedule(Position(2), batching, rank))
        assert len(spans) > 10
        assert sum(map(held, spans)) - sum(span.length for span in spans) < 200


@pytest.mark.parametrize("world", [2, 16, 61])
def test_with_limits_a_rank_keeps_to_its_own_blocks_and_batches_are_full(world):
    sizes = np.random.default_rng(0).lognormal(3.4, 0.9, 60_000).clip(2, 5000).astype(np.int64)
    plan = planner([entry(20_000, 20)] * 3, window=10**6, sizes={"nodes": sizes})
    batching = Batching(world, 1, (("nodes", 2000),), "even")
    assert sizes.sum() / (plan.length(batching, 0, 0) * world * 2000) > 0.85
    for epoch in range(4):
        spans = spans_of(plan.schedule(Position(epoch), batching, world // 2))
        assert sum(map(held, spans)) - sum(span.length for span in spans) < 40


def test_any_rank_of_a_billion_rows_resumes_from_one_window():
    plan, batching = planner([entry(3_000_000, 5957)] * 334, window=4 << 20), Batching(1024, 4096, (), "even")
    steps = plan.length(batching, 0, 0)
    late = plan.schedule(Position(0, (Segment(batching, steps - 2),)), batching, 1023)
    assert sum(map(held, spans_of(late))) < 80_000
    other = Batching(1000, 512, (), "exact")
    moved = [plan.schedule(late.position(steps - 1), other, rank) for rank in (0, 999)]
    samples = [sample for schedule in moved for batch in batches_of(schedule) for sample in batch]
    assert len(set(samples)) == len(samples) > 4000


@pytest.mark.parametrize("count", [1, 2, 3, 5, 64, 1000, 4097])
def test_the_spread_order_is_a_permutation(count):
    assert sorted(spread_at(np.arange(count), count, 12345).tolist()) == list(range(count))


def test_every_stretch_of_the_spread_order_is_even_and_every_place_is_fair():
    order = spread_at(np.arange(30_011), 30_011, 2**63 + 12_345)
    counts = [np.bincount(order[start : start + 200] * 10 // 30_011) for start in range(0, 29_000, 313)]
    assert np.std(counts) < 1.5  # independent draws give 4.2
    keys = np.random.default_rng(0).integers(0, 2**63, 1400).tolist()
    orders = np.array([spread_at(np.arange(7), 7, key) for key in keys])
    assert all(150 < count < 250 for place in orders.T for count in np.bincount(place))
