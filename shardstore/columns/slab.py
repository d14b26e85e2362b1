"""Many samples on their way into a store."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..base.values import Array
from ..tree.choices import resolve
from ..tree.flatten import Flat
from ..tree.leaves import Leaf
from ..tree.nodes import Nodes, leaf_numbers
from .column import Column


@dataclass(eq=False, slots=True)
class Slab:
    """Consecutive rows of one structure, with a column for each of its leaves. `chosen` has each row's choices."""

    nodes: Nodes
    columns: list[Column]
    count: int
    chosen: Array | None = None

    @property
    def nbytes(self) -> int:
        return sum(len(column.data) + (0 if column.shapes is None else column.shapes.nbytes) for column in self.columns)

    def part(self, start: int, stop: int) -> "Slab":
        """Return a view of consecutive rows."""
        chosen = None if self.chosen is None else self.chosen[start:stop]
        return Slab(self.nodes, [column.part(start, stop) for column in self.columns], stop - start, chosen)

    def sample(self, row: int) -> Flat:
        """Return one row of a slab without choices."""
        types = [self.nodes[number].meta for number in leaf_numbers(self.nodes)]
        return Flat(self.nodes, [Leaf(leaf_type, *column.value(row)) for leaf_type, column in zip(types, self.columns)])


def count_of(item: Flat | Slab) -> int:
    """Return how many samples an item is."""
    return item.count if isinstance(item, Slab) else 1


def without_choices(item: Flat | Slab) -> Iterator[Flat | Slab]:
    """Yield the same samples in runs that have one structure."""
    if isinstance(item, Flat) or item.chosen is None:
        yield item
        return
    columns = dict(zip(leaf_numbers(item.nodes), item.columns))
    changes = np.flatnonzero((item.chosen[1:] != item.chosen[:-1]).any(axis=1)) + 1
    for start, stop in pairwise([0, *changes.tolist(), item.count]):
        nodes, origins = resolve(item.nodes, item.chosen[start].tolist())
        yield Slab(nodes, [columns[origins[n]].part(start, stop) for n in leaf_numbers(nodes)], stop - start)
