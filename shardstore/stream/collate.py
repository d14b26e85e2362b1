"""Samples to a batch of the same structure. Stacking a column is a change of view, not a copy."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ..adapters.torch import to_tensor
from ..lru import Lru
from ..sizes import MIB
from ..tree.assemble import Assembler, Recipe
from ..tree.column import Column
from ..tree.leaves import LeafType, as_array, carrier, decode, is_numeric
from ..tree.nodes import Node, Nodes, Path, branches, graph_library, path_text
from ..tree.objects import MAPPINGS
from ..tree.plain import READERS
from ..tree.rebuild import Blueprint
from ..tree.table import Samples
from .graphs import GraphBatcher
from .members import Members

_Numbers = tuple[int, ...]  # a node's number in each group of a batch
_Maker = Callable[[Members], Any]

_SEQUENCES = ("tuple", "list", "deque")
_CONTAINERS = {*MAPPINGS.values(), *_SEQUENCES}


class Collator:
    """Makes batches. What to do is worked out once for each combination of structures."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._plans = Lru(4 * MIB)

    def __call__(self, samples: Samples) -> Any:
        members = Members(self._assembler, samples)
        weight = 1000 * sum(len(recipe.nodes) for recipe in members.recipes)
        plan = self._plans.get(members.recipes, lambda: (_Plan(members.recipes, self._assembler), weight))
        return plan.blueprint.build([plan.makers[number](members) for number in plan.blueprint.inputs])[0]


def _ragged(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"{path_text(path)} cannot be stacked into a batch: {cause}. Pass collate= to batch such samples your own "
        "way, leave the field out with open(fields=), or use batch_size=None for samples that are batches already."
    )


def _is_opaque(node: Node) -> bool:
    """Whether a batch holds a list of such values, as it does of strings."""
    if node.kind == "leaf":
        return node.meta.family == "text"
    if node.kind == "object":
        return (node.meta[1] != "new" and bool(node.args)) or "state" in node.meta[5]
    return node.kind not in _CONTAINERS and not graph_library(node)


def _key(nodes: Nodes, key: int | str, depth: int = 0) -> Hashable:
    """Return what identifies a key in any structure."""
    if isinstance(key, str):
        return key
    node = nodes[key]
    if node.kind == "leaf" or depth > 8:
        return object()  # equal to no other sample's
    return node.kind, node.meta, tuple(_key(nodes, part, depth + 1) for part in (*node.args, *node.keys, *node.values))


class _Plan:
    """The structure of a batch, and a maker for each of its values."""

    def __init__(self, recipes: tuple[Recipe, ...], assembler: Assembler) -> None:
        self._structures = [recipe.nodes for recipe in recipes]
        self.makers: dict[int, _Maker] = {}
        self._queue: list[tuple[_Numbers, Path | None]] = []
        self._numbers: dict[_Numbers, int] = {}
        self._refer((0,) * len(recipes), ())
        nodes: list[Node] = []
        for numbers, path in self._queue:
            merged = self._copy(numbers[0]) if path is None else self._merge(numbers, path)
            if not isinstance(merged, Node):
                self.makers[len(nodes)], merged = merged, Node("leaf")
            nodes.append(merged)
        self.blueprint = Blueprint(tuple(nodes), assembler.classes)

    def _refer(self, numbers: _Numbers, path: Path | None) -> int:
        """Return the batch's node for these nodes. Without a path, the first group's is copied, as keys are."""
        identity = numbers if path is not None else (-1, *numbers)
        if identity not in self._numbers:
            self._numbers[identity] = len(self._queue)
            self._queue.append((numbers, path))
        return self._numbers[identity]

    def _copy(self, number: int) -> Node:
        node = self._structures[0][number]
        if node.kind == "leaf":
            raise _ragged(("a key",), "it is an object with values of its own")
        args, keys, values = (
            tuple(part if isinstance(part, str) else self._refer((part,), None) for part in parts) for parts in node[2:]
        )
        return Node(node.kind, node.meta, args, keys, values)  # type: ignore[arg-type]

    def _merge(self, numbers: _Numbers, path: Path) -> Node | _Maker:
        nodes = [structure[number] for structure, number in zip(self._structures, numbers)]
        first = nodes[0]
        if all(node.kind == "none" for node in nodes):
            return first
        if all(node.kind == "leaf" for node in nodes):
            maker = _leaf_maker([node.meta for node in nodes], numbers, path)
            if maker is not None:
                return maker
        if all(map(_is_opaque, nodes)):
            return partial(Members.values, numbers=numbers)
        if graph_library(first) and all(graph_library(node) == graph_library(first) for node in nodes):
            return GraphBatcher(self._structures, numbers)
        for node in nodes:
            if node.kind == "leaf" or (node.kind, node.meta) != (first.kind, first.meta):
                kinds = sorted({_describe(node) for node in nodes})
                raise _ragged(path, f"it is {' in some samples and '.join(kinds[:2])} in others")
        return self._merge_children(nodes, path)

    def _merge_children(self, nodes: list[Node], path: Path) -> Node:
        first = nodes[0]
        keys = [_key(self._structures[0], key) for key in first.keys]
        children = [(*first.args, *first.values)]
        for structure, node in zip(self._structures[1:], nodes[1:]):
            named = dict(zip((_key(structure, key) for key in node.keys), node.values))
            if named.keys() != set(keys):
                odd = sorted(key if isinstance(key, str) else "another key" for key in named.keys() ^ set(keys))
                raise _ragged(path, f"only some samples have {odd[0]!r}")
            if (len(node.args), len(node.values)) != (len(first.args), len(first.values)):
                raise _ragged(path, "its length differs between samples")
            children.append((*node.args, *(named[key] for key in keys), *node.values[len(keys) :]))
        labels = [label for label, _ in branches(self._structures[0], first)]
        paths: list[Path | None] = [None] * (first.kind == "defaultdict")
        paths += [path if label is None else (*path, label) for label in labels]
        merged = tuple(map(self._refer, zip(*children), paths))
        copied = tuple(key if isinstance(key, str) else self._refer((key,), None) for key in first.keys)
        return Node(first.kind, first.meta, merged[: len(first.args)], copied, merged[len(first.args) :])


