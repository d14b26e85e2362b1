"""Taking joined graphs apart: PyG's Batch and processed files, DGL's batches and saved lists."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..adapters import dgl
from ..adapters.pyg import DATA, HETERO_DATA, graph_form, join_axis
from ..adapters.torch import unwrapped
from ..errors import SourceError
from ..tree.objects import MAPPINGS, is_code, lighten, name_of
from ..values import Array, Foreign, TensorData

_MADE_BY_BATCHING = re.compile(r"(.*_)?(batch|ptr)|num_nodes|__.*__")


class Joined(NamedTuple):
    """A number of samples, and how to get each."""

    size: int
    get: Callable[[int], Any]


def _misfit(name: Any) -> SourceError:
    return SourceError(
        f"its graphs cannot be told apart: {name!r} is not cut where their slices say, or is sparse. "
        "Leave out split=, or separate them with transform=."
    )


def _array(value: Any) -> Array | None:
    array = unwrapped(lighten(value))
    return array if type(array) is np.ndarray else None


def _cutter(name: Any, value: Any, slices: Any, offsets: Any, axis_of: Callable[[Any], int]) -> Joined:
    """Prepare to cut one attribute, as PyG's `separate` does."""
    light, bounds = lighten(value), _array(slices)
    if type(light) in MAPPINGS and type(slices) in MAPPINGS:
        inner = {key: _cutter(key, part, slices[key], offsets and offsets[key], axis_of) for key, part in light.items()}
        return _together(name, list(inner.values()), lambda i: {key: part.get(i) for key, part in inner.items()})
    if type(light) in (list, tuple) and type(slices) is list:  # each graph had a list of tensors
        each = [
            _cutter(name, part, cuts, shifts, axis_of)
            for part, cuts, shifts in zip(light, slices, offsets or [None] * len(light), strict=True)
        ]
        return _together(name, each, lambda i: [part.get(i) for part in each])
    if bounds is None or bounds.ndim != 1 or not len(bounds) or bounds.dtype.kind not in "iu":
        raise _misfit(name)
    edges = bounds.tolist()
    if type(light) in (list, tuple) and len(light) == len(edges) - 1:
        return Joined(len(light), light.__getitem__)
    if type(light) is not TensorData or edges[0] or (bounds[1:] < bounds[:-1]).any():
        raise _misfit(name)
    array, axis, shifts = light.array, axis_of(name), None if offsets is None else _array(offsets)
    # A subclass may have joined along another axis, which the total length then gives away.
    fitting = [other for other, length in enumerate(array.shape) if length == edges[-1]]
    if not fitting or (axis % array.ndim not in fitting and len(fitting) > 1):
        raise _misfit(name)
    before = (slice(None),) * (axis % array.ndim if axis % array.ndim in fitting else fitting[0])
    if shifts is not None and not shifts.any():
        shifts = None
    if shifts is not None and (len(shifts) != len(edges) - 1 or array.dtype.name != light.dtype):
        raise _misfit(name)

    def get(i: int) -> TensorData:
        piece = array[*before, edges[i] : edges[i + 1]]
        if shifts is not None:
            piece = (piece - shifts[i]).astype(array.dtype, copy=False)
        return TensorData(piece, light.dtype, light.requires_grad)

    return Joined(len(edges) - 1, get)


def _together(name: Any, parts: Sequence[Joined], get: Callable[[int], Any]) -> Joined:
    sizes = {part.size for part in parts} - {-1}
    if len(sizes) > 1:
        raise _misfit(name)
    return Joined(sizes.pop() if sizes else -1, get)  # -1: nothing in it tells


