"""Pickled DGL graphs, whose structure is a few tensors and a description in DGL's binary form."""

from typing import Any

from ...base.values import Foreign, TensorData
from ...record import Record
from ...sources.bytestream import Stream
from ...sources.failures import exactly, members, needs_code
from ...sources.unpickle.standins import Finisher, Internal, Load, Maker, as_bytes, class_name
from .files import CSR, Decoder, edges_of_csr
from .parts import Topology, graph_form

_INDEX = "dgl.heterograph_index.HeteroGraphIndex"
_STATES = "dgl.heterograph_index.HeteroPickleStates"


def _new_object(load: Load, cls: Any) -> Internal:
    if class_name(cls) not in (_INDEX, _STATES):
        raise needs_code(class_name(cls))
    return Internal(cls.stored_name, None, _finish_index if cls.stored_name == _INDEX else _finish_states)


def _finish_states(load: Load, pending: Internal, state: Any) -> Internal:
    version, description, tensors = exactly(state, tuple)
    if type(version) is not int or version not in (1, 2):
        raise needs_code(f"{_STATES}.__setstate__")
    arrays = [exactly(tensor, TensorData).array for tensor in exactly(tensors, list)][::-1]
    decoder = Decoder(Stream.over(bytes(as_bytes(description))))
    ends, nodes = decoder.metagraph(), decoder.integers()
    if version == 2:
        decoder.stream.take(1)  # whether its memory was pinned
    edges = []
    for _ in ends:
        compressed = decoder.stream.number(4) == CSR
        decoder.stream.take(1 if compressed else 2)  # whether it is sorted
        first, second = arrays.pop(), arrays.pop()
        edges.append(edges_of_csr(first, second, arrays.pop()) if compressed else (first, second))
    return Internal(_STATES, Topology(nodes, ends, edges))


def _finish_index(load: Load, pending: Internal, state: Any) -> Internal:
    if type(state) is not Internal:
        raise needs_code(f"{_INDEX}.__setstate__")
    return Internal(_INDEX, exactly(state.content, Topology))


def _recognise(state: dict[Any, Any]) -> Finisher | None:
    """Return the finisher for an object, if its state is that of a graph."""
    index = state.get("_graph")
    return _graph if type(index) is Internal and index.name == _INDEX else None


def _features(frame: Any) -> dict[Any, Any]:
    columns = exactly(vars(exactly(frame, Record))["_columns"], dict)
    found = {}
    for name, column in columns.items():
        attributes = vars(exactly(column, Record))
        if type(attributes.get("storage")) is not TensorData or attributes.get("index") is not None:
            raise needs_code("dgl.frame.Column.__setstate__")
        found[name] = attributes["storage"]
    return found


def _graph(load: Load, record: Record, state: Any) -> Foreign:
    topology = exactly(state["_graph"].content, Topology)
    node_names, edge_names = (
        [exactly(name, str) for name in exactly(state[key], list)] for key in ("_ntypes", "_etypes")
    )
    ndata, edata = ([_features(frame) for frame in members(state[key])] for key in ("_node_frames", "_edge_frames"))
    return graph_form(topology, (node_names, edge_names), ndata, edata, record.__origin__.name, state)


MAKERS: dict[str, Maker] = {
    "dgl._ffi.object._new_object": _new_object,
    # The shape and dtype of a feature, which the feature itself tells.
    "dgl.frame.Scheme._reconstruct_scheme": lambda load, *args: load.record("dgl.frame.Scheme", "call", args),
}
RECOGNISERS = {"dgl": _recognise}