def _describe(node: Node) -> str:
    if node.kind == "leaf":
        family, dtype, ndim = node.meta
        name = dtype if family == "text" or family.startswith("torch") else carrier(node.meta)
        return (
            f"a list of {name}" if family == "list" else f"{name} with {ndim} axes" if family != "text" else str(name)
        )
    return "None" if node.kind == "none" else f"a {node.meta[0] if node.kind in ('object', 'foreign') else node.kind}"


def _leaf_maker(types: list[LeafType], numbers: _Numbers, path: Path) -> _Maker | None:
    if len({(_tensor_dtype(t), t.ndim, t.family == "list") for t in types}) == 1:
        return partial(_stack, types[0], all("+grad" in t.family for t in types), numbers, path)
    if all(t.family == "python" for t in types):  # 0 in one sample and 0.5 in another
        return partial(_stack_numbers, types, numbers)
    if all(t.family == "scalar" and carrier(t).kind in "SU" for t in types):
        return partial(Members.values, numbers=numbers)
    return None


def _tensor_dtype(leaf_type: LeafType) -> str:
    return carrier(leaf_type).name if is_numeric(leaf_type) and "torch" not in leaf_type.family else leaf_type.dtype


def _stack(leaf_type: LeafType, requires_grad: bool, numbers: _Numbers, path: Path, members: Members) -> Any:
    column = members.join(members.parts(numbers))
    if leaf_type.family == "text":
        data, read = column.data.tobytes(), READERS[leaf_type.dtype]
        return [read(data[start:stop]) for start, stop in pairwise(column.bounds().tolist())]
    shape = column.common_shape()
    if shape is None:
        shapes = np.unique(column.all_shapes(), axis=0)
        raise _ragged(path, f"it has the shapes {shapes[0].tolist()} and {shapes[-1].tolist()}")
    array = as_array(leaf_type, (column.count, *shape), column.data)
    if not is_numeric(leaf_type):
        stacked = decode(leaf_type._replace(family="numpy"), array)
        return list(stacked) if leaf_type.family == "scalar" and array.dtype.kind in "SU" else stacked
    if leaf_type.family == "list":  # a list stays a list: of a tensor for each place, as with torch's own collate
        return list(to_tensor(np.ascontiguousarray(array.T), array.dtype.name))
    return to_tensor(array, _tensor_dtype(leaf_type), requires_grad)


def _stack_numbers(types: list[LeafType], numbers: _Numbers, members: Members) -> Any:
    dtype = np.result_type(*map(carrier, types))
    arrays = [part.data.view(carrier(t)) for part, t in zip(members.parts(numbers), types)]
    if any(array.dtype.kind == "i" and dtype.kind != "i" and (np.abs(array) > 2**53).any() for array in arrays):
        return members.values(numbers)  # a float could not hold them
    parts = [Column(array.astype(dtype).view(np.uint8), dtype.itemsize, len(array), ()) for array in arrays]
    return to_tensor(members.join(parts).data.view(dtype), dtype.name)
