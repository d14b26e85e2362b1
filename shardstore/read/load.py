"""Runs of consecutive samples to tables, decoded in place. The work in Python is for each array, not for each block."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.boxes import Boxes, crop_pool
from ..columns.column import UNREAD, Column, column_of
from ..columns.gather import expand_runs, running_total
from ..columns.layout import Layout
from ..columns.table import MixedTable, Samples, Table
from ..formats.damage import damaged
from ..formats.shard import Shard
from .boxes import StoredValues, read_rows, read_tiles
from .engine import execute
from .plan import Ranges, ReadPlan, plan_reads

# Returns the columns whose values to read, and those of which only the shapes are wanted.
Choice = Callable[[Layout], tuple[Sequence[int], Sequence[int]]]

_CHUNKS_AT_ONCE = 1 << 14  # planning one takes some hundred bytes, and a tar has one for each value
_MAX_RATIO = 1 << 20  # no codec expands further, so a larger value is a lie


class Shards(Protocol):
    """Shards whose samples are numbered as one."""

    def pieces(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]: ...

    def opened(self, number: int) -> Shard | None: ...

    def shard(self, number: int) -> Shard: ...


class _Pieces(NamedTuple):
    """Runs of samples within one block each. A ragged column may have a gap after a block, but has none inside."""

    owners: Array  # their shards, among those of the load
    starts: Array  # within those
    counts: Array

    def at(self, which: Array) -> "_Pieces":
        return _Pieces(self.owners[which], self.starts[which], self.counts[which])


class _Reads:
    """Collects what a load needs, and reads it."""

    def __init__(self, shards: list[Shard], space: Workspace) -> None:
        self.shards, self.space = shards, space
        self._most = np.array([min(shard.entry.bytes, shard.entry.stored * _MAX_RATIO) for shard in shards])
        self._density = np.array([shard.chunks_per_sample for shard in shards])
        self._targets: list[Array] = []
        self._waiting: list[Array] = []
        self._chunks = self._plans = 0

    def check(self, pieces: _Pieces, sizes: Array, times: Array | int = 1) -> None:
        """Raise unless sizes, with a column for each piece, can be true."""
        if (wrong := (sizes < 0) | (sizes > self._most[pieces.owners] // times)).any():
            shard = self.shards[pieces.owners[wrong.any(axis=0).argmax()]]
            raise damaged(shard.folder, shard.index_name, "its values are larger than the shard")

    def add(self, pieces: _Pieces, arrays: Sequence[int], starts: Array, bounds: Array, targets: list[Array]) -> None:
        """Have each array's bytes for each piece, from `starts` on, go between the `bounds` of its target."""
        ranges = np.empty((len(Ranges._fields), *starts.shape), np.int64)
        ranges[0], ranges[1].T[:], ranges[2], ranges[3] = pieces.owners, arrays, starts, bounds[:, 1:] - bounds[:, :-1]
        ranges[4].T[:], ranges[5] = range(len(self._targets), len(self._targets) + len(targets)), bounds[:, :-1]
        self._targets += targets
        if len(pieces.owners) == 1:
            self._waiting.append(ranges[:, :, 0])
            return
        order = np.lexsort((pieces.starts, pieces.owners))
        chunks = ((1 + pieces.counts * self._density[pieces.owners])[order] * len(arrays)).cumsum()
        first = 0
        while first < len(order):
            before = chunks.item(first - 1) if first else 0
            # A wide table is not cut finer than 32 pieces, since each array costs a call.
            last = min(len(order), max(first + 32, chunks.searchsorted(before + _CHUNKS_AT_ONCE).item()))
            self._waiting.append(ranges[:, :, order[first:last]].reshape(len(ranges), -1))
            self._chunks, first = self._chunks + chunks.item(last - 1) - before, last
            if first < len(order) or self._chunks >= _CHUNKS_AT_ONCE:
                self._run()

    def _run(self) -> ReadPlan | None:
        if not self._waiting:
            return None
        ranges, self._waiting, self._chunks = np.concatenate(self._waiting, axis=1), [], 0
        if not (ranges := ranges.compress(ranges[3] > 0, axis=1)).size:
            return None
        execute(plan := plan_reads(self.shards, Ranges(*ranges), tuple(self._targets), self.space), self.space)
        self._plans += 1
        return plan

    def finish(self) -> ReadPlan | None:
        """Fill all targets so far. Return the plan, if one did it all."""
        plan, plans, self._plans, self._targets = self._run(), self._plans, 0, []
        return plan if plans == 1 else None


