"""What every order owes: the epoch's samples, equal steps, and exact resuming on any ranks."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardstore.base.selection import Run
from shardstore.plan.orders.order import Part
from shardstore.plan.position import Batching, Position
from tests.plan.synthetic import calls_of, entry, peak_of, planner, spans_of

KINDS = ["sequential", "shuffle", "weights", "epoch_size", "mix"]


def labels_of(schedule, last=None):
    """Return each step's pairs of a sample and its copy, as one sweep gives them."""
    steps = range(schedule.first, schedule.steps if last is None else min(last, schedule.steps))
    spans = schedule.spans(steps.start, steps.stop) if steps else ()
    pairs = iter([tuple(pair) for span in spans for pair in span.labels().T.tolist()])
    batches = [[next(pairs) for _ in range(schedule.size(step))] for step in steps]
    assert next(pairs, None) is None
    return batches


def make(kind, counts, block, sample_bytes, seed, size, **options):
    rng, entries = np.random.default_rng(seed), [entry(count, block, sample_bytes) for count in counts]
    total = sum(counts)
    if kind == "weights":
        options["weights"] = np.append(rng.choice([0, 0.01, 0.1, 1], total - 1), 1)
    if kind == "mix":
        options["mix"] = tuple(Part([one], Run(0, one.samples), rng.random() + 0.1) for one in entries)
    if kind in KINDS[2:]:
        options["epoch_size"] = size
    sizes = {"n": rng.integers(1, 30, total), "": np.ones(total, np.int64)}
    return planner(entries, shuffle=kind != "sequential", seed=seed, window=40 * sample_bytes, sizes=sizes, **options)


STORES = {
    "kind": st.sampled_from(KINDS),
    "counts": st.lists(st.integers(1, 120), min_size=1, max_size=3),
    "block": st.sampled_from([1, 3, 16]),
    "sample_bytes": st.sampled_from([100, 1_000_000]),  # tiny stores are permuted whole
    "seed": st.integers(0, 99),
    "size": st.integers(1, 400),
}
LEGS = st.lists(st.tuples(st.integers(1, 8), st.integers(0, 6)), min_size=1, max_size=3)


@settings(max_examples=400)
@given(
    store=st.fixed_dictionaries(STORES),
    legs=LEGS,
    cut=st.sampled_from(["size", "global", "limit"]),
    size=st.integers(1, 20),
    bucket=st.booleans(),
)
def test_any_legs_give_each_copy_of_the_epoch_once(store, legs, cut, size, bucket):
    options = {"global_size": size} if cut == "global" else {"padding": 1, "bucket": "n"} if bucket else {}
    plans, limits = make(**store, **options), (("n", 10 * size),) * (cut == "limit")
    whole = [
        pair for batch in labels_of(plans.schedule(Position(1), Batching(1, size, (), "exact"), 0)) for pair in batch
    ]
    assert len(set(whole)) == len(whole) == plans.order.length
    position, seen = Position(1), []
    for number, (world, steps) in enumerate([*legs, (2, 10**6)]):
        batching = Batching(world, 1 if limits else size, limits, "exact")
        schedules = [plans.schedule(position, batching, rank) for rank in range(world)]
        assert number or [one.steps for one in schedules] == [plans.length(batching, rank, 1) for rank in range(world)]
        assert len({plans.schedule(position, batching._replace(tail="even"), rank).steps for rank in range(world)}) == 1
        last = schedules[0].first + steps
        for schedule in schedules:
            batches = labels_of(schedule, last)
            seen += [pair for batch in batches for pair in batch]
            for batch in batches if limits else ():
                sizes = plans.measure(("n",))[0][[sample for sample, _ in batch]]
                assert len(batch) == 1 or (len(batch) * sizes.max() if bucket else sizes.sum()) <= 10 * size
            if len(batches) > 1:  # on the same ranks, the same batches follow
                resumed = plans.schedule(schedule.position(schedule.first + 1), batching, schedule.rank)
                assert labels_of(resumed, last) == batches[1:]
        position = schedules[0].position(last)
    assert Counter(seen) == Counter(whole)


