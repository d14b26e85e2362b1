"""Samples to one table: the choice of which leaves get a column of their own."""

import array
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from ..base.sizes import KIB
from ..base.values import Array, Path
from ..tree.choices import Picks, Union, resolve
from ..tree.flatten import Flat
from ..tree.leaves import MIXED, LeafType, carrier, widest_by_place
from ..tree.nodes import Nodes, class_names, find_paths, leaf_numbers, path_text, top_level_fields
from .column import Column
from .layout import CHOICES, POOL, POOLED, STRUCTURE, ColumnSpec, Layout, Structure
from .packed import pack_leaf
from .schema import Schema, Tally
from .slab import Slab
from .table import Table

_FEW_FIELDS = 128  # up to this many, every field that all samples have gets a column
_TOP_LEVEL_FIELDS = 256  # and up to this many at the top level; with _MANY_SAMPLES, any number there, and all scalars
_MANY_SAMPLES = 64
_LARGE_FIELDS = 64  # and this many others, the largest first
_NODE_COST = 400  # the memory that one node of a new structure takes here, roughly
_MAX_SPARSE = 64
_MAX_MERGED = 20_000  # nodes of a structure that may get choices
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
    forms: list[int] = field(default_factory=list)  # that have it
    gaps: list[tuple[int, Array]] = field(default_factory=list)  # in a slab with choices: its first row, and who has it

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
            if borrow:
                self.data = column.data.data
            else:
                self.data += column.data.data  # type: ignore[operator]
            self.count += column.count

    def _ragged(self) -> "array.array[int]":
        if self.shapes is None:
            self.shapes = array.array("q", self.shape or ()) * self.count
        return self.shapes

    def column(self) -> Column:
        data = np.frombuffer(self.data, np.uint8)
        if not self.count:  # the rows that have it went into another shard
            return Column(data, self.spec.itemsize, 0, (0,) * self.spec.type.ndim)
        if self.shapes is None:
            return Column(data, self.spec.itemsize, self.count, self.shape)
        shapes = np.frombuffer(self.shapes, np.int64).reshape(self.count, -1)
        return Column(data, self.spec.itemsize, self.count, None, shapes)


class _Form(NamedTuple):
    number: int
    piles: list[_Pile]  # of its leaves
    picks: Picks | None


