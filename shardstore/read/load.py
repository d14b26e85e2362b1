"""Runs of consecutive samples to tables, decoded in place."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.column import Column
from ..columns.gather import expand_runs, running_total
from ..columns.layout import Layout
from ..columns.table import MixedTable, Samples, Table
from ..formats.damage import damaged
from ..formats.entry import ShardEntry
from ..formats.shard import Shard
from .engine import execute
from .plan import ReadPlanner

# Returns the columns whose values to read, and those of which only the shapes are wanted.
Choice = Callable[[Layout], tuple[Sequence[int], Sequence[int]]]

_CHUNKS_AT_ONCE = 4096  # running one takes half a kilobyte, and a tar has one for each value
_PIECE_BYTES = 256 << 10
_MAX_RATIO = 1 << 20  # no codec expands further, so a larger value is a lie
_UNREAD = np.empty(0, np.uint8)


class Shards(Protocol):
    """Shards whose samples are numbered as one."""

    entries: list[ShardEntry]
    bounds: Array

    def opened(self, number: int) -> Shard | None: ...

    def shard(self, number: int) -> Shard: ...


@dataclass(eq=False, slots=True)
class _Piece:
    """Consecutive samples whose values have no gaps between them."""

    shard: Shard
    start: int
    stop: int
    extents: Array | None = None
    first: list[int] = field(default_factory=list)  # the first row of its extents

    def shape(self, number: int) -> tuple[int, ...] | None:
        """Return the shape of all its values in a column, if that is plain without comparing them."""
        shape = self.shard.header.arrays[number].shape
        if shape is None and self.stop - self.start == 1:
            return tuple(self.first[self.shard.header.extent_columns[number]][1:])
        return shape


class _Ranges:
    """The ranges of arrays that a load needs, by piece: each one's array, start, length, target and place in that."""

    def __init__(self) -> None:
        self.targets: list[Array] = []
        self.by_piece: dict[_Piece, list[tuple[int, int, int, int, int]]] = {}

    def add(self, piece: _Piece, array: int, start: int, length: int, at: int) -> None:
        """Have a range go to the latest target."""
        self.by_piece.setdefault(piece, []).append((array, start, length, len(self.targets) - 1, at))

    def read(self, space: Workspace) -> None:
        planner = ReadPlanner(self.targets)
        for piece in sorted(self.by_piece, key=lambda piece: (piece.shard.entry.name, piece.start)):
            for wanted in self.by_piece[piece]:
                planner.add(piece.shard, *wanted)
            if planner.chunks >= _CHUNKS_AT_ONCE:
                execute(planner.finish(), space)
                planner = ReadPlanner(self.targets)
        if planner.chunks:
            execute(planner.finish(), space)


def load_runs(catalog: Shards, starts: Array, stops: Array, choose: Choice, space: Workspace) -> Samples:
    """Return the samples of these runs, in order, in memory that nothing else refers to."""
    spans = list(_split(catalog, starts, stops))
    numbers = dict.fromkeys(number for number, _, _ in spans)
    shards = {number: shard for number in numbers if (shard := catalog.opened(number))}
    if closed := [number for number in numbers if number not in shards]:
        shards.update(zip(closed, space.map(catalog.shard, closed)))
    pieces = [piece for number, start, stop in spans for piece in _pieces(shards[number], start, stop)]
    layouts: dict[Layout, int] = {}
    group_of = {
        shard: layouts.setdefault(shard.header.layout, len(layouts)) for shard in map(shards.__getitem__, numbers)
    }
    groups: list[list[_Piece]] = [[] for _ in layouts]
    for piece in pieces:
        groups[group_of[piece.shard]].append(piece)
    choices = [choose(layout) for layout in layouts]
    _read_extents(groups, [(*values, *shapes) for values, shapes in choices], space)

    ranges = _Ranges()
    tables = []
    for layout, group, (values, shapes) in zip(layouts, groups, choices):
        rows = [0, *accumulate(piece.stop - piece.start for piece in group)]
        columns = {number: _with_shapes(group, rows, number) for number in (*values, *shapes)}
        for number in values:
            _request_values(group, rows, number, columns[number], ranges, space)
        tables.append(Table(layout, rows[-1], columns))
    ranges.read(space)
    if len(tables) == 1:
        return tables[0]
    counts = np.array([piece.stop - piece.start for piece in pieces])
    which = np.array([group_of[piece.shard] for piece in pieces])
    firsts = np.empty(len(pieces), np.int64)
    for number in range(len(tables)):
        firsts[which == number] = running_total(counts[which == number])[:-1]
    return MixedTable(tables, np.repeat(which, counts), expand_runs(firsts, counts))


