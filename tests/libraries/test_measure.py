import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from shardstore.base.library import library_of
from shardstore.tree.flatten import flatten
from shardstore.tree.leaves import carrier
from shardstore.tree.nodes import find_paths
from tests.sources.specimens import dgl_graph, dgl_hetero, pyg_graph, pyg_hetero


class Doubled(Data):
    @property
    def num_nodes(self):
        return 2 * len(self.x)


def measured(graphs, what, built=None):
    flats = [flatten(graph) for graph in graphs]
    nodes, paths = flats[0].nodes, find_paths(flats[0].nodes)
    leaf_paths = [paths[number] for number, node in enumerate(nodes) if node.kind == "leaf"]
    leaves = dict(zip(leaf_paths, zip(*(flat.leaves for flat in flats))))
    shapes = {path: np.array([leaf.shape for leaf in column], np.int64) for path, column in leaves.items()}

    def value(path):
        return np.concatenate([np.frombuffer(leaf.raw(), carrier(leaf.type)) for leaf in leaves[path]])

    kind, meta = nodes[0].meta
    return library_of(kind).count(
        SimpleNamespace(meta=json.loads(meta), shapes=shapes, values=value, built=built), what
    )


@pytest.mark.parametrize("what", ["nodes", "edges"])
@pytest.mark.parametrize(
    "make",
    [
        pyg_graph,
        pyg_hetero,
        dgl_graph,
        dgl_hetero,
        lambda n: pyg_graph(n, num_nodes=n + 5),
        lambda n: Data(node_index=torch.ones(1, n), my_edges=np.ones((n + 1, 2))),
        lambda n: Data(edge_attr=torch.ones(n, 1), pos=torch.ones(2 * n, 3), edge_index=torch.ones(2, 9)),
        lambda n: Data(x=torch.ones(n)),
        lambda n: Batch.from_data_list([pyg_graph(n), pyg_graph(2)]),
    ],
)
def test_counts_are_the_librarys(make, what):
    graphs = [make(size) for size in (2, 5, 3)]
    counts = [getattr(graph, f"num_{what}") for graph in graphs]
    assert measured(graphs, what).tolist() == [count() if callable(count) else count for count in counts]


@pytest.mark.parametrize(
    "graph",
    [
        Doubled(x=torch.ones(2)),
        Data(edge_index=torch.ones(2, 3)),
        Data(x=[1, 2], pos=torch.ones(5)),
        Data(node_name="a"),
    ],
)
def test_graphs_are_built_and_asked_where_shapes_cannot_tell(graph):
    assert measured([graph], "nodes", lambda: [Data(num_nodes=77)]).tolist() == [77]
