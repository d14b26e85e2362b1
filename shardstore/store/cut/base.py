"""What windows, patches and packed rows share: each sample is a list of pieces of a view's samples."""

import copy
import math
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...base.values import Array, Fields, Path
from ...base.workspace import Workspace
from ...columns.assemble import Assembler
from ...columns.boxes import Boxes, cropped
from ...columns.field import Field, nones
from ...columns.gather import expand_runs, runs_of
from ...columns.layout import CHOICES, ColumnSpec, Layout, Structure
from ...columns.schema import Schema, Tally
from ...columns.table import Samples, interleave_samples, join_samples
from ...columns.unpack import unpack
from ...errors import printable
from ...formats.entry import Histogram, ShardEntry, most_of
from ...formats.index import IndexRef
from ...read.load import Choice
from ...tree.leaves import LeafType, carrier
from ...tree.nodes import Nodes, class_names, find_paths, leaf_numbers, top_level_fields
from ...tree.objects import Classes
from ..catalog import GROUP_BYTES, Catalog, Reroute, identity_of
from ..measure import with_types_in
from ..view import View


class CutCatalog(Catalog):
    """A kind says where its samples start and how to `pick` them. Orders see one entry, and nothing else of it."""

    is_cut = True
    fields: Fields | None = None  # of the base's `fields=`, if its own samples are still to be narrowed to them

    def __init__(self, base: View, *arguments: object) -> None:
        """It has no samples until it is described."""
        super().__init__(base.catalog.stores, [], Schema())
        # Pieces are read as leaves, so the user's classes have no part in it.
        self.base = replace(base, assembler=Assembler(base.assembler.fields, Classes(), base.catalog.name))
        # It starts with the base's, by which a state that an append has spoiled finds the version to open.
        self._identity = (
            f"{base.catalog.identity}/{identity_of(type(self).__name__.lower(), base.identity, *arguments)}"
        )

    def describe(self, schema: Schema, like: ShardEntry) -> None:
        """Give it the samples of an entry."""
        stored = sum(entry.stored for entry in self.base.catalog.entries) * len(self.base) // len(self.base.catalog)
        Catalog.__init__(self, self.stores, [replace(like, stored=stored)] * bool(like.samples), schema)

    @property
    def identity(self) -> str:
        return self._identity

    def borrowed(self) -> list[Array]:
        return self.base.catalog.borrowed()

    def rerouted(self, reroute: Reroute) -> Catalog:
        other = copy.copy(self)
        other.base = replace(self.base, catalog=self.base.catalog.rerouted(reroute))
        other.stores = other.base.catalog.stores
        return other

    def origins(self, samples: Array) -> Array:
        return self.base.indices(self.starts_at(samples)) if len(samples) else samples

    def load(self, starts: Array, stops: Array, choose: Choice, space: Workspace) -> Samples:
        return self.pick(expand_runs(starts, stops - starts), choose, space)

    def crop(self, starts: Array, stops: Array, boxes: Boxes, choose: Choice, space: Workspace) -> Samples:
        """Put few samples together at a time, since the budget counts only what is cut out of them."""
        samples, step = expand_runs(starts, stops - starts), max(1, GROUP_BYTES // self.entries[0].sizes[0][0])
        done, waiting, scratch = list[Samples](), list[Samples](), space.scratch

        def with_values(layout: Layout) -> tuple[Sequence[int], Sequence[int]]:
            return [number for numbers in choose(layout) for number in numbers], ()

        for lot in (slice(first, first + step) for first in range(0, len(samples), step)):
            waiting.append(cropped(*self.around(samples[lot], boxes.at(lot), with_values, scratch), scratch))
            # Small buffers would stay with malloc once they are freed.
            if lot.stop >= len(samples) or len(waiting) * waiting[-1].sizes().sum() >= GROUP_BYTES:
                joined, waiting = join_samples(waiting, scratch), []
                done.append(joined.take(slice(0, joined.count), space))
        return interleave_samples(done, np.arange(len(done)).repeat([part.count for part in done]))

    def around(self, samples: Array, boxes: Boxes, choose: Choice, space: Workspace) -> tuple[Samples, Boxes]:
        """Return at least as much of some samples as these boxes need, and where the boxes are in that."""
        return self.pick(samples, choose, space), boxes

    @abstractmethod
    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples: ...

    @abstractmethod
    def starts_at(self, samples: Array) -> Array:
        """Return the base's sample in which each of these starts."""

    def refusal(self, cause: str) -> ValueError:
        return ValueError(printable(f"cannot cut {self.name} into {type(self).__name__.lower()}: {cause}"))

    def has_one_layout(self) -> bool:
        layouts = {entry.layout for entry in self.base.catalog.entries}
        return len(layouts) == 1 and "" not in layouts

    def largest_sample(self) -> int:
        return max(max(entry.sizes)[0] for entry in self.base.catalog.entries)

    def sizes_of(self, count: int, copies: int, size: Callable[[int], int]) -> Histogram:
        """Bound the sizes of samples, of which `copies` share one of the base's, by the largest that each is cut from.

        The largest come first. So one odd value does not make them all count as large, which would shrink every
        window of the shuffle.
        """
        found, repeats = Counter[int](), not self.base.sorted().ascending
        for stored, own in sorted((pair for entry in self.base.catalog.entries for pair in entry.sizes), reverse=True):
            if taken := count if repeats else min(count, own * copies):
                found[size(stored)], count = found[size(stored)] + taken, count - taken
        return tuple(found.items())

    def tallies(self) -> list[Tally]:
        """Return the base's tallies, without the types that only samples outside of its view have."""
        tallies = self.base.catalog.schema.tallies
        return list(tallies) if self.base.is_whole else with_types_in(self.base, tallies)

    def base_types(self, nodes: Nodes) -> dict[Path, set[LeafType]]:
        """Return the types that the base has at each leaf or None of a structure."""
        paths = {path: nodes[n] for n, path in find_paths(nodes).items() if nodes[n].kind in ("leaf", "none")}
        types = {path: {node.meta} - {None} for path, node in paths.items()}
        for tally in self.tallies():
            types.get(tally.path, set()).add(tally.type)
        return types

    def read(
        self, starts: Array, stops: Array, values: Collection[Path], space: Workspace, boxes: Boxes | None = None
    ) -> dict[Path, list[Field]]:
        """Return every leaf of runs of the base's catalog, with the values of some. It is None where it is lacking."""
        catalog, choose = self.base.catalog, partial(self._columns, values)
        samples = (
            catalog.load(starts, stops, choose, space)
            if boxes is None
            else catalog.crop(starts, stops, boxes, choose, space)
        )
        groups = unpack(self.base.assembler, samples)
        found: dict[Path, list[Field]] = defaultdict(list)
        leaves = [
            {path: n for n, path in find_paths(nodes).items() if nodes[n].kind in ("leaf", "none")}
            for nodes in (group.recipe.nodes for group in groups)
        ]
        for path in dict.fromkeys([*values, *(path for own in leaves for path in own)]):
            for group, own in zip(groups, leaves):
                found[path] += group.fields(own[path]) if path in own else [nones(group.count, group.samples)]
        return found

    def runs_at(self, positions: Array) -> tuple[Array, Array]:
        """Return some of the base's samples as runs of its catalog."""
        return runs_of(self.base.selection.at(positions))

    def _columns(self, values: Collection[Path], layout: Layout) -> tuple[list[int], list[int]]:
        needed = {n: layout.columns[n] for n in self.base.assembler.needed(layout)}
        is_read = {n: spec.role != "field" or spec.path in values for n, spec in needed.items()}
        return [n for n in needed if is_read[n]], [n for n in needed if not is_read[n]]


def entry_of(sizes: Histogram, nodes: int, layout: str, borders: Array | int, block_bytes: int) -> ShardEntry:
    """Return an entry for samples of these sizes. A number in place of `borders` is the length of each block."""
    samples, block = (
        sum(count for _, count in sizes),
        borders if isinstance(borders, int) else np.diff(borders).max(initial=1).item(),
    )
    blocks = max(1, min(block, samples)), block_bytes, ()
    entry = ShardEntry("", samples, most_of(sizes, samples), 0, IndexRef(0, 0, 0), *blocks, sizes, layout, nodes)
    return entry if isinstance(borders, int) else replace(entry, borders=borders)


def form_of(
    nodes: Nodes, shapes: Sequence[tuple[int | None, ...]], largest: Sequence[int], samples: int
) -> tuple[Layout, Schema]:
    """Return the layout and the schema of samples with one structure, given each leaf's shape and its most bytes."""
    paths, leaves = find_paths(nodes), leaf_numbers(nodes)
    specs = tuple(ColumnSpec("field", paths[leaf], nodes[leaf].meta) for leaf in leaves)
    choices = [node for node in nodes if node.kind == "choice"]
    rare = {node.values[0] for node in choices}  # how many samples have these is not known
    tallies = (
        Tally(*spec[1:], shape, max(0, samples - (leaf in rare)), samples * size, size)
        for leaf, spec, shape, size in zip(leaves, specs, shapes, largest)
    )
    form = Structure(nodes, {leaf: number for number, leaf in enumerate(leaves)}).text()
    return Layout(specs + (CHOICES,) * bool(choices), form), Schema(
        tuple(tallies), True, tuple(top_level_fields(nodes)), 0, tuple(class_names(nodes))
    )


def nbytes(leaf_type: LeafType, shape: Sequence[int]) -> int:
    return math.prod(shape) * carrier(leaf_type).itemsize
