"""Buffers from which a GPU copies at full speed. Pinning is slow, so they are kept between passes."""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.sizes import MIB
from ...base.values import Array
from ...base.workspace import Workspace
from ...read.buffers import process_pool
from ..budget import FREE_STAGING_BYTES
from .cuda import CudaLink

ALIGNMENT = 256


def with_spare(size: int) -> int:
    """Return the size for a buffer whose need varies."""
    return size + min(size // 4, 4 * MIB)


@dataclass(eq=False)
class _Buffer:
    memory: mmap.mmap
    is_staging: bool  # or else it is for loads
    is_pinned: bool = False

    def array(self) -> Array:
        return np.frombuffer(self.memory, np.uint8)


class Arena(Workspace):
    """Gives out one buffer piece by piece, so that one copy carries it all. The rest of the work is `scratch`'s."""

    def __init__(self, buffer: _Buffer, scratch: Workspace) -> None:
        self.buffer, self.whole, self.used, self._scratch = buffer, buffer.array(), 0, scratch
        self.stop, self.readers, self.requests = scratch.stop, scratch.readers, scratch.requests
        self._address = self.whole.ctypes.data

    @property
    def scratch(self) -> Workspace:
        return self._scratch

    @property
    def cores(self) -> int:
        return self._scratch.cores

    def count_read(self, size: int) -> None:
        self._scratch.count_read(size)

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return self._scratch.map(work, items)

    def allocate(self, size: int) -> Array:
        start = self.used + -self.used % ALIGNMENT
        if start + size > len(self.whole):
            return self._scratch.allocate(size)
        self.used = start + size
        return self.whole[start : self.used]

    def find(self, array: Array) -> int | None:
        """Return where a contiguous array starts in this buffer, if it lies there."""
        start = array.__array_interface__["data"][0] - self._address
        return start if 0 <= start < self.used and array.flags.c_contiguous else None


class PinnedPool:
    """Any thread may take a buffer. It comes back when nothing refers to it, and is pinned when it is first sent."""

    def __init__(self) -> None:
        self._budgets: dict[object, int] = {}  # of the passes that are running
        self._all: set[_Buffer] = set()  # one that is unmapped while pinned would spoil the next at its address
        self._sent: set[_Buffer] = set()  # by those passes
        self._idle: deque[_Buffer] = deque()
        self._lock = threading.Lock()

    def set_budget(self, user: object, memory: int) -> None:
        """Say that a pass begins, or with 0 that it has ended."""
        self._budgets.pop(user, None)
        if memory:
            self._budgets[user] = memory
        elif not self._budgets:
            self._sent.clear()
        self._share_memory()

    def _share_memory(self) -> None:
        """The ordinary buffers of the same passes get what these leave."""
        taken = min(_size(self._sent) - FREE_STAGING_BYTES, sum(self._budgets.values()) - 1)
        process_pool().set_budget(self, -max(0, taken))

    def take(self, size: int, scratch: Workspace, is_staging: bool = False) -> Arena:
        """Return an arena of at least this size."""
        # Staged values vary in size, and a buffer for each size would not fit. Mere indices leave them the large ones.
        most = math.inf if is_staging and size > MIB // 2 else max(MIB, 2 * size)
        with self._lock:
            fitting = [
                one for one in list(self._idle) if one.is_staging == is_staging and size <= len(one.memory) <= most
            ]
            if buffer := min(fitting, key=lambda one: (not one.is_pinned, len(one.memory)), default=None):
                self._idle.remove(buffer)
        if buffer is None:
            size = max(MIB // 4, with_spare(size) if is_staging else size)
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            memory.madvise(mmap.MADV_DONTFORK)  # a fork would make the parent copy its pinned pages
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._all.add(buffer := _Buffer(memory, is_staging))
        arena = Arena(buffer, scratch)
        weakref.finalize(arena.whole, self._idle.append, buffer).atexit = False
        return arena

    def pin(self, arena: Arena, link: CudaLink) -> None:
        """Make sure that an arena is pinned. To make room for a new one, drop those that have been idle longest."""
        if arena.buffer not in self._sent:
            self._sent.add(arena.buffer)
            self._share_memory()
        if arena.buffer.is_pinned:
            return
        while _size(self._all) > sum(self._budgets.values()) + FREE_STAGING_BYTES:
            with self._lock:
                if not self._idle:
                    break
                idle = self._idle.popleft()
            if idle.is_pinned:
                link.unpin(idle.array())
            self._all.discard(idle)
            self._sent.discard(idle)
        link.pin(arena.whole)
        arena.buffer.is_pinned = True


def _size(buffers: set[_Buffer]) -> int:
    return sum(len(one.memory) for one in list(buffers))


_pools: dict[int, PinnedPool] = {}


def pinned_pool() -> PinnedPool:
    """Return the one pool of this process. A forked child has none of its parent's buffers."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), PinnedPool())