@settings(max_examples=300)
@given(
    store=st.fixed_dictionaries(STORES),
    legs=LEGS,
    size=st.integers(1, 40),
    tail=st.sampled_from(["even", "exact", "drop"]),
)
def test_global_batches_are_those_of_one_process(store, legs, size, tail):
    plans = make(**store, global_size=size)
    alone = labels_of(plans.schedule(Position(0), Batching(1, size, (), tail), 0))
    assert list(map(len, alone[: -2 if tail != "drop" else None])) == [size] * len(
        alone[: -2 if tail != "drop" else None]
    )
    position, done = Position(0), 0
    for world, steps in [*legs, (5, 10**6)]:
        schedules = [plans.schedule(position, Batching(world, size, (), tail), rank) for rank in range(world)]
        last = schedules[0].first + steps
        shares = [labels_of(schedule, last) for schedule in schedules]
        for step in range(len(shares[0])):
            parts, wanted = [share[step] for share in shares if step < len(share)], alone[done + step]
            assert [pair for part in parts[: len(wanted)] for pair in part] == wanted
            assert len(parts) == (min(world, len(wanted)) if tail == "exact" else world)
            assert max(map(len, parts)) - min(map(len, parts)) <= 1
        position, done = schedules[0].position(last), done + len(shares[0])
    assert done == len(alone)


def epoch_of(plans, epoch, world=1, size=500):
    schedules = [plans.schedule(Position(epoch), Batching(world, size, (), "exact"), rank) for rank in range(world)]
    spans = [list(schedule.spans(0, schedule.steps)) for schedule in schedules]
    read = sum(int((span.runs.stops - span.runs.starts).sum()) for own in spans for span in own)
    return [np.concatenate([span.samples() for span in own]) for own in spans], read


def big(count=100_000, **options):
    return planner([entry(count, 174, 1500)], window=64 << 20, **options)


@pytest.mark.parametrize(("is_sorted", "early"), [(True, 0.95), (False, 0.6)])
def test_rare_rows_fill_half_of_every_batch(is_sorted, early):
    rare = np.arange(100_000) < 1000
    rare = rare if is_sorted else np.random.default_rng(0).permutation(rare)
    plans = big(weights=np.where(rare, 1, 1 / 99), epoch_size=198_000)
    for epoch in range(3):
        shares, read = epoch_of(plans, epoch, 2)
        assert np.array_equal(np.bincount(np.concatenate(shares)), np.where(rare, 99, 1))
        assert all(0.35 < batch.mean() < 0.65 for share in shares for batch in rare[share].reshape(-1, 500))
        assert read <= 100_000 + 198_000
        first = np.unique([share[:9900] for share in shares])
        assert rare[first].sum() >= early * 1000


@pytest.mark.parametrize("block", [1, 50])
def test_counts_are_rounded_anew_without_bias_or_pattern(block):
    weights = np.tile([0.25, 0.25, 0, 1], 100)
    plans = planner([entry(400, block)], weights=weights, epoch_size=300)
    counts = np.array([np.bincount(epoch_of(plans, epoch)[0][0], minlength=400) for epoch in range(200)])
    assert (np.abs(counts - 2 * weights) < 1).all()
    assert np.abs(counts.mean(axis=0) - 2 * weights).max() < 0.15
    assert np.abs(counts[:, ::4].mean(axis=1) - 0.5).max() < 0.25


@pytest.mark.parametrize("options", [{}, {"global_size": 512}])
@pytest.mark.parametrize("small", [700, 7000])
def test_a_mix_is_exact_and_uses_each_store_evenly(options, small):
    entries = [entry(100_000, 174, 1500), entry(small, 174, 1500)]
    mix = tuple(Part([one], Run(0, one.samples), weight) for one, weight in zip(entries, (0.7, 0.3)))
    plans, counts = planner(entries, window=64 << 20, mix=mix, epoch_size=51_200, **options), 0
    for epoch in range(4):
        shares, read = epoch_of(plans, epoch, 2, options.get("global_size", 256))
        assert (np.concatenate(shares) < 100_000).sum() == 35_840
        assert all(0.55 < batch.mean() < 0.85 for share in shares for batch in (share < 100_000).reshape(-1, 256))
        assert read < 1.1 * 51_200
        counts += np.bincount(np.concatenate(shares), minlength=100_000 + small)
        assert max(np.ptp(counts[:100_000]), np.ptp(counts[100_000:])) <= 1