def _store_cutter(parts: dict[Any, Any], slices: Any, offsets: Any, in_node_store: bool, in_hetero: bool) -> Joined:
    def axis(name: Any) -> int:
        return join_axis(str(name), in_node_store, in_hetero)

    for name in parts.keys() - slices.keys():
        if not _MADE_BY_BATCHING.fullmatch(str(name)):
            raise SourceError(
                f"its attribute {name!r} was set after its graphs were joined, so none of them would keep it. "
                "Leave out split=, or remove the attribute or separate the graphs with transform=."
            )
    cutters = {
        name: _cutter(name, value, slices[name], offsets.get(name), axis)
        for name, value in parts.items()
        if name in slices
    }
    if "__nodes__" in parts:
        cutters["num_nodes"] = Joined(len(parts["__nodes__"]), parts["__nodes__"].__getitem__)
    return _together(
        list(cutters), list(cutters.values()), lambda i: {"_mapping": {k: c.get(i) for k, c in cutters.items()}}
    )


def _separate(graph: Foreign, slices: Any, offsets: Any) -> Joined:
    parts, meta = graph.parts, graph.meta
    if "nodes" not in meta:
        store = _store_cutter(parts, slices, offsets, False, False)
        return Joined(store.size, lambda i: graph_form(meta.get("class", DATA), {"_store": store.get(i)}, False, dict))
    nodes, edges = (
        {
            key: _store_cutter(parts[key], slices.get(key, {}), offsets.get(key, {}), own, True)
            for key in keys
            if key in parts
        }
        for keys, own in ((meta["nodes"], True), (map(tuple, meta["edges"]), False))
    )
    shared = _store_cutter(
        {k: v for k, v in parts.items() if k not in nodes and k not in edges}, slices, offsets, True, True
    )

    def get(i: int) -> Foreign:
        state = {
            "_global_store": shared.get(i),
            "_node_store_dict": {key: store.get(i) for key, store in nodes.items()},
            "_edge_store_dict": {key: store.get(i) for key, store in edges.items()},
        }
        return graph_form(meta.get("class", HETERO_DATA), state, False, dict)

    return _together("a node or edge type", [shared, *nodes.values(), *edges.values()], get)


def _pyg_batch(batch: Foreign) -> Joined:
    if "__slices__" not in batch.parts:
        raise SourceError("this Batch does not record where its graphs end, so it cannot be split. Leave out split=.")
    joined = _separate(batch, batch.parts["__slices__"], batch.parts.get("__offsets__", {}))
    return joined if joined.size >= 0 else Joined(batch.parts.get("__graphs__", 0), joined.get)


def _from_dict(attributes: dict[Any, Any], name: str) -> Foreign:
    """Undo a graph's to_dict."""

    def storage(own: dict[Any, Any]) -> dict[str, Any]:
        private = {key: value for key, value in own.items() if key == "_num_nodes"}
        return {"_mapping": {key: value for key, value in own.items() if key not in private}, **private}

    if "_global_store" not in attributes:
        return graph_form(name, {"_store": storage(attributes)}, False, dict)
    stores = {key: storage(own) for key, own in attributes.items()}
    state = {
        "_global_store": stores.pop("_global_store"),
        "_node_store_dict": {key: own for key, own in stores.items() if type(key) is str},
        "_edge_store_dict": {key: own for key, own in stores.items() if type(key) is not str},
    }
    return graph_form(name, state, False, dict)


def _pyg_processed(saved: Sequence[Any]) -> Joined | None:
    """(data, slices), to which later versions add a dict of sizes, the graphs' class, or both."""
    graph, slices = lighten(saved[0]), saved[1]
    if (slices is not None and type(slices) not in MAPPINGS) or not all(
        type(x) is dict or is_code(x) for x in saved[2:]
    ):
        return None
    if type(graph) is dict and len(saved) > 2 and is_code(saved[-1]):
        graph = _from_dict(graph, name_of(saved[-1]))
    if type(graph) is not Foreign or graph.kind not in ("pyg.data", "pyg.hetero"):
        return None
    if slices is None:  # a dataset of one graph
        return Joined(1, lambda _: graph)
    if not (slices or "__nodes__" in graph.parts) or not all(key in graph.parts for key in slices):
        return None  # a graph and some other dict
    return _separate(graph, slices, {})


