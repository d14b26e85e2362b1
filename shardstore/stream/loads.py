"""The first stages of a pass: a schedule to loads, each load to its samples, and those to chunks of whole steps."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from ..base.sizes import MIB
from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.pieces import Pieces
from ..columns.table import Samples, Table, join_samples
from ..plan.blocks import Runs
from ..plan.orders.order import Span
from ..plan.schedule import Schedule
from ..store.view import View
from .budget import MemoryBudget

_NARROW_BYTES = 256  # a wider value takes longer to copy than the cache miss that finds it
_PILE_BYTES = 2 * MIB  # each thread holds a copy of one

Staging = Callable[[int, Workspace], Workspace]  # gives so many bytes that a device copies from


class Load(NamedTuple):
    """Consecutive samples of a schedule."""

    samples: Samples
    rows: Array | None  # their order, if it is not that of `samples`
    labels: Array | None  # a row with each sample's number, and one with which of its copies it is
    space: Workspace  # that they were read into


class Chunk(NamedTuple):
    """The samples of some steps, which are cut together. One without steps only says that a load has ended."""

    steps: range
    sizes: list[int]
    load: Load | None
    is_own: bool = False  # no other chunk has samples in the same memory
    ends_load: bool = False

    def by_step(self) -> Iterator["Chunk"]:
        assert self.load is not None
        for number, bounds in enumerate(pairwise(accumulate(self.sizes, initial=0))):
            yield Chunk(self.steps[number : number + 1], [self.sizes[number]], _part(self.load, *bounds))


def schedule_loads(schedule: Schedule, steps: range, budget: MemoryBudget) -> Iterator[Span]:
    """Yield what to read at once: a window of the shuffle, or where there are none, some whole steps."""
    stop = steps[-1] + 1
    if schedule.windowed:
        yield from schedule.spans(steps.start, stop)
        return
    if budget.steps_per_load == 1:
        bounds: Iterable[tuple[int, int]] = ((step, step + 1) for step in steps)
    else:
        later = range(steps.start + budget.first_steps, stop, budget.steps_per_load)
        bounds = pairwise(chain([steps.start], later, [stop]))
    for first, last in bounds:
        yield _joined(list(schedule.spans(first, last)))


def _joined(spans: list[Span]) -> Span:
    if not spans[1:]:
        return spans[0]
    runs = Runs(*map(np.concatenate, zip(*(span.runs for span in spans))))
    return Span(runs, sum(span.length for span in spans), copies=lambda: np.hstack([one.labels()[1] for one in spans]))


def read_load(view: View, span: Span, space: Workspace, labelled: bool, for_device: bool) -> Load:
    """Read a span. Small rows that stay on the CPU get the first of the shuffle's two passes here, in the cache."""
    samples, rows = view.load(*span.runs, space), None
    narrow = _narrow_columns(samples, span.riffle.height) if span.riffle and not for_device else []
    for column in narrow:
        span.riffle.shuffle_piles(column, space)  # type: ignore[union-attr]
    if span.rows:
        rows = span.rows(space.allocate(8 * max(samples.count, span.length)), bool(narrow))
    return Load(samples, rows, span.labels() if labelled else None, space)


def _narrow_columns(samples: Samples, pile: int) -> list[Array]:
    """Return each column's rows, if moving them all twice within the cache is faster than once outside it.

    It is all columns or none, since one order of rows serves them all.
    """
    columns = list(samples.columns.values()) if isinstance(samples, Table) else []
    if any(isinstance(column, Pieces) for column in columns):
        return []
    if any(column.shape is None or column.width > min(_NARROW_BYTES, _PILE_BYTES // pile) for column in columns):
        return []
    return [column.data.reshape(-1, column.width) for column in columns if column.width]


def in_chunks(
    loads: Iterator[Load], schedule: Schedule, steps: range, budget: MemoryBudget, staging: Staging | None
) -> Iterator[Chunk]:
    """Yield the chunks of these steps. A step that several loads share is copied out of them, and is its own."""
    every = steps if budget.steps_per_load == 1 else range(steps.start, steps[-1] + 1)
    most = budget.steps_per_cut if steps.step == 1 else 1
    load, done, used, length, ends = None, 0, 0, 0, None
    shared: list[Load] = []  # the parts of a step so far
    missing = 0
    while done < len(every):
        if load is None:
            load, used = next(loads), 0
            length = load.samples.count if load.rows is None else len(load.rows)
            ends = _ends(load) if most > 1 and not budget.is_uniform else None
        step = every[done]
        sizes = schedule.sizes(range(step, min(step + most, steps[-1] + 1)))
        if missing or sizes[0] > length - used:
            missing, count = missing or sizes[0], min(missing or sizes[0], length - used)
            shared += [_taken(_part(load, used, used + count))] if step in steps else []
            taken, missing = 0 if missing > count else 1, missing - count
            ready = [
                Chunk(range(step, step + 1), sizes[:1], _drained(shared, staging), True) if taken and shared else _EMPTY
            ]
        else:
            room = length - used
            if ends is not None:
                room = max(sizes[0], ends.searchsorted(ends[used] + budget.cut_bytes, "right").item() - 1 - used)
            taken = bisect_right(totals := list(accumulate(sizes)), room)
            count = totals[taken - 1]
            is_all = count == length and load.rows is None and taken == 1
            own = range(step, step + taken), sizes[:taken], load if is_all else _part(load, used, used + count), is_all
            ready = [Chunk(*own) if step in steps else _EMPTY]
            del own
        done, used = done + taken, used + count
        if used == length:
            load, ends, ready = None, None, [ready.pop()._replace(ends_load=True)]
        if ready[0] is not _EMPTY:
            yield ready.pop()  # popped, so that this frame does not keep a load alive while the next is read


_EMPTY = Chunk(range(0), [], None)


def _ends(load: Load) -> Array:
    """Return the bytes before each sample, and after the last."""
    sizes = load.samples.sizes()
    return np.concatenate([[0], sizes if load.rows is None else sizes[load.rows]]).cumsum()


def _part(load: Load, start: int, stop: int) -> Load:
    samples, rows, labels, space = load
    labels = None if labels is None else labels[:, start:stop]
    if rows is None:
        return Load(samples.part(start, stop), None, labels, space)
    return Load(samples, rows[start:stop], labels, space)


def _taken(load: Load) -> Load:
    samples, rows, labels, space = load
    samples = samples.take(slice(0, samples.count) if rows is None else rows, space.scratch)
    return Load(samples, None, None if labels is None else labels.copy(), space.scratch)


def _drained(parts: list[Load], staging: Staging | None) -> Load:
    """Join parts, and forget them."""
    tables, _, labels, (space, *_) = zip(*parts)
    parts.clear()
    if staging:
        space = staging(sum(table.sizes().sum().item() for table in tables), space)
    return Load(join_samples(tables, space), None, None if labels[0] is None else np.hstack(labels), space)
