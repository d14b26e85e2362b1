"""The structure of a sample: a flat table of nodes that refer to one another by number. Node 0 is the root."""

import json
import reprlib
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ..base.library import library_of
from ..base.values import Foreign, Path, is_bookkeeping
from ..record import Record
from .leaves import LeafType, as_array, decode


class Node(NamedTuple):
    """One value of a sample.

    kind       meta                                     args       keys        values
    leaf       its LeafType
    const      (LeafType, shape, hex): a leaf in a key
    none
    code       dotted name
    dict etc.                                           (factory)  keys        values
    list       (a deque's maxlen)                                              items
    tuple, slice                                        items
    set, frozenset                                                 members
    objects    shape of an array of objects                                    items
    object     (name, how, arg names, keyword names,    arguments  attributes  values, then the extras
                slots, extras: "state", "items")
    foreign    (kind, JSON)                                        part names  parts
    choice     its number: see choices.py                                      alternatives

    A key that is a string stands in `keys` itself.
    """

    kind: str
    meta: Any = None
    args: tuple[int, ...] = ()
    keys: tuple[int | str, ...] = ()
    values: tuple[int, ...] = ()

    def children(self) -> list[int]:
        return [*self.args, *(key for key in self.keys if isinstance(key, int)), *self.values]


Nodes = tuple[Node, ...]


def constant(node: Node) -> Any:
    """Return the value of a "const" node."""
    leaf_type, shape, digits = LeafType(*node.meta[0]), node.meta[1], node.meta[2]
    return decode(leaf_type, as_array(leaf_type, shape, np.frombuffer(bytearray.fromhex(digits), np.uint8)))


class _Brief(reprlib.Repr):
    """The repr of an object has no bound, and shared parts make it exponential."""

    def repr_instance(self, x: Any, level: int) -> str:
        return f"<{type(x).__name__}>" if isinstance(x, Record | Foreign) else super().repr_instance(x, level)


_BRIEF = _Brief()


def key_label(key: Any) -> str:
    """Return the text by which `fields=` and messages name a key."""
    if isinstance(key, Enum):
        key = key.value
    elif isinstance(key, Record) and key.__origin__.how == "call" and len(key.__origin__.args) == 1:
        key = key.__origin__.args[0]  # an enum's member, without its class
    if isinstance(key, bytes):
        return key.decode("latin-1")
    if isinstance(key, tuple):
        return f"({', '.join(key_label(part) if not isinstance(part, tuple) else '...' for part in key)})"
    if isinstance(key, int) and key.bit_length() > 256:
        return hex(key)[:40]
    return str(key) if isinstance(key, str | int | float | np.generic) else _BRIEF.repr(key)


def _label(nodes: Sequence[Node], key: int | str, position: int) -> str:
    if isinstance(key, str):
        return key
    if key < len(nodes):
        node = nodes[key]
        if node.kind in ("const", "none"):
            return key_label(constant(node) if node.kind == "const" else None)
        if all(part < len(nodes) and nodes[part].kind == "const" for part in node.args):
            if node.kind == "tuple":
                return key_label(tuple(constant(nodes[part]) for part in node.args))
            if node.kind == "object" and node.meta[1] == "call" and len(node.args) == 1:  # an enum's member
                return key_label(constant(nodes[node.args[0]]))
    return f"#{position}"


def key_labels(nodes: Sequence[Node], node: Node) -> list[str]:
    """Return the label of each of a node's keys."""
    return [_label(nodes, key, position) for position, key in enumerate(node.keys)]


def branches(nodes: Sequence[Node], node: Node) -> Iterator[tuple[str | None, int]]:
    """Yield a node's children other than keys, each with its label. None marks a wrapper that has no name."""
    names = node.meta[2] if node.kind == "object" else ("__dict__",) if node.kind == "ordereddict" else ()
    for position, child in enumerate(() if node.kind in ("defaultdict", "objects") else node.args):
        yield names[position] if position < len(names) else str(position), child
    for position, child in enumerate(node.values):
        if position < len(node.keys):
            yield _label(nodes, node.keys[position], position), child
        else:
            yield None if node.kind in ("object", "choice") else str(position), child


def find_paths(nodes: Sequence[Node], top: int = 0) -> dict[int, Path]:
    """Return the shortest path from `top` to each node below it. Nodes inside keys have none."""
    paths: dict[int, Path] = {top: ()}
    queue = [top]
    for number in queue:
        for label, child in branches(nodes, nodes[number]) if number < len(nodes) else ():
            if child not in paths:
                paths[child] = paths[number] if label is None else (*paths[number], label)
                queue.append(child)
    return paths


def find_named(nodes: Sequence[Node], name: str) -> int | None:
    """Return the node at a dotted path. Unlike `find_paths`, this knows each name of a part that has several."""
    queue: list[tuple[int, Path]] = [(0, ())]
    for number, path in queue:
        if path_text(path) == name:
            return number
        for label, child in branches(nodes, nodes[number]):
            step = child, path if label is None else (*path, label)
            if (label is None or f"{name}.".startswith(f"{path_text(step[1])}.")) and step not in queue:
                queue.append(step)
    return None


def leaves_under(nodes: Nodes, top: int) -> dict[Path, int]:
    """Return the leaves below a node, by their paths from it."""
    return {path: number for number, path in find_paths(nodes, top).items() if nodes[number].kind == "leaf"}


def leaf_numbers(nodes: Nodes) -> list[int]:
    """Return the numbers of the nodes that are leaves."""
    return [number for number, node in enumerate(nodes) if node.kind == "leaf"]


def has_inner_fields(node: Node) -> bool:
    """Whether `fields=` may name what lies below a node's own parts, as the attributes of a graph's types do."""
    return node.kind == "foreign" and node.meta[0] in library_of(node.meta[0]).inner_fields


def path_text(path: Path) -> str:
    """Return a path for messages and schemas."""
    return ".".join(path) if path else "(sample)"


def top_level_fields(nodes: Nodes) -> list[str]:
    """Return the names that `fields=` may give for a structure."""
    found = []
    for label, child in branches(nodes, nodes[0]):
        found += [label] if label is not None else [name for name, _ in branches(nodes, nodes[child]) if name]
    if nodes[0].kind != "foreign":
        return found
    kind = nodes[0].meta[0]
    return [name for name in found if kind in library_of(kind).named_parts and not is_bookkeeping(name)]


def class_names(nodes: Nodes) -> Iterator[str]:
    """Yield the stored names in a structure that `classes=` may be asked for."""
    for node in nodes:
        if node.kind == "object":
            yield node.meta[0]
        elif node.kind == "code" and not node.meta.startswith("builtins."):
            yield node.meta
        elif node.kind == "foreign" and "." in (name := json.loads(node.meta[1]).get("class", "")):
            yield name


def nodes_to_json(nodes: Nodes) -> list[Any]:
    """Return nodes as lists, without the empty parts at their ends."""
    rows = []
    for node in nodes:
        row = list(node)
        while row[-1] in ((), None):
            row.pop()
        rows.append(row)
    return rows


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def nodes_from_json(rows: list[Any]) -> Nodes:
    """Undo `nodes_to_json`."""
    nodes = [Node(*_frozen(row)) for row in rows]
    if not nodes or not all(0 <= child < len(nodes) for node in nodes for child in node.children()):
        raise ValueError("a node refers to one that does not exist")
    return tuple(node._replace(meta=LeafType(*node.meta)) if node.kind == "leaf" else node for node in nodes)


def compact_json(value: Any) -> str:
    """Return JSON without spaces."""
    return json.dumps(value, separators=(",", ":"))
