"""The one form in which a field's values are read, however they were stored."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ..base.values import Array, array_over
from ..base.workspace import PLAIN, Workspace
from ..tree.leaves import LeafType, carrier, decoder
from ..tree.plain import READERS
from .column import Column, join_columns
from .pieces import Pieces


class Field(NamedTuple):
    """The values of one type that some samples have. Nothing is copied until they are asked for."""

    type: LeafType | None  # None for the value None
    column: Column
    rows: Array | None  # of the column, one for each value; None for all
    samples: Array | None  # which have them, in ascending order; None for all

    @classmethod
    def of(cls, leaf_type: LeafType, values: Array, like: Column, samples: Array | None) -> "Field":
        """Return the field of these contiguous values, which have the shapes of a column's."""
        data = values.reshape(-1).view(np.uint8)
        return cls(leaf_type, Column(data, values.itemsize, like.count, like.shape, like.shapes), None, samples)

    @property
    def length(self) -> int:
        return self.column.count if self.rows is None else len(self.rows)

    @property
    def dtype(self) -> np.dtype[Any]:
        assert self.type is not None
        return carrier(self.type)

    def shapes(self) -> Array:
        """Return a row of lengths for each value."""
        if self.column.shapes is None:
            return np.broadcast_to(np.array(self.column.shape, np.int64), (self.length, len(self.column.shape or ())))
        if self.rows is None:
            return self.column.shapes
        axes = [axis[self.rows] for axis in self.column.shapes.T]  # several times as fast as indexing by rows
        return np.array(axes, np.int64).reshape(len(axes), len(self.rows)).T

    def compact(self, space: Workspace = PLAIN) -> Column:
        """Return a column of just these values."""
        return self.column.dense() if self.rows is None else self.column.take(self.rows, space)

    def direct(self) -> "Field":
        """Return the same values in a column that has them at its `bounds`."""
        return self._replace(column=self.compact(), rows=None) if isinstance(self.column, Pieces) else self

    def items(self) -> Array:
        """Return all values, joined flat."""
        return self.compact().data.view(self.dtype)

    def arrays(self, copy: bool = False) -> Iterator[Array]:
        """Yield each value as an array: a view of the column, or a copy."""
        leaf_type, column, rows, _ = self if type(self.column) is Column else self.direct()
        shapes: Iterable[Any]
        if rows is None and column.count == 1:  # as a pre-made batch is
            shapes, starts = [column.shape] if column.shapes is None else column.shapes.tolist(), [0]
        elif column.shapes is None:
            shapes = repeat(column.shape)
            starts = ((np.arange(column.count) if rows is None else rows) * column.width).tolist()
        else:
            own = slice(column.count) if rows is None else rows
            shapes, starts = column.shapes[own].tolist(), column.bounds()[own].tolist()
        views = map(array_over, shapes, repeat(carrier(leaf_type)), repeat(column.data), starts)
        return map(np.ndarray.copy, views) if copy else views

    def values(self, tensors: bool = False, copy: bool = False) -> Iterator[Any]:
        """Yield each value as it went in. With `tensors`, numpy's numbers become tensors."""
        if self.type is None:
            return repeat(None, self.length)
        family = self.type.family
        if family == "python":
            return iter(self.items().tolist())
        if family == "text":
            return map(READERS[self.type.dtype], map(np.ndarray.tobytes, self.arrays()))
        return map(decoder(self.type, tensors), self.arrays(copy and family != "list"))


def nones(count: int, samples: Array | None) -> Field:
    """Return the field of samples whose value is None."""
    return Field(None, Column(np.empty(0, np.uint8), 1, count, (0,)), None, samples)


def places_of(parts: Sequence[Array | None]) -> Array | None:
    """Given the samples of some parts, return each sample's place among those parts end to end."""
    if len(parts) == 1:
        return None
    return np.concatenate([part for part in parts if part is not None]).argsort(kind="stable")


def merged(fields: Sequence[Field], space: Workspace = PLAIN) -> Field:
    """Return fields of one type as one."""
    if len(fields) == 1:
        return fields[0]
    column = join_columns([field.compact(space) for field in fields], space)
    return Field(fields[0].type, column, places_of([field.samples for field in fields]), None)


def interleaved(parts: Sequence[Array | None], values: Sequence[Iterator[Any]]) -> Iterator[Any]:
    """Yield the values of some parts in the order of their samples."""
    if (places := places_of(parts)) is None:
        return values[0]
    owners = np.arange(len(parts)).repeat([len(part) for part in parts if part is not None])[places]
    return map(next, map(values.__getitem__, owners.tolist()))
