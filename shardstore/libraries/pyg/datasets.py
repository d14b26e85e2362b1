"""PyG's in-memory datasets and its TemporalData, as the samples that they would give."""

import sys
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from ...base.library import OnlyCodeKnows
from ...base.values import Dataset, Foreign, Items, TensorData, unwrapped
from ...record import Record
from ...sources.failures import damaged
from ...tree.objects import lighten
from ..torch.datasets import samples_at
from .parts import TEMPORAL_DATA
from .split import processed_graphs

_GRAPH_BYTES = 4096  # assumed


def is_dataset(state: Any) -> bool:
    """A pickle names no base classes, so a dataset is known by its attributes."""
    return (
        type(state) is dict
        and state.keys() >= {"transform", "pre_transform", "pre_filter"}
        and not state.keys().isdisjoint(("slices", "_indices", "__indices__"))
    )


def _has_own_methods(name: str) -> bool:
    """Whether a class changes which samples it gives. A file does not show that, but a class that is loaded does."""
    module, _, name = name.rpartition(".")
    bases = getattr(getattr(sys.modules.get(module), "__dict__", {}).get(name), "__mro__", ())
    own = takewhile(lambda base: base.__name__ != "InMemoryDataset", bases)
    return any(not vars(base).keys().isdisjoint(("get", "len", "__getitem__", "__len__")) for base in own)


def as_dataset(value: Any) -> Dataset | None:
    """Return the samples of a live dataset, or the graphs that a saved InMemoryDataset holds."""
    if not is_dataset(state := getattr(value, "__dict__", {})):
        return None
    if type(value) is not Record:
        return Dataset(len(value), lambda at: samples_at(value, at), 0, computed=True)
    graphs = (
        processed_graphs((state.get("_data", state.get("data")), state["slices"]), None) if "slices" in state else None
    )
    if graphs is None or state["transform"] is not None or _has_own_methods(value.__origin__.name):
        raise OnlyCodeKnows(
            f"only the code of {value.__origin__.name} and of its transform can tell this dataset's samples",
            advice="Pass trust=True (--trust) where that class can be imported.",
        )
    indices = state.get("_indices", state.get("__indices__"))
    if type(indices) is range and indices[graphs.size :]:
        raise damaged("a dataset has more indices than graphs")
    chosen = np.arange(graphs.size) if indices is None else np.asarray(unwrapped(lighten(indices)))
    if chosen.ndim != 1 or (len(chosen) and (chosen.dtype.kind not in "iu" or abs(chosen + 0.5).max() > graphs.size)):
        raise damaged("a dataset's indices do not fit its graphs")
    cached = state.get("_data_list")  # what it would give, and the user may have edited
    cached = dict(enumerate(cached)) if type(cached) is list and graphs.size > 1 else {}
    chosen = chosen % max(1, graphs.size)
    return Dataset(len(chosen), lambda at: [cached.get(i) or graphs.get(i) for i in chosen[at].tolist()], _GRAPH_BYTES)


def events(light: Any) -> Items | None:
    """Return the events of a TemporalData. As in PyG, each keeps its axis, and what has another length stays whole."""
    if type(light) is not Foreign or light.kind != "pyg.data" or light.meta.get("class") != TEMPORAL_DATA:
        return None
    tensors = {name: one for name, part in light.parts.items() if type(one := lighten(part)) is TensorData}
    if "src" not in tensors or not (count := tensors["src"].array.shape[:1]):
        return None
    columns = {name: one for name, one in tensors.items() if one.array.shape[:1] == count}

    def get(i: int) -> Foreign:
        event = {name: one.with_array(one.array[i : i + 1]) for name, one in columns.items()}
        return replace(light, parts=light.parts | event, meta=light.meta | {"event": True})

    return Items(count[0], get)


def columns(light: Foreign) -> list[Foreign] | None:
    found = events(light)
    return found and list(map(found.get, range(found.size)))
