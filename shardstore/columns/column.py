"""One leaf's values over many samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..base.values import Array
from .gather import Copy, gather, running_total

_FILLED_BYTES = 32  # a rare value up to this size costs no more as zeros than as a ragged value's extent
_FIRST = np.zeros(1, np.int64)


class Allocator(Protocol):
    """Where copies get their memory, in place of numpy's own."""

    def allocate(self, size: int) -> Array: ...


def _allocate(size: int, space: Allocator | None) -> Array:
    return np.empty(size, np.uint8) if space is None else space.allocate(size)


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

    def common_shape(self) -> tuple[int, ...] | None:
        """Return the shape that all values have, if there is one."""
        if self.shapes is None:
            return self.shape
        return tuple(self.shapes[0].tolist()) if (self.shapes == self.shapes[0]).all() else None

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

    def take(self, rows: Array | slice, space: Allocator | None = None) -> "Column":
        """Return a copy of these values."""
        column, copy = self.plan_take(rows, space)
        gather([copy])
        return column

    def plan_take(self, rows: Array | slice, space: Allocator | None) -> tuple["Column", Copy]:
        """Return a column for these values, and the copy that will fill it."""
        if isinstance(rows, slice):
            part = self.part(rows.start, rows.stop)
            source, part.data = part.data, _allocate(len(part.data), space)
            part.shapes = None if part.shapes is None else part.shapes.copy()
            return part, (source, _FIRST, len(source), part.data)
        if self.shapes is None:
            width = self.width
            data = _allocate(len(rows) * width, space)
            copy = self.data, np.ascontiguousarray(rows, np.int64), width, data
            return Column(data, self.itemsize, len(rows), self.shape), copy
        bounds = self.bounds()
        starts = bounds.take(rows)
        sizes = bounds[1:].take(rows) - starts
        taken = running_total(sizes)
        data = _allocate(int(taken[-1]), space)
        return Column(data, self.itemsize, len(rows), None, self.shapes.take(rows, 0), taken), (
            self.data,
            starts,
            sizes,
            data,
        )


def join_columns(columns: Sequence[Column], space: Allocator | None = None) -> Column:
    """Return a copy of these columns, end to end."""
    first, count = columns[0], sum(column.count for column in columns)
    data = _allocate(sum(len(column.data) for column in columns), space)
    np.concatenate([column.data for column in columns], out=data)
    if first.shape is not None and all(column.shape == first.shape for column in columns):
        return Column(data, first.itemsize, count, first.shape)
    return Column(data, first.itemsize, count, None, np.concatenate([column.all_shapes() for column in columns]))
