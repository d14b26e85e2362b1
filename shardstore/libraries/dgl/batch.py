"""What `dgl.batch` returns, made from columns without building each graph."""

import json
from typing import Any

import numpy as np
import torch

from ...base.values import Array, Foreign
from ...columns.gather import running_total
from ...columns.members import Members
from ...stream.batch.objects import ObjectBatcher
from ...stream.batch.stacking import split_shapes, tensor_maker
from ...tree.leaves import carrier
from ...tree.rebuild import build_foreign
from .parts import import_dgl


class Batcher(ObjectBatcher):
    """Batches DGL graphs."""

    def from_objects(self, graphs: list[Any]) -> Any:
        return self.call("DGL refuses these graphs", import_dgl().batch, graphs)

    def prepare(self, members: Members) -> bool:
        nodes, graph = self.nodes, self.nodes[self.numbers[0]]
        self._meta, parts = json.loads(graph.meta[1]), dict(zip(graph.keys, graph.values))
        if parts.keys() - {"ndata", "edata"} != {"__nodes__", "__edges__"} or self._meta.keys() != {"nodes", "edges"}:
            return False
        self._counts, self._edges = parts["__nodes__"], [nodes[pair].args for pair in nodes[parts["__edges__"]].values]
        self._features = {
            part: [dict(zip(nodes[frame].keys, nodes[frame].values)) for frame in nodes[parts[part]].values]
            for part in ("ndata", "edata")
            if part in parts
        }
        features = [item for frames in self._features.values() for frame in frames for item in frame.items()]
        self._leaves = [self._counts, *(end for pair in self._edges for end in pair), *(leaf for _, leaf in features)]
        if not all(type(name) is str for name, _ in features) or any(nodes[n].kind != "leaf" for n in self._leaves):
            return False
        self._finish = {n: tensor_maker(nodes[n].meta, "+grad" in nodes[n].meta.family) for _, n in features}
        return True

    def from_columns(self, members: Members) -> Any:
        rows: dict[int, Array] = {}  # each leaf's values, joined along the first axis
        lengths: dict[int, Array] = {}
        for leaf in self._leaves:
            column = members.column(self.twins[leaf])
            if (split := split_shapes(column)) is None:
                return None
            lengths[leaf] = split[0]
            rows[leaf] = np.ndarray((split[0].sum(), *split[1]), carrier(self.nodes[leaf].meta), column.data)
        node_counts = rows[self._counts].reshape(members.count, -1).T
        firsts, dtype = [running_total(counts) for counts in node_counts], rows[self._edges[0][0]].dtype
        if max(bounds[-1] for bounds in firsts) > np.iinfo(dtype).max:
            return None

        def shifted(end: int, node_type: int) -> torch.Tensor:
            return torch.from_numpy(np.add(rows[end], firsts[node_type][:-1].repeat(lengths[end]), dtype=dtype))

        names, types = self._meta["nodes"], self._meta["edges"]
        parts: dict[str, Any] = {
            "__nodes__": node_counts.sum(axis=1),
            "__edges__": [tuple(map(shifted, pair, (a, b))) for pair, (a, _, b) in zip(self._edges, types)],
        }
        for part, frames in self._features.items():
            parts[part] = [{name: self._finish[n](rows[n]) for name, n in frame.items()} for frame in frames]
        relations = [(names[a], name, names[b]) for a, name, b in types]
        edge_counts = [lengths[pair[0]] for pair in self._edges]
        parts["__batch__"] = {
            what: {key: torch.from_numpy(counts.astype(dtype)) for key, counts in zip(keys, table)}
            for what, keys, table in (("nodes", names, node_counts), ("edges", relations, edge_counts))
        }
        return build_foreign(Foreign("dgl.graph", parts, self._meta), members.assembler.classes)
