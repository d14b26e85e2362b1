"""A choice of a catalog's samples and fields, numbered from zero."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from ..base.bitset import Bitset, Chain, Selection, numbers_at, set_bits
from ..base.sizes import MIB
from ..base.values import Array
from ..base.workspace import PLAIN, Workspace
from ..columns.assemble import Assembler
from ..columns.gather import expand_runs
from ..columns.layout import Layout
from ..columns.table import Samples, join_samples
from ..read.load import Choice, load_runs
from .catalog import Catalog

_GLANCE = 1 << 18  # samples that an estimate looks at
GROUP_BYTES = 4 * MIB  # scattered samples are picked from about this much at a time


@dataclass(frozen=True, eq=False)
class View:
    """`selection` gives the catalog's number for each sample."""

    catalog: Catalog
    selection: Selection
    assembler: Assembler
    origin: Selection | None = None  # each one's position in what `open` returned, where that is another number
    parts: tuple["View", ...] = ()  # that were opened as this one

    def __len__(self) -> int:
        return len(self.selection)

    @cached_property
    def identity(self) -> str:
        """Equal for views of the same samples in the same order."""
        if isinstance(self.selection, range):
            whole = len(self) == len(self.catalog)
            return self.catalog.identity + ("" if whole else f"[{self.selection.start}:{self.selection.stop}]")
        digest = hashlib.sha256()
        if isinstance(self.selection, Chain) and (text := self.selection.describe()):
            digest.update(text.encode())
        else:
            for numbers in [self.selection] if isinstance(self.selection, np.ndarray) else self.selection.slices():
                digest.update(numbers.data)
        return f"{self.catalog.identity}[{digest.hexdigest()[:12]}]"

    @property
    def scattered(self) -> bool:
        return not isinstance(self.selection, range)

    @cached_property
    def ascending(self) -> bool:
        """Whether the samples are in the order in which they are stored, none of them twice."""
        return not isinstance(self.selection, np.ndarray) or bool((self.selection[1:] > self.selection[:-1]).all())

    def subset(self, positions: range | Array) -> "View":
        """Return the view of these samples. Consecutive ones are kept as a range, which streams fastest."""
        origin = None if self.origin is None else _selected(self.origin, positions)
        return View(self.catalog, _selected(self.selection, positions), self.assembler, origin)

    def divided(self, owners: Iterable[tuple[int, Array]], parts: int) -> list["View"]:
        """Return a view of each part's samples. `owners` gives the part of each sample, from some position on."""
        if (
            self.origin is not None or not self.ascending or 32 * len(self) < parts * len(self.catalog)
        ):  # arrays are then no larger
            every = np.concatenate([np.empty(0, np.int64), *(own for _, own in owners)])
            ends = np.bincount(every, minlength=parts).cumsum()[:-1]
            return [self.subset(part) for part in np.split(np.argsort(every, kind="stable"), ends)]
        words = np.zeros((parts, len(self.catalog) // 64 + 1), "<u8")
        for start, own in owners:
            numbers = self.selection[start : start + len(own)]
            numbers = np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
            for part in range(parts):
                set_bits(words[part], numbers[own == part])
        chosen = [Bitset(own) for own in words]
        ranges = [range(int(own[0]), int(own[-1]) + 1) if len(own) else range(0) for own in chosen]
        selections = (span if len(span) == len(own) else own for own, span in zip(chosen, ranges))
        return [View(self.catalog, selection, self.assembler) for selection in selections]

    def rereading(self, samples: int) -> float:
        """Estimate how often a pass in this order reads each block that it needs, if it loads so many at a time."""
        if self.ascending or not samples or self.catalog.block.max() == 1:
            return 1.0

        def blocks(numbers: Array) -> int:
            return len(np.unique(self.catalog.block_around(numbers)[0]))

        middle, loads = max(0, len(self) - samples) // 2, -(-len(self) // samples)
        some = np.asarray(self.selection[middle : middle + min(samples, _GLANCE)])
        every = np.asarray(self.selection[:: len(self) // _GLANCE + 1])
        return loads * blocks(some) / blocks(every)

    def sorted(self) -> "View":
        """Return the same samples in the order in which they are stored."""
        if self.ascending:
            return self
        parts = tuple(part.sorted() for part in self.parts)
        return View(self.catalog, np.sort(np.asarray(self.selection)), self.assembler, None, parts)

    def _chosen_fields(self, layout: Layout) -> tuple[Sequence[int], Sequence[int]]:
        return self.assembler.needed(layout), ()

    def load(self, starts: Array, stops: Array, space: Workspace = PLAIN, choose: Choice | None = None) -> Samples:
        """Return the samples of these runs, in order, in memory that nothing else refers to."""
        choose, selection = choose or self._chosen_fields, self.selection
        if isinstance(selection, range):
            return load_runs(self.catalog, starts + selection.start, stops + selection.start, choose, space)
        if isinstance(selection, Chain) and (stops > starts).all():
            firsts, lasts = selection[starts], selection[stops - 1]
            if (lasts - firsts == stops - 1 - starts).all():
                return load_runs(self.catalog, firsts, lasts + 1, choose, space)
        if isinstance(selection, Bitset) and 32 * len(starts) < (stops - starts).sum():
            samples = np.concatenate([selection[a:b] for a, b in zip(starts.tolist(), stops.tolist())])
        else:
            samples = selection[expand_runs(starts, stops - starts)]
        return _load_scattered(self.catalog, samples, choose, space)

    def load_range(self, start: int, stop: int, space: Workspace = PLAIN) -> Samples:
        return self.load(np.array([start]), np.array([stop]), space)

    def scan(self) -> Iterator[Samples]:
        """Yield all samples in order, some megabytes at a time."""
        mean = sum(entry.bytes for entry in self.catalog.entries) // max(1, len(self.catalog))
        step = max(1, (GROUP_BYTES if self.ascending else 8 * GROUP_BYTES) // max(16, mean))
        for start in range(0, len(self), step):
            yield self.load_range(start, min(start + step, len(self)))


def _selected(selection: Selection, positions: range | Array) -> Selection:
    if isinstance(positions, range):
        return selection[positions.start : positions.stop]
    chosen = numbers_at(selection, positions)
    if not len(chosen):
        return range(0)
    is_run = chosen[-1] - chosen[0] == len(chosen) - 1 and (chosen[1:] > chosen[:-1]).all()
    return range(int(chosen[0]), int(chosen[-1]) + 1) if is_run else chosen


def joined(catalog: Catalog, parts: Sequence[View], assembler: Assembler) -> View:
    """Return views end to end. `catalog` has the stores of each in turn."""
    shifts, count = [0, *accumulate(len(part.catalog) for part in parts)], sum(map(len, parts))
    selection: Selection = range(count)
    if not all(part.ascending for part in parts):
        selection = np.concatenate([numbers_at(p.selection, np.arange(len(p))) + at for p, at in zip(parts, shifts)])
    elif count < len(catalog):
        selection = Chain([part.selection for part in parts], shifts) if parts[1:] else parts[0].selection
    is_whole = isinstance(selection, range) and count == len(catalog)
    return View(catalog, selection, assembler, None if is_whole else range(count), tuple(parts))


def _block_starts(catalog: Catalog, samples: Array) -> Array:
    """Return where each block begins among sorted samples, and where the last ends. Few samples are looked at."""
    is_first = np.zeros(len(samples) + 1, bool)
    is_first[[0, -1]], probes = True, np.arange(0, len(samples), 32)
    while len(probes):
        found = samples.searchsorted(catalog.block_around(samples[probes])[1])
        probes = np.unique(found[~is_first[found]])
        is_first[probes] = True
    return is_first.nonzero()[0]


def _load_scattered(catalog: Catalog, samples: Array, choose: Choice, space: Workspace) -> Samples:
    """Read each block once, and keep only what is wanted of it."""
    order = None if (samples[1:] >= samples[:-1]).all() else np.argsort(samples, kind="stable")
    wanted = samples if order is None else samples[order]
    firsts, parts = _block_starts(catalog, wanted), []
    blocks = 1 + GROUP_BYTES // max(1, *(entry.block_bytes for entry in catalog.entries))
    is_final = len(firsts) <= blocks + 1 and order is None
    for bounds in (firsts[first : first + blocks + 1] for first in range(0, len(firsts) - 1, blocks)):
        starts, stops = wanted[bounds[:-1]], wanted[bounds[1:] - 1] + 1
        rows = wanted[bounds[0] : bounds[-1]] + ((stops - starts).cumsum() - stops).repeat(np.diff(bounds))
        is_whole = rows[-1] + 1 == len(rows) and bool((np.diff(rows) == 1).all())
        loaded = load_runs(catalog, starts, stops, choose, space if is_final and is_whole else space.scratch)
        parts.append(loaded if is_whole else loaded.take(rows, space if is_final else space.scratch))
    joined = join_samples(parts, space if order is None else space.scratch)
    if order is None:
        return joined
    parts.clear()
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return joined.take(places, space)
