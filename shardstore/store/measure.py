"""The sizes that `batch_limit` counts, from shapes alone: no values are read but a few small ones."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..base.library import library_of
from ..base.values import Array, Path
from ..base.workspace import PLAIN
from ..columns.assemble import Assembler, Recipe, chosen_in, pooled_columns
from ..columns.gather import running_total
from ..columns.layout import ColumnSpec, Layout
from ..columns.table import Table
from ..errors import printable
from ..read.load import load_runs
from ..tree.leaves import WORDS, LeafType, carrier
from ..tree.nodes import Nodes, find_paths, leaves_under, path_text
from ..tree.objects import Classes
from .view import View

_STEP_BYTES = 1 << 22
_MAX_WAYS = 8  # more than these are inside of a value that a batch only lists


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


def changes(view: View, paths: Sequence[Path]) -> Iterator[Array]:
    """Yield positions at which a sample's type or shape at a stored path is not that of the one before.

    Each array is of one path and one way to differ. Only a few ways are looked for.
    """
    step = max(2, _STEP_BYTES // len(paths))
    ways: dict[Path, set[int]] = {path: set() for path in paths}
    for start in range(0, len(view) - 1, step - 1):
        if not (open_paths := [path for path in paths if len(ways[path]) < _MAX_WAYS]):
            return
        part = view.subset(range(start, min(start + step, len(view))))
        for path, outline in zip(open_paths, _scan(part, [partial(_AlikeRows.outline, path=p) for p in open_paths])[0]):
            steps = np.diff(outline)
            for way in np.unique(steps[steps != 0])[:_MAX_WAYS].tolist():
                ways[path].add(way)
                yield np.flatnonzero(steps == way) + start + 1


def types_in(view: View, paths: Sequence[Path]) -> dict[Path, list[LeafType]]:
    """Return the types that a view's own samples have at these stored paths."""
    numbers: dict[LeafType | None, int] = {None: 0}
    found: dict[Path, set[int]] = {path: set() for path in paths}

    def number_of(path: Path, rows: _AlikeRows) -> Array:
        return rows.by_type(path, lambda leaf_type, _: numbers.setdefault(leaf_type, len(numbers)))

    step, ordered = max(1, _STEP_BYTES // len(paths)), view.sorted()
    for start in range(0, len(view), step):
        part = ordered.subset(range(start, min(start + step, len(view))))
        for path, row in zip(paths, _scan(part, [partial(number_of, path) for path in paths])[0]):
            found[path].update(np.flatnonzero(np.bincount(row)).tolist())
    return {path: [one for one, number in numbers.items() if one and number in found[path]] for path in paths}


def first_structure(view: View) -> Nodes:
    """Return the structure of a view's first sample, with all its fields."""
    first, whole = int(view.selection[0]), replace(view, assembler=Assembler(None, Classes(), view.catalog.name))
    return next(_Shapes(whole, first, first + 1).groups()).recipe.nodes


def _scan(view: View, measures: Sequence[Callable[["_AlikeRows"], Array | int | None]]) -> tuple[Array, set[int]]:
    """Return a row for each measure, and the rows that any sample has a value in."""
    catalog, selection = view.catalog, view.selection
    sizes = np.zeros((len(measures), len(view)), np.int64)
    order = None if view.ascending else np.argsort(np.asarray(selection), kind="stable")
    wanted: Any = selection if order is None else np.asarray(selection)[order]
    found: set[int] = set()
    for number, entry in enumerate(catalog.entries):
        blocks = max(1, _STEP_BYTES // (entry.block * 16 * entry.nodes if entry.layout else max(1, entry.block_bytes)))
        end = int(catalog.bounds[number + 1])
        for start in range(int(catalog.bounds[number]), end, blocks * entry.block):
            stop = min(start + blocks * entry.block, end)
            if isinstance(wanted, range):
                first, last = (min(max(bound - wanted.start, 0), len(wanted)) for bound in (start, stop))
            else:
                first, last = wanted.searchsorted((start, stop)).tolist()
            if first < last:
                part = np.zeros((len(measures), stop - start), np.int64)
                for group in _Shapes(view, start, stop).groups():
                    for row, one in enumerate(measures):
                        if (values := one(group)) is not None:
                            part[row, group.rows] = values
                            found.add(row)
                places = slice(first, last) if order is None else order[first:last]
                sizes[:, places] = part[:, np.asarray(wanted[first:last]) - start]
    return sizes, found


class _Shapes:
    """The shapes of consecutive samples of one shard. Values are read when they are asked for."""

    def __init__(self, view: View, start: int, stop: int) -> None:
        self.view, self.start, self.stop = view, start, stop
        self.table = self.load(lambda spec: spec.role != "field")

    def load(self, wanted: Callable[[ColumnSpec], bool]) -> Table:
        def choose(layout: Layout) -> tuple[list[int], list[int]]:
            needed = self.view.assembler.needed(layout)
            values = [number for number in needed if wanted(layout.columns[number])]
            return values, [number for number in needed if number not in values]

        table = load_runs(self.view.catalog, np.array([self.start]), np.array([self.stop]), choose, PLAIN)
        assert isinstance(table, Table)
        return table

    def groups(self) -> Iterator["_AlikeRows"]:
        for recipe, rows in self.view.assembler.by_recipe(self.table):
            yield _AlikeRows(self, recipe, np.arange(self.table.count) if rows is None else rows)


class _AlikeRows:
    """The samples of some shapes that have one form."""

    def __init__(self, source: _Shapes, recipe: Recipe, rows: Array) -> None:
        self.source, self.recipe, self.rows = source, recipe, rows
        self.paths = find_paths(recipe.nodes)
        self._leaves = {path: leaf for leaf, path in reversed(recipe.paths.items())}
        self.pooled = pooled_columns(source.table, rows, recipe)

    def shapes(self, leaf: int) -> Array:
        if leaf in self.pooled:
            return self.pooled[leaf].all_shapes()
        return self.source.table.columns[self.recipe.columns[leaf]].all_shapes()[self.rows]

    def values(self, leaf: int) -> Array:
        column = self.pooled.get(leaf)
        if column is None:
            number = self.recipe.columns[leaf]
            table = self.source.load(lambda spec: spec == self.source.table.layout.columns[number])
            column = table.columns[number].take(self.rows, PLAIN)
        return column.data.view(carrier(self.recipe.nodes[leaf].meta))

    def by_type(self, path: Path, rate: Callable[[LeafType | None, int], Array | int]) -> Array:
        """Return for each row what `rate` says of its type and leaf at a stored path. None is the type of None."""
        if (leaf := self._leaves.get(path)) is None:
            return np.zeros(len(self.rows), np.int64)
        choice = self.recipe.choices.get(leaf)
        options = choice.alternatives if choice else [(self.recipe.nodes[leaf], leaf)]
        chosen = chosen_in(self.source.table)[self.rows, choice.number] if choice else 0
        rates = [np.broadcast_to(rate(node.meta, number), len(self.rows)) for node, number in options]
        return np.stack(rates)[chosen, np.arange(len(self.rows))]

    def outline(self, path: Path) -> Array:
        """Return a hash of each row's type and shape. Text is alike at any length, and like a None in its place."""
        leaf = self._leaves.get(path)
        is_text = leaf is not None and self.recipe.nodes[leaf].meta.family == "text"

        def rate(leaf_type: LeafType | None, leaf: int) -> Array | int:
            if leaf_type is None or leaf_type.family == "text":
                return int(is_text)
            shapes = self._lengths(leaf)[:, None] if leaf_type == WORDS else self.shapes(leaf)
            return (zlib.crc32(repr(leaf_type).encode()) << 24) + shapes @ 1_000_003 ** np.arange(leaf_type.ndim)

        return self.by_type(path, rate)

    def _lengths(self, leaf: int) -> Array:
        if self.recipe.nodes[leaf].meta != WORDS:
            return self.shapes(leaf)[:, 0]
        ends = np.flatnonzero(self.values(leaf) == 0).searchsorted(running_total(self.shapes(leaf)[:, 0]))
        return np.diff(ends) + 1

    def measure(self, name: str) -> Array | int | None:
        nodes = self.recipe.nodes
        if name == "bytes":
            leaves = self.recipe.builder.inputs
            return sum(self.shapes(leaf).prod(axis=1) * carrier(nodes[leaf].meta).itemsize for leaf in leaves)
        libraries = {n: library_of(nodes[n].meta[0]) for n in self.paths if nodes[n].kind == "foreign"}
        if counts := [one.count(_Objects(self, n), name) for n, one in libraries.items() if name in one.counts]:
            return sum(counts)
        for number, path in self.paths.items():
            if path_text(path) == name:
                node = nodes[number]
                if node.kind == "leaf":
                    return self._lengths(number) if node.meta.ndim else None
                return len(node.values or node.args or node.keys) if node.kind != "foreign" else None
        return None


class _Objects:
    """A library's objects at one node of a group: the `Stored` that it counts."""

    def __init__(self, group: _AlikeRows, top: int) -> None:
        self._group, self._top, self._leaves = group, top, leaves_under(group.recipe.nodes, top)
        self.meta: dict[str, Any] = json.loads(group.recipe.nodes[top].meta[1])
        self.shapes = {path: group.shapes(leaf) for path, leaf in self._leaves.items()}

    def values(self, path: Path) -> Array:
        return self._group.values(self._leaves[path])

    def built(self) -> list[Any]:
        table, assembler = self._group.source.load(lambda _: True), self._group.source.view.assembler
        return [assembler.values(table, row)[self._top] for row in self._group.rows.tolist()]
