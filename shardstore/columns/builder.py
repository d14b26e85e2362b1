"""Samples to one table: the choice of which leaves get a column of their own."""

import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..base.sizes import KIB
from ..base.values import Array, Path
from ..tree.flatten import Flat
from ..tree.leaves import LeafType
from ..tree.nodes import Nodes, class_names, find_paths, leaf_numbers, top_level_fields
from .column import Column
from .layout import POOL, POOLED, STRUCTURE, ColumnSpec, Layout, Structure
from .packed import pack_leaf
from .rows import Slab
from .schema import Schema, Tally
from .table import Table

_FEW_FIELDS = 128  # up to this many, every field that all samples have gets a column
_TOP_LEVEL_FIELDS = 256  # and up to this many at the top level
_LARGE_FIELDS = 64  # and this many others, the largest first
_NODE_COST = 400  # the memory that one node of a new structure takes here, roughly
_MAX_RANK = 30  # TensorStore stops at 32 axes


@dataclass(eq=False)
class _Pile:
    """The values of one type at one path, from the samples that have one."""

    spec: ColumnSpec
    data: bytearray | bytes | memoryview = field(default_factory=bytearray)
    count: int = 0
    shape: tuple[int, ...] | None = None
    shapes: "array.array[int] | None" = None  # kept from the first one that differs
    from_rows: bool = False

    def add(self, data: bytes | memoryview, shape: tuple[int, ...], count: int = 1, borrow: bool = False) -> None:
        if borrow:
            self.data = data
        else:
            self.data += data  # type: ignore[operator]
        if self.shapes is not None or (self.count and shape != self.shape):
            self._ragged().extend(shape * count)
        self.shape = shape
        self.count += count

    def add_column(self, column: Column, borrow: bool) -> None:
        self.from_rows = True
        if column.shape is not None:
            self.add(column.data.data, column.shape, column.count, borrow)
        else:
            self._ragged().frombytes(column.all_shapes().tobytes())
            self.data += column.data.data  # type: ignore[operator]
            self.count += column.count

    def _ragged(self) -> "array.array[int]":
        if self.shapes is None:
            self.shapes = array.array("q", self.shape or ()) * self.count
        return self.shapes

    def column(self) -> Column:
        data = np.frombuffer(self.data, np.uint8)
        if self.shapes is None:
            return Column(data, self.spec.itemsize, self.count, self.shape)
        shapes = np.frombuffer(self.shapes, np.int64).reshape(self.count, -1)
        return Column(data, self.spec.itemsize, self.count, None, shapes)


