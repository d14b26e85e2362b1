"""Many samples in memory, in the columns in which they are stored. unpack.py gives their fields."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..base.values import Array
from ..base.workspace import PLAIN, Workspace
from .column import Column, join_columns, take_columns
from .layout import Layout


@dataclass(eq=False, slots=True)
class Table:
    """Samples of one layout. Columns that `fields=` leaves out are absent."""

    layout: Layout
    count: int
    columns: dict[int, Column]

    def take(self, rows: Array | slice, space: Workspace = PLAIN) -> "Table":
        """Return a copy of these samples."""
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return Table(self.layout, count, dict(zip(self.columns, take_columns([*self.columns.values()], rows, space))))

    def part(self, start: int, stop: int) -> "Table":
        """Return a view of consecutive samples."""
        return Table(self.layout, stop - start, {n: column.part(start, stop) for n, column in self.columns.items()})

    def chosen(self) -> Array:
        """Return a row of bytes for each sample, if the layout has choices."""
        return self.columns[self.layout.choices or 0].data.reshape(self.count, -1)

    def sizes(self) -> Array:
        """Return each sample's bytes."""
        columns = self.columns.values()
        sizes: Array = np.array(sum(column.width for column in columns if column.shapes is None))
        for column in (column for column in columns if column.shapes is not None):
            sizes = sizes + column.sizes()
        return np.broadcast_to(sizes, self.count)


@dataclass(eq=False, slots=True)
class MixedTable:
    """Samples of several layouts: sample i is row `rows[i]` of `tables[which[i]]`."""

    tables: list[Table]
    which: Array
    rows: Array

    @property
    def count(self) -> int:
        return len(self.rows)

    def take(self, rows: Array | slice, space: Workspace = PLAIN) -> "Samples":
        """Return a copy of these samples."""
        used, which = np.unique(self.which[rows], return_inverse=True)
        sources, places = self.rows[rows], np.empty(len(which), np.int64)
        tables = []
        for number, table in enumerate(used.tolist()):
            mine = np.flatnonzero(which == number)
            places[mine] = np.arange(len(mine))
            tables.append(self.tables[table].take(sources[mine], space))
        return tables[0] if len(tables) == 1 else MixedTable(tables, which, places)

    def part(self, start: int, stop: int) -> "MixedTable":
        """Return a view of consecutive samples."""
        return MixedTable(self.tables, self.which[start:stop], self.rows[start:stop])

    def sizes(self) -> Array:
        """Return each sample's bytes."""
        firsts = np.cumsum([0, *(table.count for table in self.tables)])
        return np.concatenate([table.sizes() for table in self.tables])[firsts[self.which] + self.rows]


Samples = Table | MixedTable


def join_samples(parts: Sequence[Samples], space: Workspace = PLAIN) -> Samples:
    """Return these samples, end to end. The parts must not be used afterwards."""
    first = parts[0]
    if len(parts) == 1:
        return first
    alike = [p for p in parts if isinstance(p, Table) and isinstance(first, Table) and p.layout == first.layout]
    if len(alike) == len(parts):
        # Column by column, so that the parts shrink as the whole grows.
        columns = {n: join_columns([t.columns.pop(n) for t in alike], space) for n in list(alike[0].columns)}
        return Table(alike[0].layout, sum(table.count for table in alike), columns)
    return _mixed(parts)


def interleave_samples(parts: Sequence[Samples], owners: Array) -> Samples:
    """Return samples of which each is the next of the part that `owners` names. Nothing is copied."""
    if len(parts) == 1:
        return parts[0]
    mixed, places = _mixed(parts), np.empty(len(owners), np.int64)
    places[owners.argsort(kind="stable")] = np.arange(len(owners))
    return MixedTable(mixed.tables, mixed.which[places], mixed.rows[places])


def _mixed(parts: Sequence[Samples]) -> MixedTable:
    tables: list[Table] = []
    which, rows = [], []
    for part in parts:
        if isinstance(part, Table):
            part = MixedTable([part], np.zeros(part.count, np.int64), np.arange(part.count))
        which.append(part.which + len(tables))
        rows.append(part.rows)
        tables += part.tables
    return MixedTable(tables, np.concatenate(which), np.concatenate(rows))
