"""A tree of columns to its rows, without Python work per row where the columns are arrays."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, pairwise
from types import NoneType
from typing import Any

import numpy as np

from ..base.limits import check_disk, check_memory
from ..base.sizes import MIB
from ..base.values import Array, TensorData, unwrapped
from ..errors import SourceError
from ..tree.flatten import Flat, flatten
from ..tree.leaves import Leaf, LeafType, carrier, encode
from ..tree.nodes import Node, Nodes, leaf_numbers
from ..tree.objects import lighten
from .column import Column
from .slab import Slab
from .template import RowTemplate

_SLAB_BYTES = 8 * MIB
_FEW_ROWS = 256
_SHORT_RUN = 8


def split_rows(tree: Any, room: int | None = None) -> Iterator[Slab | Flat]:
    """Yield a tree's rows: many at once where every column has one type, and otherwise one by one."""
    template = RowTemplate(tree)
    row_bytes = sum(map(_row_bytes, template.columns)) + _lone_bytes(template)
    check_memory(row_bytes)
    check_disk(template.count * max(row_bytes, 16), room)  # an empty row is a sample too
    step = max(1, _SLAB_BYTES // max(1, row_bytes))
    bounds = {*range(0, template.count, step), template.count}
    for mask in (template.columns[number] for number in template.masks):  # a slab's rows have the same gaps
        bounds.update((np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist())
    for start, stop in pairwise(sorted(bounds)):
        yield from _some_rows(template, start, stop)


def whole_slab(tree: Any) -> Slab | None:
    """Return all of a tree's rows at once, in its arrays' own memory, or None if they need a look each."""
    template = RowTemplate(tree)
    return None if template.masks else _slab(template, 0, template.count)


def _some_rows(template: RowTemplate, start: int, stop: int) -> Iterator[Slab | Flat]:
    is_short = template.masks and stop - start < _SHORT_RUN
    if not is_short and (slab := _slab(template, start, stop)) is not None:
        yield slab
    elif stop - start > _FEW_ROWS:  # perhaps only a rare value needs a look
        for first in range(start, stop, _FEW_ROWS):
            yield from _some_rows(template, first, min(first + _FEW_ROWS, stop))
    else:
        for row in range(start, stop):
            yield flatten(template.fill([cut(column, row) for column in template.columns]))


def _row_bytes(column: Any) -> int:
    array = unwrapped(column)
    if isinstance(array, np.ndarray):
        return array[:1].nbytes
    with suppress(SourceError):  # the row's own turn will tell
        return max(64, min((flatten(row).nbytes for row in array[:: len(array) // 8 + 1]), default=0))
    return 64


def _lone_bytes(template: RowTemplate) -> int:
    """Return the size of the values that go with every row: a slab holds a copy for each."""
    return flatten(template.fill([None] * len(template.columns))).nbytes if template.count else 0


def cut(column: Any, index: int | slice) -> Any:
    """Return one row of a template's column, or some."""
    return column.with_array(column.array[index, ...]) if isinstance(column, TensorData) else column[index]


_Typed = tuple[LeafType, Column]


def _as_column(values: Any) -> _Typed | None:
    """Return an array, or a list of strings or of numbers of one type, as a column."""
    if isinstance(values, list):
        kind = type(values[0])
        if kind is str:
            return LeafType("text", "str", 1), _joined([value.encode("utf-8", "surrogatepass") for value in values])
        values = np.array(values) if issubclass(kind, np.generic) and values[0].dtype.kind in "biufc" else values
    leaf = encode(values)
    if leaf is None:
        return None
    family, dtype, ndim = leaf.type
    family = "python" if family == "list" else "scalar" if (family, ndim) == ("numpy", 1) else family
    row_type = LeafType(family, dtype, ndim - 1)
    return row_type, Column(
        np.frombuffer(leaf.raw(), np.uint8), carrier(row_type).itemsize, leaf.shape[0], leaf.shape[1:]
    )


def _joined(parts: list[Any], itemsize: int = 1, shapes: list[tuple[int, ...]] | None = None) -> Column:
    lengths = (
        np.fromiter(map(len, parts), np.int64, len(parts))[:, None] if shapes is None else np.array(shapes, np.int64)
    )
    column = Column(np.frombuffer(b"".join(parts), np.uint8), itemsize, len(parts), None, lengths)
    shape = None if shapes is None else column.common_shape()
    return column if shape is None else Column(column.data, itemsize, len(parts), shape)


def _alternatives(values: list[Any]) -> Iterator[tuple[Array, _Typed | None]]:
    """Yield the rows of each type of leaf in a list, with their column, or with None where the values are None."""
    classes = list(map(type, values))
    numbers = {cls: number for number, cls in enumerate(dict.fromkeys(classes))}
    which = np.fromiter(map(numbers.__getitem__, classes), np.int64, len(values))
    for cls, number in numbers.items():
        rows = np.flatnonzero(which == number)
        own = values if len(numbers) == 1 else list(compress(values, (which == number).tolist()))
        if (typed := None if cls is NoneType else _as_column(own)) or cls is NoneType:
            yield rows, typed
            continue
        by_type: dict[LeafType, list[tuple[int, Leaf]]] = {}
        for row, value in zip(rows.tolist(), own):
            if (leaf := encode(lighten(value))) is None:
                raise SourceError("it has parts")
            by_type.setdefault(leaf.type, []).append((row, leaf))
        for leaf_type, found in by_type.items():
            data, shapes = [leaf.raw() for _, leaf in found], [leaf.shape for _, leaf in found]
            yield np.array([row for row, _ in found]), (leaf_type, _joined(data, carrier(leaf_type).itemsize, shapes))


def _typed(values: Any) -> list[tuple[Array, _Typed | None]] | None:
    """Return the alternatives of some rows of a column, or None if its values need a look each."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "O" and values.ndim == 1:
        values = values.tolist()
    if not isinstance(values, list):
        typed = _as_column(values)
        return typed and [(np.empty(0), typed)]
    with suppress(SourceError):  # the row's own turn will tell
        found = list(_alternatives(values))
        return sorted(found, key=lambda one: (one[1] is None, one[1] and one[1][0])) if len(found) <= 16 else None
    return None


def _slab(template: RowTemplate, start: int, stop: int) -> Slab | None:
    """Return some rows at once, or None if they need a look each."""
    count, markers, found = stop - start, [], {}
    for source in template.columns:
        if (alternatives := _typed(cut(source, slice(start, stop)))) is None:
            return None
        markers.append(Leaf(LeafType("", "", 0), (), b""))
        found[id(markers[-1])] = alternatives
    gaps = {number: template.columns[number][start] for number in template.masks}
    flat = flatten(template.fill([gaps.get(number, marker) for number, marker in enumerate(markers)]))
    leaves = [found.get(id(leaf)) or [(np.empty(0), (leaf.type, _repeated(leaf, count)))] for leaf in flat.leaves]
    return slab_of(flat.nodes, leaves, count)


def slab_of(structure: Nodes, leaves: Iterable[Sequence[tuple[Array, _Typed | None]]], count: int) -> Slab:
    """Return rows of one structure, given each leaf's alternatives: which rows have it, and their values or None."""
    nodes, columns, chosen = list(structure), {}, list[Array]()
    for number, alternatives in zip(leaf_numbers(structure), leaves):
        places = [number]
        if len(alternatives) > 1:
            places = list(range(len(nodes), len(nodes) + len(alternatives)))
            nodes[number] = Node("choice", len(chosen), values=tuple(places))
            nodes += [Node("none")] * len(places)
            chosen.append(np.full(count, 255, np.uint8))
        for position, (place, (rows, typed)) in enumerate(zip(places, alternatives)):
            nodes[place] = Node("leaf", typed[0]) if typed else Node("none")
            if len(places) > 1:
                chosen[-1][rows] = position
            if typed:
                columns[place] = typed[1].spread(chosen[-1] == position) if len(places) > 1 else typed[1]
    return Slab(tuple(nodes), [columns[n] for n in sorted(columns)], count, np.stack(chosen, 1) if chosen else None)


def _repeated(leaf: Leaf, count: int) -> Column:
    return Column(np.frombuffer(bytes(leaf.raw()) * count, np.uint8), carrier(leaf.type).itemsize, count, leaf.shape)
