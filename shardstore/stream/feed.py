"""A schedule to the samples of each step: one thread reads ahead, and another cuts large batches."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ..base.sizes import MIB
from ..base.values import Array
from ..columns.gather import running_total
from ..columns.table import Samples, Table, join_samples
from ..distributed.rank import decode_threads
from ..plan.blocks import SLICE
from ..plan.orders.order import Span
from ..plan.schedule import Schedule
from ..read.threads import ReadThreads
from ..store.view import View
from .budget import MemoryBudget
from .stats import Stats

_NARROW_BYTES = 256  # a wider value takes longer to copy than the cache miss that finds it
_PILE_BYTES = 2 * MIB  # each thread holds a copy of one


class StepSamples(NamedTuple):
    """One step's samples. With a `row`, it is that one sample of a shared table; otherwise the table is its own."""

    step: int
    samples: Samples
    row: int | None = None
    sizes: list[int] | None = None  # if the table holds several small steps, from `step` on
    labels: Array | None = None  # a row with each sample's number, and one with which of its copies it is
    epoch: int = 0  # with labels


class _Load(NamedTuple):
    """Consecutive samples of a schedule."""

    length: int
    samples: Samples
    rows: Array | None  # their order, if it is not that of `samples`
    labels: Array | None = None


def feed(
    view: View, schedule: Schedule, steps: range, budget: MemoryBudget, single: bool, stats: Stats, labelled: bool
) -> Iterator[StepSamples]:
    """Yield the samples of some of a schedule's steps, in order. Closing the generator stops its threads."""
    cores = decode_threads()
    cutter = budget.batches_ahead > 0 and cores > 1
    threads = ReadThreads(cores, budget.memory, budget.requests, stats.count_read)
    try:
        direct = budget.steps_per_load == 1
        if schedule.windowed:
            made = [_windows(view, schedule, steps, threads, labelled)]
        else:  # where each step is a load, one can be planned while another is read
            count, lock = min(2, cores, budget.loads_ahead) if direct and not budget.requests else 1, threading.Lock()
            made = [
                _stretches(view, schedule, steps[first::count], budget.steps_per_load, threads, lock, labelled)
                for first in range(min(count, len(steps)))
            ]
        loads = threads.load_ahead(made, budget.loads_ahead, lent=not direct)
        cut = _whole(loads, steps) if direct else _cut(loads, schedule, steps, single, budget.steps_per_cut, threads)
        yield from threads.ahead(cut, budget.batches_ahead) if cutter and not direct else cut
    finally:
        try:
            threads.close()
        except BaseException:  # Ctrl-C, which must not leave threads waiting for ever
            threads.close()
            raise


def _load(view: View, span: Span, threads: ReadThreads) -> _Load:
    if span.rows and len(span.runs.starts) > 64 and view.catalog.has_small_blocks:
        return _load_in_stored_order(view, span, span.rows, threads)
    samples = view.load(*span.runs, threads)
    narrow: list[Array] = []
    if span.riffle:
        narrow = _narrow_columns(samples, span.riffle.height)
        for rows in narrow:
            span.riffle.shuffle_piles(rows, threads)
    return _Load(span.length, samples, span.rows and span.rows(threads.allocate(8 * samples.count), bool(narrow)))


def _load_in_stored_order(view: View, span: Span, order: Callable[[Array, bool], Array], threads: ReadThreads) -> _Load:
    """Neighbours among a window's blocks are then read as one. A small block costs more to find than to read."""
    starts, stops = span.runs
    by_start, bounds = np.argsort(starts, kind="stable"), running_total(stops - starts)
    shifts = -bounds[:-1]
    shifts[by_start] += running_total((stops - starts)[by_start])[:-1]
    starts, stops = starts[by_start], stops[by_start]
    apart = starts[1:] != stops[:-1]
    samples = view.load(starts[np.append(True, apart)], stops[np.append(apart, True)], threads)
    rows = order(threads.allocate(8 * samples.count), False)
    for first in range(0, len(rows), SLICE):
        some = rows[first : first + SLICE]
        some += shifts[bounds.searchsorted(some, "right") - 1]
    return _Load(span.length, samples, rows)


def _narrow_columns(samples: Samples, pile: int) -> list[Array]:
    """Return each column's rows, if moving them all twice within the cache is faster than once outside it.

    It is all columns or none, since one order of rows serves them all.
    """
    columns = list(samples.columns.values()) if isinstance(samples, Table) else []
    if any(column.shape is None or column.width > min(_NARROW_BYTES, _PILE_BYTES // pile) for column in columns):
        return []
    return [column.data.reshape(-1, column.width) for column in columns if column.width]


def _windows(view: View, schedule: Schedule, steps: range, threads: ReadThreads, labelled: bool) -> Iterator[_Load]:
    for span in schedule.spans(steps.start, steps[-1] + 1):
        yield _load(view, span, threads)._replace(labels=span.labels() if labelled else None)


def _stretches(
    view: View,
    schedule: Schedule,
    steps: range,
    together: int,
    threads: ReadThreads,
    lock: AbstractContextManager[bool],
    labelled: bool,
) -> Iterator[_Load]:
    """Where there are no windows, read whole steps: straight into the batch, if one at a time."""
    for first in steps if together == 1 else range(steps.start, steps[-1] + 1, together):
        with lock:  # an order keeps what it last worked out
            spans = list(schedule.spans(first, min(first + together, steps[-1] + 1)))
        starts, stops = map(np.concatenate, zip(*(span.runs for span in spans)))
        labels = np.hstack([span.labels() for span in spans]) if labelled else None
        yield _Load(sum(span.length for span in spans), view.load(starts, stops, threads), None, labels)


def _whole(loads: Iterator[_Load], steps: range) -> Iterator[StepSamples]:
    return map(lambda step, load: StepSamples(step, load.samples, labels=load.labels), steps, loads)


def _cut(
    loads: Iterator[_Load], schedule: Schedule, steps: range, single: bool, together: int, threads: ReadThreads
) -> Iterator[StepSamples]:
    load, used = None, 0
    for step in range(steps.start, steps[-1] + 1, together):
        sizes = list(map(schedule.size, range(step, min(step + together, steps[-1] + 1)))) if not single else [1]
        missing, wanted, parts, labels = sum(sizes), step in steps, [], []
        while missing:
            if load is None or used == load.length:
                load = None  # its memory must be free before the next is read into it
                load, used = next(loads), 0
            count = min(missing, load.length - used)
            part = slice(used, used + count)
            if wanted and load.labels is not None:
                labels.append(load.labels[:, part].copy())
            if wanted and single:
                row = used if load.rows is None else int(load.rows[used])
                yield StepSamples(step, load.samples, row, labels=labels[0] if labels else None)
            elif wanted:
                parts.append(load.samples.take(part if load.rows is None else load.rows[part], threads))
            missing, used = missing - count, used + count
        if parts:
            own = np.hstack(labels) if labels else None
            yield StepSamples(step, _drained(parts, threads), None, sizes if together > 1 else None, own)


def _drained(parts: list[Samples], threads: ReadThreads) -> Samples:
    """Join parts and forget them, so that a suspended generator does not keep its last batch alive."""
    joined = join_samples(parts, threads)
    parts.clear()
    return joined
