"""Graphs to one batched graph: PyG's straight from the columns where its stock rules apply, else by the library."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..adapters.torch import to_tensor
from ..extras import require
from ..tree.column import Column, copy_runs, running_total
from ..tree.leaves import LeafType, as_array, carrier, decode
from ..tree.nodes import Nodes, graph_library, key_label, leaves_under
from ..values import Array
from .members import Members

_MAX_ROWS = 16  # of an index that is joined along its last axis


class _Unusual(Exception):
    """These graphs need the library's own batching, which also words any error."""


class GraphBatcher:
    """Batches the graphs at one place of a structure."""

    def __init__(self, structures: Sequence[Nodes], numbers: tuple[int, ...]) -> None:
        self._numbers, self._nodes = numbers, structures[0]
        self._library = graph_library(self._nodes[numbers[0]])
        self._columnar = len(numbers) == 1 and self._nodes[numbers[0]].meta[0] in ("pyg.data", "pyg.hetero")
        self._rules: _Rules | None = None

    def __call__(self, members: Members) -> Any:
        if self._columnar:
            try:
                if self._rules is None:
                    self._columnar = False
                    first = members.assembler.values(members.samples, 0, copy=True)[self._numbers[0]]
                    self._rules, self._columnar = _Rules(first, self._nodes, self._numbers[0]), True
                return self._rules.batch(members)
            except _Unusual:
                pass
        graphs = members.values(self._numbers)
        if self._library == "dgl":
            from ..adapters.dgl import import_dgl

            return import_dgl().batch(graphs)
        return require("torch_geometric.data", "pyg", "A batch of PyG graphs").Batch.from_data_list(graphs)


class _Attribute:
    """One attribute of one store: its leaf, the axis along which it joins, and whose node counts shift it."""

    def __init__(self, graph: Any, store: Any, name: str, leaf: int, leaf_type: LeafType, hetero: bool) -> None:
        self.name, self.leaf, self.type = name, leaf, leaf_type
        self.tensor = leaf_type.family.startswith("torch")
        self.number = leaf_type.family == "python"
        self.axis = graph.__cat_dim__(name, store[name], store)
        self.shifts: tuple[Any, ...] = ()
        if hetero and isinstance(store._key, tuple) and "index" in name:
            self.shifts = (store._key[0], store._key[-1])
        elif not hetero and ("index" in name or name == "face"):
            self.shifts = (None,)
        if not (self.tensor or self.number):
            self.shifts = ()
        if (
            leaf_type.family == "scalar"
            or (self.number and leaf_type.dtype == "<c16")
            or (self.tensor and "batch" in name)
            or self.axis not in (0, -1)
            or (self.shifts and carrier(leaf_type).name not in ("int64", "int64" if hetero else "int32"))
            or (self.shifts and hetero and leaf_type.ndim != 2)
        ):
            raise _Unusual

    def join(self, column: Column, counts: dict[Any, Array]) -> tuple[Any, Array, Any]:
        """Return the batch's value, its bounds, and what was added to each graph's part."""
        count, shapes = column.count, column.all_shapes()
        if not (self.tensor or self.number):
            values = [decode(self.type, as_array(self.type, *column.value(row))) for row in range(count)]
            return values, np.arange(count + 1), None
        flat = column.data.view(carrier(self.type))
        if not self.type.ndim:
            shapes = np.ones((count, 1), np.int64)
        last = self.axis == -1 and shapes.shape[1] > 1
        lengths, others = (shapes[:, -1], shapes[:, :-1]) if last else (shapes[:, 0], shapes[:, 1:])
        if (others != others[0]).any() or not counts.keys() >= set(self.shifts):
            raise _Unusual
        bounds = running_total(lengths)
        if last:
            rows = int(others[0].prod())
            if rows > _MAX_ROWS or (len(self.shifts) == 2 and rows != 2):
                raise _Unusual
            array = np.empty((rows, bounds[-1]), flat.dtype)
            for row in range(rows):
                copy_runs(flat, bounds[:-1] * rows + lengths * row, lengths, array[row])
            array = array.reshape(*others[0], bounds[-1])
        else:
            array = flat.reshape(bounds[-1], *others[0])
        added = np.zeros(count, np.int64)
        if self.shifts:
            added = np.stack([running_total(counts[key])[:-1] for key in self.shifts])
            # Not in place on the column: if a later attribute is unusual, the library starts from it.
            shift = np.repeat(added if len(added) == 2 else added[0], lengths, -1)
            array = np.add(array, shift, out=array if last else None, dtype=array.dtype)
            added = added[0] if len(added) == 1 else np.ascontiguousarray(added.T[:, :, None])
        if self.tensor:
            return to_tensor(array, self.type.dtype, "+grad" in self.type.family), bounds, torch.from_numpy(added)
        value = torch.from_numpy(array)
        return (
            value.to(torch.get_default_dtype()) if value.is_floating_point() else value,
            bounds,
            torch.from_numpy(added),
        )


