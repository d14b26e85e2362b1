"""A PyG graph to its light form, and back."""

import copy
import json
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...base.extras import require
from ...base.library import Stored
from ...base.values import Array, FindClass, Foreign, Path, TensorData
from ...errors import SourceError
from ...sources.failures import exactly
from .subclass import GUARDED, UnknownClass, settle_axes

KINDS = ("pyg.data", "pyg.hetero", "pyg.batch")
DATA = "torch_geometric.data.data.Data"
HETERO_DATA = "torch_geometric.data.hetero_data.HeteroData"
TEMPORAL_DATA = "torch_geometric.data.temporal.TemporalData"
_CLASSES = {
    DATA,
    HETERO_DATA,
    "torch_geometric.data.batch.Batch",
    "torch_geometric.data.hypergraph_data.HyperGraphData",
    TEMPORAL_DATA,
}

# What joining graphs leaves on a storage, and the parts that hold it.
_BOOKKEEPING = {
    "_num_graphs": "__graphs__",
    "_slice_dict": "__slices__",
    "_inc_dict": "__offsets__",
    "_num_nodes": "__nodes__",
}
RESERVED = {*_BOOKKEEPING.values(), "__private__", "__dict__"}
_STORAGE_INTERNALS = {"_mapping", "_parent", "_key"}
_GRAPH_INTERNALS = {
    "_store",
    "_global_store",
    "_node_store_dict",
    "_edge_store_dict",
    "_edge_attr_cls",
    "_tensor_attr_cls",
}

# The attributes from which PyG infers counts, before it tries any with "node" or "edge" in the name.
NODE_ATTRIBUTES = {"x", "feat", "pos", "batch", "node_type", "n_id", "tf"}
_COUNTED = {
    "nodes": NODE_ATTRIBUTES,
    "edges": {"edge_index", "edge_weight", "edge_attr", "edge_type", "e_id"},
}
_COUNT_HINTS = {*_COUNTED["nodes"], *_COUNTED["edges"], "adj", "adj_t"}

State = Mapping[str, Any]  # the instance attributes of a graph or of one of its storages


