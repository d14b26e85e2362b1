"""Samples to a batch of the same structure."""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from ...base.library import library_of, plugins
from ...base.lru import Lru
from ...base.sizes import MIB
from ...base.values import Array, Path
from ...columns.assemble import Assembler, Recipe
from ...columns.layout import Layout
from ...columns.members import Members, Numbers, RowGroup, find_groups
from ...columns.table import Samples, Table
from ...tree.leaves import LeafType, carrier
from ...tree.nodes import Node, Nodes, branches, path_text
from ...tree.objects import MAPPINGS, SEQUENCES, Classes
from ...tree.rebuild import SampleBuilder
from .padding import Padder, Padding, is_sequence
from .stacking import Maker, Promotion, Stack, leaf_maker, ragged, stack_lists
from .variants import Variants

_CONTAINERS = {*MAPPINGS.values(), *SEQUENCES.values()}
_LISTED_TEXTS = (LeafType("text", "str", 1), LeafType("text", "int", 1))


class Collator:
    """Makes batches. What to do is worked out once for each combination of structures."""

    def __init__(self, assembler: Assembler, variants: Variants, padding: Padding | None = None) -> None:
        promotion = Promotion(variants.types) if variants.types else None
        self._assembler = Assembler(assembler.fields, assembler.classes, assembler.store, promotion)
        self._variants, self._padding = variants, padding
        self._plans = Lru(4 * MIB)
        self._last: tuple[Layout, Recipe, _BatchLayout] | None = None  # small batches should not pay for the look-ups

    def __call__(self, samples: Samples) -> Any:
        last = self._last
        if last is not None and type(samples) is Table and samples.layout is last[0]:
            groups, plan = [RowGroup(samples, last[1])], last[2]
        else:
            groups = find_groups(self._assembler, samples)
            recipes = tuple(group.recipe for group in groups)
            weight = 1000 * sum(len(recipe.nodes) for recipe in recipes)
            plan = self._plans.get(
                recipes, lambda: (_BatchLayout(recipes, self._assembler.classes, self._variants, self._padding), weight)
            )
            if type(samples) is Table and samples.layout.structure is None and samples.layout.choices is None:
                self._last = (samples.layout, recipes[0], plan)
        batch = plan.make(Members(self._assembler, samples, groups))
        return self._assembler.narrowed(batch) if plan.late else batch

    def several(self, samples: Samples, sizes: list[int]) -> Iterator[Any]:
        """Yield consecutive batches of these sizes. Where all is stacked, each is a copy of a part of one stack."""
        (_, first), *rest = pairwise([0, *accumulate(sizes)])
        yield self(samples.take(slice(0, first)))
        last = self._last
        if last and type(samples) is Table and samples.layout is last[0] and last[2].can_divide(samples):
            yield from last[2].divide(Members(self._assembler, samples, [RowGroup(samples, last[1])]), rest)
        else:
            yield from (self(samples.take(slice(*bounds))) for bounds in rest)


def _batcher(node: Node) -> Any:
    """Return the class with which a node's library joins such objects, or None."""
    if node.kind != "foreign" or (kind := node.meta[0]) not in library_of(kind).batched:
        return None
    return plugins("batch")[kind.partition(".")[0]].Batcher


def _is_opaque(node: Node, classes: Classes) -> bool:
    """Whether a batch holds a list of such values, as it does of strings."""
    if node.kind == "leaf":
        return node.meta.family == "text"
    if node.kind != "object":
        return node.kind not in _CONTAINERS and not _batcher(node)
    # Only a container can be made from batched arguments. An enum, or a subclass of str, cannot.
    name, how, *_, extras = node.meta
    cls = classes(name)
    container = how in _CONTAINERS or (how == "new" and (not isinstance(cls, type) or issubclass(cls, tuple)))
    # A state means what the class says. That of a frozen dataclass with slots is just the list of its fields.
    fields = getattr(getattr(cls, "__setstate__", None), "__module__", None) == "dataclasses"
    return ("state" in extras and not fields) or (bool(node.args) and not container)


def _is_text_or_missing(node: Node, kinds: str) -> bool:
    if node.kind != "leaf":
        return node.kind == "none"
    return node.meta.family == "text" or (not node.meta.ndim and carrier(node.meta).kind in kinds)


def _without(recipe: Recipe, dropped: set[Path]) -> Nodes:
    """Return a structure without the index of a frame's row, which is its last entry."""
    gone, nodes = {leaf for leaf, path in recipe.paths.items() if path in dropped}, list(recipe.nodes)
    for number, node in enumerate(nodes if gone else ()):
        if node.kind == "dict" and node.values and node.values[-1] in gone:
            nodes[number] = node._replace(keys=node.keys[:-1], values=node.values[:-1])
    return tuple(nodes)


