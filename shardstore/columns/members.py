"""A batch's samples in groups of one structure, and their values leaf by leaf."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..base.values import Array
from ..tree.leaves import LeafType, as_array, carrier, decode
from ..tree.nodes import Node
from ..tree.plain import READERS
from .assemble import Assembler, Recipe, chosen_in, pooled_columns
from .column import Column, join_columns
from .table import MixedTable, Samples, Table

Numbers = Sequence[int]  # a node's number in each group


class RowGroup:
    """The rows of one table that have one recipe. None stands for all rows."""

    __slots__ = ("_pooled", "recipe", "rows", "table")

    def __init__(self, table: Table, recipe: Recipe, rows: Array | None = None) -> None:
        self.table, self.recipe, self.rows = table, recipe, rows
        self._pooled: dict[int, Column] | None = None

    def all_rows(self) -> Array:
        return np.arange(self.table.count) if self.rows is None else self.rows

    def column(self, leaf: int) -> Column:
        column = self._stored(leaf)
        if leaf not in self.recipe.casts:
            return column
        stored, cast = self.recipe.casts[leaf]
        array = cast(column.data.view(carrier(stored)))
        return Column(array.view(np.uint8), array.itemsize, column.count, column.shape, column.shapes)

    def alternatives(self, leaf: int) -> Iterator[tuple["RowGroup", Node, int]]:
        """Yield the rows that have each alternative of a leaf, with its node and its number."""
        if (choice := self.recipe.choices.get(leaf)) is None:
            yield self, self.recipe.nodes[leaf], leaf
            return
        rows = self.all_rows()
        chosen = chosen_in(self.table)[rows, choice.number]
        present = np.flatnonzero(np.bincount(chosen)).tolist()
        for one in present:
            group = self if len(present) == 1 else RowGroup(self.table, self.recipe, rows[chosen == one])
            yield group, *choice.alternatives[one]

    def _stored(self, leaf: int) -> Column:
        if leaf in self.recipe.pooled:
            self._pooled = self._pooled or pooled_columns(self.table, self.all_rows(), self.recipe)
            return self._pooled[leaf]
        column = self.table.columns[self.recipe.columns[leaf]]
        return column if self.rows is None else column.take(self.rows)


def find_groups(assembler: Assembler, samples: Samples) -> list[RowGroup]:
    """Return one group, unless structures or layouts differ."""
    tables = samples.tables if isinstance(samples, MixedTable) else [samples]
    return [RowGroup(table, *group) for table in tables for group in assembler.by_recipe(table)]


class Members:
    """A value is named by its node's number in each group."""

    __slots__ = ("_built", "assembler", "count", "groups", "places", "samples")

    def __init__(self, assembler: Assembler, samples: Samples, groups: list[RowGroup]) -> None:
        self.assembler, self.samples, self.count, self.groups = assembler, samples, samples.count, groups
        self.places = None if len(groups) == 1 and type(samples) is Table else _places(samples, groups)
        self._built: list[list[Any]] | None = None

    def parts(self, leaves: Numbers) -> list[Column]:
        """Return each group's values of a leaf."""
        return [group.column(leaf) for group, leaf in zip(self.groups, leaves)]

    def join(self, parts: list[Column]) -> Column:
        """Return the groups' values in the batch's order."""
        return parts[0] if self.places is None else join_columns(parts).take(self.places)

    def column(self, leaves: Numbers) -> Column:
        """Return a leaf's values in the batch's order."""
        return self.groups[0].column(leaves[0]) if self.places is None else self.join(self.parts(leaves))

    def refined(self, leaves: Numbers) -> tuple["Members", list[Node], Numbers]:
        """Return the same samples in groups that have one alternative of a leaf each, with its nodes and numbers."""
        groups, nodes, numbers = zip(
            *(one for pair in zip(self.groups, leaves) for one in RowGroup.alternatives(*pair))
        )
        return Members(self.assembler, self.samples, list(groups)), list(nodes), numbers

    def plain(self, nodes: Sequence[Node], leaves: Numbers) -> list[Any]:
        """Return each sample's value of a node that is None, text, a list or a number, without building the sample."""
        values: list[Any] = []
        for group, node, leaf in zip(self.groups, nodes, leaves):
            values += [None] * len(group.all_rows()) if node.kind == "none" else _decoded(node.meta, group.column(leaf))
        return values if self.places is None else [values[place] for place in self.places.tolist()]

    def example(self, numbers: Numbers) -> Any:
        """Return a copy of one sample's value of a node."""
        group = self.groups[0]
        return self.assembler.values(group.table, int(group.all_rows()[0]), copy=True)[numbers[0]]

    def values(self, numbers: Numbers) -> list[Any]:
        """Return each sample's value of a node. This builds every sample, so it is the slow way."""
        if self._built is None:
            self._built = [self.assembler.values(self.samples, row, tensors=True) for row in range(self.count)]
        each = np.repeat(numbers, [len(group.all_rows()) for group in self.groups])
        ordered = each if self.places is None else each[self.places]
        return [values[number] for values, number in zip(self._built, ordered.tolist())]


def _decoded(leaf_type: LeafType, column: Column) -> list[Any]:
    if leaf_type.family == "text":
        data, read = column.data.tobytes(), READERS[leaf_type.dtype]
        return [read(data[start:stop]) for start, stop in pairwise(column.bounds().tolist())]
    if not leaf_type.ndim and leaf_type.family in ("python", "scalar"):
        return list(column.data.view(carrier(leaf_type)).tolist())
    values = [decode(leaf_type, as_array(leaf_type, *column.value(row))) for row in range(column.count)]
    return values if leaf_type.ndim else [value.item() for value in values]


def _places(samples: Samples, groups: list[RowGroup]) -> Array:
    """For each sample, its place among the groups' rows end to end."""
    tables = samples.tables if isinstance(samples, MixedTable) else [samples]
    firsts = np.cumsum([0, *(table.count for table in tables)])
    first_of = dict(zip(tables, firsts.tolist()))
    places = np.argsort(np.concatenate([first_of[group.table] + group.all_rows() for group in groups]))
    return places[firsts[samples.which] + samples.rows] if isinstance(samples, MixedTable) else places