def _is_dense(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return type(value).__name__ in ("Tensor", "Parameter") and str(getattr(value, "layout", "")) == "torch.strided"


def _hides_counts(attributes: State) -> bool:
    """Whether PyG would pass over or look into an attribute that `count` would take for an array."""
    for name, value in attributes.items():
        if type(value) is TensorData:
            continue
        if name in ("num_nodes", "num_edges"):
            if type(value) is not int:
                return True
        elif type(name) is not str or (
            (name in _COUNT_HINTS or "node" in name or "edge" in name) and not _is_dense(value)
        ):
            return True
    return False


def _storage_parts(storage: State, meta: dict[str, Any]) -> dict[Any, Any]:
    parts = dict(storage["_mapping"])
    if not RESERVED.isdisjoint(parts):
        raise SourceError(
            f"a graph has an attribute named as one of {sorted(RESERVED)}, which are reserved", advice="Rename it."
        )
    if _hides_counts(parts):
        meta["irregular"] = True
    if not _STORAGE_INTERNALS.issuperset(storage):
        parts |= {part: storage[name] for name, part in _BOOKKEEPING.items() if name in storage}
        if private := {k: v for k, v in storage.items() if k not in _STORAGE_INTERNALS and k not in _BOOKKEEPING}:
            parts["__private__"] = private
    return parts


def graph_form(name: str, state: State, batch: bool = False, attributes_of: Callable[[Any], State] = vars) -> Foreign:
    """Return the light form of a graph of this class, or of a Batch of those. `attributes_of` opens its storages."""
    meta: dict[str, Any] = {} if name in (DATA, HETERO_DATA) else {"class": name}
    guard: Any = state.get("__inc__")
    if type(getattr(guard, "stored_meta", None)) is str:  # it was read from a store without its class
        stored = json.loads(guard.stored_meta)
        meta = {key: stored[key] for key in ("class", "axes") if key in stored}
        state = {key: value for key, value in state.items() if key not in GUARDED}
    if "_store" in state:
        kind, parts = "pyg.data", _storage_parts(attributes_of(state["_store"]), meta)
    else:
        nodes, edges = exactly(state["_node_store_dict"], dict), exactly(state["_edge_store_dict"], dict)
        if not all(type(key) is str for key in nodes) or not all(
            type(key) is tuple and all(type(word) is str for word in key) for key in edges
        ):
            raise SourceError("a graph has a node or edge type that is not named by text", advice="Rename it.")
        meta |= {"nodes": list(nodes), "edges": [list(key) for key in edges]}
        stores = {key: _storage_parts(attributes_of(storage), meta) for key, storage in (nodes | edges).items()}
        shared = _storage_parts(attributes_of(state["_global_store"]), {})
        if not (stores.keys().isdisjoint(shared) and RESERVED.isdisjoint(stores)):
            raise SourceError("a graph has a node type and an attribute of the same name", advice="Rename one of them.")
        kind, parts = "pyg.hetero", stores | shared
    if not _GRAPH_INTERNALS.issuperset(state):
        parts["__dict__"] = {key: value for key, value in state.items() if key not in _GRAPH_INTERNALS}
    return Foreign("pyg.batch" if batch else kind, parts, meta)


def with_attributes(meta: dict[str, Any], families: Mapping[str, str]) -> dict[str, Any]:
    """Return the meta of a graph that gets new attributes."""
    if taken := sorted(families.keys() & {*RESERVED, *meta.get("nodes", ())}):
        raise ValueError(f"{taken[0]!r} is a node type or a part of its graphs, so an attribute needs another name")
    like = {name: np.empty(0) if family.startswith(("torch", "numpy")) else None for name, family in families.items()}
    return meta | {"irregular": True} if _hides_counts(like) else meta


def graph_types(graph: Foreign) -> list[Any]:
    """Return the node and edge types of a PyG graph's light form: its parts that are dicts of attributes."""
    keys = [*graph.meta.get("nodes", ()), *map(tuple, graph.meta.get("edges", ()))]
    return [key for key in keys if key in graph.parts]


def take_apart(value: Any) -> Any:
    state = getattr(value, "__dict__", {})
    if "_store" not in state and "_global_store" not in state:
        return None
    library, cls = _library(), type(value)
    if not isinstance(value, library.BaseData):
        return None
    batch = isinstance(value, library.Batch)
    # A Batch's class is made at run time, from Batch and the class of its graphs.
    if batch and issubclass(cls.__bases__[-1], library.BaseData):
        cls = cls.__bases__[-1]
    return graph_form(f"{cls.__module__}.{cls.__qualname__}", state, batch)


@cache
def _library() -> Any:
    data = require("torch_geometric.data", "pyg", "reading a PyG graph")

    def constants(graph: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(graph).items() if isinstance(value, type)}

    return SimpleNamespace(
        BaseData=data.data.BaseData,
        Batch=data.Batch,
        Data=data.Data,
        HeteroData=data.HeteroData,
        storage=data.storage,
        data_constants=constants(data.Data()),
        hetero_constants=constants(data.HeteroData()),
    )


def find_value(name: str) -> Any:
    """Return one of PyG's graph classes, or None."""
    if name not in _CLASSES:
        return None
    module, _, short = name.rpartition(".")
    return getattr(require(module, "pyg", "reading a PyG class"), short)


def _storage(cls: Any, graph: Any, parts: dict[Any, Any], key: Any = None) -> Any:
    storage = cls.__new__(cls)
    state = vars(storage)
    state["_mapping"], state["_parent"] = parts, weakref.ref(graph)
    if key is not None:
        state["_key"] = key
    if not RESERVED.isdisjoint(parts):
        state.update({name: parts.pop(part) for name, part in _BOOKKEEPING.items() if part in parts})
        state.update(parts.pop("__private__", {}))
    return storage


@cache
def _batch_class(base: Any) -> Any:
    batch = _library().Batch
    if issubclass(base, batch):
        return base
    # PyG makes this class only on the way to an instance, whose __init__ may be the user's and must not run.
    known, name = vars(require(batch.__module__, "pyg", "reading a PyG batch")), f"{base.__name__}Batch"
    if name in known and known[name].__bases__ == (batch, base):
        return known[name]
    metaclass = type("MetaResolver", tuple(dict.fromkeys((type(batch), type(base)))), {})
    made = metaclass(name, (batch, base), {"__module__": batch.__module__})
    known.setdefault(name, made)
    return made


def build(foreign: Foreign, find_class: FindClass) -> Any:
    if foreign.kind not in KINDS:
        return None
    library, meta, parts = _library(), foreign.meta, dict(foreign.parts)
    hetero = "nodes" in meta
    given = "class" in meta and (find_class(meta["class"]) or find_value(meta["class"]))
    cls = given or (library.HeteroData if hetero else library.Data)
    if not issubclass(cls, library.BaseData) or issubclass(cls, library.HeteroData) != hetero:
        raise ValueError(f"classes= gives it {cls.__name__}, and it is a {'HeteroData' if hetero else 'Data'}")
    if foreign.kind == "pyg.batch":
        cls = _batch_class(cls)
    graph = object.__new__(cls)
    state, storage = vars(graph), library.storage
    state.update(library.hetero_constants if hetero else library.data_constants)
    state.update(parts.pop("__dict__", ()))
    if hetero:
        for name, keys, kind in (
            ("_node_store_dict", meta["nodes"], storage.NodeStorage),
            ("_edge_store_dict", map(tuple, meta["edges"]), storage.EdgeStorage),
        ):
            state[name] = {key: _storage(kind, graph, dict(parts.pop(key)), key) for key in keys if key in parts}
        state["_global_store"] = _storage(storage.BaseStorage, graph, parts)
    else:
        state["_store"] = _storage(storage.GlobalStorage, graph, parts)
    if given:
        settle_axes(graph, meta["class"], meta.get("axes", ()))
    elif "class" in meta:
        guard = UnknownClass(json.dumps(meta))
        state.update(dict.fromkeys(GUARDED if foreign.kind == "pyg.batch" else GUARDED[:1], guard))
    return graph


def join_axis(name: str, in_node_store: bool = False, in_hetero: bool = False) -> int:
    """Return the axis along which PyG's own classes join an attribute."""
    return -1 if not in_node_store and ("index" in name or (name == "face" and not in_hetero)) else 0


def move(value: Any, to: Callable[[Any], Any], visit: Callable[[Any], Any]) -> Any:
    """PyG moves a graph in place, so a shallow copy is moved."""
    cls: Any = type(value)
    if not hasattr(cls, "stores"):
        return None
    return copy.copy(value).apply(visit) if cls.to is _library().BaseData.to else to(copy.copy(value))


def count(graphs: Stored, what: str) -> Array:
    counts = _count_by_shapes(graphs, what)
    return np.array([getattr(graph, f"num_{what}") or 0 for graph in graphs.built()]) if counts is None else counts


def _count_by_shapes(graphs: Stored, what: str) -> Array | None:
    meta, shapes = graphs.meta, graphs.shapes
    if "class" in meta or meta.get("irregular") or not shapes:  # a subclass may count in its own way
        return None
    hetero = "nodes" in meta
    stores: list[Path] = [()]
    if hetero:
        stores = [(key if what == "nodes" else f"({', '.join(key)})",) for key in meta[what]]
    total = np.zeros(len(next(iter(shapes.values()))), np.int64)
    for store in stores:
        names = [path[-1] for path in shapes if path[:-1] == store and path[-1] not in RESERVED]
        if f"num_{what}" in names:
            if shapes[*store, f"num_{what}"].shape[1]:
                return None
            total += graphs.values((*store, f"num_{what}")).astype(np.int64)
            continue
        candidates = [name for name in names if name in _COUNTED[what]] or [name for name in names if what[:-1] in name]
        if candidates and (shape := shapes[*store, candidates[0]]).shape[1]:
            total += shape[:, join_axis(candidates[0], hetero and what == "nodes", hetero)]
        elif candidates or what == "nodes":
            return None
    return total
