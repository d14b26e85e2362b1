"""The threads of one pass. They run numpy and codecs, never torch or the user's code.

Ctrl-C can strike the caller's thread between any two calls, and leaves a `threading.Event`, `Semaphore` or `Future`
locked for good. So the threads meet only at `SimpleQueue`s, whose every operation is one step. All are daemons, and
none is an executor's: that refuses work once the main thread has returned, and holds up the exit.
"""

import _thread
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import cycle
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..base.values import Array
from ..base.workspace import Workspace
from ..files import give_up_at
from .buffers import process_pool

T = TypeVar("T")
R = TypeVar("R")

_END = object()
_PYTHON_THREADS = 8  # more would mostly wait for the interpreter lock


class _Flag(threading.Event):
    """An event that is safe to set under Ctrl-C."""

    def __init__(self) -> None:
        self._set = False
        self._wakers: SimpleQueue[None] = SimpleQueue()

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        self._wakers.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        if not self._set:
            with contextlib.suppress(Empty):
                self._wakers.put(self._wakers.get(timeout=timeout))  # for the next that waits
        return self._set


class ReadThreads(Workspace):
    """A workspace with reused memory, threads that share its loops, and threads that work ahead.

    It uses so many `cores`, and keeps so many `requests` to a server under way.
    """

    def __init__(self, cores: int, memory: int, requests: int = 0, count_read: Callable[[int], Any] = id) -> None:
        self._cores, self._helpers, self._buffers = (
            cores,
            max(min(cores, _PYTHON_THREADS), requests) - 1,
            process_pool(),
        )
        self.stop, self._count_read = bytearray(1), count_read
        self._remote, self._closed = requests > 0, _Flag()
        self._loops: SimpleQueue[_Loop | None] = SimpleQueue()
        self._started, self._loaders = 0, 1
        self._threads: list[threading.Thread] = []
        self._stages: list[_Ahead] = []
        self._process = os.getpid()
        self._buffers.set_budget(self._closed, memory)

    @property
    def cores(self) -> int:
        # A loop that has its batches in time is working, and should keep a core.
        return max(1, (self._cores - any(stage.in_time for stage in self._stages[-self._loaders :])) // self._loaders)

    def count_read(self, size: int) -> None:
        self._count_read(size)

    def allocate(self, size: int) -> Array:
        return self._buffers.allocate(size)

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        wanted = min(self._helpers, len(items) - 1)
        loop = _Loop(work, items, wanted, self._closed)
        while self._started < wanted:
            self._started += 1
            self._start("shardstore-decode", self._help)
        for _ in range(wanted):
            self._loops.put(loop)
        return loop.lead()

    def _help(self) -> None:
        while (loop := self._loops.get()) is not None:
            loop.join_in()
            del loop
        self._loops.put(None)

    def load_ahead(self, loads: Sequence[Iterator[T]], depth: int, *, lent: bool) -> Iterator[T]:
        """Take from each of these in turn. They are made on a thread each, and at most `depth` exist in all."""
        self._loaders = len(loads)
        # Where only one load fits the budget, so does no idle buffer beside the one that the caller holds.
        expect = self._buffers.expect if depth == 1 and not lent else id
        stages = [self.ahead(own, depth // len(loads), lent, expect) for own in loads]
        return map(next, cycle(stages))

    def ahead(
        self, items: Iterator[T], depth: int, lent: bool = False, expect: Callable[[bool], Any] = id
    ) -> Iterator[T]:
        """Make items on a thread, so that at most `depth` exist. A `lent` one counts until the next is asked for."""
        stage = _Ahead(items, depth, lent, self._closed, expect)
        self._stages.append(stage)
        self._start("shardstore-prefetch", stage.run)
        return stage

    def _start(self, name: str, target: Callable[[], None]) -> None:
        def run() -> None:
            self._threads.append(thread)
            outcome.put(None)
            give_up_at(self._closed)
            target()

        def launch() -> None:
            try:
                thread.start()
            except RuntimeError as error:  # the system allows no more threads
                outcome.put(error)

        thread = threading.Thread(target=run, name=name, daemon=True)
        outcome: SimpleQueue[RuntimeError | None] = SimpleQueue()
        _thread.start_new_thread(launch, ())  # start() waits for an Event, so it must run where no signal arrives
        if (error := outcome.get()) is not None:
            raise error

    def close(self) -> None:
        """Stop all threads and let the memory go. If this is interrupted, call it again."""
        if os.getpid() != self._process:  # a forked child has none of the threads, and perhaps their locks
            return
        self._closed.set()
        self.stop[0] = 1
        self._loops.put(None)
        for stage in self._stages:
            stage.stop()
        # The garbage collector may run this on one of those very threads, and a server may keep one waiting for long.
        if not self._remote and threading.get_ident() not in {thread.ident for thread in self._threads}:
            for thread in self._threads:
                thread.join()
        self._stages.clear()
        self._buffers.set_budget(self._closed, 0)


class _Loop:
    """One call of `map`. Its thread works through the items, and up to `seats` others that are free join in."""

    def __init__(self, work: Callable[[Any], Any], items: Sequence[Any], seats: int, closed: _Flag) -> None:
        self._work, self._items, self._closed = work, items, closed
        self._results: list[Any] = [None] * len(items)
        self._numbers, self._seats, self._free = iter(range(len(items))), max(0, seats), iter(range(seats))
        self._left: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []

    def _drain(self) -> None:
        try:
            for number in self._numbers:
                if self._closed.is_set():
                    raise CancelledError
                self._results[number] = self._work(self._items[number])
        except BaseException as error:
            self._errors.append(error)
            for _ in self._numbers:  # so that the others stop too
                pass

    def join_in(self) -> None:
        if next(self._free, None) is not None:
            self._drain()
            self._left.put(None)

    def lead(self) -> list[Any]:
        try:
            self._drain()
            for _ in range(self._seats - len(list(self._free))):
                self._left.get()
            if self._errors:
                raise self._errors[0]
            return self._results
        finally:  # the loop may stay queued for a while, and a traceback refers to it: neither must keep buffers alive
            self._work, self._items, self._results, self._errors = id, (), [], []


class _Ahead:
    """Takes a permit before it makes an item. An error travels in the queue, so it arrives in order."""

    def __init__(
        self, items: Iterator[Any], depth: int, lent: bool, closed: _Flag, expect: Callable[[bool], Any]
    ) -> None:
        self._items, self._lent, self._closed = items, lent, closed
        self._expect = expect
        self._permits: SimpleQueue[bool] = SimpleQueue()
        for _ in range(depth):
            self._permits.put(True)
        self._ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._holding = False
        self.in_time = False  # whether the last item was ready when it was asked for

    def run(self) -> None:
        try:
            while self._permits.get() and not self._closed.is_set():
                made = [next(self._items)]  # popped, so that this frame does not keep it alive
                self._expect(False)
                self._ready.put((made.pop(), None))
        except StopIteration:
            pass
        except BaseException as error:
            self._ready.put((None, error))
        self._ready.put((_END, None))
        if self._closed.is_set():
            self.stop()
        del self._items

    def stop(self) -> None:
        """Drop what nobody will take: an error's traceback refers to this queue, and to a half-made load."""
        with contextlib.suppress(Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put((_END, None))
        self._permits.put(False)

    def __iter__(self) -> "_Ahead":
        return self

    def __next__(self) -> Any:
        self.in_time = not self._ready.empty()
        if self._holding:
            self._permits.put(True)
        item, error = self._ready.get()
        if error is not None:
            try:
                raise error
            finally:
                del error  # or the traceback would refer to itself, and keep its buffers until a collection
        if item is _END:
            self._ready.put((_END, None))
            raise StopIteration
        self._holding = self._lent
        if not self._lent:
            self._expect(True)
            self._permits.put(True)
        return item
