"""Taking joined graphs apart: PyG's Batch and processed files, DGL's batches and saved lists."""

from typing import Any

import numpy as np

from ...base.values import Array, Foreign, TensorData
from ...errors import SourceError
from ...libraries.dgl import parts as dgl
from ...libraries.pyg.split import Narrow, batch_graphs, processed_graphs
from ...tree.objects import lighten
from .joined import Joined, array_of, misfit, strays

__all__ = ["Joined", "joined_graphs"]


def _dgl_batch(graph: Foreign) -> Joined:
    parts, meta = graph.parts, graph.meta
    names, sizes = meta["nodes"], parts["__batch__"]
    node_sizes = [array_of(sizes["nodes"][name]) for name in names]
    edge_sizes = [array_of(sizes["edges"][names[a], name, names[b]]) for a, name, b in meta["edges"]]
    node_bounds, edge_bounds = (
        np.cumsum(np.pad(np.array(s, np.int64), ((0, 0), (1, 0))), axis=1) for s in (node_sizes, edge_sizes)
    )
    totals = [*parts["__nodes__"].tolist(), *(len(pair[0].array) for pair in parts["__edges__"])]
    bounds = np.concatenate([node_bounds, edge_bounds])
    if bounds[:, -1].tolist() != totals or (np.diff(bounds) < 0).any():
        raise misfit("the batch", "has other numbers of nodes or edges than its graphs", optional=False)
    for pair, ends, (a, name, b) in zip(parts["__edges__"], edge_bounds, meta["edges"]):
        if any(strays(ids.array, ends, node_bounds[t, :-1], node_bounds[t, 1:]) for ids, t in zip(pair, (a, b))):
            raise misfit(name, "is an edge type that gives a graph edges between nodes of others", optional=False)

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
                f"its label {name!r} does not have a row for each of its {len(graphs):,} graphs. "
                "Leave out split= (--split)."
            )

    def get(i: int) -> tuple[Any, dict[Any, TensorData]]:
        return graphs[i], {name: TensorData(t.array[i, ...], t.dtype, t.requires_grad) for name, t in tensors.items()}

    return Joined(len(graphs), get)


def joined_graphs(value: Any, narrow: Narrow = None) -> Joined | None:
    """Return the graphs of a light or live value that holds several, or None for any other value.

    `narrow` is applied to PyG's graphs while they are still joined.
    """
    light = lighten(value)
    try:
        if type(light) is Foreign and light.kind == "pyg.batch":
            return batch_graphs(light, value, narrow)
        if type(light) is Foreign and light.kind == "dgl.graph":
            return _dgl_batch(light) if "__batch__" in light.parts else None
        if type(light) in (tuple, list) and 2 <= len(light) <= 4:
            return processed_graphs(light, narrow) or (_dgl_saved(*light) if len(light) == 2 else None)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise misfit("an attribute") from error
    return None
