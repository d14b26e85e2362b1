"""A DGL graph to its light form, and back."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ...base.library import Stored
from ...base.values import Array, FindClass, Foreign, TensorData
from ...errors import MissingExtraError, SourceError
from ...sources.failures import exactly
from ...tree.objects import lighten

GRAPH, BLOCK = "dgl.heterograph.DGLGraph", "dgl.heterograph.DGLBlock"
_STOCK = {GRAPH, BLOCK, "dgl.heterograph.DGLHeteroGraph"}
_INTERNALS = {
    *("_graph", "_ntypes", "_etypes", "_node_frames", "_edge_frames", "_batch_num_nodes", "_batch_num_edges"),
    *("_canonical_etypes", "_etype2canonical", "_etypes_invmap", "_srctypes_invmap", "_dsttypes_invmap"),
    "_is_unibipartite",
}


class Topology(NamedTuple):
    """A graph without its names and features."""

    nodes: list[int]  # how many of each type
    ends: list[tuple[int, int]]  # the node types that each edge type joins
    edges: list[tuple[Array, Array]]  # each edge type's sources and destinations, in the order of the edges' ids


@cache
def import_dgl() -> Any:
    """Import DGL, without its GraphBolt extension where that does not load: it is tied to a few torch releases."""
    os.environ.setdefault("DGLBACKEND", "pytorch")  # or DGL prints a notice and writes a file in the home folder
    if "dgl" not in sys.modules:
        try:
            return import_module("dgl")
        except (ImportError, OSError, RuntimeError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "dgl":
                raise MissingExtraError(
                    "reading a DGL graph needs dgl", advice="Install it: pip install --no-deps dgl."
                ) from error
        # The modules that did load stay, since DGL's library cannot register its types twice.
        sys.modules["dgl.graphbolt"] = ModuleType("dgl.graphbolt")
    try:
        dgl = import_module("dgl")
    except (ImportError, OSError) as error:
        raise MissingExtraError(f"reading a DGL graph needs dgl, which failed to import ({error}).") from error
    for name, module in list(sys.modules.items()):  # those from a failed attempt are not attributes of the package
        if name.rpartition(".")[0] == "dgl":
            vars(dgl).setdefault(name.removeprefix("dgl."), module)
    return dgl


def _rows(feature: Any) -> int | None:
    shape = feature.array.shape if type(feature) is TensorData else ()
    return shape[0] if shape else None


def _fits(topology: Topology, ndata: list[dict[Any, Any]], edata: list[dict[Any, Any]]) -> bool:
    nodes, ends, edges = topology
    if len(ndata) != len(nodes) or not len(edata) == len(ends) == len(edges) or min(nodes, default=-1) < 0:
        return False
    if {ids.dtype.name for pair in edges for ids in pair} not in ({"int32"}, {"int64"}):
        return False
    for types, pair in zip(ends, edges):
        for node_type, ids in zip(types, pair):
            if not 0 <= node_type < len(nodes) or ids.ndim != 1 or ids.shape != pair[0].shape:
                return False
            if ids.size and not 0 <= ids.min() <= int(ids.max()) < nodes[node_type]:
                return False
    sizes = [*nodes, *(len(pair[0]) for pair in edges)]
    return all(_rows(one) == size for size, features in zip(sizes, ndata + edata) for one in features.values())


def graph_form(
    topology: Topology,
    names: tuple[list[str], list[str]],
    ndata: list[dict[Any, Any]],
    edata: list[dict[Any, Any]],
    cls: str = GRAPH,
    state: Mapping[str, Any] | None = None,
) -> Foreign:
    """Return the light form of a graph with these names of node and edge types. DGL's kernels check no ids.

    `state` is the graph's instance attributes, where it had any.
    """
    node_names, edge_names = names
    if not _fits(topology, ndata, edata) or (len(node_names), len(edge_names)) != (len(ndata), len(edata)):
        raise SourceError(
            "a DGL graph's edges or features do not fit its nodes, so it is damaged", advice="Make it again."
        )
    parts = {
        "ndata": ndata,
        "edata": edata,
        "__nodes__": np.array(topology.nodes, np.int64),
        "__edges__": [tuple(TensorData(ids, ids.dtype.name) for ids in pair) for pair in topology.edges],
    }
    meta: dict[str, Any] = {
        "nodes": node_names,
        "edges": [[a, name, b] for (a, b), name in zip(topology.ends, edge_names)],
    }
    if cls not in _STOCK:
        meta["class"] = cls
    state = state or {}
    if cls == BLOCK or len(set(node_names)) < len(node_names):
        meta["sources"] = len(state.get("_srctypes_invmap", ()))
    batch = {part: state.get(f"_batch_num_{part}") for part in ("nodes", "edges")}
    # DGL fills these in on demand for a single graph too.
    if any(_rows(lighten(sizes)) != 1 for part in batch.values() for sizes in exactly(part or {}, dict).values()):
        parts["__batch__"] = batch
    if own := {name: value for name, value in state.items() if name not in _INTERNALS}:
        parts["__dict__"] = own
    return Foreign("dgl.graph", parts, meta)


def take_apart(value: Any) -> Any:
    if not isinstance(value, import_dgl().DGLGraph):
        return None
    index, cls = value._graph, type(value)
    coo = (
        value.formats(["coo"])._graph
        if "coo" not in [*value.formats()["created"], *value.formats()["not created"]]
        else index
    )
    types = range(len(value.etypes))
    topology = Topology(
        [int(index.num_nodes(number)) for number in range(len(value.ntypes))],
        [tuple(map(int, index.metagraph.find_edge(number))) for number in types],  # type: ignore[misc]
        [tuple(ids.cpu().numpy() for ids in coo.edges(number, "eid")[:2]) for number in types],
    )
    ndata, edata = (
        [{name: lighten(frame[name]) for name in frame} for frame in frames]
        for frames in (value._node_frames, value._edge_frames)
    )
    names = list(value.ntypes), list(value.etypes)
    return graph_form(topology, names, ndata, edata, f"{cls.__module__}.{cls.__qualname__}", vars(value))


def build(foreign: Foreign, find_class: FindClass) -> Any:
    if foreign.kind != "dgl.graph":
        return None
    dgl, parts, meta = import_dgl(), foreign.parts, foreign.meta
    nodes, indexes = parts["__nodes__"].tolist(), dgl.heterograph_index
    sources, edge_names, targets = map(list, zip(*meta["edges"]))
    relations = [
        indexes.create_unitgraph_from_coo(1 if a == b else 2, nodes[a], nodes[b], *pair, ["coo", "csr", "csc"])
        for a, b, pair in zip(sources, targets, parts["__edges__"])
    ]
    metagraph = dgl.graph_index.from_coo(len(nodes), sources, targets, True)
    index = indexes.create_heterograph_from_relations(metagraph, relations, dgl.utils.toindex(nodes, "int64"))
    cls, node_names = dgl.DGLGraph, list(meta["nodes"])
    if "sources" in meta:
        cls = import_module("dgl.heterograph").DGLBlock
    graph = object.__new__(("class" in meta and find_class(meta["class"])) or cls)
    split = meta.get("sources")
    dgl.DGLGraph.__init__(graph, index, (node_names[:split], node_names[split:]) if split else node_names, edge_names)
    for frames, part in ((graph._node_frames, "ndata"), (graph._edge_frames, "edata")):
        for frame, features in zip(frames, parts.get(part, ())):
            frame.update(features)
    if "__batch__" in parts:
        graph._batch_num_nodes, graph._batch_num_edges = parts["__batch__"]["nodes"], parts["__batch__"]["edges"]
    vars(graph).update(parts.get("__dict__", {}))
    return graph


def count(graphs: Stored, what: str) -> Array:
    if what == "nodes":
        return graphs.values(("__nodes__",)).reshape(-1, len(graphs.meta["nodes"])).sum(axis=1)
    return np.sum([graphs.shapes["__edges__", str(n), "0"][:, 0] for n in range(len(graphs.meta["edges"]))], axis=0)
