"""Samples with the fields of another view. They keep their numbers, and their blocks where those suit both sides."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ..base.sizes import MIB
from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.boxes import Boxes
from ..columns.gather import expand_runs, runs_of
from ..columns.graft import Graft
from ..columns.layout import Layout
from ..columns.schema import Schema, scaled
from ..columns.table import Samples, Table, interleave_samples
from ..formats.entry import ShardEntry
from ..read.load import Choice
from .catalog import Catalog, Reroute, identity_of
from .view import View

_BLOCKS_IN_ONE = 4  # wide fields make a block at most about this many times the larger of the two sides' own
_MOST_FROM_MEMORY = 16 * MIB  # in one block

Histogram = Sequence[tuple[int, int]]
Read = Callable[[Choice], Samples]
# Takes 0 for the base or 1, that catalog, some samples' numbers in it, and which of the load's samples they are.
ReadSide = Callable[[int, Catalog, Array, Array, Choice], Samples]


class Joined(Catalog):
    """The catalog of `base`, which has no sample twice. A sample outside of it gets a neighbour's fields."""

    def __init__(self, base: View, added: View, graft: Graft) -> None:
        self.base, self._selection, self._graft = base.catalog, base.sorted().selection, graft
        self.added = added if base.ascending else added.subset(base.selection.sorting())
        self.is_cut = self.base.is_cut
        entries = list(map(self._entry, self.base.entries, self.base.bounds.tolist()))
        super().__init__([*self.base.stores, *added.catalog.stores], entries, self._schema())
        self._kinds = [_kinds(self.base), _kinds(added.catalog)]

    @cached_property
    def identity(self) -> str:
        return f"{self.base.identity}+{identity_of(self._selection.label(), self.added.identity, self._graft.names)}"

    @property
    def name(self) -> str:
        return f"{self.base.name} with {self.added.catalog.name}"

    @property
    def seams(self) -> Array:
        return self.base.seams

    def origins(self, samples: Array) -> Array:
        return self.base.origins(samples)

    def corners(self, samples: Array) -> Array:
        return self.base.corners(samples)

    def borrowed(self) -> list[Array]:
        return self.base.borrowed() + self.added.catalog.borrowed()

    def rerouted(self, reroute: Reroute) -> Catalog:
        other = copy.copy(self)
        other.base = self.base.rerouted(reroute)
        other.added = replace(self.added, catalog=self.added.catalog.rerouted(reroute))
        other.stores = [*other.base.stores, *other.added.catalog.stores]
        return other

    def load(self, starts: Array, stops: Array, choose: Choice, space: Workspace) -> Samples:
        firsts, lasts = self._selection.count_below(starts), self._selection.count_below(stops)
        is_inside = bool((lasts - firsts == stops - starts).all())
        if is_inside and not any(kinds.any() for kinds in self._kinds):
            base = partial(self.base.load, starts, stops, space=space)
            return self._joined(base, partial(self.added.load, firsts, lasts, space), choose, space)
        is_in_runs = True, is_inside and not self.added.scattered

        def read(side: int, catalog: Catalog, numbers: Array, _: Array, own: Choice) -> Samples:
            return (
                catalog.load(*runs_of(numbers), own, space) if is_in_runs[side] else catalog.pick(numbers, own, space)
            )

        return self._by_layout(expand_runs(starts, stops - starts), read, choose, space)

    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples:
        def read(side: int, catalog: Catalog, numbers: Array, _: Array, own: Choice) -> Samples:
            return catalog.pick(numbers, own, space)

        return self._by_layout(samples, read, choose, space)

    def crop(self, starts: Array, stops: Array, boxes: Boxes, choose: Choice, space: Workspace) -> Samples:
        paths = frozenset(path[len(self._graft.place) :] for path in boxes.paths if self._graft.is_replaced(path))
        sides = boxes, boxes._replace(paths=paths)

        def read(side: int, catalog: Catalog, numbers: Array, which: Array, own: Choice) -> Samples:
            return catalog.crop(*runs_of(numbers), sides[side].at(which), own, space)

        return self._by_layout(expand_runs(starts, stops - starts), read, choose, space)

    def _by_layout(self, samples: Array, read: ReadSide, choose: Choice, space: Workspace) -> Samples:
        """Load apart the samples of each two layouts, which then join without a copy."""
        catalogs = self.base, self.added.catalog
        positions = np.minimum(self._selection.count_below(samples), len(self.added) - 1)
        numbers = samples, self.added.selection.at(positions)
        keys = np.zeros(len(samples), np.int64)
        for kinds, catalog, own in zip(self._kinds, catalogs, numbers):
            keys = keys * len(kinds) + (kinds[catalog.bounds.searchsorted(own, "right") - 1] if kinds.any() else 0)
        parts, owners = list[Samples](), np.zeros(len(samples), np.int64)
        for key in np.unique(keys):
            which = keys == key
            base, added = (partial(read, side, catalogs[side], numbers[side][which], which) for side in (0, 1))
            owners[which] = len(parts)
            parts.append(self._joined(base, added, choose, space))
        return interleave_samples(parts, owners)

    def _joined(self, base: Read, added: Read, choose: Choice, space: Workspace) -> Samples:
        graft = self._graft

        def of_base(layout: Layout) -> tuple[Sequence[int], Sequence[int]]:
            return _columns(layout, choose(layout), lambda n: not graft.is_replaced(layout.columns[n].path))

        def of_added(layout: Layout) -> tuple[Sequence[int], Sequence[int]]:
            specs = tuple(map(graft.moved, layout.columns))  # without a form, columns are chosen by their paths
            return _columns(
                layout, choose(Layout(specs, None, layout.linked)), lambda n: graft.is_replaced(specs[n].path)
            )

        samples = graft(base(of_base), added(of_added), space)
        for table in [samples] if isinstance(samples, Table) else samples.tables:
            wanted = {number for numbers in choose(table.layout) for number in numbers}
            table.columns = {number: column for number, column in table.columns.items() if number in wanted}
        return samples

    def _schema(self) -> Schema:
        ours, theirs, graft = self.base.schema, self.added.catalog.schema, self._graft
        moved = (replace(tally, path=graft.place + tally.path) for tally in theirs.tallies)
        new = scaled([one for one in moved if graft.is_replaced(one.path)], len(self.base), len(self.added.catalog))
        return Schema.of(
            [*(tally for tally in ours.tallies if not graft.is_replaced(tally.path)), *new],
            ours.keys if ours.keys is None or graft.place else ours.keys + graft.names,
            ours.classes + theirs.classes,
            ours.common_bytes + theirs.common_bytes,
            ours.complete and theirs.complete,
        )

    def _entry(self, entry: ShardEntry, start: int) -> ShardEntry:
        """Describe the samples of one of the base's entries, with their added fields."""
        added, even = self.added, np.append(np.arange(0, entry.samples, entry.block), entry.samples)
        positions = self._selection.count_below(start + (even if entry.borders is None else entry.borders))
        others = added.catalog.entries
        if added.ascending:
            last = positions[-1] - (positions[-1] - positions[0] == entry.samples)
            ends = added.selection.at(np.minimum([positions[0], last], len(added) - 1))
            low, high = (added.catalog.bounds.searchsorted(ends, "right") - 1).tolist()
            others = others[low : high + 1]
        samples = sum(one.samples for one in others)
        width, sizes = sum(one.bytes for one in others) / samples, sorted(pair for one in others for pair in one.sizes)
        block = _block(entry, others, width * np.diff(positions).max().item(), bool(added.catalog.stores))
        extra = _most_bytes(others, sizes[::-1], block, added.scattered or added.catalog.is_cut)
        if block == entry.block:
            large = tuple((number, size + extra) for number, size in entry.large_blocks)
            entry = replace(entry, block_bytes=entry.block_bytes + extra, large_blocks=large)
        else:
            own = _most_bytes([entry], sorted(entry.sizes)[::-1], block, entry.borders is not None)
            entry = replace(entry, block=block, block_bytes=own + extra, large_blocks=(), borders=None)
        layouts = {one.layout for one in others}
        return replace(
            entry,
            bytes=entry.bytes + int(width * entry.samples),
            stored=entry.stored + sum(one.stored for one in others) * entry.samples // samples,
            sizes=_added_up(sorted(entry.sizes)[::-1], sizes[::-1]),
            layout=f"{entry.layout}+{layouts.pop()}" if entry.layout and all(layouts) and len(layouts) == 1 else "",
            nodes=entry.nodes + max(one.nodes for one in others),
            requires=tuple(dict.fromkeys(name for one in (entry, *others) for name in one.requires)),
        )


