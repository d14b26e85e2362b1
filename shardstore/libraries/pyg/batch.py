"""What `Batch.from_data_list` returns, made from columns without building each graph."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch

from ...base.extras import require
from ...base.values import Array, FindClass
from ...columns.dtypes import dtype_name
from ...columns.field import Field
from ...columns.gather import Gather, running_total
from ...stream.batch.cut import Cut, Totals
from ...stream.batch.objects import ObjectBatcher
from ...stream.batch.stacking import joined
from ...tree.leaves import LeafType, carrier
from ...tree.nodes import key_label, leaves_under
from .gaps import fill_gaps
from .parts import find_value
from .subclass import ask_for_class

_MAX_ROWS = 16  # of an index that is joined along its last axis: each row of each graph is a run


class _Attribute:
    """One attribute of one store: its leaf, the axis along which it joins, and whose node counts shift it."""

    def __init__(self, graph: Any, store: Any, name: str, leaf: int, leaf_type: LeafType, hetero: bool) -> None:
        self.name, self.leaf, self.type = name, leaf, leaf_type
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

    def join(self, cut: Cut, field: Field, nodes: dict[Any, Totals]) -> list[Iterator[Any]] | None:
        """Return each batch's value, its bounds, and what was added to each graph's part. None leaves it to PyG."""
        if not (self.tensor or self.number):
            values = cut.lists([field], [field.values(copy=True)])
            return [values, _bounds(cut, np.ones(field.length, np.int64)), repeat(None)]
        last = self.axis == -1 and self.type.ndim > 1
        rows = field.column.value(0 if field.rows is None else field.rows.item(0))[0][:-1] if last else ()
        if math.prod(rows) > _MAX_ROWS or (self.shifts[1:] and rows != (2,)):
            return None
        shifts = np.array([nodes[key].before for key in self.shifts]) if self.shifts else None
        if (found := joined(cut, field, last, shifts)) is None:
            return None
        gather, shapes, lengths = found
        tensors = cut.tensors(gather, dtype_name(self.type), shapes, "+grad" in self.type.family)
        if self.number and self._dtype.kind == "f":
            tensors = map(_in_default_dtype, tensors)
        added = np.zeros(field.length, np.int64) if shifts is None else shifts.T.copy()
        each = [(size, 2, 1) if self.shifts[1:] else (size,) for size in cut.sizes]
        return [tensors, _bounds(cut, lengths), cut.tensors(added, "int64", each, on_host=True)]


def _in_default_dtype(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.get_default_dtype())


def _bounds(cut: Cut, lengths: Array) -> Iterator[torch.Tensor]:
    return cut.tensors(cut.running(running_total(lengths)), "int64", [(size + 1,) for size in cut.sizes], on_host=True)


def _node_vectors(cut: Cut, counts: Array, totals: Totals) -> list[Iterator[torch.Tensor]]:
    """Return each batch's `batch` and `ptr`."""
    counts, graphs = np.ascontiguousarray(counts), np.arange(len(counts)) - cut.bounds[cut.step_of]
    gather = Gather(None, 8, graphs, counts, counts.cumsum() - counts, graphs)
    return [
        cut.tensors(gather, "int64", list(zip(totals.sums))),
        cut.tensors(totals.bounds, "int64", [(size + 1,) for size in cut.sizes]),
    ]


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

    def prepare(self, example: Callable[[], Any]) -> bool:
        pyg, graph = _pyg(), example()
        cls, self._hetero = type(graph), isinstance(graph, pyg.HeteroData)
        stock = pyg.HeteroData if self._hetero else pyg.Data
        if isinstance(graph, pyg.Batch) or not _batches_as(cls, stock):
            return False
        self._new, self._has_own_move = partial(pyg.Batch, _base_cls=cls), cls.to is not stock.to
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
                _Attribute(graph, store, name, leaf, self.nodes[leaf].meta, self._hetero)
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

    def from_columns(self, cut: Cut) -> Iterator[Any] | None:
        if self._has_own_move:
            cut.stay_on_host()
        fields = {attribute: self.field(cut, attribute.leaf) for attribute in self._attributes}
        counts = {
            key: fields[a].items() if a.number else fields[a].shapes()[:, a.axis] for key, a in self._counters.items()
        }
        nodes = {key: cut.totals(own) for key, own in counts.items()}
        parts: list[Iterator[Any]] = []
        for key, attributes in self._stores.items():
            for attribute in attributes:
                if attribute.name == "num_nodes":
                    own = counts[key].tolist()
                    parts += [iter([own[a:b] for a, b in pairwise(cut.bounds.tolist())]), iter(nodes[key].sums)]
                elif found := attribute.join(cut, fields[attribute], nodes):
                    parts += found
                else:
                    return None
            parts += _node_vectors(cut, counts[key], nodes[key]) if key in counts else ()
        return map(self._build, cut.sizes, *parts)

    def _build(self, graphs: int, *parts: Any) -> Any:
        batch, at = self._new(), 0
        shared = batch._global_store if self._hetero else batch._store
        slices: dict[Any, Any] = {}
        increments: dict[Any, Any] = {}
        for key, attributes in self._stores.items():
            store, own_slices, own_increments = shared, slices, increments
            if key is not None:
                store = batch.get_edge_store(*key) if isinstance(key, tuple) else batch.get_node_store(key)
                own_slices, own_increments = {}, {}
            values = store._mapping
            for attribute in attributes:
                if (name := attribute.name) == "num_nodes":
                    store._num_nodes, values[name] = parts[at : (at := at + 2)]
                else:
                    values[name], own_slices[name], own_increments[name] = parts[at : (at := at + 3)]
            if key in self._counters:
                values["batch"], values["ptr"] = parts[at : (at := at + 2)]
            if key is not None and own_slices:
                slices[key], increments[key] = own_slices, own_increments
        vars(shared).update(_num_graphs=graphs, _slice_dict=slices, _inc_dict=increments)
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
