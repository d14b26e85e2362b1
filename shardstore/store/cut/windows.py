"""Samples that are some consecutive samples, stacked. docs/order.md specifies their numbers and their blocks."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...base.values import Array, Path
from ...base.workspace import PLAIN, Workspace
from ...columns.assemble import Unfit
from ...columns.boxes import Boxes
from ...columns.column import UNREAD, Column, column_of
from ...columns.dtypes import common_dtype, dtype_name, has_nan, unified
from ...columns.field import Field, nones, places_of
from ...columns.gather import expand_runs, running_total
from ...columns.pieces import Pieces
from ...columns.schema import Tally
from ...columns.table import MixedTable, Samples, Table
from ...errors import printable
from ...formats.entry import ShardEntry, most_of
from ...read.load import Choice
from ...tree.leaves import MIXED, ROW_LABEL, WORDS, LeafType, carrier, is_numeric
from ...tree.nodes import Node, Nodes, find_paths, leaf_numbers, path_text
from ...tree.skeleton import fields_are_in_values
from ..field import changes_of
from ..measure import changes, first_structure
from ..view import View
from .base import CutCatalog, entry_of, form_of

_LEAVE_OUT = "Leave it out with open(fields=)."
_CONTAINERS = ("dict", "ordereddict", "defaultdict", "list", "tuple", "deque")
_MANY_RUNS, _FEW_ROWS = 100, 0.1  # so many runs with so few of their rows in windows are hardly meant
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


class _Held(NamedTuple):
    """The most bytes that a load holds for a row."""

    fixed: int
    ragged: int = 0  # for values whose sizes differ, which is at most
    growth: int = 0  # so many times the row's stored size

    def beside(self, other: "_Held") -> "_Held":
        return _Held(self.fixed + other.fixed, self.ragged + other.ragged, max(self.growth, other.growth))

    def of(self, rows: int, stored: int) -> int:
        return rows * self.fixed + min(rows * self.ragged, self.growth * stored)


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
        if len(counts) > _MANY_RUNS and (used := np.diff(borders)[counts > 0].sum()) < _FEW_ROWS * len(base):
            message = (
                f"only {used:,} of the {len(base):,} samples of {self.name} are in runs of {length:,} or more, since "
                "each change in by= and each gap in a subset ends a run. Store each series in one piece: "
                "shardstore.convert(store.subset(order), ...)."
            )
            warnings.warn(printable(message), stacklevel=3)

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
        held, present = _Held(_ROW_BYTES + catalog.schema.common_bytes), Counter[Path]()
        for tally in tallies:
            present[tally.path] += tally.samples
        # As in a batch, the label that only some frames gave their rows is left out.
        labels = {one.path for one in tallies if one.type == ROW_LABEL and one.samples == present[one.path]}
        self._dropped = {path for path in labels if present[path] < len(catalog)}
        self._dropped -= {(name,) for name in self.base.assembler.fields or ()}
        self._gaps: list[Path] = []  # texts that may be None. Each has a choice for each row.
        for number, path in find_paths(first).items():
            if path in self._dropped:
                nodes = [_without(node, number) for node in nodes]
                nodes[number] = Node("none")
            elif types.get(path) and first[number].kind in ("leaf", "none"):
                row_type = self._row_type(path, types[path])
                leaves, more = self._leaves_of(path, row_type, [tally for tally in tallies if tally.path == path])
                held, numbers = held.beside(more), (number,)
                if row_type.family in ("text", "list"):
                    numbers = tuple(range(len(nodes), len(nodes) + len(leaves)))  # type: ignore[assignment]
                    nodes[number:] = Node("list", values=numbers), *nodes[number + 1 :], *[Node("none")] * len(leaves)
                if row_type.family == "text" and present[path] < len(catalog):
                    for row, place in enumerate(numbers):
                        nodes[place] = Node(
                            "choice", len(self._gaps) * length + row, values=(len(nodes), len(nodes) + 1)
                        )
                        nodes += [Node("none")] * 2
                    numbers = tuple(nodes[place].values[0] for place in numbers)  # type: ignore[assignment]
                    held = held.beside(_Held(2 * length))
                    self._gaps.append(path)
                found.update(zip(numbers, leaves))
        for number, leaf in found.items():
            nodes[number] = Node("leaf", leaf.type)
        self._leaves = [found[number] for number in sorted(found)]
        shapes, sizes = [leaf.shape for leaf in self._leaves], [leaf.largest for leaf in self._leaves]
        self._layout, schema = form_of(tuple(nodes), shapes, sizes, count)
        self.describe(schema, self._entry(held, len(nodes)))

    def _entry(self, held: _Held, nodes: int) -> ShardEntry:
        catalog, length, count = self.base.catalog, self._length, self._before.item(-1)
        # A block also reads a window's length beyond its own rows, and parts of two stored blocks.
        span = 3 * (catalog.block.max().item() + length) // 2
        borders = np.unique(self._started_before(np.arange(0, len(self.base) + span, span))) if count else 1
        most = held.of(span + length, self._stored_bytes(span + length))
        most += _NUMBER_BYTES * -(-span // min(self._stride, length))
        window, copies = self._stored_bytes(length), -(-length // self._stride)
        sizes = self.sizes_of(count, copies, lambda row: held.of(length, min(window, length * row)) + _NUMBER_BYTES)
        entry = entry_of(sizes, nodes, self.identity, borders, most)
        return replace(entry, requires=("choices",) * bool(self._gaps))

    def _stored_bytes(self, rows: int) -> int:
        """Return a bound on so many consecutive samples of the base: by the largest samples, or by their blocks."""
        entries, most = self.base.catalog.entries, most_of(self.sizes_of(rows, 1, int), rows)
        if self.base.scattered or self.base.catalog.is_cut:
            return most
        odd = max(2 * entry.block_bytes + sum(size for _, size in entry.large_blocks) for entry in entries)
        shards = min(len(entries), rows // min(entry.samples for entry in entries) + 2)
        return min(most, max(rows * entry.block_bytes // entry.block for entry in entries) + shards * odd)

    def _leaves_of(self, path: Path, row_type: LeafType, tallies: list[Tally]) -> tuple[list[_Leaf], _Held]:
        """Return what a field of the rows becomes, and what a load holds for it."""
        length, lengths = self._length, zip(*(one.shape for one in tallies)) if tallies else [(None,)] * row_type.ndim
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in lengths)
        items = [one.largest // carrier(one.type).itemsize for one in tallies]
        is_ragged, itemsize = None in shape, carrier(row_type).itemsize
        size = max(items) * itemsize if items else self.largest_sample() if is_ragged else itemsize
        # Values that are not stored as they are stacked pass through two more copies.
        is_plain = [one.samples for one in tallies] == [len(self.base.catalog)] and row_type.family != "list"
        copies = 1 if is_plain and self.has_one_layout() else 3
        growth = copies * -(-itemsize // min((carrier(one.type).itemsize for one in tallies), default=itemsize))
        held = _Held(24 * (1 + len(shape)), size * copies, growth) if is_ragged else _Held(size * copies)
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
        """Read each row once."""
        starts = self.starts_at(samples)
        numbers = self.base.selection.at(starts)  # in the catalog too, the rows of a window are consecutive
        ordered = np.sort(numbers)
        heads = np.flatnonzero(np.append(True, np.diff(ordered) > self._length))
        lows, highs = ordered[heads], ordered[np.append(heads[1:], 0) - 1] + self._length
        runs = lows.searchsorted(numbers, "right") - 1
        firsts = numbers - lows[runs] + running_total(highs - lows)[runs]
        return self._stacked(starts, firsts, lows, highs, choose, space)

    def crop(self, starts: Array, stops: Array, boxes: Boxes, choose: Choice, space: Workspace) -> Samples:
        """Cut the boxes out of the rows as those are read."""
        if self._row_axes(boxes) < boxes.sizes.shape[1]:
            return super().crop(starts, stops, boxes, choose, space)
        starts, each = self.starts_at(expand_runs(starts, stops - starts)), np.arange(len(boxes.sizes))
        lows, of_rows = self.base.selection.at(starts), boxes.at(each.repeat(self._length))
        return self._stacked(starts, each * self._length, lows, lows + self._length, choose, space, of_rows)

    def around(self, samples: Array, boxes: Boxes, choose: Choice, space: Workspace) -> tuple[Samples, Boxes]:
        if not (axes := self._row_axes(boxes)):
            return super().around(samples, boxes, choose, space)
        inner = boxes._replace(corners=boxes.corners[:, -axes:], sizes=boxes.sizes[:, -axes:])
        corners = np.pad(boxes.corners[:, :-axes], ((0, 0), (0, axes)))
        return self.crop(samples, samples + 1, inner, choose, space), boxes._replace(corners=corners)

    def _row_axes(self, boxes: Boxes) -> int:
        """Return how many last axes of the boxes are a row's own in every field that they cut."""
        own = [leaf.row_type.ndim for leaf, spec in zip(self._leaves, self._layout.columns) if boxes.cuts(spec)]
        return 0 if boxes.is_leading else min([boxes.sizes.shape[1], *own])

    def _stacked(
        self, starts: Array, firsts: Array, lows: Array, highs: Array, choose: Choice, space: Workspace,
        boxes: Boxes | None = None,
    ) -> Samples:  # fmt: skip
        """Read runs of rows. The table has a window at each row, and the samples are the `firsts` of those."""
        (values, shapes), length, total = choose(self._layout), self._length, (highs - lows).sum().item()
        paths = {self._leaves[number].path for number in values if number != self._layout.choices}
        fields = self.read(lows, highs, paths, space, boxes) if values or shapes else {}
        known = {leaf.path for leaf in self._leaves} | self._dropped
        if extra := [path for path, own in fields.items() if path not in known and any(one.type for one in own)]:
            raise self.refusal(f"only some samples have {path_text(extra[0])!r}. {_LEAVE_OUT}")
        for path in self._gaps:
            fields.setdefault(path, [nones(total, None)])
        rows: dict[Path, Column] = {}
        table, every = Table(self._layout, total - length + 1, {}), np.arange(total - length + 1)
        for number in (*values, *shapes):
            if number == self._layout.choices:
                table.columns[number] = _gaps_of([fields[path] for path in self._gaps], total, length)
                continue
            leaf = self._leaves[number]
            if leaf.path not in rows:
                rows[leaf.path] = self._rows(leaf, fields.get(leaf.path, []), leaf.path in paths, firsts, starts)
            table.columns[number] = _windows_of(rows[leaf.path], leaf, length, every)
        return MixedTable([table], np.zeros(len(firsts), np.int64), firsts)

    def _rows(self, leaf: _Leaf, fields: list[Field], has_values: bool, firsts: Array, starts: Array) -> Column:
        """Return one column of a leaf's rows, if they fit into the windows that start at these."""
        name, row_type = path_text(leaf.path), leaf.row_type
        if leaf.path in self._gaps:
            fields = [field._replace(type=row_type) for field in fields]  # None is as long as an empty text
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
                column = column_of(UNREAD, carrier(row_type).itemsize, shapes if places is None else shapes[places])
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


def _without(node: Node, child: int) -> Node:
    """A row's label is the last entry of its dict."""
    return node._replace(keys=node.keys[:-1], values=node.values[:-1]) if node.values[-1:] == (child,) else node


def _gaps_of(fields: list[list[Field]], rows: int, length: int) -> Column:
    """Return the choices of the windows at each row: 1 where one of these texts is None."""
    gaps = np.zeros((len(fields), rows), np.uint8)
    for own, field in ((own, field) for own, texts in zip(gaps, fields) for field in texts if not field.type):
        own[slice(None) if field.samples is None else field.samples] = 1
    chosen = sliding_window_view(gaps, length, axis=1).swapaxes(0, 1)
    return Column(chosen.flatten(), 1, len(chosen), (len(fields) * length,))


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
