"""Samples of one plain structure to columns, a field at a time. Taking each apart costs several times as much."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ...base.values import NUMPY_HAS
from ...columns.column import Column, column_of
from ...columns.slab import Slab
from ...tree.flatten import flatten
from ...tree.leaves import LeafType, carrier, encode

_PLAIN = {"dict": dict, "tuple": tuple, "list": list, "none": type(None)}
_TENSOR = attrgetter("__class__", "dtype", "ndim", "layout", "is_cpu", "is_nested", "requires_grad")


def as_slab(samples: Sequence[Any]) -> Slab | None:
    """Return samples as columns, if they are dicts, tuples and lists that differ only in their leaves' contents."""
    nodes, places, columns = flatten(samples[0]).nodes, [samples], []
    for node, values in zip(nodes, places):  # both are breadth first
        if node.kind == "leaf":
            if (column := _column(values, node.meta)) is None:
                return None
            columns.append(column)
        elif set(map(type, values)) != {_PLAIN.get(node.kind)}:
            return None
        elif node.kind != "none":
            children = node.children()
            if list(children) != list(range(len(places), len(places) + len(children))):  # a part has two names
                return None
            outlines = map(tuple if node.kind == "dict" else len, values)
            if set(outlines) != {node.keys if node.kind == "dict" else len(children)}:
                return None
            places += zip(*(map(dict.values, values) if node.kind == "dict" else values))
    return Slab(nodes, columns, len(samples))


def _column(values: Sequence[Any], leaf_type: LeafType) -> Column | None:
    dtype = carrier(leaf_type)
    if leaf_type.family == "torch" and leaf_type.dtype in NUMPY_HAS:
        if set(map(type, values)) != {torch.Tensor} or len(set(map(_TENSOR, values))) > 1 or any(map(vars, values)):
            return None
        try:
            arrays = list(map(torch.Tensor.numpy, values))
        except (RuntimeError, TypeError):  # they are conjugate views, or on a device
            return None
        shapes, data = [array.shape for array in arrays], np.concatenate(arrays, axis=None).view(np.uint8)
    else:
        leaves: list[Any] = list(map(encode, values))
        if {leaf and leaf.type for leaf in leaves} != {leaf_type}:
            return None
        shapes = [leaf.shape for leaf in leaves]
        data = np.frombuffer(bytearray().join([leaf.raw() for leaf in leaves]), np.uint8)
    return column_of(data, dtype.itemsize, np.array(shapes, np.int64))
