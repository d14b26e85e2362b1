"""Large buffers that go back to the system, or are used again once nothing refers to them."""

import contextlib
import mmap
import os
import sys
import threading
import time
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ..base.sizes import KIB, MIB
from ..base.values import Array, array_over
from ..base.workspace import Workspace

# malloc keeps freed blocks in an arena for each thread, which can triple resident memory. Small ones do no harm.
MAPPED_FROM = 256 * KIB
_SLACK = 16 * MIB  # by which buffers in use may be too large: what is given back has to be faulted in again
_RESTING = 32 * MIB  # kept for nobody in particular
# Waiting so many seconds for a buffer to come back is cheaper than faulting in so many fresh bytes.
_PATIENCE, _AWAITED_FROM = 0.005, 32 * MIB
_BYTE = np.dtype(np.uint8)


class _Buffer(mmap.mmap):
    length: int
    used = 0  # of it
    lent = 0  # the pool's count of buffers at that time


class _Loan(weakref.ref[Array]):
    __slots__ = ("buffer",)
    __hash__, __eq__ = object.__hash__, object.__eq__
    buffer: _Buffer


class BufferPool:
    """Reuse spares the page faults of fresh memory.

    While passes run, idle buffers are kept only if all buffers together fit their budgets (but see `expect`). Between
    passes they are kept up to the largest budget of a dataset that has run and still exists.
    """

    def __init__(self) -> None:
        self._budgets: dict[object, int] = {}
        self._resting: dict[int, int] = {}
        self._idle: list[_Buffer] = []  # the smallest first
        self._limit = self._mapped = self._slack = self._batch_bytes = self._count = 0
        self._expecting = self._patient = False
        self._loans: set[_Loan] = set()
        self._returned: deque[_Loan] = deque()
        self._arrivals: SimpleQueue[None] = SimpleQueue()  # unlike a condition, it is safe to use in a finalizer
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Array:
        if size < MAPPED_FROM:
            return array_over(size, _BYTE)
        if self._expecting and self._patient and self._mapped > self._limit:
            self._await_return(size)
        with self._lock:
            if self._returned:
                self._collect()
            buffer = self._reuse(size) or self._map(size)
            self._batch_bytes, self._count = self._batch_bytes + size, self._count + 1
            buffer.used, buffer.lent = size, self._count
            self._slack += buffer.length - size
            if self._mapped > self._limit:
                self._trim()
        array = array_over(size, _BYTE, buffer)
        loan = _Loan(array, self._release)  # every view and tensor keeps `array` alive
        loan.buffer = buffer
        self._loans.add(loan)
        return array

    def expect(self, expecting: bool) -> None:
        """Say whether a batch has just been handed out, and the next is about to be made.

        A loop lets go of the batch before at that very moment. Its buffers may then exceed the limit, but only until
        fresh memory is needed, so that they never add to the peak.
        """
        if expecting:
            self._patient, self._batch_bytes = self._batch_bytes >= _AWAITED_FROM, 0
        self._expecting = expecting
        self._tidy()

    def set_budget(self, user: object, memory: int) -> None:
        """Say that a pass begins, or with 0 that it has ended. A negative budget is taken from the others."""
        if memory:
            self._budgets[user] = memory
        else:
            self._budgets.pop(user, None)
        self._limit, self._expecting = max(0, sum(list(self._budgets.values()))), False
        self._tidy()

    def keep_for(self, owner: Any, memory: int) -> None:
        """Keep this much between passes while an object exists: a closure starts one again and again."""
        if id(owner) not in self._resting:
            self._resting[id(owner)] = memory
            weakref.finalize(owner, self._forget, id(owner)).atexit = False

    def _forget(self, owner: int) -> None:
        del self._resting[owner]
        self._tidy()

    def _await_return(self, size: int) -> None:
        with contextlib.suppress(Empty):
            deadline = time.monotonic() + _PATIENCE
            while not any(size / 2 <= idle.length <= size * 2 for idle in self._idle[:]):
                self._arrivals.get(timeout=max(0, deadline - time.monotonic()))

    def _reuse(self, size: int) -> _Buffer | None:
        """Take the next larger buffer, or else the next smaller one, if that is within a factor of two."""
        idle = self._idle
        at = bisect_left(idle, size, key=len)
        at -= not idle[at : at + 1] or idle[at].length > 2 * size
        if at < 0 or 2 * idle[at].length < size:
            return None
        buffer = idle.pop(at)
        if not 0 <= buffer.length - size <= _SLACK - self._slack:
            self._expecting &= size <= buffer.length
            self._mapped -= buffer.length
            try:
                buffer.resize(size)
            except (BufferError, OSError, SystemError):  # its array is still being destroyed, or macOS has no mremap
                return None
            self._mapped, buffer.length = self._mapped + size, size
        return buffer

    def _map(self, size: int) -> _Buffer:
        buffer = _Buffer(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        self._expecting, self._mapped, buffer.length = False, self._mapped + size, size
        return buffer

    def _release(self, loan: _Loan) -> None:
        self._returned.append(loan)
        if self._mapped > self._limit:
            self._tidy()
            if self._arrivals.empty():
                self._arrivals.put(None)

    def _tidy(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The garbage collector may call this on the very thread that holds the lock. With acquire(blocking=False),
        # Ctrl-C could leave it held.
        while not (self._lock.locked() or is_exiting()):
            with self._lock:
                self._collect()
                self._trim()
            if not self._returned:
                return

    def _collect(self) -> None:
        while self._returned:
            self._loans.discard(loan := self._returned.popleft())
            self._slack -= loan.buffer.length - loan.buffer.used
            insort(self._idle, loan.buffer, key=len)

    def _trim(self) -> None:
        """Drop the buffers that were lent longest ago."""
        if self._limit:
            excess = self._mapped - self._limit * (1 + self._expecting)
        else:
            excess = sum(map(len, self._idle)) - max([_RESTING, *self._resting.values()])
        for buffer in sorted(self._idle, key=attrgetter("lent")) if excess > 0 else ():
            if excess > 0:
                self._idle.remove(buffer)
                self._mapped, excess = self._mapped - buffer.length, excess - buffer.length


_pools: dict[int, BufferPool] = {}


def process_pool() -> BufferPool:
    """Return the one pool of this process. A forked child has its own, as the parent's lock may be held."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), BufferPool())


class Pooled(Workspace):
    """Works on the calling thread. With malloc, the page faults of a large sample take longer than its decoding."""

    def allocate(self, size: int) -> Array:
        return process_pool().allocate(size)
