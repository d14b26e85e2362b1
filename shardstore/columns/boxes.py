"""Cutting a box out of each value of some fields."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..base.values import Array, Path
from ..base.workspace import Workspace
from ..tree.leaves import LeafType, as_array
from ..tree.nodes import find_paths
from .column import Column, column_of
from .gather import Gather, run_gathers, running_total
from .layout import POOLED, ColumnSpec, Structure
from .packed import pack_leaf, unpack_leaves
from .pieces import Pieces
from .table import MixedTable, Samples, Table, interleave_samples

_ROWS_AT_ONCE = 1 << 14


class Boxes(NamedTuple):
    """For each of some samples, a box in the fields at these `paths`: on their last axes, or their first."""

    paths: frozenset[Path]
    corners: Array
    sizes: Array
    is_leading: bool = False

    def at(self, which: Array | slice) -> "Boxes":
        return self._replace(corners=self.corners[which], sizes=self.sizes[which])

    def cuts(self, spec: ColumnSpec) -> bool:
        return spec.role == "field" and spec.path in self.paths and spec.type.ndim >= self.sizes.shape[1]

    def within(self, shapes: Array) -> tuple[Array, Array]:
        """Return the corners and sizes on all axes. Like a slice, a box stops at its value's end."""
        axes = slice(self.sizes.shape[1]) if self.is_leading else slice(-self.sizes.shape[1], None)
        corners, sizes = np.zeros(shapes.shape, np.int64), shapes.copy()
        corners[:, axes], sizes[:, axes] = self.corners, np.clip(shapes[:, axes] - self.corners, 0, self.sizes)
        return corners, sizes


def cells(grids: Array, owners: Array, numbers: Array) -> Array:
    """Return the coordinates of some cells, each given by which of the `grids` it is in and its number there.

    >>> cells(np.array([[2, 3], [5, 2]]), np.array([0, 1]), np.array([4, 4])).tolist()
    [[1, 1], [2, 0]]
    """
    found = np.empty((len(owners), grids.shape[1]), np.int64)
    for axis in reversed(range(grids.shape[1])):
        numbers, found[:, axis] = np.divmod(numbers, grids[owners, axis])
    return found


def every_cell(grids: Array, step: int) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the cells of all grids, so many at a time: each one's grid, its number there, and its coordinates."""
    bounds = running_total(grids.prod(axis=1))
    for first in range(0, bounds[-1], step):
        numbers = np.arange(first, min(first + step, bounds[-1]))
        owners = bounds.searchsorted(numbers, "right") - 1
        numbers -= bounds[owners]
        yield owners, numbers, cells(grids, owners, numbers)


def flat(coordinates: Array, shapes: Array) -> Array:
    """Return the numbers in C order of these coordinates, each in its own shape."""
    numbers = np.zeros(len(shapes), np.int64)
    for axis in range(shapes.shape[1]):
        numbers = numbers * shapes[:, axis] + coordinates[:, axis]
    return numbers


def rows_in(shapes: Array, corners: Array, sizes: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Yield the contiguous rows of boxes in lots: each one's box, its start in the value and in the box, its items."""
    depth = (sizes != shapes).any(axis=0).nonzero()[0].max(initial=0)  # the axes after this one are whole
    lengths = sizes[:, depth:].prod(axis=1)
    grids = np.where(np.arange(shapes.shape[1]) < depth, sizes, (lengths > 0)[:, None])
    for owners, numbers, coordinates in every_cell(grids, _ROWS_AT_ONCE):
        yield owners, flat(corners[owners] + coordinates, shapes[owners]), numbers * lengths[owners], lengths[owners]


def cropped(samples: Samples, boxes: Boxes, space: Workspace, rows: Array | None = None) -> Samples:
    """Return a copy of some rows of loaded samples, or of all, with the boxes cut out. Nothing else is copied."""
    rows = np.arange(samples.count) if rows is None else rows
    if isinstance(samples, MixedTable):
        used, which = np.unique(samples.which[rows], return_inverse=True)
        own = ((samples.tables[table], which == number) for number, table in enumerate(used))
        parts = [cropped(table, boxes.at(at), space, samples.rows[rows[at]]) for table, at in own]
        return interleave_samples(parts, which)
    specs, table = samples.layout.columns, Table(samples.layout, len(rows), {})
    for number, column in samples.columns.items():
        is_cut = boxes.cuts(specs[number])
        table.columns[number] = _crop(column, rows, boxes, space) if is_cut else column.take(rows, space)
    crop_pool(table, boxes)
    return table


def _crop(column: Column, rows: Array, boxes: Boxes, space: Workspace) -> Column:
    if isinstance(column, Pieces):
        column, rows = column.take(rows, space.scratch), np.arange(len(rows))
    shapes, size = column.all_shapes()[rows], column.itemsize
    firsts = (rows * column.width if column.shapes is None else column.bounds()[rows]) // size
    corners, sizes = boxes.within(shapes)
    out, done = column_of(space.allocate(size * sizes.prod(axis=1).sum().item()), size, sizes), 0
    for owners, starts, _, counts in rows_in(shapes, corners, sizes):
        gather = Gather(column.data, size, firsts[owners] + starts, counts, counts.cumsum() - counts)
        run_gathers([gather], [[out.data[done : (done := done + size * counts.sum())]]])
    return out


def crop_pool(table: Table, boxes: Boxes) -> None:
    """Cut those of a table's values that have no column. They are small or rare."""
    layout = table.layout
    if layout.pool not in table.columns or layout.pool is None:
        return
    known: dict[str | bytes, list[tuple[LeafType, bool]]] = {}
    pool, ends = bytearray(), [0]
    for row in range(table.count):
        text = layout.form or table.columns[layout.structure or 0].value(row)[1].tobytes()
        if text not in known:
            (nodes, columns), paths = (form := Structure.parse(text)), find_paths(form.nodes)
            specs = [ColumnSpec("field", paths.get(n, ()), nodes[n].meta) for n in columns if columns[n] == POOLED]
            known[text] = [(spec.type, boxes.cuts(spec)) for spec in specs]
        leaves = unpack_leaves(table.columns[layout.pool].value(row)[1], [one for one, _ in known[text]])
        for (leaf_type, is_cut), (shape, data) in zip(known[text], leaves):
            if is_cut:
                (corner,), (size,) = boxes.at(slice(row, row + 1)).within(np.array([shape]))
                box = as_array(leaf_type, shape, data)[tuple(map(slice, corner, corner + size))]
                shape, data = box.shape, box.flatten().view(np.uint8)
            pack_leaf(pool, shape, data)
        ends.append(len(pool))
    table.columns[layout.pool] = Column(np.frombuffer(pool, np.uint8), 1, table.count, None, np.diff(ends)[:, None])
