"""A row of a table to a sample."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from itertools import compress, pairwise
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np

from ..base.library import library_of
from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array, Fields, Foreign, Path
from ..errors import ShardstoreError, SourceError, amended
from ..tree.choices import has_one_shape, resolve
from ..tree.fields import keep, may_need
from ..tree.flatten import Flat
from ..tree.leaves import Leaf, LeafType, as_array, carrier, decode
from ..tree.nodes import Node, Nodes, find_paths, leaf_numbers
from ..tree.objects import Classes, lighten
from ..tree.rebuild import SampleBuilder, Unbuildable, materialize
from ..tree.skeleton import fields_are_in_values, select_fields
from .column import Column
from .layout import POOLED, Layout, Structure
from .packed import unpack_leaves
from .slab import Slab, without_choices
from .table import Samples, Table

P = ParamSpec("P")
R = TypeVar("R")

_MISFITS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error)


class Unfit(ValueError):
    """The user's options do not fit a sample."""


def _explained(function: Callable[P, R]) -> Callable[P, R]:
    """Checksums do not prove that a store makes sense, nor that the user's classes fit it."""

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return function(*arguments, **options)
        except Unfit:
            raise
        except (Unbuildable, SourceError, *_MISFITS) as error:
            store = next(one.store for one in arguments if isinstance(one, Assembler | Recipe))
            if isinstance(error, Unbuildable):
                raise error.named(store) from error.__cause__
            if isinstance(error, SourceError):
                raise Unfit(str(amended(error, place=store))) from None
            raise ShardstoreError(
                f"a stored sample cannot be rebuilt ({error!r:.200})",
                place=store,
                advice="Check that classes= and the installed libraries fit what was stored. If they do, the store "
                "was not written by shardstore.",
            ) from error

    return run


class Choice(NamedTuple):
    """What a leaf may be: None, or another leaf. Each alternative is a node, and its key in a recipe's `columns`."""

    number: int
    alternatives: list[tuple[Node, int]]


class Promotion(Protocol):
    """Gives the leaves of objects that a library batches one dtype in all samples."""

    def type_of(self, path: Path, stored: LeafType) -> LeafType: ...
    def cast(self, path: Path, stored: LeafType, array: Array) -> Array: ...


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
    choices: dict[int, Choice]  # by leaf, whose node is only one of the alternatives
    casts: dict[int, tuple[LeafType, Callable[[Array], Array]]]  # by leaf: its stored type, and how to leave that


class _Choices(NamedTuple):
    """A form's choices. Those between plain values are left to a recipe, or a table of them would need one a row."""

    form: Structure
    plain: dict[int, Node]  # by the leaf that stands for all the alternatives
    usual: list[int]  # each one's byte, but for the
    deciding: Array  # ones that a recipe depends on


def _under(nodes: Nodes, is_top: Callable[[Node], bool]) -> set[int]:
    queue = [child for node in nodes if is_top(node) for child in node.children()]
    inside = set(queue)
    for number in queue:
        queue += set(nodes[number].children()) - inside
        inside.update(nodes[number].children())
    return inside


def _is_foreign(node: Node) -> bool:
    return node.kind == "foreign"


def _is_batched(node: Node) -> bool:
    return node.kind == "foreign" and node.meta[0] in library_of(node.meta[0]).batched


def _is_small(leaf_type: LeafType) -> bool:
    return leaf_type.family in ("text", "list") or not leaf_type.ndim