class TableBuilder:
    """Collects samples. It copies them, unless told to borrow the one sample that a table is to hold."""

    def __init__(self) -> None:
        self.count = 0
        self._nbytes = self._most_nodes = self._all_nodes = self._all_leaves = 0
        self._piles: dict[tuple[Path, LeafType, int], _Pile] = {}
        self._forms: dict[Nodes, _Form] = {}
        self._runs = array.array("q")  # pairs: a form's number, and how many samples in a row have it
        self._chosen: list[tuple[int, _Form, Array]] = []  # of slabs: the first row, and each row's choices
        self._union: Union | None = Union()  # of all forms, while they are alike enough

    @property
    def nbytes(self) -> int:
        """The table's size, with the cost of the bookkeeping."""
        if len(self._forms) < 2:
            return self._nbytes
        gaps = self.count * len(self._piles) - self._all_leaves
        return self._nbytes + (16 * gaps if self._union else 32 * self._all_nodes)

    @property
    def leaf_types(self) -> set[LeafType]:
        return {pile.spec.type for pile in self._piles.values()}

    def add(self, flat: Flat, borrow: bool = False) -> None:
        for pile, leaf in zip(self._enter(flat.nodes, 1).piles, flat.leaves):
            data = leaf.raw()
            pile.add(data, leaf.shape, 1, borrow)
            self._nbytes += len(data) + (0 if pile.shapes is None else 8 * len(leaf.shape))

    def add_rows(self, slab: Slab, start: int, stop: int, borrow: bool = False) -> None:
        first, form, has = self.count, self._enter(slab.nodes, stop - start), {}
        if slab.chosen is not None:
            self._chosen.append((first, form, chosen := slab.chosen[start:stop].copy()))
            choices = [node for node in slab.nodes if node.kind == "choice"]
            has = {leaf: chosen[:, node.meta] == at for node in choices for at, leaf in enumerate(node.values)}
        for leaf, pile, column in zip(leaf_numbers(slab.nodes), form.piles, slab.columns):
            part = column.part(start, stop)
            self._nbytes += len(part.data) + (0 if part.shapes is None else part.shapes.nbytes)
            if leaf in has:
                pile.gaps.append((first, has[leaf]))
                part = part.take(np.flatnonzero(has[leaf]))
            if part.count:
                pile.add_column(part, borrow)

    def _enter(self, nodes: Nodes, count: int) -> _Form:
        form = self._forms.get(nodes)
        if form is None:
            piles = list(self._piles_for(nodes))
            union = self._union if len(nodes) <= _MAX_MERGED and not _is_linked(nodes) else None
            picks = union.add(nodes, dict(zip(leaf_numbers(nodes), piles))) if union else None
            form = self._forms[nodes] = _Form(len(self._forms), piles, picks)
            for pile in piles:
                pile.forms.append(form.number)
            self._union = self._union if picks else None
            self._nbytes += _NODE_COST * len(nodes) * (len(self._forms) > 1)
            self._most_nodes = max(self._most_nodes, len(nodes))
        if self._runs and self._runs[-2] == form.number:
            self._runs[-1] += count
        else:
            self._runs.extend((form.number, count))
        self.count += count
        self._all_nodes += len(nodes) * count
        self._all_leaves += len(form.piles) * count
        return form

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

    def finish(self, unpooled: Container[str] = ()) -> tuple[Table, Schema, int]:
        """Return the table, its schema, and the most nodes that a sample has. The `unpooled` fields get columns."""
        values = {pile: pile.column() for pile in self._piles.values()}
        own = self._choose(unpooled)
        varied = len(self._forms) > 1 or bool(self._chosen)
        pooled_anyway = any(pile.count == self.count for pile in values.keys() - own)
        is_sparse = len(values) - len(own) > _MAX_SPARSE + 4 * self.count  # each would be a file for a few bytes
        if self._union and varied and not pooled_anyway and not is_sparse:
            layout, columns = self._with_choices(self._union, values)
        else:
            layout, columns = self._with_structures(own, values)
        schema = Schema.of(
            (_tally(pile.spec, column) for pile, column in values.items() if pile.count),
            (key for nodes in self._forms for key in top_level_fields(nodes)),
            (name for nodes in self._forms for name in class_names(nodes)),
            sum(_largest(column) for spec, column in zip(layout.columns, columns) if layout.linked or _is_common(spec)),
        )
        return Table(layout, self.count, dict(enumerate(columns))), schema, self._most_nodes

    def _with_choices(self, union: Union, values: dict[_Pile, Column]) -> tuple[Layout, list[Column]]:
        """Give all samples one structure, and every leaf a column."""
        nodes, leaves, choices = union.finish()
        numbers = {pile: number for number, pile in enumerate(dict.fromkeys(leaves.values()))}
        by_form = np.tile(np.array([unmet for _, unmet in choices.values()], np.uint8), (len(self._forms), 1))
        for row, form in zip(by_form, self._forms.values()):
            for place, _, found in form.picks or ():
                if place in choices:
                    row[choices[place][0]] = found[0]
        chosen = by_form[self._form_numbers()]
        for first, form, own in self._chosen:
            for place, choice, found in form.picks or ():
                if choice is not None:
                    chosen[first : first + len(own), choices[place][0]] = np.array(found)[own[:, choice]]
        piles = cast(list[_Pile], list(numbers))
        columns = [self._for_every_sample(pile, values[pile], True) for pile in piles]
        columns.append(Column(chosen.reshape(-1), 1, self.count, chosen.shape[1:]))
        text = Structure(nodes, {leaf: numbers[pile] for leaf, pile in leaves.items()}).text()
        return Layout((*(pile.spec for pile in piles), CHOICES), text), columns

    def _with_structures(self, chosen: list[_Pile], values: dict[_Pile, Column]) -> tuple[Layout, list[Column]]:
        """Give each sample its own structure where they differ, and a pool for the leaves that have no column."""
        own = {pile: number for number, pile in enumerate(chosen)}
        members, numbers = self._resolved_forms()
        forms = [
            Structure(nodes, {number: own.get(pile, POOLED) for number, pile in zip(leaf_numbers(nodes), piles)}).text()
            for nodes, piles in members
        ]
        specs = [pile.spec for pile in own]
        columns = [self._for_every_sample(pile, values[pile], False) for pile in own]
        if len(forms) > 1:
            specs.append(STRUCTURE)
            texts = [form.encode() for form in forms]
            lengths = np.array([len(text) for text in texts])[numbers]
            columns.append(self._blobs(b"".join(texts[number] for number in numbers.tolist()), lengths))
        if pooled := {pile: column for pile, column in values.items() if pile not in own and pile.count}:
            specs.append(POOL)
            columns.append(self._pool(pooled, [piles for _, piles in members], numbers))
        linked = any(_is_linked(nodes) for nodes in self._forms)
        return Layout(tuple(specs), forms[0] if len(forms) == 1 else None, linked), columns

    def _resolved_forms(self) -> tuple[list[tuple[Nodes, list[_Pile]]], Array]:
        """Return forms without choices, each with its leaves' piles, and the number of each sample's."""
        forms, numbers = [(nodes, form.piles) for nodes, form in self._forms.items()], self._form_numbers()
        for first, form, chosen in self._chosen:
            nodes = forms[form.number][0]
            piles = dict(zip(leaf_numbers(nodes), form.piles))
            patterns, which = np.unique(chosen, axis=0, return_inverse=True)
            numbers[first : first + len(chosen)] = len(forms) + which.reshape(-1)
            for resolved, origins in (resolve(nodes, pattern) for pattern in patterns.tolist()):
                forms.append((resolved, [piles[origins[leaf]] for leaf in leaf_numbers(resolved)]))
        return forms, numbers

    def _choose(self, unpooled: Container[str]) -> list[_Pile]:
        piles = [pile for pile in self._piles.values() if pile.count]
        common = [pile for pile in piles if pile.count == self.count]
        is_long = self.count >= _MANY_SAMPLES
        top = [pile for pile in common if len(pile.spec.path) <= 1 or (is_long and not pile.spec.type.ndim)]
        is_table = len(top) <= _TOP_LEVEL_FIELDS or (is_long and len(top) <= _MAX_MERGED)
        chosen = set(common if len(common) <= _FEW_FIELDS else top if is_table else [])
        chosen.update(pile for pile in common if pile.from_rows)
        chosen.update(pile for pile in piles if unpooled and path_text(pile.spec.path) in unpooled)
        large = [
            p for p in piles if p not in chosen and p.spec.type.ndim and len(p.data) >= max(16 * KIB, 64 * self.count)
        ]
        chosen.update(sorted(large, key=lambda pile: -len(pile.data))[:_LARGE_FIELDS])
        return [pile for pile in piles if pile in chosen]

    def _form_numbers(self) -> Array:
        return np.repeat(self._runs[::2], self._runs[1::2])

    def _for_every_sample(self, pile: _Pile, column: Column, fill: bool) -> Column:
        """Give the samples that lack this field an empty value, or with `fill` perhaps zeros."""
        if pile.spec.type.ndim > _MAX_RANK or (pile.count < self.count and (not fill or pile.spec.type[0] == "text")):
            column = Column(column.data, column.itemsize, column.count, None, column.all_shapes())
        if pile.count == self.count:
            return column
        has = np.isin(np.arange(len(self._forms)), pile.forms)[self._runs[::2]].repeat(self._runs[1::2])
        for first, own in pile.gaps:
            has[first : first + len(own)] = own
        return column.spread(has)

    def _pool(self, pooled: dict[_Pile, Column], forms: list[list[_Pile]], numbers: Array) -> Column:
        members = [[pile for pile in piles if pile in pooled] for piles in forms]
        rows = dict.fromkeys(pooled, 0)
        pool, ends = bytearray(), array.array("q")
        for form in numbers.tolist():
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
    places = widest_by_place(column.data.view(carrier(MIXED)), column.all_shapes()[:, 0]) if spec.type == MIXED else ""
    return Tally(spec.path, spec.type, shape, column.count, len(column.data), _largest(column), places)
