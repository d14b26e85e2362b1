"""Arrays and lists in memory, as samples."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.boxes import Boxes, cropped
from ..columns.builder import TableBuilder
from ..columns.column import UNREAD
from ..columns.gather import expand_runs
from ..columns.rows import split_rows, whole_slab
from ..columns.slab import Slab
from ..columns.table import Samples, Table
from ..formats.write import Facts, describe
from ..read.load import Choice
from .catalog import Catalog, Reroute

_BLOCK = 64  # any sample is read alone, so this only decides how closely sizes are bounded


class InMemory(Catalog):
    """A sample for each row of some columns. Contiguous arrays are not copied."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        builder, slab = TableBuilder(), whole_slab(columns)
        for item in split_rows(columns) if slab is None else [slab]:
            builder.add_rows(item, 0, item.count, borrow=item is slab) if isinstance(item, Slab) else builder.add(item)
        self._table, schema, nodes = builder.finish()
        super().__init__([], [describe(self._table, Facts(nodes, builder.leaf_types, False), _BLOCK)], schema)

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(repr(self._table.layout).encode())
        for column in self._table.columns.values():
            digest.update(repr(column.shape).encode() if column.shapes is None else column.shapes.data)
            digest.update(column.data.data)
        return digest.hexdigest()[:16]

    @property
    def name(self) -> str:
        return "fields in memory"

    def borrowed(self) -> list[Array]:
        return [column.data for column in self._table.columns.values()]

    def rerouted(self, reroute: Reroute) -> Catalog:
        return self

    def load(self, starts: Array, stops: Array, choose: Choice, space: Workspace) -> Samples:
        return self.pick(expand_runs(starts, stops - starts), choose, space)

    def crop(self, starts: Array, stops: Array, boxes: Boxes, choose: Choice, space: Workspace) -> Samples:
        table, (values, shapes) = self._table, choose(self._table.layout)
        chosen = Table(table.layout, table.count, {n: table.columns[n] for n in (*values, *shapes)})
        return cropped(chosen, boxes, space, expand_runs(starts, stops - starts))

    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples:
        table, (values, shapes) = self._table, choose(self._table.layout)
        columns = {n: table.columns[n] for n in values}
        columns |= {n: replace(table.columns[n], data=UNREAD) for n in shapes}
        return Table(table.layout, table.count, columns).take(samples, space)
