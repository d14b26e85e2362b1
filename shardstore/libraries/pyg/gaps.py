"""PyG batches the types and attributes of the first graph, and passes over what only the others have."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from ...base.values import Path
from ...columns.dtypes import ragged
from ...tree.nodes import key_label


def fill_gaps(graphs: list[Any], path: Path) -> list[Any]:
    """Return graphs that all have the same types and attributes.

    A graph without a type has no nodes or edges of it, so it gets empty tensors. Any other gap is an error.
    """
    owners: dict[Any, dict[Any, list[Any]]] = {}  # by type and attribute, the stores that have it
    for graph in graphs:
        for store in graph.stores:
            attributes = owners.setdefault(store._key, {})
            for name in store:
                attributes.setdefault(name, []).append(store)
    if len({hasattr(graph, "node_types") for graph in graphs}) > 1:
        raise ragged(path, "only some of the graphs are heterogeneous")
    gaps = []
    for key, attributes in owners.items():
        for name, stores in attributes.items():
            where = (*path, *(() if key is None else (key_label(key),)), key_label(name))
            _check_alike([store[name] for store in stores], where)
            if len(stores) < len(graphs):
                gaps.append((key, name, stores, where))
    filled = [copy.copy(graph) for graph in graphs] if gaps else graphs
    for graph, whole in zip(graphs, filled) if gaps else ():
        own = {store._key: store for store in graph.stores}
        for key, name, stores, where in gaps:
            if name not in own.get(key, ()):
                target = whole.stores[0] if key is None else whole[key]
                target[name] = _filler(own.get(key), name, stores, where)
    return filled


def _filler(store: Any, name: Any, others: list[Any], where: Path) -> Any:
    """Return the value that a store stands for by lacking an attribute."""
    key, first = others[0]._key, others[0]
    absent = key is not None and not store
    if name == "num_nodes" and (absent or getattr(store, "can_infer_num_nodes", False)):
        return 0 if absent else store.num_nodes
    of_edges = type(key) is tuple or (key is None and str(name).startswith("edge_"))
    empty = absent or (of_edges and getattr(store, "num_edges", None) == 0)
    if empty and all(isinstance(other[name], torch.Tensor) and other[name].ndim for other in others):
        axis = first._parent().__cat_dim__(name, first[name], first)
        count = "num_edges" if of_edges else "num_nodes"
        if type(axis) is int and all(other[name].shape[axis] == getattr(other, count) for other in others):
            return first[name].narrow(axis, 0, 0)
    raise ragged(where, "only some of the graphs have it")


def _check_alike(values: list[Any], where: Path) -> None:
    """PyG goes by the first graph's keys in a dict too, and by the length of its list of tensors."""
    first = values[0]
    if isinstance(first, Mapping) and all(isinstance(value, Mapping) for value in values):
        if odd := [key for value in values for key in value.keys() ^ first.keys()]:
            raise ragged((*where, key_label(odd[0])), "only some of the graphs have it")
        for key in first:
            _check_alike([value[key] for value in values], (*where, key_label(key)))
    elif isinstance(first, list | tuple) and first and isinstance(first[0], torch.Tensor):
        lengths = {len(value) if isinstance(value, list | tuple) else None for value in values}
        if len(lengths) > 1:
            raise ragged(where, "its length differs between graphs")
