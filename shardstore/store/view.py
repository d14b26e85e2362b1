"""A choice of a catalog's samples and fields, numbered from zero."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from ..base.selection import Bitset, Chain, Numbers, Run, Selection, selection_of, set_bits
from ..base.values import Array, Fields
from ..base.workspace import PLAIN, Workspace
from ..columns.assemble import Assembler
from ..columns.layout import Layout
from ..columns.table import Samples
from ..read.load import Choice
from ..tree.objects import Classes
from .catalog import GROUP_BYTES, Catalog

_GLANCE = 1 << 18  # samples that an estimate looks at


@dataclass(frozen=True, eq=False)
class View:
    """`selection` gives the catalog's number for each sample."""

    catalog: Catalog
    selection: Selection
    assembler: Assembler
    origin: Selection | None = None  # each one's position in what `open` returned, where that is another number
    parts: tuple["View", ...] = ()  # that were opened as this one

    @classmethod
    def of(cls, catalog: Catalog, fields: Fields | None = None, classes: Classes | None = None) -> "View":
        """Return all of a catalog's samples."""
        return cls(catalog, Run(0, len(catalog)), Assembler(fields, classes or Classes(), catalog.name))

    def __len__(self) -> int:
        return len(self.selection)

    @cached_property
    def identity(self) -> str:
        """Equal for views of the same samples in the same order."""
        return self.catalog.identity + ("" if self.is_whole else f"[{self.selection.label()}]")

    @property
    def is_whole(self) -> bool:
        return not self.scattered and len(self) == len(self.catalog)

    @property
    def scattered(self) -> bool:
        return self.selection.scattered

    @property
    def ascending(self) -> bool:
        """Whether the samples are in the order in which they are stored, none of them twice."""
        return self.selection.ascending

    def indices(self, positions: Array) -> Array:
        """Return what `Store.indices` says of these samples."""
        if self.origin is None:
            return self.catalog.origins(self.selection.at(positions))
        return self.origin.at(positions)

    def subset(self, positions: range | Array) -> "View":
        """Return the view of these samples."""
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
            numbers = self.selection.numbers(start, start + len(own))
            for part in range(parts):
                set_bits(words[part], numbers[own == part])
        chosen = [Bitset(own) for own in words]
        edges = [own.at(np.array([0, len(own) - 1])).tolist() if len(own) else (0, -1) for own in chosen]
        ranges = [Run(first, last + 1) for first, last in edges]
        selections = (span if len(span) == len(own) else own for own, span in zip(chosen, ranges))
        return [View(self.catalog, selection, self.assembler) for selection in selections]

    def rereading(self, samples: int) -> float:
        """Estimate how often a pass in this order reads each block that it needs, if it loads so many at a time."""
        if self.ascending or not samples or self.catalog.block.max() == 1:
            return 1.0

        def blocks(numbers: Array) -> int:
            return len(np.unique(self.catalog.block_around(numbers)[0]))

        middle, loads = max(0, len(self) - samples) // 2, -(-len(self) // samples)
        some = self.selection.numbers(middle, middle + min(samples, _GLANCE))
        every = self.selection.at(np.arange(0, len(self), len(self) // _GLANCE + 1))
        return loads * blocks(some) / blocks(every)

    def sorted(self) -> "View":
        """Return the same samples in the order in which they are stored."""
        if self.ascending:
            return self
        parts = tuple(part.sorted() for part in self.parts)
        return View(self.catalog, Numbers(np.sort(self.selection.numbers())), self.assembler, None, parts)

    def _chosen_fields(self, layout: Layout) -> tuple[Sequence[int], Sequence[int]]:
        return self.assembler.needed(layout), ()

    def load(self, starts: Array, stops: Array, space: Workspace = PLAIN, choose: Choice | None = None) -> Samples:
        """Return the samples of these runs, in order, in memory that nothing else refers to."""
        choose = choose or self._chosen_fields
        if runs := self.selection.as_runs(starts, stops):
            return self.catalog.load(*runs, choose, space)
        return self.catalog.pick(self.selection.in_runs(starts, stops), choose, space)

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
        return selection.part(positions.start, positions.stop)
    return selection_of(selection.at(positions))


def joined(catalog: Catalog, parts: Sequence[View], assembler: Assembler) -> View:
    """Return views end to end. `catalog` has the catalog of each in turn."""
    shifts, count = [0, *accumulate(len(part.catalog) for part in parts)], sum(map(len, parts))
    selection: Selection = Run(0, count)
    if not all(part.ascending for part in parts):
        selection = Numbers(np.concatenate([part.selection.numbers() + shift for part, shift in zip(parts, shifts)]))
    elif count < len(catalog):
        selection = Chain([part.selection for part in parts], shifts) if parts[1:] else parts[0].selection
    is_whole = not selection.scattered and count == len(catalog)
    is_one_cut = catalog.is_cut and not parts[1:]  # whose samples go on naming the stored ones
    return View(catalog, selection, assembler, None if is_whole or is_one_cut else Run(0, count), tuple(parts))
