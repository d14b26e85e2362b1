"""A load as columns of integers: which bytes of which files go where."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..base.values import Array
from ..formats.base import OFFSET, SIZE, START
from ..formats.damage import damaged
from ..formats.shard import ChunkFile, Shard

# The columns of a plan. The first five are those of an index: where a chunk is, and what it decodes to.
FILE, BEGIN, COUNT, TARGET, AT = range(5, 10)  # COUNT of its decoded bytes, from BEGIN, go to AT in a target


class ReadPlan(NamedTuple):
    """A row for each part of a chunk that is wanted, in the order of the files and of the offsets in them."""

    rows: Array
    files: Sequence[ChunkFile]
    targets: tuple[Array, ...]  # of bytes
    keepers: Sequence[Callable[[], None]]  # to call once the targets are filled


class ReadPlanner:
    """Collects the ranges of arrays that a load needs. Its work in Python is for each range, not for each chunk."""

    def __init__(self, targets: Sequence[Array]) -> None:
        self.chunks = 0
        self._targets = list(targets)
        self._files: dict[ChunkFile, int] = {}
        self._keepers: dict[tuple[Shard, int], Callable[[], None]] = {}
        self._found: list[Array] = []
        self._ranges: list[tuple[int, ...]] = []

    def add(self, shard: Shard, array: int, start: int, length: int, target: int, at: int) -> None:
        """Have `length` bytes of an array, from `start` on, go to `at` in a target."""
        if not length:
            return
        if (kept := shard.kept(array)) is not None and start + length <= len(kept):
            self._targets[target].data[at : at + length] = memoryview(kept)[start : start + length]
            return
        self._add(shard, array, start, length, target, at)
        if (shard, array) not in self._keepers and shard.is_minor(array):
            whole = np.empty(shard.header.arrays[array].padded, np.uint8)
            self._add(shard, array, 0, len(whole), len(self._targets), 0)
            self._targets.append(whole)
            self._keepers[shard, array] = lambda: shard.keep(array, whole.tobytes())

    def _add(self, shard: Shard, array: int, start: int, length: int, target: int, at: int) -> None:
        found = shard.chunks(array, start, start + length)
        file = self._files.setdefault(shard.file_of(array), len(self._files))
        self._found.append(found)
        self._ranges.append((0, 0, 0, 0, 0, file, start, start + length, target, at - start))
        self.chunks += len(found)

    def finish(self) -> ReadPlan:
        """Return the plan, unless an index leaves a gap in a range."""
        files, chunks = list(self._files), np.concatenate(self._found)
        rows = np.array(self._ranges).repeat([len(found) for found in self._found], axis=0)
        starts, begin, count, at = chunks[:, START], rows[:, BEGIN], rows[:, COUNT], rows[:, AT]
        # So far those three are a range's start, its stop, and where byte 0 of its array would go.
        np.maximum(begin, starts, out=begin)
        np.minimum(count, starts + chunks[:, SIZE], out=count)
        count -= begin
        at += begin
        begin -= starts
        rows[:, :FILE] = chunks[:, :FILE]
        # Chunks do not overlap, so their parts add up to a range only if nothing is missing.
        counts = iter(count.tolist())
        for found, wanted in zip(self._found, self._ranges):
            parts = list(islice(counts, len(found)))
            if sum(parts) != wanted[COUNT] - wanted[BEGIN] or min(parts) <= 0:
                file = files[wanted[FILE]]
                raise damaged(file.folder, file.index_name, "it lists no chunk for some values")
        if len(files) < len(self._ranges):  # the chunks of one range are in order
            rows = rows[np.lexsort((rows[:, OFFSET], rows[:, FILE]))]
        return ReadPlan(rows, files, tuple(self._targets), list(self._keepers.values()))
