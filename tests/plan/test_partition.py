"""Who gets which sample, for any store, ranks, batches and tail."""

from collections import Counter
from itertools import chain

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardstore.plan.position import Batching, Position
from tests.plan.synthetic import batches_of, entry, planner

TAILS = ["even", "exact", "drop"]


@st.composite
def planners(draw):
    shards = draw(st.lists(st.tuples(st.integers(1, 90), st.sampled_from([1, 1, 2, 7, 40])), max_size=4))
    entries = [entry(*shard, large_blocks=[(0, 9000)] * draw(st.booleans())) for shard in shards]
    total, rng = sum(each.samples for each in entries), np.random.default_rng(draw(st.integers(0, 99)))
    selection = draw(
        st.sampled_from(
            [
                range(total),
                range(total // 3, total - total // 5),
                np.flatnonzero(rng.random(total) < 0.3),
                np.sort(rng.integers(0, max(1, total), total)),
            ]
        )
    )
    sizes = {name: rng.lognormal(1, 1.2, len(selection)).astype(np.int64) for name in "ab"}
    options = {"shuffle": st.booleans(), "seed": st.integers(0, 9), "window": st.sampled_from([1, 700, 10**6])}
    return planner(entries, selection=selection, sizes=sizes, **draw(st.fixed_dictionaries(options)))


counted = st.builds(Batching, st.integers(1, 9), st.integers(1, 17), st.just(()), st.sampled_from(TAILS))
limits = st.dictionaries(st.sampled_from("ab"), st.integers(1, 80), min_size=1).map(lambda d: tuple(sorted(d.items())))
limited = st.builds(Batching, st.integers(1, 6), st.just(1), limits, st.sampled_from(TAILS[:2]))


def shares_of(plan, position, batching):
    return [batches_of(plan.schedule(position, batching, rank)) for rank in range(batching.world)]


def check_coverage(shares, wanted, batching):
    """Check that the ranks get these samples, but for what the tail allows."""
    seen, steps = Counter(chain.from_iterable(chain(*shares))), [len(share) for share in shares]
    assert max(steps) - min(steps) <= (batching.tail == "exact")
    assert all(chain(*shares))
    if batching.tail == "drop":
        assert set(seen) <= wanted
        assert seen.total() == len(seen) == len(wanted) - len(wanted) % (batching.world * batching.size)
    else:
        assert set(seen) == wanted
        spare = max(0, steps[0] * batching.world - len(wanted))
        assert seen.total() - len(wanted) == spare * (batching.tail == "even") < batching.world
        assert min(steps) == max(steps) or spare


def check_limits(plan, shares, batching):
    for name, limit in batching.limits:
        sizes = plan.measure((name,))[0]
        assert all(len(batch) == 1 or sizes[batch].sum() <= limit for batch in chain(*shares))


@settings(max_examples=300)
@given(planners(), counted, st.integers(0, 3))
def test_counted_batches_follow_the_table_of_tails(plan, batching, epoch):
    shares, (world, size, _, tail) = shares_of(plan, Position(epoch), batching), batching
    check_coverage(shares, set(range(plan.order.length)), batching)
    assert [plan.length(batching, rank, 0) for rank in range(world)] == [len(share) for share in shares]
    assert len(shares[0]) == (
        plan.order.length // (world * size) if tail == "drop" else -(-plan.order.length // (world * size))
    )
    late = [len(batch) for share in shares for batch in share[max(0, len(shares[0]) - 2) :]]
    assert all(len(batch) == size for share in shares for batch in share[: None if tail == "drop" else -2])
    assert max(late, default=0) - min(late, default=0) <= 1
    assert max(late, default=0) <= size


@settings(max_examples=120)
@given(planners(), limited)
def test_limits_hold_in_the_same_number_of_steps_in_every_epoch(plan, batching):
    for epoch in range(2):
        shares = shares_of(plan, Position(epoch), batching)
        check_coverage(shares, set(range(plan.order.length)), batching)
        check_limits(plan, shares, batching)
        assert [plan.length(batching, rank, 0) for rank in range(batching.world)] == [len(share) for share in shares]


@settings(max_examples=100)
@given(planners(), st.lists(st.tuples(counted | limited, st.floats(0, 0.7)), min_size=2, max_size=4))
def test_each_leg_deals_out_just_what_the_earlier_ones_left(plan, legs):
    position, left = Position(1), set(range(plan.order.length))
    for batching, part in legs:
        shares = shares_of(plan, position, batching)
        check_coverage(shares, left, batching)
        check_limits(plan, shares, batching)
        taken, schedule = int(part * len(shares[0])), plan.schedule(position, batching, 0)
        position = schedule.position(schedule.first + taken)
        assert shares_of(plan, position, batching) == [share[taken:] for share in shares]
        if position.ended:
            break
        left -= {sample for share in shares for batch in share[:taken] for sample in batch}


def test_a_lucky_trial_does_not_make_epochs_alike():
    for seed in range(8):
        sizes = {"a": np.random.default_rng(seed).lognormal(3, 1, 101).astype(np.int64)}
        plan, batching = planner([entry(101, 3)], seed=seed, sizes=sizes), Batching(2, 1, (("a", 200),), "even")
        assert len({str(shares_of(plan, Position(epoch), batching)) for epoch in range(10)}) == 10
