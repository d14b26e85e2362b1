"""What `Batch.from_data_list` returns, made from columns without building each graph."""

import copy
import math
from functools import partial
from typing import Any

import numpy as np
import torch

from ...base import engines
from ...base.extras import require
from ...base.values import Array, FindClass
from ...columns.column import Column
from ...columns.gather import running_total
from ...columns.members import Members, Numbers
from ...stream.batch.objects import ObjectBatcher
from ...stream.batch.stacking import split_shapes, tensor_maker
from ...tree.leaves import LeafType, as_array, carrier, decode
from ...tree.nodes import key_label, leaves_under
from .gaps import fill_gaps
from .parts import find_value
from .subclass import ask_for_class

_MAX_ROWS = 16  # of an index that is joined along its last axis: each row costs a pass over all of them


class _Attribute:
    """One attribute of one store: its leaf, the axis along which it joins, and whose node counts shift it."""

    def __init__(self, graph: Any, store: Any, name: str, leaves: Numbers, leaf_type: LeafType, hetero: bool) -> None:
        self.name, self.leaves, self.type = name, leaves, leaf_type
        self.tensor = leaf_type.family.startswith("torch")
        self.number = leaf_type.family == "python"
        self.axis = graph.__cat_dim__(name, store[name], store)
        self.shifts: tuple[Any, ...] = ()
        if self.axis == -1 and (self.tensor or self.number):  # the stock rules shift just what they join so
            self.shifts = (store._key[0], store._key[-1]) if hetero else (None,)
        self._dtype = carrier(leaf_type)
        self.stock = not (  # whether `join` gives what PyG would
            (leaf_type.family == "scalar" and self._dtype.name == "float64")  # PyG takes it for a Python float
            or (self.number and self._dtype.kind == "c")
            or (self.tensor and "batch" in name)
            or (self.shifts and self._dtype.name not in ("int64", "int64" if hetero else "int32"))
            or (self.shifts and hetero and leaf_type.ndim != 2)
        )
        if self.number and self._dtype.kind == "f":
            self._finish = lambda array: torch.from_numpy(array).to(torch.get_default_dtype())
        elif self.tensor or self.number:
            self._finish = tensor_maker(leaf_type, "+grad" in leaf_type.family)

    def join(self, column: Column, firsts: dict[Any, Array]) -> tuple[Any, Array, Any] | None:
        """Return the batch's value, its bounds, and what was added to each graph's part. None leaves it to PyG."""
        count = column.count
        if not (self.tensor or self.number):
            values = [decode(self.type, as_array(self.type, *column.value(row))) for row in range(count)]
            return values, np.arange(count + 1), None
        last = self.axis == -1 and self.type.ndim > 1
        split = split_shapes(column, last)
        if split is None or (last and math.prod(split[1]) > _MAX_ROWS):
            return None
        lengths, others = split
        bounds = running_total(lengths)
        if len(self.shifts) == 2:
            if others != [2]:
                return None
            shifts = np.stack([firsts[key][:-1] for key in self.shifts])
            added = np.ascontiguousarray(shifts.T[:, :, None])
        else:
            added = firsts[None][:-1].copy() if self.shifts else np.zeros(count, np.int64)
            shifts = added if self.shifts else added[:0]
        if last or self.shifts:  # not in place: if a later attribute is left to PyG, it starts from the columns
            array = _side_by_side(column.data.view(self._dtype), lengths, others, shifts)
        else:
            array = np.ndarray((bounds[-1], *others), self._dtype, column.data)
        return self._finish(array), bounds, torch.from_numpy(added)