def _are_alike_leaves(nodes: list[Node]) -> bool:
    return all(node.kind == "leaf" and node.meta.dtype == nodes[0].meta.dtype for node in nodes)


def _is_plain_list(nodes: Nodes, node: Node) -> bool:
    if node.kind == "leaf":
        return node.meta.family == "list"
    items = [nodes[number] for number in node.values]
    return node.kind == "list" and all(
        one.kind == "none" or (one.kind == "leaf" and (one.meta.family == "python" or one.meta in _LISTED_TEXTS))
        for one in items
    )


def _key(nodes: Nodes, key: int | str, depth: int = 0) -> Hashable:
    """Return what identifies a key in any structure."""
    if isinstance(key, str):
        return key
    node = nodes[key]
    if node.kind == "leaf" or depth > 8:
        return object()  # equal to no other sample's
    return node.kind, node.meta, tuple(_key(nodes, part, depth + 1) for part in (*node.args, *node.keys, *node.values))


class _BatchLayout:
    """The structure of a batch, and a maker for each of its values."""

    def __init__(
        self, recipes: tuple[Recipe, ...], classes: Classes, variants: Variants, padding: Padding | None
    ) -> None:
        self._structures, self._classes = [_without(recipe, variants.dropped) for recipe in recipes], classes
        self._recipes, self._variants, self._padding = recipes, variants, padding
        self._masks: dict[str, Array] = {}
        makers: dict[int, Maker] = {}
        self._queue: list[tuple[tuple[int, ...], Path | None]] = []
        self._numbers: dict[tuple[int, ...], int] = {}
        self._refer((0,) * len(recipes), ())
        nodes: list[Node] = []
        for numbers, path in self._queue:
            merged = self._copy(numbers[0]) if path is None else self._merge(numbers, path)
            if not isinstance(merged, Node):
                makers[len(nodes)], merged = merged, Node("leaf")
            nodes.append(merged)
        self._builder = SampleBuilder(tuple(nodes), classes)
        self._makers = [makers[number] for number in self._builder.inputs]
        # Leaves that were stacked from their columns still have all their fields. Samples that were built do not.
        self.late = recipes[0].late and _are_alike_leaves([recipe.nodes[0] for recipe in recipes])
        root = nodes[0]
        flat = root.kind == "dict" and list(root.values) == self._builder.inputs
        self._names = root.keys if flat and all(isinstance(key, str) for key in root.keys) else None

    def make(self, members: Members) -> Any:
        if self._padding is None:
            return self._make(members)
        try:
            return self._padding.with_masks(self._make(members), self._masks)
        finally:
            self._masks.clear()

    def _make(self, members: Members) -> Any:
        if self._names is not None:  # a dict of arrays: the commonest sample, and in the smallest batches
            return {name: maker(members) for name, maker in zip(self._names, self._makers)}
        return self._builder.build([maker(members) for maker in self._makers])[0]

    def can_divide(self, table: Table) -> bool:
        is_stacked = all(type(maker) is Stack for maker in self._makers)
        return is_stacked and not self.late and all(column.shapes is None for column in table.columns.values())

    def divide(self, members: Members, bounds: list[tuple[int, int]]) -> Iterator[Any]:
        stacks = [(maker.finish, maker.array(members)) for maker in self._makers if type(maker) is Stack]
        if self._names is not None:
            named = [(name, *stack) for name, stack in zip(self._names, stacks)]
            for start, stop in bounds:
                yield {name: finish(array[start:stop].copy()) for name, finish, array in named}
        else:
            for start, stop in bounds:
                yield self._builder.build([finish(array[start:stop].copy()) for finish, array in stacks])[0]

    def _refer(self, numbers: tuple[int, ...], path: Path | None) -> int:
        """Return the batch's node for these nodes. Without a path, the first group's is copied, as keys are."""
        identity = numbers if path is not None else (-1, *numbers)
        if identity not in self._numbers:
            self._numbers[identity] = len(self._queue)
            self._queue.append((numbers, path))
        return self._numbers[identity]

    def _copy(self, number: int) -> Node:
        node = self._structures[0][number]
        if node.kind == "leaf":
            raise ragged(("a key",), "it is an object with values of its own")
        args, keys, values = (
            tuple(part if isinstance(part, str) else self._refer((part,), None) for part in parts) for parts in node[2:]
        )
        return Node(node.kind, node.meta, args, keys, values)  # type: ignore[arg-type]

    def _of_leaves(self, nodes: list[Node], numbers: Numbers, path: Path, stored: Path) -> Maker | None:
        """Return what batches leaves and Nones, if these are such and can be."""
        elsewhere = self._variants.types.get(stored, [])
        if all(node.kind == "none" for node in nodes) and stored not in self._variants.texts:
            return lambda members: None
        # pandas' missing text is NaN, and an int past 64 bits is stored as text.
        kinds = "".join("fi" if one.dtype == "int" else "fU" for one in elsewhere if one.family == "text")
        is_text = kinds or all(
            node.kind == "none" or (node.kind == "leaf" and node.meta[0] == "text") for node in nodes
        )
        if is_text and all(_is_text_or_missing(node, kinds) for node in nodes):
            return lambda members: members.plain(nodes, numbers)
        are_leaves = all(node.kind == "leaf" for node in nodes)
        return leaf_maker([node.meta for node in nodes], elsewhere, numbers, path) if are_leaves else None

    def _of_choices(self, numbers: Numbers, path: Path, stored: Path, members: Members) -> Any:
        refined, nodes, own = members.refined(numbers)
        if maker := self._of_leaves(nodes, own, path, stored):
            return maker(refined)
        if all(_is_opaque(node, self._classes) for node in nodes):
            return members.values(numbers)
        if all(node.kind == "list" or (node.kind == "leaf" and node.meta.family == "list") for node in nodes):
            leaves, source = (own, refined) if all(node.kind == "leaf" for node in nodes) else (numbers, members)
            return stack_lists(nodes, leaves, path, self._variants.places.get(stored, ""), source)
        raise _unlike(nodes, path)

    def _merge(self, numbers: tuple[int, ...], path: Path) -> Node | Maker:
        nodes = [structure[number] for structure, number in zip(self._structures, numbers)]
        first, pairs = nodes[0], list(zip(self._recipes, numbers))
        stored = next((recipe.paths[number] for recipe, number in pairs if number in recipe.paths), path)
        if self._padding is not None and all(map(is_sequence, self._structures, nodes)):
            is_known = stored in self._variants.sequences or path_text(path) in self._padding.named
            if is_known or any(node.kind == "leaf" or node.values for node in nodes):  # or they are just empty lists
                return Padder(self._padding, self._variants, numbers, path, stored, self._masks)
        if any(number in recipe.choices for recipe, number in pairs):
            return partial(self._of_choices, numbers, path, stored)
        if maker := self._of_leaves(nodes, numbers, path, stored):
            return maker
        if all(_is_opaque(node, self._classes) for node in nodes):
            return partial(Members.values, numbers=numbers)
        if (batcher := _batcher(first)) and all(_batcher(node) is batcher for node in nodes):
            return batcher(self._structures, numbers, path, self._classes)
        if any(node.kind == "leaf" for node in nodes) and all(map(_is_plain_list, self._structures, nodes)):
            return partial(stack_lists, nodes, numbers, path, self._variants.places.get(stored, ""))
        if any(node.kind == "leaf" or (node.kind, node.meta) != (first.kind, first.meta) for node in nodes):
            raise _unlike(nodes, path)
        return self._merge_children(nodes, path)

    def _merge_children(self, nodes: list[Node], path: Path) -> Node:
        first = nodes[0]
        keys = [_key(self._structures[0], key) for key in first.keys]
        children = [(*first.args, *first.values)]
        for structure, node in zip(self._structures[1:], nodes[1:]):
            named = dict(zip((_key(structure, key) for key in node.keys), node.values))
            if named.keys() != set(keys):
                odd = sorted(_labels(structure, node) ^ _labels(self._structures[0], first))
                raise ragged(path, f"only some samples have {odd[0]!r}" if odd else "its keys differ between samples")
            if (len(node.args), len(node.values)) != (len(first.args), len(first.values)):
                raise ragged(path, "its length differs between samples")
            children.append((*node.args, *(named[key] for key in keys), *node.values[len(keys) :]))
        labels = [label for label, _ in branches(self._structures[0], first)]
        paths: list[Path | None] = [None] * (first.kind == "defaultdict")
        paths += [path if label is None else (*path, label) for label in labels]
        merged = tuple(map(self._refer, zip(*children), paths))
        copied = tuple(key if isinstance(key, str) else self._refer((key,), None) for key in first.keys)
        return Node(first.kind, first.meta, merged[: len(first.args)], copied, merged[len(first.args) :])


def _unlike(nodes: list[Node], path: Path) -> ValueError:
    one, *others = sorted(set(map(_describe, nodes)))
    return ragged(path, f"it is {one} in some samples and {others[0] if others else 'made otherwise'} in others")


def _labels(nodes: Nodes, node: Node) -> set[str]:
    return {label for label, _ in branches(nodes, node) if label is not None}


def _describe(node: Node) -> str:
    if node.kind == "leaf":
        family, dtype, ndim = node.meta
        name = (
            dtype if family == "text" or dtype in ("str", "mixed") or family.startswith("torch") else carrier(node.meta)
        )
        return {"list": f"a list of {name}", "text": f"a {name}"}.get(family, f"{name} with {ndim} axes")
    return "None" if node.kind == "none" else f"a {node.meta[0] if node.kind in ('object', 'foreign') else node.kind}"