class TableBuilder:
    """Collects samples. It copies them, unless told to borrow the one sample that a table is to hold."""

    def __init__(self) -> None:
        self.count = 0
        self.nbytes = 0  # with the cost of the bookkeeping
        self._piles: dict[tuple[Path, LeafType, int], _Pile] = {}
        self._forms: dict[Nodes, tuple[int, list[_Pile]]] = {}
        self._runs = array.array("q")  # pairs: a form's number, and how many samples in a row have it

    def add(self, flat: Flat, borrow: bool = False) -> None:
        for pile, leaf in zip(self._enter(flat.nodes, 1), flat.leaves):
            data = leaf.raw()
            pile.add(data, leaf.shape, 1, borrow)
            self.nbytes += len(data) + (0 if pile.shapes is None else 8 * len(leaf.shape))

    def add_rows(self, slab: Slab, start: int, stop: int, borrow: bool = False) -> None:
        for pile, column in zip(self._enter(slab.nodes, stop - start), slab.columns):
            part = column.part(start, stop)
            pile.add_column(part, borrow)
            self.nbytes += len(part.data) + (0 if part.shapes is None else part.shapes.nbytes)

    def _enter(self, nodes: Nodes, count: int) -> list[_Pile]:
        known = self._forms.get(nodes)
        if known is None:
            known = self._forms[nodes] = (len(self._forms), list(self._piles_for(nodes)))
            self.nbytes += _NODE_COST * len(nodes) * (len(self._forms) > 1)
        if self._runs and self._runs[-2] == known[0]:
            self._runs[-1] += count
        else:
            self._runs.extend((known[0], count))
        self.count += count
        if len(self._forms) > 1:  # each sample will carry its structure
            self.nbytes += 32 * len(nodes) * count
        return known[1]

    def _piles_for(self, nodes: Nodes) -> Iterator[_Pile]:
        paths = find_paths(nodes)
        seen: Counter[tuple[Path, LeafType]] = Counter()  # the keys 1 and "1" have one label
        for number in leaf_numbers(nodes):
            name = (paths.get(number, ()), nodes[number].meta)
            key = (*name, seen[name])
            seen[name] += 1
            if key not in self._piles:
                self._piles[key] = _Pile(ColumnSpec("field", *name))
            yield self._piles[key]

    def finish(self) -> tuple[Table, Schema, int]:
        """Return the table, its schema, and the most nodes that a sample has."""
        values = {pile: pile.column() for pile in self._piles.values()}
        own = {pile: number for number, pile in enumerate(self._choose())}
        forms = [
            Structure(nodes, {number: own.get(pile, POOLED) for number, pile in zip(leaf_numbers(nodes), piles)}).text()
            for nodes, (_, piles) in self._forms.items()
        ]
        specs = [pile.spec for pile in own]
        columns = [self._for_every_sample(pile, values[pile]) for pile in own]
        if len(forms) > 1:
            specs.append(STRUCTURE)
            texts = [form.encode() for form in forms]
            lengths = np.array([len(text) for text in texts])[self._form_numbers()]
            columns.append(self._blobs(b"".join(texts[number] for number in self._form_numbers().tolist()), lengths))
        if len(own) < len(values):
            specs.append(POOL)
            columns.append(self._pool({pile: column for pile, column in values.items() if pile not in own}))
        linked = any(_is_linked(nodes) for nodes in self._forms)
        layout = Layout(tuple(specs), forms[0] if len(forms) == 1 else None, linked)
        schema = Schema.of(
            (_tally(pile.spec, column) for pile, column in values.items()),
            (key for nodes in self._forms for key in top_level_fields(nodes)),
            (name for nodes in self._forms for name in class_names(nodes)),
            sum(_largest(column) for spec, column in zip(specs, columns) if linked or _is_common(spec)),
        )
        return Table(layout, self.count, dict(enumerate(columns))), schema, max(map(len, self._forms))

    def _choose(self) -> list[_Pile]:
        piles = list(self._piles.values())
        common = [pile for pile in piles if pile.count == self.count]
        top = [pile for pile in common if len(pile.spec.path) <= 1]
        chosen = set(common if len(common) <= _FEW_FIELDS else top if len(top) <= _TOP_LEVEL_FIELDS else [])
        chosen.update(pile for pile in common if pile.from_rows)
        large = [
            p for p in piles if p not in chosen and p.spec.type.ndim and len(p.data) >= max(16 * KIB, 64 * self.count)
        ]
        chosen.update(sorted(large, key=lambda pile: -len(pile.data))[:_LARGE_FIELDS])
        return [pile for pile in piles if pile in chosen]

    def _form_numbers(self) -> Array:
        return np.repeat(self._runs[::2], self._runs[1::2])

    def _for_every_sample(self, pile: _Pile, column: Column) -> Column:
        """Give the samples that lack this field an empty value."""
        if pile.count == self.count and pile.spec.type.ndim <= _MAX_RANK:
            return column
        has = np.array([pile in piles for _, piles in self._forms.values()])[self._form_numbers()]
        shapes = np.zeros((self.count, pile.spec.type.ndim), np.int64)
        shapes[has] = column.all_shapes()
        return Column(column.data, column.itemsize, self.count, None, shapes)

    def _pool(self, pooled: dict[_Pile, Column]) -> Column:
        members = [[pile for pile in piles if pile in pooled] for _, piles in self._forms.values()]
        rows = dict.fromkeys(pooled, 0)
        pool, ends = bytearray(), array.array("q")
        for form in self._form_numbers().tolist():
            for pile in members[form]:
                pack_leaf(pool, *pooled[pile].value(rows[pile]))
                rows[pile] += 1
            ends.append(len(pool))
        return self._blobs(pool, np.diff(ends, prepend=0))

    def _blobs(self, data: bytes | bytearray, lengths: Array) -> Column:
        return Column(np.frombuffer(data, np.uint8), 1, self.count, None, lengths.astype(np.int64)[:, None])


def _is_linked(nodes: Nodes) -> bool:
    children = [child for node in nodes for child in node.children()]
    return len(set(children)) < len(children) or not set(leaf_numbers(nodes)) <= find_paths(nodes).keys()


def _is_common(spec: ColumnSpec) -> bool:
    """Whether a column is read whatever `fields=` is."""
    return not spec.path or spec.path[0].startswith("__")


def _largest(column: Column) -> int:
    return column.width if column.shapes is None else int(np.diff(column.bounds()).max())


def _tally(spec: ColumnSpec, column: Column) -> Tally:
    shape: tuple[int | None, ...] | None = column.shape
    if shape is None:
        lows, highs = column.all_shapes().min(axis=0).tolist(), column.all_shapes().max(axis=0).tolist()
        shape = tuple(low if low == high else None for low, high in zip(lows, highs))
    return Tally(spec.path, spec.type, shape, column.count, len(column.data), _largest(column))
