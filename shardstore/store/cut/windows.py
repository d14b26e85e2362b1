"""Samples that are some consecutive samples, stacked. docs/order.md specifies their numbers and their blocks."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...base.values import Array, Path
from ...base.workspace import PLAIN, Workspace
from ...columns.assemble import Unfit
from ...columns.column import Column, column_of
from ...columns.dtypes import common_dtype, dtype_name, has_nan, unified
from ...columns.field import Field, places_of
from ...columns.gather import running_total
from ...columns.pieces import Pieces
from ...columns.schema import Tally
from ...columns.table import MixedTable, Samples, Table
from ...read.load import Choice
from ...tree.leaves import MIXED, WORDS, LeafType, carrier, is_numeric
from ...tree.nodes import Node, Nodes, find_paths, leaf_numbers, path_text
from ...tree.skeleton import fields_are_in_values
from ..field import changes_of
from ..measure import changes, first_structure
from ..view import View
from .base import CutCatalog, entry_of, form_of

_LEAVE_OUT = "Leave it out with open(fields=)."
_CONTAINERS = ("dict", "ordereddict", "defaultdict", "list", "tuple", "deque")
_UNREAD = np.empty(0, np.uint8)
# The sizes that these go into decide the shuffle's windows, so they must never change.
_NUMBER_BYTES = 48  # of the numbers that a load holds for each window
_ROW_BYTES = 24  # and for each row


class _Leaf(NamedTuple):
    """A leaf of a window. Text and lists of numbers become lists, which have a leaf for each place."""

    path: Path  # in a row
    row_type: LeafType  # into which every row's value is cast
    type: LeafType
    shape: tuple[int | None, ...]
    largest: int  # bytes
    row: int | None = None  # of text: it is the value of this one row
    place: int | None = None  # of a list of numbers: it has this item of each row


class Windows(CutCatalog):
    def __init__(self, base: View, length: int, stride: int, by: str | None) -> None:
        super().__init__(base, length, stride, by, base.assembler.fields)
        self._length, self._stride = length, stride
        if not len(base):
            return
        borders = np.unique(np.concatenate([[0, len(base)], *_breaks(base, by)]))
        counts = np.maximum(0, (np.diff(borders) - length) // stride + 1)
        self._starts, self._before = borders[:-1][counts > 0], running_total(counts[counts > 0])  # of each run
        self._describe_stacked(first_structure(base, base.assembler.fields))
        self._try_changes()

    def starts_at(self, samples: Array) -> Array:
        runs = self._before.searchsorted(samples, "right") - 1
        return self._starts[runs] + (samples - self._before[runs]) * self._stride

    def _started_before(self, positions: Array) -> Array:
        """Return how many windows start before each of these rows."""
        runs = np.maximum(self._starts.searchsorted(positions, "right") - 1, 0)
        within = np.maximum(0, -((self._starts[runs] - positions) // self._stride))
        return np.minimum(self._before[runs] + within, self._before[runs + 1])

    def _describe_stacked(self, first: Nodes) -> None:
        self._check_structure(first)
        self.fields = self.base.assembler.fields if fields_are_in_values(first) else None
        catalog, length, count, tallies = self.base.catalog, self._length, self._before.item(-1), self.tallies()
        types, nodes, found = self.base_types(first), list(first), dict[int, _Leaf]()
        row_bytes = _ROW_BYTES + catalog.schema.common_bytes
        for number, path in find_paths(first).items():
            if types.get(path) and first[number].kind in ("leaf", "none"):
                row_type = self._row_type(path, types[path])
                leaves, held = self._leaves_of(path, row_type, [tally for tally in tallies if tally.path == path])
                row_bytes, numbers = row_bytes + held, (number,)
                if row_type.family in ("text", "list"):
                    numbers = tuple(range(len(nodes), len(nodes) + len(leaves)))  # type: ignore[assignment]
                    nodes[number:] = Node("list", values=numbers), *nodes[number + 1 :], *[Node("none")] * len(leaves)
                found.update(zip(numbers, leaves))
        for number, leaf in found.items():
            nodes[number] = Node("leaf", leaf.type)
        self._leaves = [found[number] for number in sorted(found)]
        shapes, sizes = [leaf.shape for leaf in self._leaves], [leaf.largest for leaf in self._leaves]
        self._layout, schema = form_of(tuple(nodes), shapes, sizes, count)
        # A block also reads a window's length beyond its own rows, and parts of two stored blocks.
        span = 3 * (catalog.block.max().item() + length) // 2
        borders = np.unique(self._started_before(np.arange(0, len(self.base) + span, span))) if count else 1
        most = (span + length) * row_bytes + _NUMBER_BYTES * -(-span // min(self._stride, length))
        size = max(sum(sizes), length * row_bytes) + _NUMBER_BYTES
        self.describe(schema, entry_of(count, size, len(nodes), self.identity, borders, most))

    def _leaves_of(self, path: Path, row_type: LeafType, tallies: list[Tally]) -> tuple[list[_Leaf], int]:
        """Return what a field of the rows becomes, and the most bytes that a load holds for it in one row."""
        length, lengths = self._length, zip(*(one.shape for one in tallies)) if tallies else [(None,)] * row_type.ndim
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in lengths)
        items = [one.largest // carrier(one.type).itemsize for one in tallies]
        size = max(items) * carrier(row_type).itemsize if items else self.largest_sample()
        # Values that are not stored as they are stacked pass through two more copies.
        is_plain = [one.samples for one in tallies] == [len(self.base.catalog)] and row_type.family != "list"
        held = size * (1 if is_plain and self.has_one_layout() else 3) + 24 * (1 + len(shape)) * (None in shape)
        if row_type.family == "text":
            return [_Leaf(path, row_type, row_type, shape, size, row=row) for row in range(length)], held
        if row_type.family != "list":
            return [
                _Leaf(path, row_type, row_type._replace(ndim=len(shape) + 1), (length, *shape), size * length)
            ], held
        if shape[0] is None:
            raise self.refusal(f"the lists {path_text(path)!r} differ in length. {_LEAVE_OUT}")
        item = _Leaf(path, row_type, LeafType("torch", dtype_name(row_type), 1), (length,), size // shape[0] * length)
        return [item._replace(place=place) for place in range(shape[0])], held

    def _check_structure(self, nodes: Nodes) -> None:
        paths = find_paths(nodes)
        for number, path in paths.items():
            node = nodes[number]
            is_container = node.kind in _CONTAINERS or (node.kind == "object" and node.meta[1] != "call")
            if node.kind not in ("leaf", "none") and not is_container:
                kind = node.meta[0] if node.kind in ("object", "foreign") else node.kind
                raise self.refusal(f"{path_text(path)!r} is a {kind}, which does not stack into arrays. {_LEAVE_OUT}")
        leaves = [paths.get(number) for number in leaf_numbers(nodes)]
        if None in leaves or len(set(leaves)) < len(leaves):
            raise self.refusal('its samples have keys that cannot be told apart as text, such as 1 and "1"')

    def _row_type(self, path: Path, types: set[LeafType]) -> LeafType:
        """Return the one type in which a batch would have these."""
        one, sorts = min(types), {(one.family if one.family in ("text", "list") else "", one.ndim) for one in types}
        if len(sorts) == 1 and all(map(is_numeric, types)):
            common = common_dtype(map(dtype_name, types))
            if one.family == "list":
                return LeafType("list", np.dtype(common).str, 1)
            return LeafType("torch" + "+grad" * all("+grad" in each.family for each in types), common, one.ndim)
        if len(types) == 1 and one.family == "text":
            return one
        if len(sorts) == 1 and {carrier(each).kind for each in types} == {carrier(one).kind} and one.family != "text":
            with suppress(TypeError):
                if one not in (WORDS, MIXED):
                    dtype = one.dtype if len(types) == 1 else np.result_type(*map(carrier, types)).str
                    return LeafType("numpy", dtype, one.ndim)
        raise self.refusal(f"the values of {path_text(path)!r} do not stack into an array. {_LEAVE_OUT}")

    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples:
        """Read each row once. The table has a window at every row that was read, and the samples are some of those."""
        starts, (values, shapes), length = self.starts_at(samples), choose(self._layout), self._length
        numbers = self.base.selection.at(starts)  # in the catalog too, the rows of a window are consecutive
        ordered = np.sort(numbers)
        heads = np.flatnonzero(np.append(True, np.diff(ordered) > length))
        lows, highs = ordered[heads], ordered[np.append(heads[1:], 0) - 1] + length
        runs, before = lows.searchsorted(numbers, "right") - 1, running_total(highs - lows)
        firsts, count = numbers - lows[runs] + before[runs], before.item(-1) - length + 1
        paths = {self._leaves[number].path for number in values}
        fields = self.read(lows, highs, paths, space) if values or shapes else {}
        known = {leaf.path for leaf in self._leaves}
        if extra := [path for path, own in fields.items() if path not in known and any(one.type for one in own)]:
            raise self.refusal(f"only some samples have {path_text(extra[0])!r}. {_LEAVE_OUT}")
        rows: dict[Path, Column] = {}
        table, every = Table(self._layout, count, {}), np.arange(count)
        for number in (*values, *shapes):
            leaf = self._leaves[number]
            if leaf.path not in rows:
                rows[leaf.path] = self._rows(leaf, fields.get(leaf.path, []), leaf.path in paths, firsts, starts)
            table.columns[number] = _windows_of(rows[leaf.path], leaf, length, every)
        return MixedTable([table], np.zeros(len(firsts), np.int64), firsts)

    def _rows(self, leaf: _Leaf, fields: list[Field], has_values: bool, firsts: Array, starts: Array) -> Column:
        """Return one column of a leaf's rows, if they fit into the windows that start at these."""
        name, row_type = path_text(leaf.path), leaf.row_type
        takes_nan = not row_type.ndim and is_numeric(row_type) and has_nan(row_type.dtype)
        if not fields or (not takes_nan and not all(field.type for field in fields)):
            raise self.refusal(
                f"some samples have no {name!r}, and only floats have NaN for that. Fill the gaps, or leave the field "
                "out with open(fields=)."
            )
        try:
            if has_values:
                column = unified(fields, row_type, leaf.path).compact()
            else:
                shapes = np.concatenate([field.shapes()[:, : row_type.ndim] for field in fields])
                places = places_of([field.samples for field in fields])
                column = column_of(_UNREAD, carrier(row_type).itemsize, shapes if places is None else shapes[places])
        except Unfit as error:
            raise self.refusal(f"the dtypes of {name!r} have no common one that holds all values") from error
        if column.shapes is None or row_type.family == "text":
            return column
        kinds = np.append(0, np.diff(column.shapes, axis=0).any(axis=1).cumsum())
        if (wrong := kinds[firsts] != kinds[firsts + self._length - 1]).any():
            raise self.refusal(
                f"{name!r} changes its shape in the window that starts at sample {starts[wrong.argmax()]}. Keep such "
                "samples apart with by=, or leave the field out with open(fields=)."
            )
        return column if kinds[-1] else column_of(column.data, column.itemsize, column.shapes)

    def _try_changes(self) -> None:
        """Raise now, and not in mid-epoch, if samples that do not stack share a window."""

        def window_over(positions: Array) -> Array:
            return np.maximum(self._started_before(positions) - 1, 0)

        def share_a_window(positions: Array) -> Array:
            starts = self.starts_at(window_over(positions))
            return (starts < positions) & (positions < starts + self._length)

        if len(self):
            asked = {
                tally.path: [at for at, n in enumerate(tally.shape) if n is None and tally.type.family != "text"]
                for tally in self.base.catalog.schema.selected(self.base.assembler.fields)
            }
            suspects = window_over(np.array([0, *changes(self.base, asked, share_a_window)]))
            for window in np.unique(suspects):
                self.pick(np.array([window]), lambda layout: ((), range(len(layout.columns))), PLAIN)


