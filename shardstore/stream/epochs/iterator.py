"""What `iter(data)` returns."""

import atexit
import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from ...distributed.agreement import Agreement
from ...plan.schedule import Schedule
from ..accelerate import accelerate_state
from ..pipeline import Pipeline
from ..stats import Stats
from .cursor import Cursor, Pass


class Work(NamedTuple):
    """What one iterator is to hand out, and whom it tells."""

    cursor: Cursor
    own: Pass
    schedule: Schedule
    steps: range
    pipeline: Pipeline
    stats: Stats
    agreement: Agreement | None
    on_last: Callable[[], None] | None


class BatchIterator:
    """One pass over a dataset. It takes its ranks, epoch and position at the first `next`.

    After an error in a batch it goes on with the next. After an interrupt, or any other error, it tries the same again.
    """

    is_exiting = False

    def __init__(self, begin: Callable[[], Work]) -> None:
        self._begin: Callable[[], Work] | None = begin
        self._work: Work | None = None
        self._batches: Any = None
        self._held = contextlib.ExitStack()
        self._done = self._length = 0  # steps, with those that failed
        self._pause = 0  # the next value of `_done` at which there is more to do than to take a batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        asked, done = time.perf_counter(), self._done
        if done >= self._pause:
            self._prepare()
        work: Any = self._work
        own, stats = work.own, work.stats
        try:
            batch = next(self._batches)
            if work.cursor.current is not own:
                work.cursor.switch_to(own)
            if done + 1 == self._length:
                self._end_early(work)
            stats.waited += time.perf_counter() - asked
        except BaseException as error:
            self._release(work)
            self._done += isinstance(error, Exception)
            if isinstance(error, StopIteration):
                raise RuntimeError(f"the stream ended after {done} of this pass's {self._length} batches") from error
            raise
        # No call follows, so Ctrl-C cannot strike between counting a batch and handing it out.
        own.taken = self._done = done + 1
        stats.batches += 1
        return batch

    def _prepare(self) -> None:
        if self._begin is not None:
            self._work = self._begin()
            self._begin, self._length = None, len(self._work.steps)
        if (work := self._work) is None:
            raise StopIteration
        pause = work.agreement.check(self._done, self._length) if work.agreement else self._length
        if self._done == self._length:
            # A rank with one step less reports the epoch's end only now, when the others have taken their last.
            work.own.schedule, work.own.reached = None, work.schedule.end
            work.cursor.switch_to(work.own)
            work.cursor.finish(work.own)
            self.close()
            raise StopIteration
        if self._batches is None:
            steps = work.steps[self._done :]
            work.own.schedule = work.schedule
            work.stats.follow(work.schedule, steps)
            batches = work.pipeline.batches(work.schedule, steps, work.stats)
            self._held.callback(batches.close)
            self._for_accelerate = self._held.enter_context(accelerate_state())
            self._batches = batches
        self._pause = pause

    def _end_early(self, work: Work) -> None:
        """Do before the last batch what cannot wait: a caller that knows the length never comes back."""
        self._batches.close()
        self._for_accelerate.is_last = True
        if work.on_last is not None:
            work.on_last()
        if self._length > 1:  # an only batch may be a look
            work.cursor.finish(work.own)

    def _release(self, work: Work) -> None:
        self._batches, self._pause = None, 0
        with self._held:
            work.cursor.close(work.own)
            work.stats.settle()

    def close(self) -> None:
        """End the pass, and its threads and workers."""
        work, self._work, self._begin, self._pause = self._work, None, None, 0
        if work is not None:
            self._release(work)

    def __del__(self) -> None:
        if not self.is_exiting:
            self.close()


# The pipeline ends its passes at the exit, just after this. The collector must not meanwhile end one on another thread.
atexit.register(setattr, BatchIterator, "is_exiting", True)
