"""A batch's samples in groups of one structure, and their values leaf by leaf."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..tree.assemble import Assembler, Recipe, pooled_columns
from ..tree.column import Column, join_columns
from ..tree.table import Mixture, Samples, Table
from ..values import Array
from ..workspace import PLAIN


class _Group:
    """The rows of one table that have one recipe. None stands for all rows."""

    def __init__(self, table: Table, recipe: Recipe, rows: Array | None) -> None:
        self.table, self.recipe, self.rows = table, recipe, rows

    @cached_property
    def pooled(self) -> dict[int, Column]:
        return pooled_columns(self.table, np.arange(self.table.count) if self.rows is None else self.rows, self.recipe)

    def column(self, leaf: int) -> Column:
        if leaf in self.recipe.pooled:
            return self.pooled[leaf]
        column = self.table.columns[self.recipe.columns[leaf]]
        return column if self.rows is None else column.take(self.rows, PLAIN)


class Members:
    """A value is named by its node's number in each group. There is one group, unless structures differ."""

    def __init__(self, assembler: Assembler, samples: Samples) -> None:
        self.assembler, self.samples, self.count = assembler, samples, samples.count
        tables = samples.tables if isinstance(samples, Mixture) else [samples]
        self._groups = [_Group(table, *group) for table in tables for group in assembler.by_recipe(table)]
        self.recipes = tuple(group.recipe for group in self._groups)
        self._tables = tables

    @cached_property
    def _places(self) -> Array:
        """For each sample of the batch, its place among the groups' rows end to end."""
        firsts = dict(zip(self._tables, np.cumsum([0, *(table.count for table in self._tables)]).tolist()))
        rows = [firsts[g.table] + (np.arange(g.table.count) if g.rows is None else g.rows) for g in self._groups]
        places = np.argsort(np.concatenate(rows))
        if isinstance(self.samples, Mixture):
            return places[np.array(list(firsts.values()))[self.samples.which] + self.samples.rows]
        return places

    def parts(self, leaves: Sequence[int]) -> list[Column]:
        """Return each group's values of a leaf."""
        return [group.column(leaf) for group, leaf in zip(self._groups, leaves)]

    def join(self, parts: list[Column]) -> Column:
        """Return the groups' values in the batch's order."""
        return parts[0] if len(parts) == 1 else join_columns(parts, PLAIN).take(self._places, PLAIN)

    @cached_property
    def _built(self) -> list[list[Any]]:
        return [self.assembler.values(self.samples, row, tensors=True) for row in range(self.count)]

    def values(self, numbers: Sequence[int]) -> list[Any]:
        """Return each sample's value of a node. This builds every sample, so it is the slow way."""
        counts = [group.table.count if group.rows is None else len(group.rows) for group in self._groups]
        return [
            values[number] for values, number in zip(self._built, np.repeat(numbers, counts)[self._places].tolist())
        ]
