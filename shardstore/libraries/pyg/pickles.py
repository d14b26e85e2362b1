"""PyG graphs. PyG 2 keeps attributes in storage objects, and PyG 1 directly on the graph."""

from typing import Any

import numpy as np

from ...base.limits import check_memory
from ...base.values import Foreign, TensorData
from ...record import Record, absorb_state
from ...sources.failures import exactly, needs_code
from ...sources.unpickle.standins import Finisher, Internal, Load, Maker, class_name
from .datasets import is_dataset
from .parts import DATA, graph_form

_BATCH = "torch_geometric.data.batch.Batch"
_FIRST_ATTRIBUTES = {"x", "edge_index", "edge_attr", "y", "pos", "face"}  # PyG 1 sets them all, if only to None
_FIRST_BOOKKEEPING = {
    "__slices__",
    "__cumsum__",
    "__cat_dims__",
    "__num_nodes_list__",
    "__num_graphs__",
    "__data_class__",
}


def _recognise(state: dict[Any, Any]) -> Finisher | None:
    """Return the finisher for an object of an unknown class, if its state is that of a graph or a dataset."""
    if is_dataset(state):
        return _dataset
    storage = state.get("_store", state.get("_global_store"))
    if type(storage) is Record:
        return _graph if storage.__origin__.name.startswith("torch_geometric.data.storage.") else None
    return _graph if state.keys() >= _FIRST_ATTRIBUTES and ("norm" in state or "normal" in state) else None


def _dataset(load: Load, record: Record, state: Any) -> Record:
    if load.job.trust:  # the class may have its own get and len
        raise needs_code(record.__origin__.name)
    absorb_state(record, state)
    return record


def _attributes(storage: Any) -> dict[str, Any]:
    attributes = vars(exactly(storage, Record))
    exactly(attributes["_mapping"], dict)
    return attributes


def _graph(load: Load, record: Record, state: Any) -> Foreign:
    name = record.__origin__.name
    if type(state) is not dict:
        raise needs_code(f"{name}.__setstate__")
    if "_store" in state or "_global_store" in state:
        return graph_form(DATA if name == _BATCH else name, state, name == _BATCH, _attributes)
    return _first_version(name, state)


def _integers(values: Any) -> TensorData:
    """A list of ints or of tensors as one tensor. A list of offsets starts with a plain 0 in either case."""
    arrays = [value if type(value) is int else exactly(value, TensorData).array for value in exactly(values, list)]
    if any(type(array) is np.ndarray for array in arrays):
        check_memory(8 * len(arrays) * np.size(arrays[-1]))
        arrays = [np.broadcast_to(array, np.shape(arrays[-1])) for array in arrays]
    return TensorData(np.array(arrays, np.int64), "int64")


def _first_version(name: str, state: dict[Any, Any]) -> Foreign:
    present = {exactly(key, str): value for key, value in state.items() if value is not None}
    mapping = {key: value for key, value in present.items() if not key.startswith("_")}
    storage = {key: value for key, value in present.items() if key not in mapping and key not in _FIRST_BOOKKEEPING}
    nodes = storage.pop("__num_nodes__", None)
    batch = name == _BATCH or "__slices__" in present
    if name == _BATCH:
        name = class_name(present["__data_class__"]) if "__data_class__" in present else DATA
    if "__slices__" in present:
        slices, offsets = exactly(present["__slices__"], dict), exactly(present.get("__cumsum__", {}), dict)
        storage["_slice_dict"] = {key: _integers(bounds) for key, bounds in slices.items()}
        count = storage["_num_graphs"] = len(next(iter(slices.values()), [0])) - 1
        storage["_inc_dict"] = {
            key: _integers(offsets[key][:count]) if key in offsets and type(mapping.get(key)) is TensorData else None
            for key in slices
        }
        sizes = exactly(present.get("__num_nodes_list__", []), list)
        nodes = sizes if sizes and all(type(size) is int for size in sizes) else nodes
    if type(nodes) is list:  # of each of the joined graphs
        storage["_num_nodes"], nodes = nodes, int(_integers(nodes).array.sum())
    if nodes is not None:
        mapping["num_nodes"] = nodes
    return graph_form(name, {"_store": {**storage, "_mapping": mapping}}, batch, dict)


def _batch(load: Load, getter: Record, *bases: Any) -> Internal:
    """A Batch's class is made at run time, from Batch and the class of its graphs."""
    return Internal(_BATCH, class_name(bases[-1]), _finish_batch)


def _finish_batch(load: Load, pending: Internal, state: Any) -> Foreign:
    return graph_form(pending.content, exactly(state, dict), True, _attributes)


INSTANCE_MAKERS: dict[str, Maker] = {"torch_geometric.data.batch.DynamicInheritanceGetter": _batch}
FINISHERS: dict[str, Finisher] = dict.fromkeys((DATA, _BATCH), _graph)
RECOGNISERS = {"pyg": _recognise}
