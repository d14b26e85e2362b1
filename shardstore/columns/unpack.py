"""Stored columns to fields and samples. Only here is it known how forms, choices and the pool are stored."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from ..base.values import Array
from ..tree.choices import has_one_shape
from ..tree.flatten import Flat
from ..tree.leaves import Leaf, carrier
from ..tree.nodes import Node
from ..tree.objects import Classes
from .assemble import Assembler, Recipe
from .column import Column
from .field import Field, interleaved, nones
from .layout import Structure
from .packed import unpack_leaves
from .slab import Slab, without_choices
from .table import Samples, Table

# May replace a leaf's field before samples are built from it.
Cast = Callable[[Recipe, int, Field], Field]


class Group:
    """The `rows` of a table that have one recipe, and which of the unpacked `samples` they are. None means all."""

    __slots__ = ("_pooled", "assembler", "count", "recipe", "rows", "samples", "table")

    def __init__(
        self, assembler: Assembler, table: Table, recipe: Recipe, rows: Array | None, samples: Array | None
    ) -> None:
        self.assembler, self.table, self.recipe, self.rows, self.samples = assembler, table, recipe, rows, samples
        self.count = table.count if rows is None else len(rows)
        self._pooled: dict[int, Column] | None = None

    def field(self, leaf: int) -> Field:
        """Return a leaf of all the rows. Where it is a choice, those with another alternative have zeros or nothing."""
        recipe = self.recipe
        if leaf in recipe.pooled:
            self._pooled = self._pooled or self._unpack_pool()
            return Field(recipe.nodes[leaf].meta, self._pooled[leaf], None, self.samples)
        return Field(recipe.nodes[leaf].meta, self.table.columns[recipe.columns[leaf]], self.rows, self.samples)

    def fields(self, leaf: int) -> list[Field]:
        """Return a field for each type that the rows have at a node, which is a leaf or None."""
        if (choice := self.recipe.choices.get(leaf)) is None:
            return [self.field(leaf) if self.recipe.nodes[leaf].kind == "leaf" else nones(self.count, self.samples)]
        chosen = self.table.chosen()[slice(None) if self.rows is None else self.rows, choice.number]
        present = np.bincount(chosen).nonzero()[0].tolist()
        with self.assembler.explaining:
            return [
                self._alternative(*choice.alternatives[one], (chosen == one).nonzero()[0] if present[1:] else None)
                for one in present
            ]

    def _alternative(self, node: Node, key: int, which: Array | None) -> Field:
        samples = _at(self.samples, which)
        if node.kind == "none":
            return nones(self.count if which is None else len(which), samples)
        return Field(node.meta, self.table.columns[self.recipe.columns[key]], _at(self.rows, which), samples)

    def _unpack_pool(self) -> dict[int, Column]:
        pools, types = self.table.columns[self.table.layout.pool or 0], self.recipe.pooled
        rows, columns = range(self.count) if self.rows is None else self.rows.tolist(), {}
        with self.assembler.explaining:
            unpacked = [unpack_leaves(pools.value(row)[1], types.values()) for row in rows]
        for (number, leaf_type), values in zip(types.items(), zip(*unpacked)):
            shapes, parts = zip(*values)
            shape = (shapes[0], None) if len(set(shapes)) == 1 else (None, np.array(shapes, np.int64))
            columns[number] = Column(np.concatenate(parts), carrier(leaf_type).itemsize, self.count, *shape)
        return columns

    def values(self, leaf: int, tensors: bool, copy: bool, cast: Cast | None = None) -> Iterator[Any]:
        """Yield each row's value of a leaf. The arrays inside of a library's object never become tensors."""
        tensors = tensors and leaf not in self.recipe.foreign
        if cast is None and leaf not in self.recipe.choices:
            return self.field(leaf).values(tensors, copy)
        fields = self.fields(leaf)
        values = [(cast(self.recipe, leaf, one) if cast else one).values(tensors, copy) for one in fields]
        return interleaved([one.samples for one in fields], values) if values[1:] else values[0]


def build(assembler: Assembler, recipe: Recipe, leaves: Sequence[Iterator[Any]], count: int) -> Iterator[list[Any]]:
    """Yield the value of each node of some samples, the sample first, given the values of the recipe's inputs."""
    with assembler.explaining:
        for values in map(recipe.builder.build, zip(*leaves) if leaves else repeat((), count)):
            if recipe.late:
                values[0] = assembler.narrowed(values[0])
            yield values


def _at(numbers: Array | None, which: Array | None) -> Array | None:
    return numbers if which is None else which if numbers is None else numbers[which]


