"""A structure and its leaves to a sample."""

import inspect
import json
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ..base.library import library_of, unknown_kind
from ..base.limits import check_memory, watch_memory
from ..base.values import Array, Foreign
from ..errors import ShardstoreError, amended
from ..record import METHOD, Origin, new_record, placeholder
from .dtypes import with_metadata
from .flatten import flatten
from .leaves import Leaf, as_array, decode
from .nodes import Node, Nodes, constant, leaf_numbers
from .objects import MAPPINGS, Classes, EnumMember, create, imported_enum, is_member, restore

_MAPPINGS = {kind: cls for cls, kind in MAPPINGS.items()}
# These are made whole from their children. The others start empty, which lets a child refer back to them.
_IMMUTABLE = {"tuple", "frozenset", "slice", "foreign", "const", "none", "code"}


class Unbuildable(ShardstoreError):
    """A sample cannot be built. Only a caller knows which store it is from."""

    def named(self, store: str) -> ShardstoreError:
        return amended(self, place=store, kind=ShardstoreError)


class SampleBuilder:
    """The steps that build samples of one structure.

    `inputs` are the nodes whose values the caller gives: the leaves in use.
    """

    def __init__(self, nodes: Nodes, classes: Classes) -> None:
        self.nodes, self.classes = nodes, classes
        self.inputs: list[int] = []
        self._steps: list[tuple[int, bool]] = []  # node, and whether to fill rather than create it
        self._schedule()
        objects = {number for number, node in enumerate(nodes) if node.kind == "object" and node.meta[1] == "call"}
        self._keys = {id(nodes[key]) for node in nodes for key in node.keys if key in objects} if objects else set()
        self._enums = _inner_enums(nodes, classes) if classes else {}

    def _needs(self, number: int, fill: bool) -> Sequence[int]:
        node = self.nodes[number]
        return node.children() if fill or node.kind in _IMMUTABLE else node.args

    def _schedule(self) -> None:
        entered: set[int] = set()
        made: set[int] = set()
        waiting: dict[int, list[tuple[int, bool]]] = {}  # steps held up by a cycle through a node not yet made
        stack: list[tuple[int, bool | None]] = [(0, None)]
        while stack:
            number, fill = stack.pop()
            if fill is not None:
                needs = [*self._needs(number, fill), *([number] if fill else [])]
                missing = next((child for child in needs if child not in made), None)
                if missing is not None:
                    waiting.setdefault(missing, []).append((number, fill))
                    continue
                self._steps.append((number, fill))
                made.add(number)
                stack += reversed(waiting.pop(number, []))
            elif number not in entered:
                entered.add(number)
                if self.nodes[number].kind == "leaf":
                    self.inputs.append(number)
                    made.add(number)
                    continue
                for step in (False,) if self.nodes[number].kind in _IMMUTABLE else (True, False):
                    stack.append((number, step))
                    stack += [(child, None) for child in reversed(self._needs(number, step))]
        if waiting:
            raise Unbuildable("a sample needs itself in order to be built, so it cannot be rebuilt.")

    def build(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the value of every node, the sample first."""
        values: list[Any] = [None] * len(self.nodes)
        for number, value in zip(self.inputs, inputs):
            values[number] = value
        for number, fill in self._steps:
            node = self.nodes[number]
            try:
                if fill:
                    self._fill(node, values[number], values)
                else:
                    values[number] = self._create(node, values)
            except Exception as error:  # the user's class may raise anything
                if isinstance(error, MemoryError) or node.kind != "object" or self.classes(node.meta[0]) is None:
                    raise
                raise Unbuildable(
                    f"a stored sample cannot be rebuilt: the class given for {node.meta[0]} does not fit what was "
                    f"stored ({error!r:.200})",
                    advice="Leave it out of classes= to get a Record.",
                ) from error
        return values

    def _create(self, node: Node, values: list[Any]) -> Any:
        kind = node.kind
        args = [values[child] for child in node.args]
        if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]()
            if args:  # set, not passed: a factory's stand-in need not be callable
                setattr(mapping, "default_factory" if kind == "defaultdict" else "__dict__", args[0])
            return mapping
        match kind:
            case "tuple":
                return tuple(args)
            case "list":
                return []
            case "none":
                return None
            case "object":
                origin = _origin(node, args)
                if (cls := self.classes(origin.name)) is not None:
                    return create(cls, origin)
                is_bound = origin.name == METHOD and type(args[0]) in self.classes
                if is_bound and type(function := inspect.getattr_static(type(args[0]), args[1], None)) is FunctionType:
                    return MethodType(function, args[0])
                return self._stand_in(node, origin)
            case "foreign":
                parts = dict(zip(_keys(node, values), [values[child] for child in node.values]))
                return build_foreign(Foreign(node.meta[0], parts, json.loads(node.meta[1])), self.classes)
            case "const":
                return constant(node)
            case "code":
                found = self.classes.value(node.meta)
                if found is None and id(node) in self._enums:  # some Pythons pickle a member by its name
                    found = self._enums[id(node)].__members__.get(node.meta.rpartition(".")[2])
                return placeholder(node.meta) if found is None else found
            case "set":
                return set()
            case "frozenset":
                return frozenset(_members(node, values))
            case "deque":
                return deque(maxlen=node.meta)
            case "slice":
                return slice(*args)
            case "objects":
                return np.empty(node.meta, with_metadata(object, args[0]) if args else object)
        raise unknown_kind(kind)

    def _stand_in(self, node: Node, origin: Origin) -> Any:
        record = new_record(origin)
        if node.values or not is_member(record):
            return record
        if id(node) in self._enums:
            with suppress(ValueError):  # the enum has lost this member
                return self._enums[id(node)](*origin.args)
        return EnumMember(origin) if id(node) in self._keys else record

    def _fill(self, node: Node, target: Any, values: list[Any]) -> None:
        items = [values[child] for child in node.values]
        if node.kind in _MAPPINGS:
            for key, item in zip(_members(node, values) if self._keys else _keys(node, values), items):
                target[key] = item
        elif node.kind == "object" and ((id(node) in self._enums and not items) or type(target) is MethodType):
            pass
        elif node.kind == "object":
            attributes = dict(zip(_keys(node, values), items))
            standing_in = self.classes(node.meta[0]) is None
            origin = target.__origin__ if standing_in else _origin(node, [])
            for name, extra in zip(node.meta[5], items[len(node.keys) :]):
                setattr(origin, "state" if name == "state" else "items", extra)
            if standing_in:
                vars(target).update(attributes)
            else:
                restore(target, origin, attributes)
        elif node.kind == "set":
            target.update(_members(node, values))
        elif node.kind == "objects":
            cells = target.reshape(-1)
            for position, item in enumerate(items):
                cells[position] = item
        else:
            target.extend(items)


def build_foreign(foreign: Foreign, classes: Classes) -> Any:
    """Return a library's object for a light form whose parts are real values."""
    try:
        built = library_of(foreign.kind).build(foreign, classes)
    except (ShardstoreError, MemoryError):
        raise
    except Exception as error:  # the library may raise anything
        raise ShardstoreError(
            f"a stored {foreign.kind} cannot be built ({type(error).__name__}: {str(error)[:300]})",
            advice="Its source may have been damaged, or it may need another version of that library.",
        ) from error
    if built is None:
        raise unknown_kind(foreign.kind)
    return built


def _keys(node: Node, values: list[Any]) -> list[Any]:
    return [key if type(key) is str else values[key] for key in node.keys]  # type: ignore[index]


def _members(node: Node, values: list[Any]) -> list[Any]:
    """Return keys that stay apart, even where an enum's member is beside its own value."""
    keys = _keys(node, values)
    if len(set(keys)) == len(keys):
        return keys
    return [new_record(key.__origin__) if type(key) is EnumMember else key for key in keys]


def _inner_enums(nodes: Nodes, classes: Classes) -> dict[int, Any]:
    """Return the enum of each member within an object of a given class, by its node's id.

    That class's code compares them with its own, and would take a stand-in for another member without a word.
    """

    def is_given(node: Node) -> bool:
        if node.kind == "foreign":
            return classes(json.loads(node.meta[1]).get("class", "")) is not None
        return node.kind == "object" and classes(node.meta[0]) is not None

    queue = [number for number, node in enumerate(nodes) if is_given(node)]
    seen, enums = set(queue), {}
    for number in queue:
        node = nodes[number]
        queue += set(node.children()) - seen
        seen.update(node.children())
        if node.kind in ("object", "code"):
            found = imported_enum(node.meta[0] if node.kind == "object" else node.meta.rpartition(".")[0])
            if found is not None:
                enums[id(node)] = found
    return enums


def _origin(node: Node, args: list[Any]) -> Origin:
    name, how, arg_names, keywords, slots, _ = node.meta
    split = len(args) - len(keywords)
    return Origin(name, how, tuple(args[:split]), dict(zip(keywords, args[split:])), arg_names, slots)


def _writable(leaf: Leaf) -> Array:
    """Return a leaf as a contiguous array, but for windows that overlap: those may be far larger in full."""
    data = leaf.data
    if not isinstance(data, bytes) and data.size and min(data.strides, default=0) >= 0:
        low, high = byte_bounds(data)
        if data.flags.behaved and (data.flags.c_contiguous or high - low < data.nbytes):
            return data
        if high - low < data.nbytes and not (high - low) % data.itemsize:
            span = as_strided(data, ((high - low) // data.itemsize,), (data.itemsize,))
            return as_strided(span.copy(), data.shape, data.strides)
    check_memory(leaf.nbytes)
    watch_memory()
    return as_array(leaf.type, leaf.shape, np.frombuffer(bytearray(leaf.raw()), np.uint8))


def materialize(tree: Any, classes: Classes | None = None) -> Any:
    """Return a tree with real tensors, graphs and frames, in writable memory. What it shares stays shared."""
    flat = flatten(tree)
    leaves = dict(zip(leaf_numbers(flat.nodes), flat.leaves))
    builder = SampleBuilder(flat.nodes, classes or Classes())
    inputs, made = [], dict[Any, Any]()
    for leaf in map(leaves.__getitem__, builder.inputs):
        if isinstance(leaf.data, bytes):
            key: Any = leaf.type, id(leaf.data)
        else:
            key = leaf.type, leaf.shape, leaf.data.strides, leaf.data.__array_interface__["data"][0]
        if key not in made:
            made[key] = decode(leaf.type, _writable(leaf))
        inputs.append(made[key])
    return builder.build(inputs)[0]
