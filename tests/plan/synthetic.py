"""Plans for stores that exist only as manifest entries."""

import cProfile
import tracemalloc

import numpy as np

from shardstore.base.selection import selection_of
from shardstore.formats.entry import ShardEntry
from shardstore.formats.index import IndexRef
from shardstore.plan.orders.order import OrderOptions
from shardstore.plan.orders.registry import make_order
from shardstore.plan.planner import Planner


def entry(samples, block, sample_bytes=44, large_blocks=()):
    block = min(block, samples)
    largest = max([sample_bytes, *(size for _, size in large_blocks)])
    return ShardEntry(
        name="shards/0",
        samples=samples,
        bytes=samples * sample_bytes,
        stored=0,
        index=IndexRef(0, 0, 0),
        block=block,
        block_bytes=block * sample_bytes,
        large_blocks=tuple(large_blocks),
        sizes=((largest, samples),),
        layout="",
        nodes=1,
    )


def planner(entries, *, shuffle=True, seed=0, window=2000, selection=None, sizes=None, **options):
    selection = range(sum(each.samples for each in entries)) if selection is None else selection
    order = make_order(entries, selection_of(selection), OrderOptions(shuffle, seed, window, **options))
    return Planner(order, lambda names: np.stack([sizes[name] for name in names]))


def samples_of(schedule, first, last):
    parts = (span.samples() for span in schedule.spans(first, last))
    return np.concatenate([np.empty(0, np.int64), *parts])


def batches_of(schedule):
    """Return the samples of each remaining step, from one sweep, as streaming takes them."""
    samples = iter(samples_of(schedule, schedule.first, schedule.steps).tolist())
    batches = [[next(samples) for _ in range(schedule.size(step))] for step in range(schedule.first, schedule.steps)]
    assert next(samples, None) is None
    return batches


def spans_of(schedule):
    return list(schedule.spans(schedule.first, schedule.steps))


def calls_of(function, *arguments):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return sum(one.callcount for one in profile.getstats())


def peak_of(function, *arguments):
    """Return a call's result, and the most bytes that it held."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
