"""The sizes that `batch_limit` counts, from shapes alone: no values are read but a few small ones."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..base.library import library_of
from ..base.values import Array, Fields, Path
from ..base.workspace import PLAIN
from ..columns.assemble import Assembler
from ..columns.field import Field
from ..columns.gather import running_total
from ..columns.layout import ColumnSpec, Layout
from ..columns.schema import Tally
from ..columns.table import Samples, Table
from ..columns.unpack import Group, build_nodes, unpack
from ..errors import printable
from ..tree.leaves import WORDS, LeafType, carrier
from ..tree.nodes import Nodes, find_named, find_paths, leaves_under
from ..tree.objects import Classes
from .view import View

_STEP_BYTES = 1 << 22
_MAX_WAYS = 8  # of changing type. More than these are inside of a value that a batch only lists.
_GLANCE = 1024  # samples: most that differ show it early


def measure(view: View, names: Sequence[str], asker: str = "batch_limit") -> Array:
    """Return a row for each name, with each sample's size."""
    sizes, found = _scan(view, [partial(_AlikeRows.measure, name=name) for name in names])
    if len(view) and (unknown := [name for row, name in enumerate(names) if row not in found]):
        fields = [name for name, field in view.catalog.schema.fields(view.assembler.fields).items() if field.shape]
        raise ValueError(
            f'{asker} cannot count {unknown[0]!r} in {printable(view.catalog.name)}. It counts "nodes" and "edges" '
            f'of graphs, "bytes", or the length of a field: {fields[:30]}.'
        )
    return sizes


def shapes(view: View, name: str, start: int = 0) -> Array:
    """Return a row for each sample, with the shape of a field. An error counts the samples from `start`."""
    fields = view.catalog.schema.fields(view.assembler.fields)
    if not len(view):
        return np.empty((0, len(fields[name].shape) if name in fields else 0), np.int64)
    if (known := fields.get(name)) and known.samples == len(view.catalog) and None not in known.shape:
        return np.tile(np.array(known.shape, np.int64), (len(view), 1))
    first = view.subset(range(1))
    axes = range(-1, max(0, _scan(first, [partial(_AlikeRows.length, name=name, axis=-1)])[0].item() - 1))
    rows, found = _scan(view, [partial(_AlikeRows.length, name=name, axis=axis) for axis in axes])
    if not found and not known:
        raise ValueError(printable(f"{view.catalog.name} has no field {name!r}. Its fields are {list(fields)[:50]}."))
    if (wrong := (rows[0] != rows[0, 0]) | (rows[0] == 0)).any():
        sample = wrong.argmax()
        cause = (
            f"has {rows[0, sample] - 1} axes there, and sample {start} has {rows[0, 0] - 1}"
            if rows[0, sample]
            else "has none"
        )
        raise ValueError(
            printable(f"{view.catalog.name} has no table of shapes for {name!r}: sample {start + sample} {cause}.")
            + " Leave such samples out with subset()."
        )
    return np.ascontiguousarray(rows[1:].T)


