"""Choosing fields in a stored structure, before any of its values is read."""

import json
from typing import Any

import numpy as np

from ..base.library import library_of
from ..base.values import Fields, Foreign
from ..record import Record, placeholder
from .fields import keep
from .flatten import Flat, flatten
from .leaves import Leaf, as_array, decode
from .nodes import Node, Nodes, leaf_numbers
from .objects import MAPPINGS, Classes
from .rebuild import SampleBuilder

_STR = ("text", "str")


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


def has_loose_lists(nodes: Nodes) -> bool:
    """Whether a list has a node for each of its numbers or strings, as 0.1.0 stored some that are now one leaf."""
    return bool(_loose_items(nodes))


def _loose_items(nodes: Nodes) -> set[int]:
    def is_plain(node: Node) -> bool:
        return node.kind == "none" or (node.kind == "leaf" and (node.meta[0] == "python" or node.meta[:2] == _STR))

    lists = (node.values for node in nodes if node.kind == "list")
    return {item for items in lists if all(is_plain(nodes[item]) for item in items) for item in items}


def packed_lists(flat: Flat) -> Flat:
    """Return a stored sample as `flatten` gives it today."""
    loose, leaves = _loose_items(flat.nodes), dict(zip(leaf_numbers(flat.nodes), flat.leaves))
    for number in loose & leaves.keys():
        leaf_type, shape, _ = leaf = leaves[number]
        leaves[number] = decode(leaf_type, as_array(leaf_type, shape, np.frombuffer(leaf.raw(), np.uint8)))
    builder = _LightSampleBuilder(flat.nodes, Classes())
    return flatten(builder.build([leaves[number] for number in builder.inputs])[0])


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
