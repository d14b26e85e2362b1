"""Choosing an object's fields. Objects may be light or live."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import adapters
from ..adapters.pandas_forms import frame_labels
from ..errors import SourceError
from ..record import Record, new_record
from ..tree.nodes import key_label
from ..tree.objects import MAPPINGS, lighten
from ..values import Foreign
from .graphs import joined_graphs
from .split import as_items, contents_of, described

_LISTED_FIELDS = 30


def _labels(keys: Iterable[Any]) -> list[str]:
    return [key_label(key) for key in keys]


def _graph_stores(graph: Foreign) -> list[Any]:
    """The keys of the parts that are dicts of attributes in their turn."""
    keys = [*graph.meta.get("nodes", ()), *map(tuple, graph.meta.get("edges", ()))]
    return [key for key in keys if key in graph.parts] if graph.kind.startswith("pyg.") else []


def _field_names(light: Any) -> list[str]:
    if type(light) in MAPPINGS:
        return _labels(light)
    if type(light) in (tuple, list):
        return _labels(range(len(light)))
    if type(light) is np.ndarray:
        return list(light.dtype.names or ())
    if type(light) is Record:
        contents = contents_of(light)
        if contents is light:
            return list(vars(light))
        return [
            *light.__origin__.arg_names,
            *_field_names(contents),
            *(name for name in vars(light) if vars(light)[name] is not contents),
        ]
    if type(light) is not Foreign:
        return []
    if light.kind == "pandas.frame":
        return _labels(frame_labels(light).values())
    if light.kind == "dgl.graph":
        return _labels(name for features in light.parts["ndata"] + light.parts["edata"] for name in features)
    inner = [name for key in _graph_stores(light) for name in light.parts[key]]
    return _labels(name for name in [*light.parts, *inner] if adapters.is_field(light.kind, name))


def _keep_record(record: Record, fields: frozenset[str]) -> Any:
    origin, contents = copy.copy(record.__origin__), contents_of(record)
    if type(contents) is tuple:  # a namedtuple without all its fields is no longer one
        names = origin.arg_names or _labels(range(len(contents)))
        return tuple(item for i, item in enumerate(contents) if names[i] in fields or str(i) in fields)
    if origin.items is not None:
        origin.items = _keep(origin.items, fields)
    kept = new_record(origin)
    if origin.state is record:  # after self.__dict__ = self
        origin.state = kept
    for name, value in vars(record).items():
        if value is contents:
            vars(kept)[name] = _keep(value, fields)
        elif name in fields:
            vars(kept)[name] = value
    return kept


def _keep_foreign(light: Foreign, fields: frozenset[str]) -> Foreign:
    def keep(parts: dict[Any, Any], labels: dict[Any, Any]) -> dict[Any, Any]:
        wanted = fields | {"batch", "ptr"} if light.kind == "pyg.batch" else fields
        return {
            name: part
            for name, part in parts.items()
            if key_label(labels.get(name, name)) in wanted or not adapters.is_field(light.kind, name)
        }

    parts = light.parts
    kept: dict[Any, Any]
    if light.kind == "dgl.graph":
        kept = parts | {part: [_keep(features, fields) for features in parts[part]] for part in ("ndata", "edata")}
    else:
        # A field names a whole node or edge type, or an attribute in every one of them.
        stores = {key: keep(parts[key], {}) for key in _graph_stores(light) if key_label(key) not in fields}
        whole = keep(parts, frame_labels(light) if light.kind == "pandas.frame" else {})
        kept = {name: whole.get(name, stores.get(name)) for name in parts if name in whole or stores.get(name)}
    if light.kind == "pyg.batch" and "__slices__" in kept:
        kept["__slices__"] = _keep_slices(kept["__slices__"], kept, _graph_stores(light))
    return Foreign(light.kind, kept, light.meta)


def _keep_slices(slices: dict[Any, Any], parts: dict[Any, Any], stores: list[Any]) -> dict[Any, Any]:
    return {
        key: _keep_slices(cuts, parts[key], []) if key in stores else cuts
        for key, cuts in slices.items()
        if key in parts
    }


def _keep(light: Any, fields: frozenset[str]) -> Any:
    if type(light) in MAPPINGS:
        kept = light.copy()
        for key in light:
            if key_label(key) not in fields:
                del kept[key]
        return kept
    if type(light) is np.ndarray:  # a view would still hold the bytes of the other fields
        names = [name for name in light.dtype.names or () if name in fields]
        return light[names].astype([(name, light.dtype[name]) for name in names])
    if type(light) is Record:
        return _keep_record(light, fields)
    if type(light) is Foreign:
        return _keep_foreign(light, fields)
    return type(light)(item for position, item in enumerate(light) if str(position) in fields)


def _select(obj: Any, fields: Sequence[str], what: str = "it") -> Any:
    light = lighten(obj)
    names = dict.fromkeys(_field_names(light))
    if missing := [field for field in fields if field not in names]:
        if not names:
            raise SourceError(
                f"fields= needs something with fields, and {what} is {described(light)}. Leave out fields=."
            )
        listed = ", ".join(name[:60] for name in list(names)[:_LISTED_FIELDS]) + ", ..." * (len(names) > _LISTED_FIELDS)
        hint = ' For the fields of its items, add split="items".' if type(light) is list and what == "it" else ""
        raise SourceError(f"{what} has no field {missing[0]!r}. Its fields are: {listed}.{hint}")
    return _keep(light, frozenset(fields))


def _select_in_graph_sample(sample: Any, fields: Sequence[str], what: str) -> Any:
    """The samples of a saved DGL list are (graph, labels), and a field may be in either or in both."""
    if type(sample) is not tuple:
        return _select(sample, fields, what)
    graph, labels = sample
    only_labels = set(_labels(labels)) - set(_field_names(lighten(graph)))
    features = [field for field in fields if field not in only_labels]
    return _select(graph, features, what), _keep(labels, frozenset(fields))


def select(obj: Any, fields: Sequence[str] | None, split: str | None) -> Any:
    """Return an object with only these fields, in its own order.

    Under split="items" they are the fields of each item, unless they are all keys of the dict or positions in the
    tuple that is to be split. The values of a dict are its items here.

    >>> select([{"x": 1, "y": 2}], ["y"], "items"), select({"a": 1, "b": 2}, ["b"], None)
    ([{'y': 2}], {'b': 2})
    """
    if fields is None:
        return obj
    if split != "items":
        return _select(obj, fields)
    if graphs := joined_graphs(obj):
        return [_select_in_graph_sample(graphs.get(i), fields, f"graph {i}") for i in range(graphs.size)]
    contents, joined = contents_of(lighten(obj)), as_items(obj)
    if joined is None or (type(contents) in (tuple, *MAPPINGS) and set(fields) <= set(_field_names(contents))):
        return _select(obj, fields)
    if type(contents) in MAPPINGS:
        if not any(_field_names(lighten(value)) for value in contents.values()):
            return _select(obj, fields)
        return {key: _select(value, fields, f"its item {key_label(key)[:60]}") for key, value in contents.items()}
    if (
        type(contents) is list
        and all(field.isdigit() for field in fields)
        and not any(_field_names(lighten(item)) for item in contents)
    ):
        return _select(obj, fields)
    return [_select(joined.get(i), fields, f"its item {i}") for i in range(joined.size)]
