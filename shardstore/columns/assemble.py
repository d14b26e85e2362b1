"""A row of a table to a sample."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import compress
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array, Fields, Foreign, Path
from ..errors import ShardstoreError, SourceError, amended
from ..tree.fields import keep, may_need
from ..tree.flatten import Flat
from ..tree.leaves import Leaf, LeafType, as_array, carrier, decode
from ..tree.nodes import Nodes, find_paths
from ..tree.objects import Classes, lighten
from ..tree.rebuild import SampleBuilder, Unbuildable, materialize
from ..tree.skeleton import fields_are_in_values, select_fields
from .column import Column
from .layout import POOLED, Layout, Structure
from .packed import unpack_leaves
from .rows import Slab
from .table import Samples, Table

P = ParamSpec("P")
R = TypeVar("R")

_MISFITS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error)


class _OtherFields(ValueError):
    """The chosen fields do not fit a sample."""


def _explained(function: Callable[P, R]) -> Callable[P, R]:
    """Checksums do not prove that a store makes sense, nor that the user's classes fit it."""

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return function(*arguments, **options)
        except _OtherFields:
            raise
        except (Unbuildable, SourceError, *_MISFITS) as error:
            store = next(one.store for one in arguments if isinstance(one, Assembler | Recipe))
            if isinstance(error, Unbuildable):
                raise error.named(store) from error.__cause__
            if isinstance(error, SourceError):
                raise _OtherFields(str(amended(error, place=store))) from None
            raise ShardstoreError(
                f"a stored sample cannot be rebuilt ({error!r:.200})",
                place=store,
                advice="Check that classes= and the installed libraries fit what was stored. If they do, the store "
                "was not written by shardstore.",
            ) from error

    return run


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to build the samples of one form."""

    nodes: Nodes  # with the chosen fields only
    columns: dict[int, int]
    builder: SampleBuilder
    pooled: dict[int, LeafType]  # all that the pool holds, in order. A leaf that was left out has a negative number.
    foreign: frozenset[int]  # nodes inside graphs, frames and the like, whose arrays never become tensors
    paths: dict[int, Path]  # of each leaf in the store, where choosing fields may have moved it
    store: str  # for messages
    late: bool  # the fields are chosen once the sample or the batch is built


class Assembler:
    """Builds samples, with the fields and classes that a store was opened with."""

    def __init__(self, fields: Fields | None, classes: Classes, store: str) -> None:
        self.fields, self.classes, self.store = fields, classes, store
        self._recipes = Lru(8 * MIB)

    def recipe(self, table: Table, row: int) -> Recipe:
        """Return the recipe for one sample."""
        structure = table.layout.structure
        text = table.layout.form or "" if structure is None else table.columns[structure].value(row)[1].tobytes()
        return self._recipe(text)

    def _recipe(self, text: str | bytes) -> Recipe:
        return self._recipes.get(text, lambda: (self._compile(text), 20 * len(text)))

    def needed(self, layout: Layout) -> Sequence[int]:
        """Return the columns to read."""
        if self.fields is None or (layout.linked and layout.form is None):
            return range(len(layout.columns))
        if layout.form is None:
            paths = [spec.path for spec in layout.columns]
            return list(compress(range(len(paths)), may_need(paths, self.fields)))
        used = {*self._recipe(layout.form).columns.values(), layout.pool}
        return [number for number in range(len(layout.columns)) if number in used]

    @_explained
    def _compile(self, text: str | bytes) -> Recipe:
        form = Structure.parse(text)
        late = self.fields is not None and fields_are_in_values(form.nodes)
        nodes, stored = form.nodes, {number: number for number in form.columns}
        if self.fields is not None and not late:
            nodes, stored = select_fields(nodes, self.fields)
        columns, numbers = (
            {new: form.columns[old] for new, old in stored.items()},
            {old: new for new, old in stored.items()},
        )
        pooled = {
            numbers.get(old, ~old): form.nodes[old].meta for old, column in form.columns.items() if column == POOLED
        }
        foreign = [child for node in nodes if node.kind == "foreign" for child in node.children()]
        inside = set(foreign)
        for number in foreign:
            foreign += set(nodes[number].children()) - inside
            inside.update(nodes[number].children())
        every = find_paths(form.nodes)
        paths = {new: every[old] for new, old in stored.items() if old in every}
        builder = SampleBuilder(nodes, self.classes)
        return Recipe(nodes, columns, builder, pooled, frozenset(inside), paths, self.store, late)

    @_explained
    def narrowed(self, value: Any) -> Any:
        """Return the chosen fields of what a `late` recipe built: a sample, or a batch of leaves."""
        light = lighten(value)
        kept = keep(light, self.fields or ())
        return value if kept is light else materialize(kept, self.classes) if type(kept) is Foreign else kept

    @_explained
    def arrays(self, table: Table, row: int, recipe: Recipe, copy: bool = False) -> dict[int, Array]:
        """Return the content of each leaf of one sample, by its node's number."""
        pooled, arrays = {}, {}
        if table.layout.pool is not None:
            pool = table.columns[table.layout.pool].value(row)[1]
            pooled = dict(zip(recipe.pooled, unpack_leaves(pool, recipe.pooled.values())))
        for number in recipe.builder.inputs:
            shape, data = pooled.get(number) or table.columns[recipe.columns[number]].value(row)
            arrays[number] = as_array(
                recipe.nodes[number].meta, shape, data.copy() if copy or number in pooled else data
            )
        return arrays

    @_explained
    def values(self, samples: Samples, row: int, *, tensors: bool = False, copy: bool = False) -> list[Any]:
        """Return the value of each node of one sample. Without `copy`, its arrays are views of the table."""
        table, row = samples.locate(row)
        recipe = self.recipe(table, row)
        leaves = [
            decode(recipe.nodes[number].meta, array, tensors and number not in recipe.foreign)
            for number, array in self.arrays(table, row, recipe, copy).items()
        ]
        values = recipe.builder.build(leaves)
        if recipe.late:
            values[0] = self.narrowed(values[0])
        return values

    def sample(self, samples: Samples, row: int, *, tensors: bool = False, copy: bool = False) -> Any:
        """Return one sample."""
        return self.values(samples, row, tensors=tensors, copy=copy)[0]

    def by_recipe(self, table: Table) -> list[tuple[Recipe, Array | None]]:
        """Return each recipe of a table with the rows that have it: None where that is all of them."""
        if table.layout.structure is None:
            return [(self.recipe(table, 0), None)]
        structures = table.columns[table.layout.structure]
        groups: dict[bytes, list[int]] = {}
        for row in range(table.count):
            groups.setdefault(structures.value(row)[1].tobytes(), []).append(row)
        return [(self.recipe(table, rows[0]), np.array(rows) if len(groups) > 1 else None) for rows in groups.values()]


