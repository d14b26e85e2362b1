"""Large buffers that go back to the system, or are used again once nothing refers to them."""

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections import deque
from queue import Empty, SimpleQueue

import numpy as np

from ..base.sizes import KIB, MIB
from ..base.values import Array

# malloc keeps freed blocks in an arena for each thread, which can triple resident memory. Small ones do no harm.
MAPPED_FROM = 256 * KIB
_SLACK = 16 * MIB  # kept beyond need: what is given back has to be faulted in again
_RESTING = 32 * MIB  # kept while no pass runs: a closure starts one again and again
# Waiting so many seconds for a buffer to come back is cheaper than faulting in so many fresh bytes.
_PATIENCE, _AWAITED_FROM = 0.005, 32 * MIB


def _fits(memory: mmap.mmap, size: int) -> bool:
    return size / 2 <= len(memory) <= size * 2


class BufferPool:
    """Reuse spares the page faults of fresh memory.

    While passes run, idle buffers are kept only if all buffers together fit their budgets (but see `expect`), and are
    little more than was once in use together. Between passes, a few wait for the next.
    """

    def __init__(self) -> None:
        self._budgets: dict[object, int] = {}
        self._limit = 0
        self._idle: list[mmap.mmap] = []
        self._mapped = self._slack = self._peak = self._batch_bytes = 0
        self._expecting = self._patient = False
        self._returned: deque[tuple[mmap.mmap, int]] = deque()
        self._arrivals: SimpleQueue[None] = SimpleQueue()  # unlike a condition, it is safe to use in a finalizer
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Array:
        if size < MAPPED_FROM:
            return np.empty(size, np.uint8)
        if self._expecting and self._patient and self._mapped > self._limit:
            self._await_return(size)
        with self._lock:
            self._batch_bytes += size
            self._collect()
            memory = self._reuse(size) or self._map(size)
            self._mapped += len(memory)
            self._slack += len(memory) - size
            self._peak = max(self._peak, self._mapped - self._slack - sum(map(len, self._idle)))
            self._trim()
        self._tidy()
        array = np.frombuffer(memory, np.uint8, size)
        # Every view and tensor keeps `array` alive, so this runs only when the last has gone.
        weakref.finalize(array, self._release, memory, size).atexit = False
        return array

    def expect(self, expecting: bool) -> None:
        """Say whether a batch has just been handed out, and the next is about to be made.

        A loop lets go of the batch before at that very moment. Its buffers may then exceed the limit, but only until
        fresh memory is needed, so that they never add to the peak.
        """
        if expecting:
            self._patient, self._batch_bytes = self._batch_bytes >= _AWAITED_FROM, 0
        self._expecting = expecting
        self._tidy(anyway=not expecting)

    def set_budget(self, user: object, memory: int) -> None:
        """Say that a pass begins, or with 0 that it has ended."""
        if memory:
            self._budgets[user] = memory
        else:
            self._budgets.pop(user, None)
        self._limit, self._expecting = sum(list(self._budgets.values())), False
        self._tidy(anyway=True)

    def _await_return(self, size: int) -> None:
        with contextlib.suppress(Empty):
            deadline = time.monotonic() + _PATIENCE
            while not any(_fits(idle, size) for idle in self._idle[:]):
                self._arrivals.get(timeout=max(0, deadline - time.monotonic()))

    @property
    def _spare(self) -> int:
        """The bytes to keep beyond need. Buffers of many sizes take more, if the budgets leave room."""
        return max(_SLACK, min(self._peak, (self._limit - self._peak) // 3))

    def _reuse(self, size: int) -> mmap.mmap | None:
        memory = min(self._idle, key=lambda idle: abs(len(idle) - size), default=None)
        if memory is None or not _fits(memory, size):
            return None
        self._idle.remove(memory)
        self._mapped -= len(memory)
        self._expecting &= size <= len(memory)
        try:
            if not size <= len(memory) <= size + self._spare // 2 - self._slack:
                memory.resize(size)
        except (BufferError, OSError, SystemError):  # its array is still being destroyed, or macOS has no mremap
            return memory if size <= len(memory) else None
        return memory

    def _map(self, size: int) -> mmap.mmap:
        self._expecting = False
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def _release(self, memory: mmap.mmap, size: int) -> None:
        self._returned.append((memory, size))
        self._tidy()
        if self._arrivals.empty():
            self._arrivals.put(None)

    def _tidy(self, anyway: bool = False) -> None:
        # The garbage collector may call this on the very thread that holds the lock. With acquire(blocking=False),
        # Ctrl-C could leave it held.
        while (self._returned or anyway) and not self._lock.locked():
            with self._lock:
                self._collect()
                self._trim()
            anyway = False

    def _collect(self) -> None:
        while self._returned:
            memory, size = self._returned.popleft()
            self._idle.append(memory)
            self._slack -= len(memory) - size

    def _trim(self) -> None:
        if not self._limit:
            self._idle, before = [memory for memory in self._idle if len(memory) <= _RESTING], self._idle
            self._mapped -= sum(map(len, before)) - sum(map(len, self._idle))
            while sum(map(len, self._idle)) > _RESTING:
                self._mapped -= len(self._idle.pop(0))
            self._peak = self._mapped
        while (
            self._limit
            and self._idle
            and self._mapped > min(self._limit * (1 + self._expecting), self._peak + self._spare)
        ):
            self._mapped -= len(self._idle.pop(0))


_pools: dict[int, BufferPool] = {}


def process_pool() -> BufferPool:
    """Return the one pool of this process. A forked child has its own, as the parent's lock may be held."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), BufferPool())
