"""The threads of one pass. They run numpy and codecs, never torch or the user's code."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

from ..files import give_up_at
from ..values import Array
from ..workspace import Workspace
from .buffers import BufferPool

T = TypeVar("T")
R = TypeVar("R")

_END = object()


class Crew(Workspace):
    """A workspace with reused memory, `helpers` threads that share its loops, and threads that work ahead.

    With `borrowed`, one helper's core is the caller's. It helps only while the caller has to wait for its items.
    """

    def __init__(self, helpers: int, memory: int, remote: bool = False, borrowed: bool = False) -> None:
        self._helpers, self._borrowed, self._buffers = helpers, borrowed, BufferPool(memory)
        self._remote, self._closed = remote, threading.Event()
        self._executor = ThreadPoolExecutor(max(1, helpers), "shardstore-decode", give_up_at, (self._closed,))
        self._stages: list[_Ahead] = []
        self._process = os.getpid()

    def allocate(self, size: int) -> Array:
        return self._buffers.allocate(size)

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results: list[Any] = [None] * len(items)
        numbers = iter(range(len(items)))

        def drain() -> None:
            try:
                for number in numbers:
                    if self._closed.is_set():
                        raise CancelledError
                    results[number] = work(items[number])
            except BaseException:
                for _ in numbers:  # so that the others stop too
                    pass
                raise

        resting = self._borrowed and any(stage.in_time for stage in self._stages)
        futures = [self._executor.submit(drain) for _ in range(min(self._helpers - resting, len(items) - 1))]
        try:
            drain()
        finally:
            errors = list(filter(None, [future.exception() for future in futures if not future.cancel()]))
            items = ()  # a cancelled task stays queued for a while, and must not keep buffers alive
        if errors:
            try:
                raise errors[0]
            finally:
                del errors, futures  # or the traceback would refer to itself, and keep its buffers
        return results

    def ahead(self, items: Iterator[T], depth: int, *, lent: bool) -> Iterator[T]:
        """Make items on a thread, so that at most `depth` exist. A `lent` one counts until the next is asked for."""
        self._stages.append(_Ahead(items, depth, lent, self._closed, self._buffers))
        return self._stages[-1]

    def close(self) -> None:
        """Stop all threads and let all memory go."""
        if os.getpid() != self._process:  # a forked child has none of the threads, and perhaps their locks
            return
        self._closed.set()
        for stage in self._stages:
            stage.stop()
        # The garbage collector may run this on one of those very threads, and a server may keep one waiting for long.
        wait = not self._remote and not threading.current_thread().name.startswith("shardstore-")
        for stage in self._stages if wait else ():
            stage.join()
        self._executor.shutdown(wait, cancel_futures=True)
        self._stages.clear()
        self._buffers.close()


class _Ahead(threading.Thread):
    """Takes a permit before it makes an item. An error travels in the queue, so it arrives in order."""

    def __init__(self, items: Iterator[Any], depth: int, lent: bool, closed: threading.Event, pool: BufferPool) -> None:
        super().__init__(name="shardstore-prefetch", daemon=True)
        self._items, self._lent, self._closed = items, lent, closed
        # Where only one item fits the budget, so does no idle buffer beside the one that the caller holds.
        self._expect = pool.expect if depth == 1 and not lent else lambda _: None
        self._permits = threading.Semaphore(depth)
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._holding = False
        self.in_time = False  # whether the last item was ready when it was asked for
        self.start()

    def run(self) -> None:
        give_up_at(self._closed)
        try:
            while self._permits.acquire() and not self._closed.is_set():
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
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put((_END, None))
        self._permits.release()

    def __iter__(self) -> "_Ahead":
        return self

    def __next__(self) -> Any:
        self.in_time = not self._ready.empty()
        if self._holding:
            self._permits.release()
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
            self._permits.release()
        return item
