"""Signs that PyG graphs were changed after they were joined. PyG leaves their slices as they were, and never checks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...base.values import Array, Foreign, TensorData
from ...columns.gather import running_total
from ...errors import SourceError
from ...tree.objects import lighten
from ..graphs import array_of, misfit, strays
from .parts import NODE_ATTRIBUTES, RESERVED, graph_types, join_axis

_NODE_NUMBERS = ("edge_index", "edge_label_index", "face")
_UNBOUNDED = np.iinfo(np.int64).max

Store = Mapping[Any, Any]


def check_unedited(graph: Foreign, slices: Store, offsets: Store) -> None:
    """Refuse joined graphs that their slices and offsets do not describe."""
    types, stock, hetero = graph_types(graph), "class" not in graph.meta, "nodes" in graph.meta
    stores = {key: (graph.parts[key], slices.get(key, {}), offsets.get(key, {})) for key in types}
    stores[None] = ({name: part for name, part in graph.parts.items() if name not in types}, slices, offsets)
    nodes = {key: _node_bounds(parts, cuts, stock) for key, (parts, cuts, _) in stores.items()}
    for key, (parts, cuts, shifts) in stores.items():
        _check_added(parts, cuts, nodes[key], graph.kind == "pyg.batch")
        ends = [nodes.get(end) for end in ((key[0], key[-1]) if type(key) is tuple else (key,))]
        counted = np.stack(ends) if stock and all(end is not None for end in ends) else None  # type: ignore[arg-type]
        for name in parts:
            if name in cuts and (not stock or join_axis(str(name), hetero and type(key) is not tuple, hetero)):
                _check_numbers(name, parts[name], cuts[name], shifts.get(name), counted)


def _node_bounds(parts: Store, slices: Store, stock: bool) -> Array | None:
    """Return where each graph's nodes end, by all that tells."""
    found: dict[str, Array] = {}
    if "__nodes__" in parts and all(type(count) is int for count in parts["__nodes__"]):
        found["num_nodes"] = running_total(np.array(parts["__nodes__"], np.int64))
    elif stock:  # a subclass may count in its own way
        for name in parts:
            if name in NODE_ATTRIBUTES and name in slices and name != "batch":
                if type(lighten(parts[name])) is TensorData and (bounds := array_of(slices[name])) is not None:
                    found[name] = bounds
                else:
                    return None
    if "ptr" in parts and "ptr" not in slices:
        ptr = array_of(parts["ptr"])
        if ptr is None or (found and not any(np.array_equal(ptr, bounds) for bounds in found.values())):
            raise misfit("ptr", "does not match their numbers of nodes", optional=False)
        return ptr
    # Attributes of one store that differ in length leave the number of its nodes open.
    first = next(iter(found.values()), None)
    return first if all(np.array_equal(first, bounds) for bounds in found.values()) else None  # type: ignore[arg-type]


def _check_added(parts: Store, slices: Store, nodes: Array | None, batched: bool) -> None:
    """What has no slices must be what joining makes, since no graph will keep it."""
    for name, value in parts.items():
        if name in slices or name in RESERVED:
            continue
        followed, _, end = str(name).rpartition("_")
        if name == "num_nodes" and (nodes is not None or "__nodes__" in parts or not batched):
            if nodes is not None and value != nodes[-1]:
                raise misfit(name, "is not the sum of their numbers of nodes", optional=False)
        elif end in ("batch", "ptr") and (followed in slices if followed else batched or nodes is not None):
            bounds, vector = array_of(slices[followed]) if followed else nodes, array_of(value)
            if vector is not None and not _says_the_same(vector, bounds, end):
                raise misfit(name, "puts rows into other graphs than their slices do", optional=False)
        else:
            raise SourceError(
                f"its attribute {name!r} was set after its graphs were joined, so none of them would keep it",
                advice="Leave it out with fields= (--fields), or leave out split= (--split).",
            )


def _says_the_same(vector: Array, bounds: Array | None, kind: str) -> bool:
    if bounds is None:
        return bool((np.diff(vector) >= 0).all())
    if kind == "ptr":
        return np.array_equal(vector, bounds)
    graphs = np.arange(len(bounds))
    return len(vector) == bounds[-1] and not strays(vector, bounds, graphs, graphs + 1)


def _check_numbers(name: Any, value: Any, slices: Any, offsets: Any, nodes: Array | None) -> None:
    """Each graph's part of an index must hold its own numbers. `nodes` has the bounds of one row, or of each."""
    ids, bounds, shifts = (None if part is None else array_of(part) for part in (value, slices, offsets))
    if ids is None or bounds is None or ids.dtype.kind != "i" or ids.shape[-1:] != (bounds[-1],):
        return  # cutting it will tell whether it fits
    if shifts is not None and shifts.any():
        lows = shifts.reshape(len(shifts), -1).T
        last = np.full((len(lows), 1), _UNBOUNDED) if nodes is None or len(nodes) != len(lows) else nodes[:, -1:]
        highs = np.concatenate([lows[:, 1:], last], axis=1)
    elif nodes is not None:  # a processed file, whose graphs each count from 0
        highs = np.diff(nodes)
        lows = np.zeros_like(highs)
    else:
        return
    ids = ids.reshape(-1, ids.shape[-1]) if ids.size else ids
    if len(lows) not in (1, len(ids)) or not strays(ids, bounds, lows, highs):
        return
    # PyG shifts whatever has "index" in its name, a sample's own number too. Such a one is edited for sure only if
    # it would fit in another order.
    if name in _NODE_NUMBERS or (lows.any() and not strays(np.sort(ids), bounds, lows, highs)):
        raise misfit(name, "gives a graph the numbers of nodes that are not its own")