class Assembler:
    """Builds samples, with the fields and classes that a store was opened with."""

    def __init__(self, fields: Fields | None, classes: Classes, store: str, promotion: Promotion | None = None) -> None:
        self.fields, self.classes, self.store, self._promotion = fields, classes, store, promotion
        self._recipes = Lru(8 * MIB)

    def recipe(self, table: Table, row: int) -> Recipe:
        """Return the recipe for one sample."""
        layout = table.layout
        if layout.choices is not None:
            deciding = self._choices(layout.form).deciding
            return self._recipe(layout.form or "", table.columns[layout.choices].value(row)[1][deciding].tobytes())
        structure = layout.structure
        return self._recipe(
            layout.form or "" if structure is None else table.columns[structure].value(row)[1].tobytes()
        )

    def _recipe(self, text: str | bytes, chosen: bytes | None = None) -> Recipe:
        return self._recipes.get((text, chosen), lambda: (self._compile(text, chosen), 20 * len(text)))

    def _choices(self, text: Any) -> _Choices:
        return self._recipes.get(text, lambda: (self._sort_choices(text), 20 * len(text)))

    @_explained
    def _sort_choices(self, text: str) -> _Choices:
        nodes, _ = form = Structure.parse(text)
        paths, inside = find_paths(nodes), _under(nodes, _is_foreign)
        found = {number: node for number, node in enumerate(nodes) if node.kind == "choice"}
        wanted = dict.fromkeys(paths, True)
        if self.fields is not None:
            wanted = dict(zip(paths, may_need(list(paths.values()), self.fields)))
        plain, usual, deciding = {}, [0] * len(found), []
        for number, choice in found.items():
            options = [nodes[value] for value in choice.values]
            leaves = [at for at, one in enumerate(options) if one.kind == "leaf"]
            if not wanted.get(number, True) and not any(one.children() for one in options):
                continue
            small = (one.kind == "none" or (one.kind == "leaf" and _is_small(one.meta)) for one in options)
            if leaves and all(small) and number in paths and number not in inside and number:
                usual[choice.meta] = max(leaves, key=lambda at: options[at].meta.ndim)
                plain[choice.values[usual[choice.meta]]] = choice
            else:
                deciding.append(choice.meta)
        return _Choices(form, plain, usual, np.array(deciding, np.int64))

    def needed(self, layout: Layout) -> Sequence[int]:
        """Return the columns to read."""
        if self.fields is None or (layout.linked and layout.form is None):
            return range(len(layout.columns))
        if layout.form is None or layout.choices is not None:
            paths = [spec.path for spec in layout.columns]
            return list(compress(range(len(paths)), may_need(paths, self.fields)))
        used = {*self._recipe(layout.form).columns.values(), layout.pool}
        return [number for number in range(len(layout.columns)) if number in used]

    @_explained
    def _compile(self, text: str | bytes, chosen: bytes | None) -> Recipe:
        if chosen is None:
            whole = form = Structure.parse(text)
            origins: Sequence[int] = range(len(form.nodes))
            plain: dict[int, Node] = {}
        else:
            whole, plain, usual, deciding = self._choices(text)
            picked = np.array(usual)
            picked[deciding] = list(chosen)
            resolved, origins = resolve(whole.nodes, picked.tolist())
            form = Structure(resolved, {leaf: whole.columns[origins[leaf]] for leaf in leaf_numbers(resolved)})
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
        every = find_paths(form.nodes)
        paths = {new: every[old] for new, old in stored.items() if old in every}
        choices = {}
        for leaf, old in stored.items():
            if choice := plain.get(origins[old]):
                choices[leaf] = Choice(choice.meta, [(whole.nodes[one], len(nodes) + one) for one in choice.values])
                columns |= {len(nodes) + one: whole.columns[one] for one in choice.values if one in whole.columns}
        casts: dict[int, Any] = {}
        changed = list(nodes)
        for leaf in _under(nodes, _is_batched) & paths.keys() if self._promotion else ():
            if self._promotion and (common := self._promotion.type_of(paths[leaf], own := nodes[leaf].meta)) != own:
                casts[leaf] = own, partial(self._promotion.cast, paths[leaf], own)
                changed[leaf] = Node("leaf", common)
        nodes, inside = tuple(changed), frozenset(_under(nodes, _is_foreign))
        builder = SampleBuilder(nodes, self.classes)
        return Recipe(nodes, columns, builder, pooled, inside, paths, self.store, late, choices, casts)

    @_explained
    def narrowed(self, value: Any) -> Any:
        """Return the chosen fields of what a `late` recipe built: a sample, or a batch of leaves."""
        light = lighten(value)
        kept = keep(light, self.fields or ())
        return value if kept is light else materialize(kept, self.classes) if type(kept) is Foreign else kept

    @_explained
    def leaves(self, table: Table, row: int, recipe: Recipe, copy: bool = False) -> dict[int, tuple[Any, Any]]:
        """Return the type and the content of each leaf of one sample, by its node's number. Both may be None."""
        pooled = {}
        leaves: dict[int, tuple[Any, Any]] = {}
        if table.layout.pool is not None:
            pool = table.columns[table.layout.pool].value(row)[1]
            pooled = dict(zip(recipe.pooled, unpack_leaves(pool, recipe.pooled.values())))
        chosen = table.columns[table.layout.choices or 0].value(row)[1].tolist() if recipe.choices else []
        for number in recipe.builder.inputs:
            node, key = recipe.nodes[number], number
            if choice := recipe.choices.get(number):
                node, key = choice.alternatives[chosen[choice.number]]
                if node.kind == "none":
                    leaves[number] = None, None
                    continue
            shape, data = pooled.get(number) or table.columns[recipe.columns[key]].value(row)
            if number in recipe.casts:
                stored, cast = recipe.casts[number]
                leaves[number] = node.meta, cast(as_array(stored, (math.prod(shape),), data)).reshape(shape)
            else:
                leaves[number] = (
                    node.meta,
                    as_array(node.meta, shape, data.copy() if copy or number in pooled else data),
                )
        return leaves

    @_explained
    def values(self, samples: Samples, row: int, *, tensors: bool = False, copy: bool = False) -> list[Any]:
        """Return the value of each node of one sample. Without `copy`, its arrays are views of the table."""
        table, row = samples.locate(row)
        recipe = self.recipe(table, row)
        leaves = [
            leaf_type and decode(leaf_type, array, tensors and number not in recipe.foreign)
            for number, (leaf_type, array) in self.leaves(table, row, recipe, copy).items()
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
            chosen = (
                None if table.layout.choices is None else chosen_in(table)[:, self._choices(table.layout.form).deciding]
            )
            if chosen is None or (chosen == chosen[0]).all():
                return [(self.recipe(table, 0), None)]
            patterns = np.ascontiguousarray(chosen).view(f"S{chosen.shape[1]}")[:, 0]
            order = np.argsort(patterns, kind="stable")
            changes = np.flatnonzero(patterns[order[1:]] != patterns[order[:-1]]) + 1
            return [(self.recipe(table, rows[0]), rows) for rows in np.split(order, changes)]
        structures = table.columns[table.layout.structure]
        groups: dict[bytes, list[int]] = {}
        for row in range(table.count):
            groups.setdefault(structures.value(row)[1].tobytes(), []).append(row)
        return [(self.recipe(table, rows[0]), np.array(rows) if len(groups) > 1 else None) for rows in groups.values()]


def chosen_in(table: Table) -> Array:
    """Return a row of bytes for each sample of a table with choices."""
    return table.columns[table.layout.choices or 0].data.reshape(table.count, -1)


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
    for table, start, stop in _runs(samples):
        if table.layout.form and table.layout.pool is None:
            nodes, columns = Structure.parse(table.layout.form)
            parts = [table.columns[number].part(start, stop) for number in columns.values()]
            slab = Slab(
                nodes, parts, stop - start, None if table.layout.choices is None else chosen_in(table)[start:stop]
            )
            yield from [slab] if has_one_shape(nodes) else without_choices(slab)
            continue
        for row in range(start, stop):
            recipe = assembler.recipe(table, row)
            leaves = assembler.leaves(table, row, recipe)
            yield Flat(recipe.nodes, [Leaf(leaves[n][0], leaves[n][1].shape, leaves[n][1]) for n in recipe.columns])


def _runs(samples: Samples) -> Iterator[tuple[Table, int, int]]:
    if isinstance(samples, Table):
        yield samples, 0, samples.count
        return
    breaks = np.flatnonzero((np.diff(samples.which) != 0) | (np.diff(samples.rows) != 1)) + 1
    for first, last in pairwise([0, *breaks.tolist(), samples.count]):
        table, row = samples.locate(first)
        yield table, row, row + last - first