def _split(catalog: Shards, starts: Array, stops: Array) -> Iterator[tuple[int, int, int]]:
    bounds = catalog.bounds.data
    for start, stop in zip(starts.tolist(), stops.tolist()):
        while start < stop:
            number = bisect_right(bounds, start) - 1
            last = min(stop, bounds[number + 1])
            yield number, start - bounds[number], last - bounds[number]
            start = last


def _pieces(shard: Shard, start: int, stop: int) -> list[_Piece]:
    """A ragged column may have a gap after each block. Without one, small blocks are read several at a time."""
    step = shard.entry.block
    if not shard.header.extent_columns:
        step *= max(1, _PIECE_BYTES // max(1, shard.entry.block_bytes))
    cuts = [start, *range(start - start % step + step, stop, step), stop]
    return [_Piece(shard, first, last) for first, last in pairwise(cuts)]


def _read_extents(groups: list[list[_Piece]], columns: list[Sequence[int]], space: Workspace) -> None:
    """Give each piece its extents, if any of its group's columns is ragged in its shard."""
    ranges = _Ranges()
    for pieces, numbers in zip(groups, columns):
        for piece in pieces:
            header = piece.shard.header
            if not header.extent_columns.keys().isdisjoint(numbers):
                (width,) = header.arrays[-1].shape or ()
                piece.extents = np.empty((piece.stop - piece.start, width), "<i8")
                ranges.targets.append(piece.extents.reshape(-1).view(np.uint8))
                ranges.add(piece, len(header.arrays) - 1, piece.start * width * 8, piece.extents.nbytes, 0)
    ranges.read(space)
    for piece in ranges.by_piece:
        assert piece.extents is not None
        if piece.extents.min() < 0:
            raise damaged(piece.shard.folder, piece.shard.index_name, "a value has a negative length")
        piece.first = piece.extents[0].tolist()


def _with_shapes(pieces: list[_Piece], rows: list[int], number: int) -> Column:
    """Return a column that has its shapes, and no values yet. Each piece starts at one of `rows`."""
    header = pieces[0].shard.header
    itemsize, known = header.itemsizes[number], [piece.shape(number) for piece in pieces]
    if known[0] is not None and known.count(known[0]) == len(known):
        return Column(_UNREAD, itemsize, rows[-1], known[0])
    shapes = np.empty((rows[-1], header.layout.columns[number].type.ndim), np.int64)
    for piece, shape, first, last in zip(pieces, known, rows, rows[1:]):
        if shape is None:
            assert piece.extents is not None
            shapes[first:last] = piece.extents[:, piece.shard.header.extent_columns[number]][:, 1:]
        else:
            shapes[first:last] = shape
    return Column(_UNREAD, itemsize, rows[-1], None, shapes)


def _request_values(
    pieces: list[_Piece], rows: list[int], number: int, column: Column, ranges: _Ranges, space: Workspace
) -> None:
    bounds = [row * column.width for row in rows] if column.shapes is None else column.bounds()[rows].tolist()
    for piece, begin, end in zip(pieces, bounds, bounds[1:]):
        if not 0 <= end - begin <= min(piece.shard.entry.bytes, piece.shard.entry.stored * _MAX_RATIO):
            raise damaged(piece.shard.folder, piece.shard.index_name, "its values are larger than the shard")
    column.data = space.allocate(bounds[-1])
    ranges.targets.append(column.data)
    for piece, begin, end in zip(pieces, bounds, bounds[1:]):
        if extent := piece.shard.header.extent_columns.get(number):
            start = piece.first[extent.start] * column.itemsize
        else:
            start = piece.start * ((end - begin) // (piece.stop - piece.start))
        ranges.add(piece, number, start, end - begin, begin)