def changes(
    view: View, asked: Mapping[Path, Collection[int]], counts: Callable[[Array], Array] | None = None
) -> dict[int, list[tuple[Path, int | None]]]:
    """Find samples that differ from the one before at a stored path: in type, or along one of the axes `asked` for.

    Return the first position that `counts` for each way to differ, with its path and its axis (None for the type).
    """
    found: dict[int, list[tuple[Path, int | None]]] = {}
    axes, ways = {path: set(own) for path, own in asked.items()}, {path: set[int]() for path in asked}
    schema = view.catalog.schema
    plain = {one.path for one in schema.tallies if one.samples == len(view.catalog)}  # of one type in all samples
    start, step = 0, _GLANCE
    while start < len(view) - 1:
        open_ways = [(path, axis) for path in asked for axis in axes[path]]
        open_ways += [(path, None) for path in asked if path not in plain and len(ways[path]) < _MAX_WAYS]  # type: ignore[misc]
        if not open_ways:
            break
        part = view.subset(range(start, min(start + step, len(view))))
        rows, _ = _scan(part, [partial(_AlikeRows.outline, path=path, axis=axis) for path, axis in open_ways])
        for (path, axis), row in zip(open_ways, rows):
            types = np.diff(row >> 32)
            positions = np.flatnonzero(types if axis is None else (np.diff(row) != 0) & (types == 0))
            positions = positions[counts(positions + start + 1)] if counts and len(positions) else positions
            for way, first in zip(*(one.tolist() for one in np.unique(types[positions], return_index=True))):
                if axis is not None or way not in ways[path]:
                    found.setdefault(positions.item(first) + start + 1, []).append((path, axis))
                    ways[path].add(way) if axis is None else axes[path].discard(axis)
        start, step = start + step - 1, max(_GLANCE, min(8 * step, _STEP_BYTES // len(open_ways)))
    return found


def _types_in(view: View, paths: Sequence[Path]) -> dict[Path, list[LeafType]]:
    """Return the types that a view's own samples have at these stored paths."""
    numbers: dict[LeafType | None, int] = {None: 0}
    found: dict[Path, set[int]] = {path: set() for path in paths}

    def number_of(path: Path, rows: _AlikeRows) -> Array:
        return rows.by_type(path, lambda field: numbers.setdefault(field.type, len(numbers)))

    step, ordered = max(1, _STEP_BYTES // len(paths)), view.sorted()
    for start in range(0, len(view), step):
        part = ordered.subset(range(start, min(start + step, len(view))))
        for path, row in zip(paths, _scan(part, [partial(number_of, path) for path in paths])[0]):
            found[path].update(np.flatnonzero(np.bincount(row)).tolist())
    return {path: [one for one, number in numbers.items() if one and number in found[path]] for path in paths}


def with_types_in(view: View, tallies: Sequence[Tally]) -> list[Tally]:
    """Count the tallies of types that the view lacks for one that it has."""
    by_path: dict[Path, list[Tally]] = defaultdict(list)
    for tally in tallies:
        by_path[tally.path].append(tally)
    found = _types_in(view, several) if (several := [path for path, own in by_path.items() if own[1:]]) else {}
    for path, types in found.items():
        kept = [tally for tally in by_path[path] if tally.type in types]
        for other in [tally for tally in by_path[path] if tally.type not in types] if kept else ():
            shape = other.shape if other.type.ndim == kept[0].type.ndim else kept[0].shape
            kept[0] += replace(other, shape=shape, places="")
        by_path[path] = kept
    return [tally for own in by_path.values() for tally in own]


def first_structure(view: View, fields: Fields | None) -> Nodes:
    """Return the structure of a view's first sample, with these fields."""
    first, chosen = (
        view.selection.numbers(0, 1).item(),
        replace(view, assembler=Assembler(fields, Classes(), view.catalog.name)),
    )
    return next(_Shapes(chosen, first, first + 1).groups()).recipe.nodes


def _scan(view: View, measures: Sequence[Callable[["_AlikeRows"], Array | int | None]]) -> tuple[Array, set[int]]:
    """Return a row for each measure, and the rows that any sample has a value in."""
    catalog, wanted = view.catalog, view.sorted().selection
    sizes = np.zeros((len(measures), len(view)), np.int64)
    order = None if view.ascending else view.selection.sorting()
    found: set[int] = set()
    for number, entry in enumerate(catalog.entries):
        blocks = max(1, _STEP_BYTES // (entry.block * 16 * entry.nodes if entry.layout else max(1, entry.block_bytes)))
        end = int(catalog.bounds[number + 1])
        for start in range(int(catalog.bounds[number]), end, blocks * entry.block):
            stop = min(start + blocks * entry.block, end)
            first, last = wanted.count_below(np.array([start, stop])).tolist()
            if first < last:
                part = np.zeros((len(measures), stop - start), np.int64)
                for group in _Shapes(view, start, stop).groups():
                    for row, one in enumerate(measures):
                        if (values := one(group)) is not None:
                            part[row, group.rows] = values
                            found.add(row)
                places = slice(first, last) if order is None else order[first:last]
                sizes[:, places] = part[:, wanted.numbers(first, last) - start]
    return sizes, found


class _Shapes:
    """The shapes of consecutive samples of one entry. Values are read when they are asked for."""

    def __init__(self, view: View, start: int, stop: int) -> None:
        self.view, self.start, self.stop = view, start, stop
        self.samples = self.load(lambda spec: spec.role != "field")

    def load(self, wanted: Callable[[ColumnSpec], bool]) -> Samples:
        def choose(layout: Layout) -> tuple[list[int], list[int]]:
            needed = self.view.assembler.needed(layout)
            values = [number for number in needed if wanted(layout.columns[number])]
            return values, [number for number in needed if number not in values]

        return self.view.catalog.load(np.array([self.start]), np.array([self.stop]), choose, PLAIN)

    def groups(self) -> Iterator["_AlikeRows"]:
        return (_AlikeRows(self, group) for group in unpack(self.view.assembler, self.samples))


class _AlikeRows:
    """The samples of some shapes that have one form."""

    def __init__(self, source: _Shapes, group: Group) -> None:
        self.source, self.group, self.recipe = source, group, group.recipe
        self.rows = np.arange(group.count) if group.samples is None else group.samples
        self.paths = find_paths(self.recipe.nodes)
        self._leaves = {path: leaf for leaf, path in reversed(self.recipe.paths.items())}

    def shapes(self, leaf: int) -> Array:
        return self.group.field(leaf).shapes()

    def loaded(self, wanted: Callable[[ColumnSpec], bool]) -> Group:
        """Return the same samples with the values of some columns."""
        loaded = self.source.load(wanted)
        table = loaded if isinstance(loaded, Table) else loaded.tables[loaded.which[self.rows[0]]]
        return Group(self.group.assembler, table, self.recipe, self.group.rows, None)

    def values(self, leaf: int) -> Array:
        if leaf in self.recipe.pooled:
            return self.group.field(leaf).items()
        return self.loaded(self.group.table.layout.columns[self.recipe.columns[leaf]].__eq__).field(leaf).items()

    def by_type(self, path: Path, rate: Callable[[Field], Array | int]) -> Array:
        """Return for each row what `rate` says of its field at a stored path, or 0 where there is none."""
        rates = np.zeros(self.source.samples.count, np.int64)
        for field in self.group.fields(self._leaves[path]) if path in self._leaves else ():
            rates[slice(None) if field.samples is None else field.samples] = rate(field)
        return rates[self.rows]

    def outline(self, path: Path, axis: int | None) -> Array:
        """Return a hash of each row's type in the high half, and its length along an axis in the low half."""
        leaf = self._leaves.get(path, -1)

        def rate(field: Field) -> Array | int:
            lengths: Array | int = 0
            if field.type == WORDS == self.recipe.nodes[leaf].meta and axis == 0:
                lengths = self._lengths(leaf)[
                    slice(None) if field.samples is None else self.rows.searchsorted(field.samples)
                ]
            elif field.type and field.type.family != "text" and axis is not None and axis < field.type.ndim:
                lengths = field.shapes()[:, axis]
            return (zlib.crc32(repr(field.type).encode()) >> 1 << 32) + (lengths & 0xFFFFFFFF)

        return self.by_type(path, rate)

    def _lengths(self, leaf: int) -> Array:
        if self.recipe.nodes[leaf].meta != WORDS:
            return self.shapes(leaf)[:, 0]
        ends = np.flatnonzero(self.values(leaf) == 0).searchsorted(running_total(self.shapes(leaf)[:, 0]))
        return np.diff(ends) + 1

    def length(self, name: str, axis: int) -> Array | int | None:
        """Return each row's length along an axis of a field. For axis -1, return one more than its number of axes."""
        if (number := find_named(self.recipe.nodes, name)) is None:
            return None
        if (node := self.recipe.nodes[number]).kind == "list" or node.meta == WORDS:
            return 2 if axis < 0 else self.measure(name)

        def rate(field: Field) -> Array | int:
            axes = -1 if field.type is None else 0 if field.type.family == "text" else field.type.ndim
            return axes + 1 if axis < 0 else field.shapes()[:, axis] if axis < axes else 0

        return self.by_type(self.recipe.paths.get(number, self.paths[number]), rate)

    def measure(self, name: str) -> Array | int | None:
        nodes = self.recipe.nodes
        if name == "bytes":
            leaves = self.recipe.builder.inputs
            return sum(self.shapes(leaf).prod(axis=1) * carrier(nodes[leaf].meta).itemsize for leaf in leaves)
        libraries = {n: library_of(nodes[n].meta[0]) for n in self.paths if nodes[n].kind == "foreign"}
        if counts := [one.count(_Objects(self, n), name) for n, one in libraries.items() if name in one.counts]:
            return sum(counts)
        if (number := find_named(nodes, name)) is None:
            return None
        if (node := nodes[number]).kind == "leaf":
            return self._lengths(number) if node.meta.ndim else None
        return len(node.values or node.args or node.keys) if node.kind != "foreign" else None


class _Objects:
    """A library's objects at one node of a group: the `Stored` that it counts."""

    def __init__(self, group: _AlikeRows, top: int) -> None:
        self._group, self._top, self._leaves = group, top, leaves_under(group.recipe.nodes, top)
        self.meta: dict[str, Any] = json.loads(group.recipe.nodes[top].meta[1])
        self.shapes = {path: group.shapes(leaf) for path, leaf in self._leaves.items()}

    def values(self, path: Path) -> Array:
        return self._group.values(self._leaves[path])

    def built(self) -> list[Any]:
        return [nodes[self._top] for nodes in build_nodes([self._group.loaded(lambda _: True)])[0]]
