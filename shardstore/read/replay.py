"""Reading a load again without planning it. Every epoch of pre-made batches, and every closure, has the same loads."""

from collections.abc import Sequence

from ..base.workspace import Workspace
from ..columns.column import UNREAD, Column
from ..columns.table import Table
from .engine import execute
from .plan import ReadPlan

_COLUMN_BYTES = 600


class Replay:
    """A table without its values, and the one plan that read them all. It refers to none of their memory."""

    def __init__(self, table: Table, plan: ReadPlan, chosen: tuple[Sequence[int], Sequence[int]]) -> None:
        self.layout, self.chosen, self._count = table.layout, chosen, table.count
        numbers = {id(column.data): number for number, column in table.columns.items()}
        self._numbers, self._sizes = [numbers[id(one)] for one in plan.targets], list(map(len, plan.targets))
        self._rows, self._files = plan.rows, plan.files
        self._columns = {number: _emptied(column) for number, column in table.columns.items()}
        self.nbytes = sum(self._sizes)
        self.weight = plan.rows.nbytes + sum(len(file.kept) for file in plan.files if file.kept is not None)
        self.weight += sum(map(_weight, table.columns.values()))

    def read(self, space: Workspace) -> Table:
        targets = tuple(map(space.allocate, self._sizes))
        execute(ReadPlan(self._rows, self._files, targets), space)
        data = dict.fromkeys(self._columns, UNREAD) | dict(zip(self._numbers, targets))
        columns = {
            number: Column(data[number], one.itemsize, one.count, one.shape, one.shapes, one._bounds)
            for number, one in self._columns.items()
        }
        return Table(self.layout, self._count, columns)


def _emptied(column: Column) -> Column:
    shapes, bounds = (None, None) if column.shapes is None else (column.shapes.copy(), column.bounds().copy())
    return Column(UNREAD, column.itemsize, column.count, column.shape, shapes, bounds)


def _weight(column: Column) -> int:
    return _COLUMN_BYTES + (0 if column.shapes is None else column.shapes.nbytes + column.bounds().nbytes)
