"""Choosing a DGL graph's features, and taking batches and saved lists of graphs apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.values import Fields, Foreign, Items, Path, TensorData, is_bookkeeping
from ...errors import SourceError
from ...tree.fields import below, keep, may_name, names_of, select
from ...tree.objects import lighten
from ..graphs import array_of, misfit, separating, strays, with_fields
from .parts import GRAPH, Topology, graph_form

_FEATURES = ("ndata", "edata")  # each is a list, with a dict for each node or edge type


def field_keys(graph: Foreign) -> list[Any]:
    stores = [features for part in _FEATURES for features in graph.parts.get(part, ())]
    return [name for parts in (graph.parts, *stores) for name in parts if not is_bookkeeping(name)]


def keep_fields(graph: Foreign, fields: Fields) -> Foreign:
    """A field names all of ndata or edata, or a feature in both."""
    narrowed = [part for part in _FEATURES if part in graph.parts and part not in fields]
    kept = {
        part: [keep(one, [*fields, *below(f"{part}.{at}", fields)]) for at, one in enumerate(graph.parts[part])]
        for part in narrowed
    }
    return replace(graph, parts=graph.parts | kept)


def also_read(paths: Sequence[Path], fields: Fields) -> list[Path]:
    return [path for path in paths if len(path) > 2 and path[0] in _FEATURES and may_name(path[2], fields)]


@separating()
def items(light: Any, live: Any, fields: Fields | None) -> Items | None:
    if _is_graph(light) and "__batch__" in light.parts:
        return with_fields(_unbatch(light), fields)
    return (
        with_fields(_saved(*light), fields, _select_in_pair)
        if type(light) in (tuple, list) and len(light) == 2
        else None
    )


def _is_graph(light: Any) -> bool:
    return type(light) is Foreign and light.kind == "dgl.graph"


def _select_in_pair(sample: Any, fields: Fields, what: str) -> Any:
    """The samples of a saved list with labels are (graph, labels), and a field may be in either or in both."""
    if type(sample) is not tuple:
        return select(sample, fields, what)
    graph, labels = sample
    only_labels = set(names_of(labels)) - set(names_of(lighten(graph)))
    return select(graph, [field for field in fields if field not in only_labels], what), keep(labels, fields)


def _unbatch(graph: Foreign) -> Items:
    parts, meta = graph.parts, graph.meta
    names, sizes = meta["nodes"], parts["__batch__"]
    joins, edge_names = [(a, b) for a, _, b in meta["edges"]], [name for _, name, _ in meta["edges"]]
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

    def get(i: int) -> Foreign:
        ndata, edata = (
            [
                {name: one.with_array(one.array[ends[i] : ends[i + 1]]) for name, one in features.items()}
                for features, ends in zip(parts[part], all_ends)
            ]
            for part, all_ends in zip(_FEATURES, (node_bounds, edge_bounds))
        )
        edges: list[Any] = [
            tuple(ids.array[ends[i] : ends[i + 1]] - int(node_bounds[t, i]) for ids, t in zip(pair, types))
            for pair, ends, types in zip(parts["__edges__"], edge_bounds, joins)
        ]
        topology = Topology((node_bounds[:, i + 1] - node_bounds[:, i]).tolist(), joins, edges)
        return graph_form(topology, (names, edge_names), ndata, edata, meta.get("class", GRAPH), parts.get("__dict__"))

    return Items(bounds.shape[1] - 1, get)


def _saved(graphs: Any, labels: Any) -> Items | None:
    """The result of dgl.load_graphs. Each graph gets its row of every label."""
    if not (type(graphs) is list and type(labels) is dict and graphs and all(map(_is_graph, map(lighten, graphs)))):
        return None
    if not labels:
        return Items(len(graphs), graphs.__getitem__)
    tensors = {name: lighten(label) for name, label in labels.items()}
    for name, tensor in tensors.items():
        if type(tensor) is not TensorData or tensor.array.shape[:1] != (len(graphs),):
            raise SourceError(
                f"its label {name!r} does not have a row for each of its {len(graphs):,} graphs",
                advice="Leave out split= (--split).",
            )
    return Items(
        len(graphs), lambda i: (graphs[i], {name: t.with_array(t.array[i, ...]) for name, t in tensors.items()})
    )
