"""A stored form to the recipe by which its samples are built, with the fields and classes that were asked for."""

import json
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array, Fields, Foreign, Path
from ..errors import ShardstoreError, SourceError, amended
from ..tree.choices import resolve
from ..tree.fields import keep, may_need
from ..tree.leaves import LeafType
from ..tree.nodes import Node, Nodes, find_paths, leaf_numbers
from ..tree.objects import Classes, lighten
from ..tree.rebuild import SampleBuilder, Unbuildable, materialize
from ..tree.skeleton import fields_are_in_values, select_fields
from .layout import POOLED, Layout, Structure

_MISFITS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error)


class Unfit(ValueError):
    """The user's options do not fit a sample."""


class Explaining(NamedTuple):
    """Names the store in errors. Checksums do not prove that it makes sense, nor that the user's classes fit it."""

    store: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Unbuildable):
            raise error.named(self.store) from error.__cause__
        if isinstance(error, SourceError):
            raise Unfit(str(amended(error, place=self.store))) from None
        if isinstance(error, _MISFITS) and not isinstance(error, Unfit):
            raise ShardstoreError(
                f"a stored sample cannot be rebuilt ({error!r:.200})",
                place=self.store,
                advice="Check that classes= and the installed libraries fit what was stored. If they do, the store "
                "was not written by shardstore.",
            ) from error


class Choice(NamedTuple):
    """What a leaf may be: None, or another leaf. Each alternative is a node, and its key in a recipe's `columns`."""

    number: int
    alternatives: list[tuple[Node, int]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to build the samples of one form."""

    nodes: Nodes  # with the chosen fields only
    columns: dict[int, int]
    builder: SampleBuilder
    pooled: dict[int, LeafType]  # all that the pool holds, in order. A leaf that was left out has a negative number.
    foreign: frozenset[int]  # nodes inside graphs, frames and the like, whose arrays never become tensors
    paths: dict[int, Path]  # of each leaf in the store, where choosing fields may have moved it
    late: bool  # the fields are chosen once the sample or the batch is built
    choices: dict[int, Choice]  # by leaf, whose node is only one of the alternatives


class _Choices(NamedTuple):
    """A form's choices. Those between plain values are left to a recipe, or a table of them would need one a row."""

    form: Structure
    plain: dict[int, Node]  # by the leaf that stands for all the alternatives
    usual: list[int]  # each one's byte, but for the
    deciding: Array  # ones that a recipe depends on


def nodes_under(nodes: Nodes, is_top: Callable[[Node], bool]) -> set[int]:
    """Return all that lies below such nodes."""
    queue = [child for node in nodes if is_top(node) for child in node.children()]
    inside = set(queue)
    for number in queue:
        queue += set(nodes[number].children()) - inside
        inside.update(nodes[number].children())
    return inside


def _is_foreign(node: Node) -> bool:
    return node.kind == "foreign"


def _is_small(leaf_type: LeafType) -> bool:
    return leaf_type.family in ("text", "list") or not leaf_type.ndim


def _unordered(form: bytes) -> str:
    """Only dicts that lie in nothing but dicts count: anything else may be handed out as it is."""
    fields = json.loads(form)
    rows, columns = fields["nodes"], iter(fields["columns"])
    leaves = [str(next(columns)) if row[0] == "leaf" else None for row in rows]

    def describe(number: int, is_free: bool) -> str:
        kind, meta, args, keys, values = Node(*rows[number])
        is_free = is_free and kind == "dict"
        names = [repr(key) if isinstance(key, str) else leaves[key] or describe(key, False) for key in keys]
        parts = [leaves[child] or describe(child, is_free) for child in (*args, *values)]
        return repr(sorted(zip(names, parts)) if is_free else (kind, meta, names, parts))

    return leaves[0] or describe(0, True)


class Assembler:
    """Makes recipes, with the fields and classes that a store was opened with."""

    def __init__(self, fields: Fields | None, classes: Classes, store: str) -> None:
        self.fields, self.classes, self.explaining = fields, classes, Explaining(store)
        self._recipes = Lru(8 * MIB)

    def recipe(self, form: str | bytes, chosen: bytes | None = None) -> Recipe:
        """Return the recipe for a form. If it has choices, `chosen` has a sample's bytes for the `deciding` ones."""
        return self._recipes.peek((form, chosen)) or self._made((form, chosen), self._compile, form, chosen)

    def unordered(self, form: bytes) -> str:
        """Return what a form has in common with those whose dicts have the same keys in another order."""
        if known := self._recipes.peek((form,)):
            return known
        with self.explaining:
            return self._recipes.get((form,), lambda: (sys.intern(_unordered(form)), len(form) + 200))

    def deciding(self, form: str) -> Array:
        """Return the choices of a form that its recipes depend on."""
        return self._choices(form).deciding

    def _choices(self, form: Any) -> _Choices:
        return self._recipes.peek(form) or self._made(form, self._sort_choices, form)

    def _made(self, key: Any, make: Callable[..., Any], form: str | bytes, *more: Any) -> Any:
        with self.explaining:
            return self._recipes.get(key, lambda: (make(form, *more), min(20 * len(form), 2 * MIB)))

    def _sort_choices(self, text: str) -> _Choices:
        nodes, _ = form = Structure.parse(text)
        paths, inside = find_paths(nodes), nodes_under(nodes, _is_foreign)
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
        used = {*self.recipe(layout.form).columns.values(), layout.pool}
        return [number for number in range(len(layout.columns)) if number in used]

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
        inside = frozenset(nodes_under(nodes, _is_foreign))
        return Recipe(nodes, columns, SampleBuilder(nodes, self.classes), pooled, inside, paths, late, choices)

    def narrowed(self, value: Any) -> Any:
        """Return the chosen fields of what a `late` recipe built: a sample, or a batch of leaves."""
        with self.explaining:
            light = lighten(value)
            kept = keep(light, self.fields or ())
            return value if kept is light else materialize(kept, self.classes) if type(kept) is Foreign else kept
