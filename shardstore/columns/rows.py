"""A tree of columns to its rows, without Python work per row where the columns are arrays."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.limits import check_disk, check_memory
from ..base.sizes import MIB
from ..base.values import TensorData, unwrapped
from ..errors import SourceError
from ..tree.flatten import Flat, flatten
from ..tree.leaves import Leaf, LeafType, carrier, encode
from ..tree.nodes import Nodes
from .column import Column
from .template import RowTemplate

_SLAB_BYTES = 8 * MIB


@dataclass(eq=False, slots=True)
class Slab:
    """Consecutive rows of one structure, with a column for each of its leaves."""

    nodes: Nodes
    columns: list[Column]
    count: int

    @property
    def nbytes(self) -> int:
        return sum(len(column.data) + (0 if column.shapes is None else column.shapes.nbytes) for column in self.columns)


def count_of(item: Flat | Slab) -> int:
    """Return how many samples an item is."""
    return item.count if isinstance(item, Slab) else 1


def split_rows(tree: Any, room: int | None = None) -> Iterator[Slab | Flat]:
    """Yield a tree's rows: many at once where every column has one type, and otherwise one by one."""
    template = RowTemplate(tree)
    row_bytes = sum(map(_row_bytes, template.columns)) + _lone_bytes(template)
    check_memory(row_bytes)
    check_disk(template.count * max(row_bytes, 16), room)  # an empty row is a sample too
    step = max(1, _SLAB_BYTES // max(1, row_bytes))
    for start in range(0, template.count, step):
        stop = min(start + step, template.count)
        slab = _slab(template, start, stop)
        if slab is not None:
            yield slab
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


def _as_column(values: Any) -> tuple[LeafType, Column] | None:
    """Return values of one type as a column, or None if they need a look each."""
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        if values.ndim > 1:
            return None
        values = values.tolist()
    if isinstance(values, list) and all(type(value) is str for value in values):
        texts = [value.encode("utf-8", "surrogatepass") for value in values]
        lengths = np.array([len(text) for text in texts], np.int64)[:, None]
        return LeafType("text", "str", 1), Column(
            np.frombuffer(b"".join(texts), np.uint8), 1, len(texts), None, lengths
        )
    leaf = encode(values)
    if leaf is None:
        return None
    family, dtype, ndim = leaf.type
    family = "python" if family == "list" else "scalar" if (family, ndim) == ("numpy", 1) else family
    row_type = LeafType(family, dtype, ndim - 1)
    return row_type, Column(
        np.frombuffer(leaf.raw(), np.uint8), carrier(row_type).itemsize, leaf.shape[0], leaf.shape[1:]
    )


def _slab(template: RowTemplate, start: int, stop: int) -> Slab | None:
    """Return some rows at once, or None if they need a look each."""
    markers, columns = [], {}
    for source in template.columns:
        typed = _as_column(cut(source, slice(start, stop)))
        if typed is None:
            return None
        markers.append(Leaf(typed[0], (), b""))
        columns[id(markers[-1])] = typed[1]
    flat = flatten(template.fill(markers))
    count = stop - start
    return Slab(flat.nodes, [columns.get(id(leaf)) or _repeated(leaf, count) for leaf in flat.leaves], count)


def _repeated(leaf: Leaf, count: int) -> Column:
    return Column(np.frombuffer(bytes(leaf.raw()) * count, np.uint8), carrier(leaf.type).itemsize, count, leaf.shape)