def _block(entry: ShardEntry, others: Sequence[ShardEntry], added: float, is_stored: bool) -> int:
    """Return the samples that a shuffle keeps together, given the bytes that are `added` to one of the entry's blocks.

    Reading them takes up to a block more of each side, so they must be about as large as either's.
    """
    theirs = max(one.block_bytes for one in others) * is_stored
    most = _BLOCKS_IN_ONE * max(entry.block_bytes, theirs, 1) if is_stored else _MOST_FROM_MEMORY
    if added > most:
        return math.ceil(entry.block / math.ceil(added / most))
    return min(entry.samples, entry.block * max(1, math.ceil(theirs / max(1, entry.block_bytes + added))))


def _most_bytes(entries: Sequence[ShardEntry], sizes: Histogram, count: int, scattered: bool) -> int:
    """Return a bound on so many samples of some entries, which are consecutive unless `scattered`."""
    largest = sum(size * own for size, own in _added_up([(0, count)], sizes))
    blocks = [max([one.block_bytes, *(size for _, size in one.large_blocks)]) for one in entries]
    densest = max(size / one.block for size, one in zip(blocks, entries))
    return largest if scattered else min(largest, math.ceil(count * densest) + (len(entries) + 1) * max(blocks))


def _added_up(ours: Histogram, theirs: Histogram) -> tuple[tuple[int, int], ...]:
    """Return our samples' sizes if the largest got the largest of theirs, and so on. That bounds any k of them.

    >>> _added_up([(100, 2), (10, 3)], [(5, 1), (1, 2)])
    ((105, 1), (101, 1), (11, 3))
    """
    (sizes, ends), (more, their_ends) = ((own[0], own[1].cumsum()) for own in (np.array(ours).T, np.array(theirs).T))
    cuts = np.union1d(ends, their_ends[:-1][their_ends[:-1] < ends[-1]])
    sums = sizes[ends.searchsorted(cuts)] + more[np.minimum(their_ends.searchsorted(cuts), len(more) - 1)]
    return tuple(zip(sums.tolist(), np.diff(cuts, prepend=0).tolist()))


def _kinds(catalog: Catalog) -> Array:
    """Return for each entry a number that it shares with those of its layout."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(entry.layout, len(numbers)) for entry in catalog.entries])


def _columns(
    layout: Layout, chosen: tuple[Sequence[int], Sequence[int]], is_kept: Callable[[int], bool]
) -> tuple[list[int], list[int]]:
    """Return the chosen columns of one side that the samples keep, and those that tell their structures."""
    values, shapes = (
        [n for n in numbers if layout.columns[n].role == "field" and (layout.linked or is_kept(n))]
        for numbers in chosen
    )
    return values + [n for n in (layout.choices, layout.structure, layout.pool) if n is not None], shapes
