"""Values that are still to be put together from pieces of a buffer. The cut then copies each piece just once."""

from dataclasses import dataclass, replace

import numpy as np

from ..base.values import Array
from .column import Column
from .gather import Gather, expand_runs


@dataclass(eq=False, slots=True, kw_only=True)
class Pieces(Column):
    """A column whose values are runs of `data`, which may overlap. `bounds` says where they would lie end to end."""

    unit: int  # the bytes of what the numbers below count
    starts: Array  # of each piece, in `data`
    # Without the rest, each value is one piece.
    firsts: Array | None = None  # each value's first piece, and the end of the last one's
    counts: Array | None = None
    places: Array | None = None  # of each piece in its value
    fill: bytes = b""  # where a value has no piece

    @property
    def nbytes(self) -> int:
        return self.bounds().item(-1)

    def sizes(self) -> Array:
        return self.all_shapes().prod(axis=1) * self.itemsize  # not kept, as the columns of a window's text are many

    def dense(self) -> Column:
        return self.take(slice(0, self.count))

    def part(self, start: int, stop: int) -> Column:
        shapes = None if self.shapes is None else self.shapes[start:stop]
        part = replace(self, count=stop - start, shapes=shapes, _bounds=None)
        if self.firsts is None:
            part.starts = self.starts[start:stop]
        else:
            part.firsts = self.firsts[start : stop + 1]
        return part

    def gather(self, rows: Array | None, width: int = 0) -> Gather:
        rows = np.arange(self.count) if rows is None else rows
        if self.shapes is None:
            sizes = np.full(len(rows), self.width // self.unit)
        else:
            sizes = self.shapes[rows].prod(axis=1) * self.itemsize // self.unit
        before = sizes.cumsum() - sizes
        if self.firsts is None or self.counts is None or self.places is None:
            return Gather(self.data, self.unit, self.starts[rows], sizes, before)
        firsts = self.firsts[rows]
        own = expand_runs(firsts, numbers := self.firsts[rows + 1] - firsts)
        places = self.places[own] + before.repeat(numbers)
        return Gather(self.data, self.unit, self.starts[own], self.counts[own], places, None, self.fill)