def _dgl_batch(graph: Foreign) -> Joined:
    parts, meta = graph.parts, graph.meta
    names, sizes = meta["nodes"], parts["__batch__"]
    node_sizes = [_array(sizes["nodes"][name]) for name in names]
    edge_sizes = [_array(sizes["edges"][names[a], name, names[b]]) for a, name, b in meta["edges"]]
    node_bounds, edge_bounds = (
        np.cumsum(np.pad(np.array(s, np.int64), ((0, 0), (1, 0))), axis=1) for s in (node_sizes, edge_sizes)
    )
    totals = [*parts["__nodes__"].tolist(), *(len(pair[0].array) for pair in parts["__edges__"])]
    bounds = np.concatenate([node_bounds, edge_bounds])
    if bounds[:, -1].tolist() != totals or (np.diff(bounds) < 0).any():
        raise _misfit("the batch")

    def rows(tensor: TensorData, ends: Array, i: int, shift: int = 0) -> TensorData:
        piece = tensor.array[ends[i] : ends[i + 1]]
        return TensorData(piece - shift if shift else piece, tensor.dtype, tensor.requires_grad)

    def get(i: int) -> Foreign:
        ndata, edata = (
            [
                {name: rows(one, ends, i) for name, one in features.items()}
                for features, ends in zip(parts[part], all_ends)
            ]
            for part, all_ends in (("ndata", node_bounds), ("edata", edge_bounds))
        )
        edges = [
            tuple(rows(ids, ends, i, int(node_bounds[node_type, i])).array for ids, node_type in zip(pair, (a, b)))
            for pair, ends, (a, _, b) in zip(parts["__edges__"], edge_bounds, meta["edges"])
        ]
        nodes = (node_bounds[:, i + 1] - node_bounds[:, i]).tolist()
        topology = dgl.Topology(nodes, [(a, b) for a, _, b in meta["edges"]], edges)  # type: ignore[arg-type]
        edge_names = [name for _, name, _ in meta["edges"]]
        return dgl.graph_form(
            topology, (names, edge_names), ndata, edata, meta.get("class", dgl.GRAPH), parts.get("__dict__")
        )

    return Joined(bounds.shape[1] - 1, get)


def _dgl_saved(graphs: Any, labels: Any) -> Joined | None:
    """The result of dgl.load_graphs. Each graph gets its row of every label."""
    if type(graphs) is not list or type(labels) is not dict or not graphs:
        return None
    if not all(type(graph) is Foreign and graph.kind == "dgl.graph" for graph in map(lighten, graphs)):
        return None
    if not labels:
        return Joined(len(graphs), graphs.__getitem__)
    tensors = {name: lighten(label) for name, label in labels.items()}
    for name, tensor in tensors.items():
        if type(tensor) is not TensorData or tensor.array.shape[:1] != (len(graphs),):
            raise SourceError(
                f"its label {name!r} does not have a row for each of its {len(graphs):,} graphs. Leave out split=."
            )

    def get(i: int) -> tuple[Any, dict[Any, TensorData]]:
        return graphs[i], {name: TensorData(t.array[i, ...], t.dtype, t.requires_grad) for name, t in tensors.items()}

    return Joined(len(graphs), get)


def joined_graphs(value: Any) -> Joined | None:
    """Return the graphs of a light or live value that holds several, or None for any other value."""
    light = lighten(value)
    try:
        if type(light) is Foreign and light.kind == "pyg.batch":
            if light is not value and "class" in light.meta and "__slices__" in light.parts:
                return Joined(value.num_graphs, value.get_example)  # its class knows how it was joined
            return _pyg_batch(light)
        if type(light) is Foreign and light.kind == "dgl.graph":
            return _dgl_batch(light) if "__batch__" in light.parts else None
        if type(light) in (tuple, list) and 2 <= len(light) <= 4:
            return _pyg_processed(light) or (_dgl_saved(*light) if len(light) == 2 else None)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise _misfit("an attribute") from error
    return None