@pytest.mark.parametrize("size", [8, 13, 100, 512, 5000])
def test_global_batches_read_little_more_and_mix_as_well(size):
    plans = big(100_003, global_size=size)
    assert all(epoch_of(plans, 0, world, size)[1] <= 1.25 * 100_003 for world in (2, 3, 7, 8))

    def distance(plans):
        labels = epoch_of(plans, 0, 1, size)[0][0][: 100_000 // size * size].reshape(-1, size) * 10 // 100_003
        return np.abs((labels[:, :, None] == np.arange(10)).mean(axis=1) - 0.1).sum(axis=1).mean()

    assert distance(plans) < 1.05 * distance(big(100_003))


@pytest.mark.parametrize("block", [1, 6000])
@pytest.mark.parametrize("options", [{"global_size": 1024}, {"epoch_size": 10**10}])
def test_a_billion_samples_start_at_once(block, options):
    plans = planner([entry(10**6, block)] * 1000, window=1 << 20, **options)
    schedule = plans.schedule(Position(3), Batching(8, 1024, (), "even"), 5)
    assert 0 < next(schedule.spans(0, schedule.steps)).length < 10**5


@settings(max_examples=200)
@given(
    store=st.fixed_dictionaries(STORES),
    cuts=st.lists(st.floats(0, 1), max_size=40),
    bucket=st.sampled_from([None, 1, 7, (("n", 60),)]),
)
def test_the_whole_line_is_its_spans(store, cuts, bucket):
    plans = make(**store, **({"padding": 1, "bucket": "n"} if bucket else {}))
    size, limits = (1, bucket) if isinstance(bucket, tuple) else (bucket or 1, ())
    drawn, length = plans._order(Batching(1, size, limits, "even")).draw(1, 5), plans.order.length
    drawn.separate(sorted(int(cut * length) for cut in cuts))
    assert np.array_equal(drawn.line(), np.concatenate([span.samples() for span in drawn.spans([(0, length)])]))


LISTED = {
    "weights": {"weights": np.arange(400_000) % 7 / 6},
    "weights of a longer epoch": {"weights": np.arange(400_000) % 7 / 6, "epoch_size": 1_000_000},
    "global": {"global_size": 1000},
    "global weights": {"weights": np.arange(400_000) % 7 / 6, "global_size": 999},
}


@pytest.mark.parametrize("options", LISTED.values(), ids=LISTED)
def test_a_span_works_out_its_rows_only_when_asked_and_in_its_room(options):
    def made(block):
        plans = planner([entry(400_000, block)], window=16 << 20, **options)
        schedule = plans.schedule(Position(0), Batching(1, options.get("global_size", 1000), (), "even"), 0)
        return schedule.spans(0, schedule.steps)

    span, nbytes = peak_of(next, made(5000))
    assert span.length > max(100_000, nbytes / 2)
    room = np.empty(8 * span.length, np.uint8)
    assert np.shares_memory(rows := span.rows(room, False), room)
    with ThreadPoolExecutor(4) as threads:
        others = threads.map(span.rows, [None, room[:800].copy()] * 2, [False] * 4)
    assert all(np.array_equal(other, rows) for other in others)
    assert calls_of(next(made(50)).rows, None, False) < 1.5 * calls_of(span.rows, None, False)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"global_size": 64}])
def test_the_bound_on_a_window_of_many_stores_holds_and_is_close(seed, options):
    rng, entries = np.random.default_rng(seed), [entry(2000, 2000, 128)] * 300
    mix = tuple(Part([one], Run(0, 2000), weight) for one, weight in zip(entries, rng.random(300) ** (3 * seed)))
    plans = planner(entries, window=4 << 20, mix=mix, epoch_size=10**5, **options)
    schedule = plans.schedule(Position(seed), Batching(1, 64, (), "even"), 0)
    read = np.array([np.bincount(span.samples() // 2000, minlength=300) for span in spans_of(schedule)])
    most = [count for _, count in plans.order._drawn(int(read.sum(axis=1).max()))]
    assert (read[:, np.array(plans.order.weights) > 0] <= most).all()
    assert read.sum(axis=1).max() <= plans.order.largest_window(4 << 20)[1] < 1.25 * read.sum(axis=1).max()
