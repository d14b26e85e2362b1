"""The structure of a sample: a flat table of nodes that refer to one another by number. Node 0 is the root."""

import json
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import SourceError
from .leaves import LeafType, as_array, decode
from .objects import MAPPINGS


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
Path = tuple[str, ...]

NAMED_KINDS = {*MAPPINGS.values(), "object", "foreign"}


def constant(node: Node) -> Any:
    """Return the value of a "const" node."""
    leaf_type, shape, digits = LeafType(*node.meta[0]), node.meta[1], node.meta[2]
    return decode(leaf_type, as_array(leaf_type, shape, np.frombuffer(bytearray.fromhex(digits), np.uint8)))


def key_label(key: Any) -> str:
    """Return the text by which `fields=` and messages name a key."""
    if isinstance(key, bytes):
        return key.decode("latin-1")
    if isinstance(key, tuple):
        return f"({', '.join(key_label(part) if not isinstance(part, tuple) else '...' for part in key)})"
    if isinstance(key, int) and key.bit_length() > 256:
        return hex(key)[:40]
    return str(key) if isinstance(key, str | int | float | np.generic) else reprlib.repr(key)


def _label(nodes: Sequence[Node], key: int | str, position: int) -> str:
    if isinstance(key, str):
        return key
    if key < len(nodes):
        node = nodes[key]
        if node.kind in ("const", "none"):
            return key_label(constant(node) if node.kind == "const" else None)
        if node.kind == "tuple" and all(part < len(nodes) and nodes[part].kind == "const" for part in node.args):
            return key_label(tuple(constant(nodes[part]) for part in node.args))
    return f"#{position}"


def branches(nodes: Sequence[Node], node: Node) -> Iterator[tuple[str | None, int]]:
    """Yield a node's children other than keys, each with its label. None marks a wrapper that has no name."""
    names = node.meta[2] if node.kind == "object" else ()
    for position, child in enumerate(node.args):
        yield names[position] if position < len(names) else str(position), child
    for position, child in enumerate(node.values):
        if position < len(node.keys):
            yield _label(nodes, node.keys[position], position), child
        else:
            yield None if node.kind == "object" else str(position), child


def find_paths(nodes: Sequence[Node]) -> dict[int, Path]:
    """Return the shortest path to each node. Nodes inside keys have none."""
    paths: dict[int, Path] = {0: ()}
    for number, node in enumerate(nodes):
        if number in paths:
            for label, child in branches(nodes, node):
                paths.setdefault(child, paths[number] if label is None else (*paths[number], label))
    return paths


def path_text(path: Path) -> str:
    """Return a path for messages and schemas."""
    return ".".join(path) if path else "(sample)"


def select_fields(nodes: Nodes, fields: frozenset[str]) -> Nodes:
    """Return a structure whose root has only these fields."""
    root = nodes[0]
    if root.kind in ("tuple", "list"):
        items = tuple(child for label, child in branches(nodes, root) if label in fields)
        return (root._replace(**{"args" if root.kind == "tuple" else "values": items}), *nodes[1:])  # type: ignore[arg-type]
    if root.kind not in NAMED_KINDS:
        raise SourceError("fields= needs samples that have fields: dicts, objects, graphs, tuples or lists.")
    kept = [i for i, key in enumerate(root.keys) if _label(nodes, key, i) in fields]
    extras = root.values[len(root.keys) :]
    table = list(nodes)
    table[0] = root._replace(keys=tuple(root.keys[i] for i in kept), values=(*(root.values[i] for i in kept), *extras))
    if root.kind == "object" and root.meta[5][-1:] == ("items",):  # the fields of a dict subclass
        table[extras[-1]] = select_fields((nodes[extras[-1]], *nodes[1:]), fields)[0]
    return tuple(table)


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
