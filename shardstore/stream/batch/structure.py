"""The structure of a batch, and what makes each of its values. It is worked out once for the samples' recipes."""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

from ...base.library import is_batched, plugins
from ...base.values import Path
from ...columns.assemble import Recipe, nodes_under
from ...columns.dtypes import cast, ragged
from ...columns.field import Field
from ...columns.unpack import Group
from ...tree.leaves import LeafType
from ...tree.nodes import Node, Nodes, branches, path_text
from ...tree.objects import MAPPINGS, SEQUENCES, Classes
from ...tree.rebuild import SampleBuilder
from .cut import Cut, Numbers
from .layout import BatchLayout
from .objects import listed_objects
from .padding import Padder, Padding, can_be_padded, is_blank, refuse_unknown
from .stacking import Leaves, Maker, stack_lists, unlike

_CONTAINERS = {*MAPPINGS.values(), *SEQUENCES.values()}
_LISTED_TEXTS = (LeafType("text", "str", 1), LeafType("text", "int", 1))


def _batcher(node: Node) -> Any:
    """Return the class with which a node's library joins such objects, or None."""
    if node.kind != "foreign" or not is_batched(kind := node.meta[0]):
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
    return ("state" in extras and not _sets_fields(cls)) or (bool(node.args) and not container)


def _sets_fields(cls: Any) -> bool:
    return getattr(getattr(cls, "__setstate__", None), "__module__", None) == "dataclasses"


def _promoted(recipe: Recipe, layout: BatchLayout) -> dict[int, LeafType]:
    """Return the leaves in a library's objects that are batched in another type than they are stored in."""
    inside = nodes_under(recipe.nodes, _batcher) & recipe.paths.keys()
    types = {leaf: layout[recipe.paths[leaf]].promoted(recipe.nodes[leaf].meta) for leaf in inside}
    return {leaf: common for leaf, common in types.items() if common != recipe.nodes[leaf].meta}


def _cast(promoted: dict[Recipe, dict[int, LeafType]], recipe: Recipe, leaf: int, field: Field) -> Field:
    common = promoted[recipe].get(leaf)
    return field if common is None else cast(field, common, recipe.paths[leaf])._replace(type=common)


def _as_batched(recipe: Recipe, dropped: set[Path], promoted: dict[int, LeafType]) -> Nodes:
    """Return a structure with those types, and without the label of a frame's row, which is its last entry."""
    gone, nodes = {leaf for leaf, path in recipe.paths.items() if path in dropped}, list(recipe.nodes)
    for number, node in enumerate(nodes if gone else ()):
        if node.kind == "dict" and node.values and node.values[-1] in gone:
            nodes[number] = node._replace(keys=node.keys[:-1], values=node.values[:-1])
    for leaf, common in promoted.items():
        nodes[leaf] = Node("leaf", common)
    return tuple(nodes)


def has_own_code(node: Node, classes: Classes) -> bool:
    """Whether the user's class gets an object's tensors, to make it or to move it. It gets them on the host."""
    if node.kind != "object" or (cls := classes(node.meta[0])) is None:
        return False
    takes_args = node.args and not (getattr(cls.__new__, "__module__", None) or "").startswith("namedtuple_")
    return bool(takes_args) or hasattr(cls, "to") or (hasattr(cls, "__setstate__") and not _sets_fields(cls))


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


