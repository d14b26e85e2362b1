"""What `dgl.batch` returns, made from columns without building each graph."""

import json
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ...base.values import Array, Foreign
from ...columns.dtypes import dtype_name
from ...stream.batch.cut import Cut
from ...stream.batch.objects import ObjectBatcher
from ...stream.batch.stacking import joined
from ...tree.leaves import carrier
from ...tree.rebuild import build_foreign
from .parts import import_dgl


class Batcher(ObjectBatcher):
    """Batches DGL graphs."""

    def from_objects(self, graphs: list[Any]) -> Any:
        return self.call("DGL refuses these graphs", import_dgl().batch, graphs)

    def prepare(self, example: Callable[[], Any]) -> bool:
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
        self._leaves = [*(end for pair in self._edges for end in pair), *(leaf for _, leaf in features)]
        are_leaves = all(nodes[number].kind == "leaf" for number in (self._counts, *self._leaves))
        return are_leaves and all(type(name) is str for name, _ in features)

    def from_columns(self, cut: Cut) -> Iterator[Any] | None:
        node_counts = self.field(cut, self._counts).items().reshape(len(cut.step_of), -1).T.copy()
        totals = list(map(cut.totals, node_counts))
        if max(max(own.sums) for own in totals) > np.iinfo(carrier(self.nodes[self._edges[0][0]].meta)).max:
            return None
        ends = zip(self._edges, self._meta["edges"])
        shifts = {end: totals[kind].before for pair, (a, _, b) in ends for end, kind in zip(pair, (a, b))}
        tensors, lengths = [], {}
        for leaf in self._leaves:
            if (found := joined(cut, self.field(cut, leaf), False, shifts.get(leaf))) is None:
                return None
            gather, shapes, lengths[leaf] = found
            leaf_type = self.nodes[leaf].meta
            tensors.append(cut.tensors(gather, dtype_name(leaf_type), shapes, "+grad" in leaf_type.family, True))
        edge_counts = np.array([lengths[pair[0]] for pair in self._edges])
        steps = [(node_counts[:, a:b], edge_counts[:, a:b]) for a, b in pairwise(cut.bounds.tolist())]
        cut.leaves_tensors = True  # DGL makes a graph on the CPU, and moves it itself
        return map(self._build, steps, *tensors)

    def _build(self, counts: tuple[Array, Array], *tensors: torch.Tensor) -> Any:
        leaves, names = dict(zip(self._leaves, tensors)), self._meta["nodes"]
        parts: dict[str, Any] = {
            "__nodes__": counts[0].sum(axis=1),
            "__edges__": [tuple(leaves[end] for end in pair) for pair in self._edges],
        }
        for part, frames in self._features.items():
            parts[part] = [{name: leaves[leaf] for name, leaf in frame.items()} for frame in frames]
        relations = [(names[a], name, names[b]) for a, name, b in self._meta["edges"]]
        parts["__batch__"] = {
            what: {key: torch.from_numpy(row.copy()).to(tensors[0].dtype) for key, row in zip(keys, table)}
            for what, keys, table in zip(("nodes", "edges"), (names, relations), counts)
        }
        return build_foreign(Foreign("dgl.graph", parts, self._meta), self.classes)