def _side_by_side(flat: Array, lengths: Array, others: list[int], shifts: Array) -> Array:
    """Join C-order arrays along their last axis. `shifts` is empty, or is added: to each array, or to each row."""
    rows = math.prod(others)
    array = np.empty((rows, len(flat) // rows if rows else lengths.sum()), flat.dtype)
    if engines.native and rows:
        source, out = flat.view(np.uint8), array.view(np.uint8)
        engines.kernels.side_by_side(source, flat.itemsize, rows, np.ascontiguousarray(lengths), shifts, out)
    else:
        row_of = np.tile(np.arange(rows, dtype=np.uint8), len(lengths)).repeat(lengths.repeat(rows))
        for row in range(rows):
            array[row] = flat[row_of == row]
        if shifts.size:
            array += shifts.repeat(lengths, -1).astype(flat.dtype, copy=False)
    return array.reshape(*others, array.shape[1])


def _join_events(events: list[Any]) -> Any:
    """Events share their nodes, so their ids are not shifted. TemporalDataLoader gives the same."""
    batch = copy.copy(events[0])
    for name, value in events[0].to_dict().items():
        if torch.is_tensor(value) and value.shape[:1] == (1,):
            batch[name] = torch.cat([event[name] for event in events])
    if "src" in batch and "dst" in batch:
        batch.n_id = torch.cat([batch.src, batch.dst]).unique()
    return batch


class Batcher(ObjectBatcher):
    """Batches PyG graphs."""

    _are_events = True

    def check(self, kind: str, meta: dict[str, Any], classes: FindClass) -> None:
        self._are_events &= "event" in meta
        if "class" in meta and not (classes(meta["class"]) or find_value(meta["class"])):
            raise ask_for_class(meta)

    def from_objects(self, graphs: list[Any]) -> Any:
        if self._are_events:
            return self.call("these events differ", _join_events, graphs)
        return self.call("PyG refuses these graphs", _pyg().Batch.from_data_list, fill_gaps(graphs, self.path))

    def prepare(self, members: Members) -> bool:
        pyg, graph = _pyg(), members.example(self.numbers)
        cls, self._hetero = type(graph), isinstance(graph, pyg.HeteroData)
        stock = pyg.HeteroData if self._hetero else pyg.Data
        if isinstance(graph, pyg.Batch) or not _batches_as(cls, stock):
            return False
        self._new = partial(pyg.Batch, _base_cls=cls)
        if cls is stock:  # PyG's own way inspects the class anew for each batch
            self._new = partial(type.__call__, type(self._new()))
        leaves = leaves_under(self.nodes, self.numbers[0])
        self._stores: dict[Any, list[_Attribute]] = {}
        self._counters: dict[Any, _Attribute] = {}
        for store in graph.stores:
            above = () if store._key is None else (key_label(store._key),)
            if any((*above, name) not in leaves for name in store):
                return False
            found = {name: leaves[(*above, name)] for name in store if name != "ptr"}  # PyG drops that one
            self._stores[store._key] = attributes = [
                _Attribute(graph, store, name, self.twins[leaf], self.nodes[leaf].meta, self._hetero)
                for name, leaf in found.items()
            ]
            if isinstance(store, pyg.storage.NodeStorage) and store.can_infer_num_nodes:
                if (counter := _node_counter(attributes, pyg.storage.N_KEYS)) is None:
                    return False
                self._counters[store._key] = counter
            elif "num_nodes" in found:
                return False
        self._attributes = [attribute for attributes in self._stores.values() for attribute in attributes]
        return all(one.stock and self._counters.keys() >= set(one.shifts) for one in self._attributes)

    def from_columns(self, members: Members) -> Any:
        columns = {attribute: members.column(attribute.leaves) for attribute in self._attributes}
        counts = {
            key: columns[a].data.view(np.int64) if a.number else columns[a].all_shapes()[:, a.axis]
            for key, a in self._counters.items()
        }
        firsts = {key: running_total(nodes) for key, nodes in counts.items()}
        batch = self._new()
        shared = batch._global_store if self._hetero else batch._store
        slices: dict[Any, Any] = {}
        increments: dict[Any, Any] = {}
        for key, attributes in self._stores.items():
            store = shared
            if key is not None:
                store = batch.get_edge_store(*key) if isinstance(key, tuple) else batch.get_node_store(key)
            values = store._mapping
            for attribute in attributes:
                name = attribute.name
                if name == "num_nodes":
                    store._num_nodes, values[name] = counts[key].tolist(), int(firsts[key][-1])
                    continue
                if (joined := attribute.join(columns[attribute], firsts)) is None:
                    return None
                values[name], bounds, added = joined
                (slices if key is None else slices.setdefault(key, {}))[name] = torch.from_numpy(bounds)
                (increments if key is None else increments.setdefault(key, {}))[name] = added
            if key in counts:
                values["batch"] = torch.from_numpy(np.arange(members.count).repeat(counts[key]))
                values["ptr"] = torch.from_numpy(firsts[key])
        vars(shared).update(_num_graphs=members.count, _slice_dict=slices, _inc_dict=increments)
        return batch


def _pyg() -> Any:
    return require("torch_geometric.data", "pyg", "A batch of PyG graphs")


def _batches_as(cls: Any, stock: Any) -> bool:
    """Whether a class leaves batching to PyG's own class. A property may stand for any attribute, such as a count."""
    hooks = {"__inc__", "__cat_dim__", "__setattr__", "stores_as", "num_nodes"}
    added = [item for base in cls.__mro__ if base not in stock.__mro__ for item in vars(base).items()]
    return issubclass(cls, stock) and not any(name in hooks or isinstance(member, property) for name, member in added)


def _node_counter(attributes: list[_Attribute], node_keys: set[str]) -> _Attribute | None:
    """Return the attribute from which PyG takes a store's number of nodes."""
    arrays = [a for a in attributes if a.tensor or a.type.family == "numpy"]
    explicit = [a for a in attributes if a.name == "num_nodes"]
    found = explicit or [a for a in arrays if a.name in node_keys] or [a for a in arrays if "node" in a.name]
    return found[0] if found and (found[0].type == ("python", "<i8", 0) if explicit else found[0].type.ndim) else None
