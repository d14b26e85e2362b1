"""The threads of one pass. They run numpy and codecs, never CUDA or the user's code.

Ctrl-C can strike the caller's thread between any two calls, and leaves a `threading.Event`, `Semaphore` or `Future`
locked for good. So the threads meet only at `SimpleQueue`s, whose every operation is one step. All are daemons, and
none is an executor's: that refuses work once the main thread has returned, and holds up the exit.
"""

import _thread
import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ..base.workspace import Workspace
from ..files import give_up_at
from .buffers import process_pool

T = TypeVar("T")
R = TypeVar("R")

_READERS, _CUTTERS = 3, 2
_PYTHON_THREADS = 8  # more would mostly wait for the interpreter lock

_running = threading.local()  # has the `stage` of a thread that works ahead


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
        self.requests, self.allocate = requests, self._buffers.allocate  # type: ignore[method-assign]
        self._remote, self._closed = requests > 0, _Flag()
        self._loops: SimpleQueue[_Loop | None] = SimpleQueue()
        self._started = 0
        self._threads: list[threading.Thread] = []
        self._stages: list[Stage[Any]] = []
        self._process = os.getpid()
        self._buffers.set_budget(self._closed, memory)

    @property
    def cores(self) -> int:
        if (stage := getattr(_running, "stage", None)) is None:
            return self._cores
        # A stage that is well ahead leaves most cores to the loop. One that just keeps up leaves it one.
        # Results also pile up behind one that is late, so they count only if the loop has not had to wait of late.
        in_time = sum(one.in_time for one in self._stages[-1:])
        is_well_ahead = len(stage.finished) > 1 and in_time >= stage.depth
        cores = self._cores // 3 if is_well_ahead else self._cores - bool(in_time)
        return max(1, math.ceil(cores / max(1, len(stage.working))))

    def count_read(self, size: int) -> None:
        self._count_read(size)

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

    def read_ahead(self, read: Callable[[T], R], items: Iterator[T], depth: int, are_handed_out: bool) -> "Stage[R]":
        """Do as `ahead` does, on threads that share the cores, so that one reads while another runs Python."""
        self.readers = 1 if self._remote else max(1, min(depth - 1, self._cores, _READERS))
        # Where only one load fits the budget, so does no idle buffer beside the one that the caller holds.
        expect = self._buffers.expect if depth == 1 and are_handed_out else id
        return self._stage(Stage(read, items, depth, self._closed, expect), self.readers)

    def ahead(self, work: Callable[[T], R], items: Iterator[T], depth: int) -> "Stage[R]":
        """Yield `work(item)` in order. Threads work ahead, until `depth` results have not been released."""
        count = min(depth, self._cores - 1, _CUTTERS)
        if not count:
            return Stage(work, items, 0, self._closed, id)
        return self._stage(Stage(work, items, depth, self._closed, id), count)

    def _stage(self, stage: "Stage[R]", threads: int) -> "Stage[R]":
        self._stages.append(stage)
        for _ in range(threads):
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


class Stage(Generic[R]):
    """A thread takes a permit before it makes a result. An error travels in the queue, so it arrives in order.

    With no permits, each result is made when it is asked for.
    """

    def __init__(
        self, work: Callable[[Any], R], items: Iterator[Any], depth: int, closed: _Flag, expect: Callable[[bool], Any]
    ) -> None:
        self._work, self._items, self.depth, self._closed, self._expect = work, items, depth, closed, expect
        self._permits: SimpleQueue[bool] = SimpleQueue()
        self._permits.put(True)
        # Each result frees one more. So the first gets all the cores, and a slow loop is not crowded by several.
        self._withheld = [True] * (depth - 1)
        self.working: list[None] = []  # an entry for each thread that is
        self._turn = threading.Lock()  # of the stage's own threads, which no signal reaches
        self._slots: SimpleQueue[_Slot] = SimpleQueue()
        self._next: _Slot | None = None
        self.finished: list[None] = []  # and for each result that has not been released
        self.in_time = 0  # how many results in a row were ready when they were asked for

    def run(self) -> None:
        _running.stage = self
        while self._permits.get() and not self._closed.is_set() and self._fill(SimpleQueue()):
            pass
        self._permits.put(False)  # for the next thread
        if self._closed.is_set():
            self.stop()

    def _fill(self, slot: "_Slot") -> bool:
        try:
            with self._turn:
                self._slots.put(slot)
                item = [next(self._items)]  # popped, so that this frame keeps neither it nor the result alive
            self.working.append(None)
            item.append(self._work(item.pop()))
            self.working.pop()
        except BaseException as error:  # the end too
            slot.put((None, error))
            del slot  # or the traceback would refer to itself, and keep its buffers until a collection
            return False
        self._expect(False)
        self.finished.append(None)
        slot.put((item.pop(), None))
        with contextlib.suppress(IndexError):
            self._permits.put(self._withheld.pop())
        return True

    def release(self) -> None:
        """Say that the memory of a result is free."""
        if self.depth:
            self.finished.pop()
            self._expect(True)
            self._permits.put(True)

    def is_ready(self) -> bool:
        """Whether the next result is there."""
        if self._next is None and not self._slots.empty():
            self._next = self._slots.get()
        return self._next is not None and not self._next.empty()

    def stop(self) -> None:
        """Drop what nobody will take, and wake those who wait."""
        with contextlib.suppress(Empty):
            while True:
                self._slots.get_nowait()
        self._next, self._items = None, iter(())
        end: _Slot = SimpleQueue()
        end.put((None, StopIteration()))
        self._slots.put(end)
        self._permits.put(False)

    def __iter__(self) -> "Stage[R]":
        return self

    def __next__(self) -> R:
        if not self.depth:
            return self._work(next(self._items))
        slot, self._next = self._next or self._slots.get(), None
        self.in_time = 0 if slot.empty() else self.in_time + 1
        result, error = slot.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error


_Slot = SimpleQueue[tuple[Any, BaseException | None]]
