"""One leaf's values over many samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..base.values import Array

# Below this many units a run, an index for every unit beats a slice for every run, which holds the interpreter lock.
_SLICE_WORTHY = 100
# numpy lets go of the interpreter lock for each copy, and passing that between cores takes longer than a small one.
_UNLOCK_WORTHY = 1 << 17
# An index takes up to 16 times what it picks. Choosing the way anew for so many runs keeps it under 2 MB.
_RUNS_AT_ONCE = 1024
_FILLED_BYTES = 32  # a rare value up to this size costs no more as zeros than as a ragged value's extent


class Allocator(Protocol):
    """Where copies get their memory, in place of numpy's own."""

    def allocate(self, size: int) -> Array: ...


def _allocate(size: int, space: Allocator | None) -> Array:
    return np.empty(size, np.uint8) if space is None else space.allocate(size)


def running_total(sizes: Array) -> Array:
    """Return the n + 1 bounds of n consecutive segments."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def expand_runs(starts: Array, counts: Array) -> Array:
    """Return every number of these runs.

    >>> expand_runs(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    bounds = running_total(counts)
    numbers = np.repeat(starts - bounds[:-1], counts)
    numbers += np.arange(bounds[-1])
    return numbers


def copy_runs(source: Array, starts: Array, sizes: Array, out: Array) -> None:
    """Copy runs of bytes into `out`, one after another."""
    if not len(out):
        return
    if len(out) >= _UNLOCK_WORTHY * len(starts):
        np.concatenate([source[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist())], out=out)
        return
    unit = math.gcd(np.gcd.reduce(starts), np.gcd.reduce(sizes))  # a node's features, say
    units, done = source[: len(source) - len(source) % unit].reshape(-1, unit), 0
    for first in range(0, len(starts), _RUNS_AT_ONCE):
        these, lengths = starts[first : first + _RUNS_AT_ONCE], sizes[first : first + _RUNS_AT_ONCE]
        total = len(out) if len(these) == len(starts) else int(lengths.sum())
        if total < _SLICE_WORTHY * unit * len(these):
            index = expand_runs(these // unit, lengths // unit)
            units.take(index, 0, out[done : done + total].reshape(-1, unit), "clip")
            done += total
        else:
            origin, target = source.data, out.data
            for start, size in zip(these.tolist(), lengths.tolist()):
                target[done : done + size] = origin[start : start + size]
                done += size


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
        if isinstance(rows, slice):
            return join_columns([self.part(rows.start, rows.stop)], space)
        if self.shapes is None:
            width = self.width
            data = _allocate(len(rows) * width, space)
            if width:  # "clip" spares numpy a buffered copy
                self.data.reshape(-1, width).take(rows, 0, data.reshape(-1, width), "clip")
            return Column(data, self.itemsize, len(rows), self.shape)
        bounds = self.bounds()
        starts = bounds[rows]
        sizes = bounds[rows + 1] - starts
        taken = running_total(sizes)
        data = _allocate(int(taken[-1]), space)
        copy_runs(self.data, starts, sizes, data)
        return Column(data, self.itemsize, len(rows), None, self.shapes[rows], taken)


def join_columns(columns: Sequence[Column], space: Allocator | None = None) -> Column:
    """Return a copy of these columns, end to end."""
    first, count = columns[0], sum(column.count for column in columns)
    data = _allocate(sum(len(column.data) for column in columns), space)
    np.concatenate([column.data for column in columns], out=data)
    if first.shape is not None and all(column.shape == first.shape for column in columns):
        return Column(data, first.itemsize, count, first.shape)
    return Column(data, first.itemsize, count, None, np.concatenate([column.all_shapes() for column in columns]))