class _Rules:
    """What `Batch.from_data_list` would do to graphs like this one."""

    def __init__(self, graph: Any, nodes: Nodes, number: int) -> None:
        pyg = require("torch_geometric.data", "pyg", "A batch of PyG graphs")
        cls, self.hetero = type(graph), isinstance(graph, pyg.HeteroData)
        stock = pyg.HeteroData if self.hetero else pyg.Data
        hooks = ("__inc__", "__cat_dim__", "__setattr__", "stores_as")
        if any(getattr(cls, name) is not getattr(stock, name) for name in hooks):
            raise _Unusual
        # A property of a subclass may stand for any attribute, the number of nodes included.
        added = [base for base in cls.__mro__ if base not in stock.__mro__]
        if any(isinstance(member, property) for base in added for member in vars(base).values()):
            raise _Unusual
        batch_class = type(pyg.Batch(_base_cls=cls))
        # PyG's own way inspects the class anew for each batch.
        self.new = (lambda: type.__call__(batch_class)) if cls is stock else (lambda: pyg.Batch(_base_cls=cls))
        leaves = leaves_under(nodes, number)
        self.stores: dict[Any, list[_Attribute]] = {}
        self.counters: dict[Any, _Attribute] = {}
        for store in graph.stores:
            above = () if store._key is None else (key_label(store._key),)
            if any((*above, name) not in leaves for name in store):
                raise _Unusual
            found = {name: leaves[(*above, name)] for name in store}
            attributes = [_Attribute(graph, store, name, n, nodes[n].meta, self.hetero) for name, n in found.items()]
            self.stores[store._key] = attributes
            if isinstance(store, pyg.storage.NodeStorage) and store.can_infer_num_nodes:
                self.counters[store._key] = _node_counter(attributes, pyg.storage.N_KEYS)

    def batch(self, members: Members) -> Any:
        columns = {a: members.parts([a.leaf])[0] for attributes in self.stores.values() for a in attributes}
        counts = {
            key: columns[a].data.view(np.int64) if a.number else columns[a].all_shapes()[:, a.axis]
            for key, a in self.counters.items()
        }
        batch = self.new()
        slices: dict[Any, Any] = {}
        increments: dict[Any, Any] = {}
        for key, attributes in self.stores.items():
            if key is None:
                store = batch._global_store if self.hetero else batch._store
            else:
                store = batch.get_edge_store(*key) if isinstance(key, tuple) else batch.get_node_store(key)
            for attribute in attributes:
                if attribute.name == "num_nodes":
                    if not attribute.number or key not in counts:
                        raise _Unusual
                    store._num_nodes = counts[key].tolist()
                    store.num_nodes = sum(store._num_nodes)
                elif attribute.name != "ptr":
                    store[attribute.name], bounds, added = attribute.join(columns[attribute], counts)
                    (slices if key is None else slices.setdefault(key, {}))[attribute.name] = torch.from_numpy(bounds)
                    (increments if key is None else increments.setdefault(key, {}))[attribute.name] = added
            if key in counts:
                store["batch"] = torch.from_numpy(np.repeat(np.arange(members.count), counts[key]))
                store["ptr"] = torch.from_numpy(running_total(counts[key]))
        batch._num_graphs, batch._slice_dict, batch._inc_dict = members.count, slices, increments
        return batch


def _node_counter(attributes: list[_Attribute], node_keys: set[str]) -> _Attribute:
    """Return the attribute from which PyG takes a store's number of nodes."""
    arrays = [a for a in attributes if a.tensor or a.type.family == "numpy"]
    explicit = [a for a in attributes if a.name == "num_nodes"]
    found = explicit or [a for a in arrays if a.name in node_keys] or [a for a in arrays if "node" in a.name]
    if not found or not (found[0].type == ("python", "<i8", 0) if explicit else found[0].type.ndim):
        raise _Unusual
    return found[0]