class BatchStructure:
    """Makes the batches of a cut whose groups have the recipes of these."""

    def __init__(self, groups: list[Group], layout: BatchLayout, padding: Padding | None) -> None:
        self._recipes, self._assembler = [group.recipe for group in groups], groups[0].assembler
        promoted = {recipe: _promoted(recipe, layout) for recipe in self._recipes}
        self._structures = [_as_batched(recipe, layout.dropped, promoted[recipe]) for recipe in self._recipes]
        self._layout, self._padding, self._classes = layout, padding, self._assembler.classes
        self._cast = partial(_cast, promoted)
        makers: dict[int, Maker | Padder] = {}
        self._queue: list[tuple[tuple[int, ...], Path | None]] = []
        self._numbers: dict[tuple[int, ...], int] = {}
        self._paths: dict[Numbers, Path] = {}  # the first by which the batch has some nodes
        self._refer((0,) * len(groups), ())
        nodes: list[Node] = []
        for numbers, path in self._queue:
            merged = self._copy(numbers[0]) if path is None else self._merge(numbers, path, groups[0])
            if not isinstance(merged, Node):
                makers[len(nodes)], merged = merged, Node("leaf")
            nodes.append(merged)
        builder, root = SampleBuilder(tuple(nodes), self._classes), nodes[0]
        self._makers = [makers[number] for number in builder.inputs]
        self._plain, self._columns, self._dtypes = self._plain_columns([self._queue[n][0] for n in builder.inputs])
        self._has_own_code = any(has_own_code(node, self._classes) for node in builder.nodes)
        if root.kind == "dict" and list(root.values) == builder.inputs and all(type(key) is str for key in root.keys):
            self._build: Any = lambda *values: dict(
                zip(root.keys, values)
            )  # the commonest, and in the smallest batches
        else:
            self._build = lambda *values: builder.build(values)[0]
        # Leaves that were stacked from their columns still have all their fields. Samples that were built do not.
        self._is_late = self._recipes[0].late and _are_alike_leaves([recipe.nodes[0] for recipe in self._recipes])
        if padding:
            padded = [maker.name for maker in self._makers if isinstance(maker, Padder)]
            refuse_unknown(padding.masks.values(), padded)

    def _plain_columns(self, leaves: list[Numbers]) -> tuple[set[int], list[int], list[str]]:
        """Return the makers that only stack one stored column, with those columns and their dtypes."""
        recipe, found = self._recipes[0], {}
        for at, (maker, (leaf, *others)) in enumerate(zip(self._makers, leaves)):
            if type(maker) is Leaves and not others and leaf not in recipe.choices and leaf not in recipe.pooled:
                node = recipe.nodes[leaf]
                if node.kind == "leaf" and (dtype := maker.unchanged_dtype(node.meta)):
                    found[at] = recipe.columns[leaf], dtype
        return set(found), [column for column, _ in found.values()], [dtype for _, dtype in found.values()]

    def __call__(self, cut: Cut) -> Iterator[Any]:
        if self._has_own_code:
            cut.stay_on_host()
        masks: dict[str, Any] = {}
        columns = list(map(cut.groups[0].table.columns.__getitem__, self._columns))
        plain = self._plain if columns and None not in map(attrgetter("shape"), columns) else ()
        stacked = cut.stacked(columns, self._dtypes) if plain else iter(())  # each place takes its next tensor
        values = [
            stacked if at in plain else maker(cut, masks) if type(maker) is Padder else maker(cut)  # type: ignore[call-arg]
            for at, maker in enumerate(self._makers)
        ]
        cut.leaves_tensors |= self._is_late
        batches = map(self._build, *values or [repeat(None, len(cut.sizes))])
        if self._padding and masks:
            batches = map(self._padding.with_masks, batches, *map(masks.__getitem__, self._padding.masks))
        return map(self._assembler.narrowed, batches) if self._is_late else batches

    def _refer(self, numbers: tuple[int, ...], path: Path | None) -> int:
        """Return the batch's node for these nodes. Without a path, the first group's is copied, as keys are.

        What the samples share, the batch shares. But a list of plain values is batched anew for each of its names.
        """
        identity = numbers if path is not None else (-1, *numbers)
        nodes = self._structures[0]
        is_list = _is_plain_list(nodes, nodes[numbers[0]]) or can_be_padded(nodes, nodes[numbers[0]])
        if identity not in self._numbers or (is_list and path is not None):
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

    def _merge(self, numbers: Numbers, path: Path, first_group: Group) -> Node | Maker | Padder:
        nodes = [structure[number] for structure, number in zip(self._structures, numbers)]
        first, pairs = nodes[0], zip(self._recipes, numbers)
        stored = (recipe.paths[number] for recipe, number in pairs if number in recipe.paths)
        layout = self._layout[next(stored, self._paths.setdefault(numbers, path))]
        if self._padding is not None and all(map(can_be_padded, self._structures, nodes)):
            is_known = layout.is_sequence or layout.items or path_text(path) in self._padding.named
            if is_known or not all(map(is_blank, self._structures, nodes)):
                return Padder(self._padding, layout, numbers, path)
        if all(node.kind in ("leaf", "none") for node in nodes):
            return Leaves(numbers, path, layout)
        if all(_is_opaque(node, self._classes) for node in nodes):
            has_none = any(node.kind == "none" for node in nodes) and not layout.types
            listed = partial(listed_objects, numbers, self._cast)
            return (lambda cut: map(_unless_all_none, listed(cut))) if has_none else listed
        if (batcher := _batcher(first)) and all(_batcher(node) is batcher for node in nodes):
            return batcher(self._structures, numbers, path, first_group, self._cast)
        if any(node.kind == "leaf" for node in nodes) and all(map(_is_plain_list, self._structures, nodes)):
            return lambda cut: map(partial(stack_lists, path, layout.places), cut.objects(numbers, self._cast))
        if any(node.kind == "leaf" or (node.kind, node.meta) != (first.kind, first.meta) for node in nodes):
            raise unlike(nodes, path)
        return self._merge_children(nodes, path)

    def _merge_children(self, nodes: list[Node], path: Path) -> Node:
        first = self._layout.in_order(nodes[0], path)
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


def _unless_all_none(values: list[Any]) -> list[Any] | None:
    """Give what those samples would if no other step's were cut with them."""
    return None if all(value is None for value in values) else values


def _labels(nodes: Nodes, node: Node) -> set[str]:
    return {label for label, _ in branches(nodes, node) if label is not None}
