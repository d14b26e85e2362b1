"""One pass's line of stages, as far as the user's functions: schedule, read, cut and build."""

import contextlib
from collections.abc import Generator, Iterator
from itertools import accumulate, islice, pairwise, repeat
from typing import Any, NamedTuple

from ..base.values import Array
from ..columns.assemble import Unfit
from ..distributed.rank import decode_threads
from ..plan.orders.order import Span
from ..plan.schedule import Schedule
from ..read.buffers import process_pool
from ..read.threads import ReadThreads
from ..store.view import View
from .batch.batcher import Batcher, Unplanned
from .budget import MemoryBudget
from .device.feed import DeviceFeed
from .device.gathers import DeviceCut
from .functions import Step
from .loads import Chunk, Load, in_chunks, read_load, schedule_loads
from .stats import Stats


class _Built(NamedTuple):
    """The values of some steps, which are built when they are asked for."""

    steps: int
    values: Iterator[Any]
    on_device: DeviceCut | None = None


class Line(NamedTuple):
    """With a `feed`, loads are read into its buffers and cut on its device."""

    view: View
    batcher: Batcher
    budget: MemoryBudget
    as_steps: bool  # each value comes in a `Step`
    labelled: bool  # and that has labels
    feed: DeviceFeed | None

    def values(self, schedule: Schedule, steps: range, stats: Stats) -> Generator[Any, None, None]:
        """Yield the value of each of these steps. None is kept afterwards. Closing this stops its threads."""
        budget, feed, cores = self.budget, self.feed, decode_threads()
        threads = ReadThreads(cores, budget.memory, budget.requests, stats.count_read)
        process_pool().keep_for(budget, budget.memory)
        before = sum(segment.steps for segment in schedule.origin.segments)
        is_lent = self.batcher.form == "list" and budget.steps_per_load == 1  # the functions get the load itself

        def read(numbered: tuple[int, Span]) -> Load:
            with feed.arena(numbered[0], threads) if feed else contextlib.nullcontext(threads) as space:
                return read_load(self.view, numbered[1], space, self.labelled, feed is not None)

        def cut(chunk: Chunk, may_learn: bool = False) -> tuple[list[_Built] | Chunk, bool]:
            try:
                return self._cut(chunk, before, may_learn), chunk.ends_load
            except Unplanned:
                return chunk, chunk.ends_load

        try:
            spans = enumerate(schedule_loads(schedule, steps, budget))
            loads = threads.read_ahead(read, spans, budget.loads_ahead, budget.steps_per_load == 1 and not feed)
            chunks = in_chunks(loads, schedule, steps, budget, feed.staging if feed else None)
            cuts = threads.ahead(cut, chunks, budget.cuts_ahead)
            while True:
                if feed:
                    feed.catch_up(is_idle=not cuts.is_ready())
                parts, ends_load = next(cuts, (None, False))
                if parts is None:
                    return
                parts = self._cut(parts, before, True) if isinstance(parts, Chunk) else parts
                if feed:
                    parts = [_Built(count, feed.cut(plan, values)) for count, values, plan in parts]
                if ends_load and not is_lent:
                    feed.end_load(loads.release) if feed else loads.release()
                last: list[Any] = []
                while parts:
                    yield from last
                    count, values, _ = parts.pop(0)
                    yield from islice(values, count - 1)
                    last = [next(values)]
                    del values
                cuts.release()  # before its last batch, and with no reference left to any
                if last:
                    yield last.pop()
                if ends_load and is_lent:
                    loads.release()
        finally:
            try:
                threads.close()
            except BaseException:  # Ctrl-C, which must not leave threads waiting for ever
                threads.close()
                raise

    def _cut(self, chunk: Chunk, before: int, may_learn: bool) -> list[_Built]:
        """Cut a chunk's steps together, or else one by one: they may differ, and an error must wait for its step."""
        if not chunk.sizes:
            return []
        if chunk.sizes[1:]:
            with contextlib.suppress(Unfit):
                return [self._built(chunk, before, may_learn)]
        parts = []
        for step in chunk.by_step() if chunk.sizes[1:] else [chunk]:
            try:
                parts.append(self._built(step, before, may_learn))
            except Unfit as error:
                return [*parts, _Built(1, map(_raise, [type(error)(*error.args)], [error.__cause__]))]
        return parts

    def _built(self, chunk: Chunk, before: int, may_learn: bool) -> _Built:
        assert chunk.load is not None
        (samples, rows, labels, space), sizes, feed = chunk.load, chunk.sizes, self.feed
        is_own = chunk.is_own and space is space.scratch  # a device's buffers are needed back
        cut, values = self.batcher.plan(
            samples, rows, sizes, space.scratch, is_own=is_own, for_device=feed is not None, may_learn=may_learn
        )
        cut.run()
        if self.as_steps:
            numbers = range(before + chunk.steps.start, before + chunk.steps.stop)
            values = map(Step, numbers, repeat(None) if labels is None else _divided(labels, sizes), values)
        return _Built(len(sizes), values, feed.plan(cut, space) if feed else None)


def _divided(labels: Array, sizes: list[int]) -> list[Array]:
    return [labels[:, start:stop].copy() for start, stop in pairwise(accumulate(sizes, initial=0))]


def _raise(error: Exception, cause: BaseException | None) -> None:
    raise error from cause
