"""What `dgl.batch` returns, made from columns without building each graph."""

import json
from typing import Any

import numpy as np
import torch

from ... import libraries as adapters
from ...base.values import Array, Foreign
from ...columns.column import running_total
from ...stream.batch.members import Members, Numbers, Unusual
from ...stream.batch.stacking import tensor_maker
from ...tree.leaves import carrier
from ...tree.nodes import Nodes


class _Rows:
    """A tensor of each graph, joined along the first axis."""

    def __init__(self, nodes: Nodes, leaf: int, twins: dict[int, Numbers]) -> None:
        if nodes[leaf].kind != "leaf":
            raise Unusual
        leaf_type = nodes[leaf].meta
        self._leaves, self._dtype = twins[leaf], carrier(leaf_type)
        self._finish = tensor_maker(leaf_type, "+grad" in leaf_type.family)

    def join(self, members: Members) -> tuple[Array, Array]:
        """Return all rows, and how many each graph has."""
        column = members.column(self._leaves)
        shapes = column.all_shapes()
        if (shapes[:, 1:] != shapes[0, 1:]).any():
            raise Unusual
        return np.ndarray((shapes[:, 0].sum(), *shapes[0, 1:]), self._dtype, column.data), shapes[:, 0]

    def tensor(self, members: Members) -> torch.Tensor:
        return self._finish(self.join(members)[0])


class DglColumns:
    """Batches single graphs that are made like the one at `top`."""

    def __init__(self, nodes: Nodes, top: int, twins: dict[int, Numbers]) -> None:
        self._kind, self._meta = nodes[top].meta[0], json.loads(nodes[top].meta[1])
        parts = {name: nodes[number] for name, number in zip(nodes[top].keys, nodes[top].values)}
        if parts.keys() - {"ndata", "edata"} != {"__nodes__", "__edges__"} or self._meta.keys() != {"nodes", "edges"}:
            raise Unusual
        self._counts = _Rows(nodes, nodes[top].values[nodes[top].keys.index("__nodes__")], twins)
        self._edges = [[_Rows(nodes, end, twins) for end in nodes[pair].args] for pair in parts["__edges__"].values]
        self._features = {
            name: [
                {key: _Rows(nodes, leaf, twins) for key, leaf in zip(nodes[frame].keys, nodes[frame].values)}
                for frame in parts[name].values
            ]
            for name in ("ndata", "edata")
            if name in parts
        }
        if not all(isinstance(key, str) for frames in self._features.values() for frame in frames for key in frame):
            raise Unusual

    def batch(self, members: Members) -> Any:
        node_counts = self._counts.join(members)[0].reshape(members.count, -1).T
        firsts = [running_total(counts)[:-1] for counts in node_counts]
        edges, edge_counts = [], []
        for (source, _, target), ends in zip(self._meta["edges"], self._edges):
            pair = []
            for node_type, end in zip((source, target), ends):
                ids, counts = end.join(members)
                if node_counts[node_type].sum() > np.iinfo(ids.dtype).max:
                    raise Unusual
                pair.append(torch.from_numpy(np.add(ids, firsts[node_type].repeat(counts), dtype=ids.dtype)))
            edges.append(tuple(pair))
            edge_counts.append(counts)
        parts: dict[str, Any] = {"__nodes__": node_counts.sum(axis=1), "__edges__": edges}
        for name, frames in self._features.items():
            parts[name] = [{key: rows.tensor(members) for key, rows in frame.items()} for frame in frames]
        names = self._meta["nodes"]
        relations = [(names[source], name, names[target]) for source, name, target in self._meta["edges"]]
        parts["__batch__"] = {
            what: {key: torch.from_numpy(counts.astype(ids.dtype)) for key, counts in zip(keys, table)}
            for what, keys, table in (("nodes", names, node_counts), ("edges", relations, edge_counts))
        }
        return adapters.build(Foreign(self._kind, parts, self._meta), members.assembler.classes)
