"""One leaf's values over many samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from ..base.values import Array
from ..base.workspace import PLAIN, Workspace
from .gather import Gather, run_gathers, running_total

UNREAD = np.empty(0, np.uint8)  # the `data` of a column of which only the shapes are known
_FILLED_BYTES = 32  # a rare value up to this size costs no more as zeros than as a ragged value's extent


@dataclass(eq=False, slots=True)
class Column:
    """The C-order bytes of `count` values, end to end. They have one `shape`, or each its row of `shapes`."""

    data: Array
    itemsize: int
    count: int
    shape: tuple[int, ...] | None = None
    shapes: Array | None = None
    _bounds: Array | None = None

    @property
    def width(self) -> int:
        """The bytes of one value, if all have one shape."""
        assert self.shape is not None
        return math.prod(self.shape) * self.itemsize

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def all_shapes(self) -> Array:
        """Return a row of lengths for each value."""
        if self.shapes is not None:
            return self.shapes
        assert self.shape is not None
        return np.broadcast_to(np.array(self.shape, np.int64), (self.count, len(self.shape)))

    def bounds(self) -> Array:
        """Return where each value starts in `data`, and where the last ends."""
        if self._bounds is None:
            self._bounds = running_total(self.all_shapes().prod(axis=1) * self.itemsize)
        return self._bounds

    def sizes(self) -> Array:
        """Return each value's bytes."""
        return np.diff(self.bounds())

    def common_shape(self) -> tuple[int, ...] | None:
        """Return the shape that all values have, if there is one."""
        if self.shapes is None:
            return self.shape
        return tuple(self.shapes[0].tolist()) if (self.shapes == self.shapes[0]).all() else None

    def dense(self) -> "Column":
        """Return a column whose `data` is these values end to end."""
        return self

    def value(self, row: int) -> tuple[tuple[int, ...], Array]:
        """Return one value's shape and a view of its bytes."""
        if self.shape is not None:
            width = self.width
            return self.shape, self.data[row * width : (row + 1) * width]
        bounds = self.bounds()
        return tuple(self.all_shapes()[row].tolist()), self.data[bounds[row] : bounds[row + 1]]

    def part(self, start: int, stop: int) -> "Column":
        """Return a view of consecutive values."""
        if self.shapes is None:
            return Column(self.data[start * self.width : stop * self.width], self.itemsize, stop - start, self.shape)
        bounds = self.bounds()
        data = self.data[bounds[start] : bounds[stop]]
        return Column(data, self.itemsize, stop - start, None, self.shapes[start:stop])

    def spread(self, has: Array) -> "Column":
        """Return a column with a value for each of these flags: its own where they are set, else zeros or nothing."""
        if self.shape is not None and (not self.shape or self.width <= _FILLED_BYTES or len(has) <= 2 * self.count):
            data = np.zeros((len(has), self.width), np.uint8)
            data[has] = self.data.reshape(self.count, self.width)
            return Column(data.reshape(-1), self.itemsize, len(has), self.shape)
        shapes = np.zeros((len(has), self.all_shapes().shape[1]), np.int64)
        shapes[has] = self.all_shapes()
        return Column(self.data, self.itemsize, len(has), None, shapes)

    def gather(self, rows: Array | None, width: int = 0) -> Gather:
        """Return what copies these values, or all of them, end to end. `width` divides the bytes of each."""
        if rows is None:
            return Gather.whole(self.data)
        if self.shapes is None:
            return Gather(self.data, self.width or 1, rows)
        width, bounds = width or self.itemsize, self.bounds()
        starts = bounds[rows] // width
        counts = bounds[1:][rows] // width - starts
        return Gather(self.data, width, starts, counts, counts.cumsum() - counts)

    def take(self, rows: Array | slice, space: Workspace = PLAIN) -> "Column":
        """Return a copy of these values."""
        return take_columns([self], rows, space)[0]


def column_of(data: Array, itemsize: int, shapes: Array) -> Column:
    """Return a column of values with these shapes, which has one `shape` if it can."""
    if len(shapes) and (shapes == shapes[0]).all():
        return Column(data, itemsize, len(shapes), tuple(shapes[0].tolist()))
    return Column(data, itemsize, len(shapes), None, shapes)


def take_columns(columns: Sequence[Column], rows: Array | slice, space: Workspace) -> list[Column]:
    """Return a copy of the same rows of each column. Of one that was loaded without values, that is its shapes."""
    if isinstance(rows, slice):
        columns, chosen, count = (
            [column.part(rows.start, rows.stop) for column in columns],
            None,
            rows.stop - rows.start,
        )
    else:
        chosen, count = np.ascontiguousarray(rows, np.int64), len(rows)
    gathers, taken = [column.gather(chosen) for column in columns if len(column.data)], []
    for column in columns:
        shapes = None if column.shapes is None else column.shapes.copy() if chosen is None else column.shapes[chosen]
        size = count * column.width if shapes is None else int(shapes.prod(axis=1).sum()) * column.itemsize
        taken.append(
            Column(space.allocate(size * bool(len(column.data))), column.itemsize, count, column.shape, shapes)
        )
    run_gathers(gathers, [[new.data] for new, old in zip(taken, columns) if len(old.data)], space.cores)
    return taken


def join_columns(columns: Sequence[Column], space: Workspace = PLAIN) -> Column:
    """Return a copy of these columns, end to end."""
    first, count = columns[0], sum(column.count for column in columns)
    bounds = [0, *accumulate(column.nbytes for column in columns)]
    data = space.allocate(bounds[-1])
    outs = [[data[start:stop]] for start, stop in pairwise(bounds)]
    run_gathers([column.gather(None) for column in columns], outs, space.cores)
    if first.shape is not None and all(column.shape == first.shape for column in columns):
        return Column(data, first.itemsize, count, first.shape)
    return Column(data, first.itemsize, count, None, np.concatenate([column.all_shapes() for column in columns]))
