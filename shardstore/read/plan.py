"""A load as columns of integers: which bytes of which files go where."""

from collections.abc import Callable, Sequence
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
        self._keepers: list[Callable[[], None]] = []
        self._found: list[Array] = []
        self._ranges: list[int] = []
        self._arrays: dict[tuple[Shard, int], tuple[int, bytes | None]] = {}  # each one's file, and its bytes if kept

    def add(self, shard: Shard, array: int, start: int, length: int, target: int, at: int) -> None:
        """Have `length` bytes of an array, from `start` on, go to `at` in a target."""
        if not length:
            return
        file, kept = self._arrays.get((shard, array)) or self._meet(shard, array)
        if kept is not None and start + length <= len(kept):
            self._targets[target].data[at : at + length] = memoryview(kept)[start : start + length]
            return
        self._found.append(found := shard.chunks(array, start, start + length))
        self._ranges += (file, start, start + length, target, at - start)
        self.chunks += len(found)

    def _meet(self, shard: Shard, array: int) -> tuple[int, bytes | None]:
        file = self._files.setdefault(shard.file_of(array), len(self._files))
        _, kept = self._arrays[shard, array] = file, shard.kept(array)
        if kept is None and shard.is_minor(array):
            self._targets.append(whole := np.empty(shard.header.arrays[array].padded, np.uint8))
            self.add(shard, array, 0, len(whole), len(self._targets) - 1, 0)
            self._keepers.append(lambda: shard.keep(array, whole.tobytes()))
        return file, kept

    def finish(self) -> ReadPlan:
        """Return the plan, unless an index leaves a gap in a range."""
        files, chunks = list(self._files), np.concatenate(self._found)
        lengths = np.fromiter(map(len, self._found), np.int64, len(self._found))
        ranges = np.empty((len(lengths), AT + 1), np.int64)
        ranges[:, FILE:] = np.fromiter(self._ranges, np.int64, len(self._ranges)).reshape(len(lengths), -1)
        rows = ranges.repeat(lengths, axis=0)
        starts, begin, count, at = chunks[:, START], rows[:, BEGIN], rows[:, COUNT], rows[:, AT]
        # So far those three are a range's start, its stop, and where byte 0 of its array would go.
        np.maximum(begin, starts, out=begin)
        np.minimum(count, starts + chunks[:, SIZE], out=count)
        count -= begin
        at += begin
        begin -= starts
        rows[:, :FILE] = chunks[:, :FILE]
        # Chunks do not overlap, so their parts add up to a range only if nothing is missing.
        firsts = np.cumsum(lengths) - lengths
        is_whole = np.add.reduceat(count, firsts) == ranges[:, COUNT] - ranges[:, BEGIN]
        if not (is_whole := is_whole & (np.minimum.reduceat(count, firsts) > 0)).all():
            file = files[ranges[is_whole.argmin(), FILE]]
            raise damaged(file.folder, file.index_name, "it lists no chunk for some values")
        if len(ranges) > 1:  # the chunks of one range are in order
            rows = rows[np.lexsort((rows[:, OFFSET], rows[:, FILE]))]
        return ReadPlan(rows, files, tuple(self._targets), self._keepers)