class _Loader:
    """Reads pieces of one layout: first the extents of their ragged columns, and then the values."""

    def __init__(self, reads: _Reads, pieces: _Pieces, shards: list[int], choose: Choice, boxes: Boxes | None) -> None:
        self._boxes = boxes
        self._reads, self._pieces, self._rows = reads, pieces, running_total(pieces.counts)
        self._header = reads.shards[shards[0]].header
        self._values, shapes = choose(self._header.layout)
        self._wanted = [*self._values, *shapes]
        # A column may be ragged in one shard and fixed in another.
        kinds: dict[tuple[tuple[int, ...] | None, ...], list[int]] = {}
        for number in shards:
            kinds.setdefault(reads.shards[number].header.shapes, []).append(number)
        usual, *others = kinds
        self._ragged = [
            n for n in self._wanted if usual[n] is None or (others and any(o[n] != usual[n] for o in others))
        ]
        self._kinds = [self._request_extents(own, bool(others)) for own in kinds.values()] if self._ragged else []

    def _request_extents(self, shards: list[int], is_part: bool) -> tuple[Shard, Array | None, Array]:
        shard, which = self._reads.shards[shards[0]], np.isin(self._pieces.owners, shards) if is_part else None
        pieces = self._pieces if which is None else self._pieces.at(which)
        rows, arrays = self._rows if which is None else running_total(pieces.counts), shard.header.arrays
        (width,) = arrays[-1].shape or () if shard.header.extent_columns.keys() & self._ragged else (0,)
        extents = np.empty((rows[-1], width), "<i8")
        starts, bounds = 8 * width * pieces.starts[None], 8 * width * rows[None]
        self._reads.add(pieces, [len(arrays) - 1], starts, bounds, [extents.reshape(-1).view(np.uint8)])
        return shard, which, extents

    def _extents(self) -> tuple[Array, list[slice]]:
        """Return a row for each sample, and each ragged column's part of that: its first item, then its lengths."""
        for shard, _, extents in self._kinds:
            if extents.size and extents.min() < 0:
                raise damaged(shard.folder, shard.index_name, "a value has a negative length")
        if len(self._kinds) == 1:
            return self._kinds[0][2], [self._header.extent_columns[number] for number in self._ragged]
        ends = np.cumsum([0, *(1 + self._header.layout.columns[number].type.ndim for number in self._ragged)]).tolist()
        joined, parts = np.empty((self._rows[-1], ends[-1]), np.int64), list(map(slice, ends, ends[1:]))
        for shard, which, extents in self._kinds:
            _, starts, counts = self._pieces.at(which)  # type: ignore[arg-type]
            rows = expand_runs(self._rows[:-1][which], counts)
            for number, part in zip(self._ragged, parts):
                if (shape := shard.header.shapes[number]) is None:
                    joined[rows, part] = extents[:, shard.header.extent_columns[number]]
                else:
                    joined[rows, part] = (min(math.prod(shape), 2**50), *shape)
                    joined[rows, part.start] *= expand_runs(starts, counts)
        return joined, parts

    def table(self) -> Table:
        """Return the table, whose values are there once the reads have run."""
        header, pieces, rows, count = self._header, self._pieces, self._rows, self._rows.item(-1)
        columns = {n: Column(UNREAD, header.itemsizes[n], count, header.shapes[n]) for n in self._wanted}
        is_ragged = dict.fromkeys(self._ragged, True)
        starts, bounds = np.empty((0, len(rows) - 1), np.int64), np.empty((0, len(rows)), np.int64)
        parted, items = self._parted(), {}
        numbers = [number for number in self._values if number not in is_ragged and number not in parted]
        if numbers:
            widths = np.array([[min(columns[number].width, 2**62)] for number in numbers])
            self._reads.check(pieces, widths, pieces.counts)
            starts, bounds = widths * pieces.starts, widths * rows
        if self._ragged:
            extents, parts = self._extents()
            itemsizes = np.array([[header.itemsizes[number]] for number in self._ragged])
            ends = _value_bounds(extents, parts, itemsizes)
            for number, part, own in zip(self._ragged, parts, ends):
                columns[number] = Column(
                    UNREAD, header.itemsizes[number], count, None, extents[:, part.start + 1 : part.stop], own
                )
            items = {number: extents[:, part.start] for number, part in zip(self._ragged, parts) if number in parted}
            whole = set(self._values).difference(parted)
            read = [at for at, number in enumerate(self._ragged) if number in whole]
            numbers += [self._ragged[at] for at in read]
            firsts = extents[rows[:-1]][:, [parts[at].start for at in read]].T * itemsizes[read]
            starts, bounds = np.concatenate([starts, firsts]), np.concatenate([bounds, ends[:, rows][read]])
            self._reads.check(pieces, bounds[:, 1:] - bounds[:, :-1])
        if numbers:
            targets = list(map(self._reads.space.allocate, bounds[:, -1].tolist()))
            for number, data in zip(numbers, targets):
                columns[number].data = data
            self._reads.add(pieces, numbers, starts, bounds, targets)
        for number in parted:
            columns[number] = self._read_boxes(number, columns[number], items.get(number))
        return Table(header.layout, count, columns)

    def _parted(self) -> list[int]:
        """Return the columns that are read box by box: those that are cut, and those in tiles."""
        layout, boxes = self._header.layout, self._boxes
        if boxes is None and not layout.tiles:
            return []
        return [n for n in self._wanted if layout.tile(n) or (boxes is not None and boxes.cuts(layout.columns[n]))]

    def _read_boxes(self, number: int, stored: Column, items: Array | None) -> Column:
        """`items` says where each value starts, unless all have one shape."""
        layout, (owners, starts, counts), space = self._header.layout, self._pieces, self._reads.space
        owners, rows, shapes = owners.repeat(counts), expand_runs(starts, counts), stored.all_shapes()
        sizes = np.minimum(shapes.prod(axis=1, dtype=float) * stored.itemsize, 2**62)
        self._reads.check(_Pieces(owners, rows, counts), sizes[None])
        boxes = self._boxes if self._boxes is not None and self._boxes.cuts(layout.columns[number]) else None
        corners, lengths = (np.zeros_like(shapes), shapes) if boxes is None else boxes.within(shapes)
        column = column_of(UNREAD, stored.itemsize, lengths)
        if number in self._values:
            column.data = space.allocate(column.bounds().item(-1))
            firsts = rows * math.prod(stored.shape or ()) if items is None else items
            values = StoredValues(self._reads.shards, number, owners, rows, firsts, shapes)
            if tile := layout.tile(number):
                read_tiles(values, tile, corners, column, space)
            else:
                read_rows(values, corners, column, space)
        return column