def unpack(assembler: Assembler, samples: Samples, rows: Array | None = None, any_order: bool = False) -> list[Group]:
    """Return some rows, or all, in groups of one recipe. There is one group unless structures or layouts differ.

    With `any_order`, a sample may get the recipe of another whose keys come in another order.
    """
    if isinstance(samples, Table):
        parts: list[tuple[Table, Array | None, Array | None]] = [(samples, rows, None)]
    else:
        which, own = (samples.which, samples.rows) if rows is None else (samples.which[rows], samples.rows[rows])
        parts = [(samples.tables[which[first]], _at(own, at), at) for first, at in _equal(which)]
    return [
        Group(assembler, table, recipe, _at(rows, which), _at(at, which))
        for table, rows, at in parts
        for recipe, which in _by_recipe(assembler, table, rows, any_order)
    ]


def _equal(keys: Array) -> list[tuple[int, Array | None]]:
    """Return the first place of each key, with all its places: None if it is the only key."""
    if len(keys) == 1 or (keys == keys[0]).all():
        return [(0, None)]
    order = keys.argsort(kind="stable")
    return [(places[0], places) for places in np.split(order, (keys[order[1:]] != keys[order[:-1]]).nonzero()[0] + 1)]


def _by_recipe(
    assembler: Assembler, table: Table, rows: Array | None, any_order: bool
) -> list[tuple[Recipe, Array | None]]:
    layout = table.layout
    if layout.form is None:
        found: dict[bytes, list[int]] = {}
        texts = Field(layout.columns[layout.structure or 0].type, table.columns[layout.structure or 0], rows, None)
        every: Iterator[bytes] = map(np.ndarray.tobytes, texts.arrays())
        if any_order and layout.pool is None and not layout.linked:
            firsts: dict[str, bytes] = {}
            every = (firsts.setdefault(assembler.unordered(text), text) for text in every)
        for number, text in enumerate(every):
            found.setdefault(text, []).append(number)
        return [(assembler.recipe(text), np.array(own) if len(found) > 1 else None) for text, own in found.items()]
    if layout.choices is None:
        return [(assembler.recipe(layout.form), None)]
    if not len(deciding := assembler.deciding(layout.form)):
        return [(assembler.recipe(layout.form, b""), None)]
    with assembler.explaining:
        chosen = table.chosen()[:, deciding] if rows is None else table.chosen()[rows[:, None], deciding]
    patterns = np.ascontiguousarray(chosen).view(f"S{len(deciding)}")[:, 0]
    return [(assembler.recipe(layout.form, chosen[first].tobytes()), which) for first, which in _equal(patterns)]


def build_nodes(
    groups: Sequence[Group], *, tensors: bool = False, copy: bool = False, cast: Cast | None = None
) -> list[Iterator[list[Any]]]:
    """Return what `build` yields for each group. Without `copy`, arrays are views of the table."""
    leaves = [[group.values(leaf, tensors, copy, cast) for leaf in group.recipe.builder.inputs] for group in groups]
    return [build(group.assembler, group.recipe, own, group.count) for group, own in zip(groups, leaves)]


def build_samples(
    assembler: Assembler, samples: Samples, *, tensors: bool = False, copy: bool = False
) -> Iterator[Any]:
    """Yield each sample."""
    groups = unpack(assembler, samples)
    built = build_nodes(groups, tensors=tensors, copy=copy)
    return map(itemgetter(0), interleaved([group.samples for group in groups], built))


def unpack_samples(samples: Samples, store: str) -> Iterator[Flat | Slab]:
    """Yield loaded samples as a writer takes them. Nothing is built, so no library is needed and nothing changes."""
    assembler = Assembler(None, Classes(), store)
    for table in _runs(samples):
        if table.layout.form and table.layout.pool is None:
            nodes, columns = Structure.parse(table.layout.form)
            chosen = None if table.layout.choices is None else table.chosen()
            slab = Slab(nodes, [table.columns[number].dense() for number in columns.values()], table.count, chosen)
            yield from [slab] if has_one_shape(nodes) else without_choices(slab)
        else:
            groups = unpack(assembler, table)
            yield from interleaved([group.samples for group in groups], list(map(_flats, groups)))


def _flats(group: Group) -> Iterator[Flat]:
    fields = list(map(group.field, group.recipe.columns))
    columns = [field.arrays() for field in fields]
    for _ in range(group.count):
        leaves = zip(fields, map(next, columns))
        yield Flat(group.recipe.nodes, [Leaf(field.type, array.shape, array) for field, array in leaves if field.type])


def _runs(samples: Samples) -> Iterator[Table]:
    if isinstance(samples, Table):
        yield samples
        return
    breaks = np.flatnonzero((np.diff(samples.which) != 0) | (np.diff(samples.rows) != 1)) + 1
    for first, last in pairwise([0, *breaks.tolist(), samples.count]):
        row = int(samples.rows[first])
        yield samples.tables[samples.which[first]].part(row, row + last - first)