@_explained
def pooled_columns(table: Table, rows: Array, recipe: Recipe) -> dict[int, Column]:
    """Return a column for each pooled leaf of some rows that share a recipe."""
    if table.layout.pool is None:
        return {}
    pools = table.columns[table.layout.pool]
    unpacked = [unpack_leaves(pools.value(row)[1], recipe.pooled.values()) for row in rows.tolist()]
    columns = {}
    for (number, leaf_type), values in zip(recipe.pooled.items(), zip(*unpacked)):
        shapes = np.array([shape for shape, _ in values], np.int64)
        data = np.concatenate([data for _, data in values])
        columns[number] = Column(data, carrier(leaf_type).itemsize, len(rows), None, shapes)
    return columns


def unpack_samples(samples: Samples, store: str) -> Iterator[Flat | Slab]:
    """Yield loaded samples as a writer takes them. Nothing is built, so no library is needed and nothing changes."""
    assembler = Assembler(None, Classes(), store)
    if isinstance(samples, Table) and samples.layout.form and samples.layout.pool is None:
        recipe = assembler.recipe(samples, 0)
        yield Slab(recipe.nodes, [samples.columns[number] for number in recipe.columns.values()], samples.count)
        return
    for table, row in map(samples.locate, range(samples.count)):
        recipe = assembler.recipe(table, row)
        arrays = assembler.arrays(table, row, recipe)
        yield Flat(recipe.nodes, [Leaf(recipe.nodes[n].meta, arrays[n].shape, arrays[n]) for n in recipe.columns])