def _value_bounds(extents: Array, parts: list[slice], itemsizes: Array) -> Array:
    """Return for each ragged column where its values start if they lie end to end, and where the last ends."""
    firsts, stops = np.array([(part.start, part.stop) for part in parts]).T
    bounds = np.zeros((len(parts), len(extents) + 1), np.int64)
    bounds[:, 1:] = itemsizes
    for axis in range(1, (stops - firsts).max()):
        deep = firsts + axis < stops
        bounds[deep, 1:] *= extents.T[firsts[deep] + axis]
    return bounds.cumsum(axis=1, out=bounds)


def load_runs(
    catalog: Shards, starts: Array, stops: Array, choose: Choice, space: Workspace, boxes: Boxes | None = None
) -> tuple[Samples, ReadPlan | None]:
    """Return the samples of these runs, in order, in memory that nothing else refers to. `boxes` cut some fields.

    With them comes the plan, if they are one table and it read all their values.
    """
    owners, starts, counts = catalog.pieces(starts, stops)
    numbers = sorted(set(owners.tolist()))
    opened = dict(zip(numbers, map(catalog.opened, numbers)))
    if closed := [number for number in numbers if opened[number] is None]:
        opened.update(zip(closed, space.map(catalog.shard, closed)))
    reads = _Reads([shard for shard in opened.values() if shard], space)
    pieces = _Pieces(np.array(numbers).searchsorted(owners), starts, counts)

    by_identity: dict[int, list[int]] = {}  # equal layouts are mostly one object, and a wide one is slow to hash
    for number, shard in enumerate(reads.shards):
        by_identity.setdefault(id(shard.header.layout), []).append(number)
    by_layout: dict[Layout | None, list[int]] = {}
    for own in by_identity.values():
        by_layout.setdefault(reads.shards[own[0]].header.layout if len(by_identity) > 1 else None, []).extend(own)
    groups = list(by_layout.values())
    masks = [np.isin(pieces.owners, own) for own in groups] if groups[1:] else []
    parts = [(pieces.at(mask), boxes and boxes.at(mask.repeat(counts))) for mask in masks] or [(pieces, boxes)]
    loaders = [_Loader(reads, part, own, choose, cut) for (part, cut), own in zip(parts, groups)]
    reads.finish()
    tables = [loader.table() for loader in loaders]
    plan = reads.finish()
    for table, (_, cut) in zip(tables, parts if boxes else ()):
        crop_pool(table, cut)  # type: ignore[arg-type]
    if not masks:
        return tables[0], None if boxes or tables[0].layout.tiles else plan
    which, firsts = np.empty_like(counts), np.empty_like(counts)
    for number, mask in enumerate(masks):
        which[mask], firsts[mask] = number, running_total(counts[mask])[:-1]
    return MixedTable(tables, which.repeat(counts), expand_runs(firsts, counts)), None
