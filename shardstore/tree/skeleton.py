"""Choosing fields in a stored structure, before any of its values is read."""

import json
from typing import Any

from ..base.library import library_of
from ..base.values import Fields, Foreign
from ..record import Record, placeholder
from .fields import keep
from .flatten import flatten
from .leaves import Leaf
from .nodes import Node, Nodes, leaf_numbers
from .objects import MAPPINGS, Classes
from .rebuild import SampleBuilder


class _LightSampleBuilder(SampleBuilder):
    """Builds light values, so it needs no library."""

    def _create(self, node: Node, values: list[Any]) -> Any:
        if node.kind == "code":
            return placeholder(node.meta)
        if node.kind != "foreign":
            return super()._create(node, values)
        names = [key if isinstance(key, str) else values[key] for key in node.keys]
        parts = dict(zip(names, (values[child] for child in node.values)))
        return Foreign(node.meta[0], parts, json.loads(node.meta[1]))


def skeleton(nodes: Nodes) -> Any:
    """Return the light value of a structure. Each leaf in it is an empty Leaf whose shape is its node's number."""
    builder = _LightSampleBuilder(nodes, Classes())
    return builder.build([Leaf(nodes[number].meta, (number,), b"") for number in builder.inputs])[0]


def fields_are_in_values(nodes: Nodes) -> bool:
    """Whether only the values show the fields, as in a list of numbers, a structured array or some frames."""
    root = nodes[0]
    if root.kind == "leaf":
        return root.meta.family in ("list", "numpy", "scalar")
    return root.kind == "foreign" and bool(library_of(root.meta[0]).fields_in_values(root.meta[0], root.keys))


def select_fields(nodes: Nodes, fields: Fields) -> tuple[Nodes, dict[int, int]]:
    """Return a structure with only these fields, and for each of its leaves the number that it had."""
    root = skeleton(nodes)
    flat = flatten(_in_place_of(root, keep(root, fields)))
    return flat.nodes, {number: leaf.shape[0] for number, leaf in zip(leaf_numbers(flat.nodes), flat.leaves)}


def _in_place_of(root: Any, kept: Any) -> Any:
    """A part that refers back to the sample must find it without the other fields."""
    if kept is root or type(kept) is not type(root):
        return kept
    if type(root) is list:
        root[:] = kept
    elif type(root) in MAPPINGS:
        root.clear()
        root.update(kept)
    elif type(root) is Record:
        root.__dict__, root.__origin__ = vars(kept), kept.__origin__
        if root.__origin__.state is kept:
            root.__origin__.state = root
    else:
        return kept
    return root
