"""Many samples in memory, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..base.values import Array
from .column import Allocator, Column, join_columns
from .gather import gather
from .layout import Layout


@dataclass(eq=False, slots=True)
class Table:
    """Samples of one layout. Columns that `fields=` leaves out are absent."""

    layout: Layout
    count: int
    columns: dict[int, Column]

    def locate(self, row: int) -> tuple["Table", int]:
        return self, row

    def take(self, rows: Array | slice, space: Allocator | None = None) -> "Table":
        """Return a copy of these samples."""
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        planned = [column.plan_take(rows, space) for column in self.columns.values()]
        gather([copy for _, copy in planned])
        return Table(self.layout, count, {number: column for number, (column, _) in zip(self.columns, planned)})


@dataclass(eq=False, slots=True)
class MixedTable:
    """Samples of several layouts: sample i is row `rows[i]` of `tables[which[i]]`."""

    tables: list[Table]
    which: Array
    rows: Array

    @property
    def count(self) -> int:
        return len(self.rows)

    def locate(self, row: int) -> tuple[Table, int]:
        return self.tables[self.which[row]], int(self.rows[row])

    def take(self, rows: Array | slice, space: Allocator | None = None) -> "Samples":
        """Return a copy of these samples."""
        used, which = np.unique(self.which[rows], return_inverse=True)
        sources, places = self.rows[rows], np.empty(len(which), np.int64)
        tables = []
        for number, table in enumerate(used.tolist()):
            mine = np.flatnonzero(which == number)
            places[mine] = np.arange(len(mine))
            tables.append(self.tables[table].take(sources[mine], space))
        return tables[0] if len(tables) == 1 else MixedTable(tables, which, places)


Samples = Table | MixedTable


def join_samples(parts: Sequence[Samples], space: Allocator | None = None) -> Samples:
    """Return these samples, end to end. The parts must not be used afterwards."""
    first = parts[0]
    if len(parts) == 1:
        return first
    alike = [p for p in parts if isinstance(p, Table) and isinstance(first, Table) and p.layout == first.layout]
    if len(alike) == len(parts):
        # Column by column, so that the parts shrink as the whole grows.
        columns = {n: join_columns([t.columns.pop(n) for t in alike], space) for n in list(alike[0].columns)}
        return Table(alike[0].layout, sum(table.count for table in alike), columns)
    tables: list[Table] = []
    which, rows = [], []
    for part in parts:
        if isinstance(part, Table):
            part = MixedTable([part], np.zeros(part.count, np.int64), np.arange(part.count))
        which.append(part.which + len(tables))
        rows.append(part.rows)
        tables += part.tables
    return MixedTable(tables, np.concatenate(which), np.concatenate(rows))