def _windows_of(rows: Column, leaf: _Leaf, length: int, starts: Array) -> Column:
    """Return a leaf of the windows at each of the first rows."""
    count = len(starts)
    if leaf.row is not None:
        bounds = rows.bounds()[leaf.row : leaf.row + count]
        shapes = rows.all_shapes()[leaf.row : leaf.row + count]
        return Pieces(rows.data, 1, count, None, shapes, unit=1, starts=bounds)
    if leaf.place is not None:
        items = rows.data.reshape(-1, *(rows.shape or ()), rows.itemsize)[:, leaf.place]
        rows = Column(items.flatten(), rows.itemsize, rows.count, ())
    if rows.shapes is None:
        return Pieces(
            rows.data, rows.itemsize, count, (length, *(rows.shape or ())), unit=rows.width or 1, starts=starts
        )
    shapes, size = np.column_stack([np.full(count, length), rows.shapes[:count]]), rows.itemsize
    return Pieces(rows.data, size, count, None, shapes, unit=size, starts=rows.bounds()[:count] // size)


def _breaks(base: View, by: str | None) -> Iterator[Array]:
    """Yield the positions at which a run must start."""
    seams, done, last = base.catalog.seams, 0, -2
    if not base.scattered:
        yield base.selection.count_below(seams)
    for numbers in base.selection.slices() if base.scattered else ():
        yield done + np.flatnonzero((np.diff(numbers, prepend=last) != 1) | np.isin(numbers, seams))
        done, last = done + len(numbers), numbers[-1] if len(numbers) else last
    if by is not None:
        yield from changes_of(base, by)
