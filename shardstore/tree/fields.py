"""What `fields=` means, for converting and for opening alike. Values are light, and their parts may be anything."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import libraries as adapters
from ..base.values import Foreign, TensorData
from ..errors import SourceError
from ..libraries.pandas.forms import frame_columns, frame_labels
from ..libraries.pyg.parts import graph_types
from ..record import Origin, Record, new_record
from .nodes import Path, key_label
from .objects import MAPPINGS, lighten
from .rebuild import materialize

Fields = Sequence[str]

ATTRIBUTES = "__attrs__"  # a Zarr source's, which describe whichever of its arrays are kept
_NODE_COUNTS = ("num_nodes", "batch", "ptr")  # a PyG graph's size, and which nodes of a Batch are whose


def described(light: Any) -> str:
    """Return what a value is, as in "this is a tensor"."""
    if type(light) is Foreign:
        return f"a {light.kind}"
    if type(light) is Record:
        return f"a {light.__origin__.name}"
    if type(light) is TensorData:
        return "a tensor"
    return "an array" if isinstance(light, np.ndarray) else f"a {type(light).__name__}"


def contents_of(light: Any) -> Any:
    """Return the list, tuple or dict that an object of a container class holds, or the object."""
    if type(light) is not Record:
        return light
    origin = light.__origin__
    if origin.items is not None:
        return origin.items
    if origin.how == "tuple" or (origin.how == "new" and origin.args and not vars(light)):
        return origin.args[0] if origin.how == "tuple" else origin.args
    if vars(light).keys() == {"data"} and type(light.data) in (list, dict):  # as UserList and UserDict are
        return light.data
    return light


def is_position(field: str) -> bool:
    """Whether a field could be a position in a tuple."""
    return field.removeprefix("-").isdecimal()


def _items(light: Any) -> Sequence[Any] | None:
    """Return the items of a value whose fields are positions."""
    if type(light) is np.ndarray and light.dtype.kind == "O":
        return list(light.flat)
    return light if type(light) in (tuple, list, deque) else None


def _labels(keys: Iterable[Any]) -> list[str]:
    return [key_label(key) for key in keys]


def names_of(light: Any) -> list[str]:
    """Return the fields of a value."""
    if type(light) in MAPPINGS:
        return _labels(light)
    if (items := _items(light)) is not None:
        return _labels(range(len(items)))
    if isinstance(light, np.ndarray | np.void):
        return list(light.dtype.names or ())
    if type(light) is Record:
        contents = contents_of(light)
        return [*light.__origin__.arg_names, *(() if contents is light else names_of(contents)), *vars(light)]
    if type(light) is not Foreign:
        return []
    if light.kind == "numpy.subclass":
        return names_of(light.parts["array"])
    if light.kind == "numpy.fields":
        return list(light.parts)
    if light.kind == "pandas.frame":
        return _labels(frame_labels(light).values())
    if light.kind == "dgl.graph":
        stores = [*light.parts.get("ndata", ()), *light.parts.get("edata", ())]
    else:
        stores = [light.parts[key] for key in graph_types(light)]
    return _labels(name for parts in (light.parts, *stores) for name in parts if adapters.is_field(light.kind, name))


def lacking(light: Any, fields: Fields) -> list[str]:
    """Return those of these fields that a value does not have."""
    names, count = set(names_of(light)), len(_items(contents_of(light)) or ())
    return [name for name in fields if name not in names and not (is_position(name) and -count <= int(name) < 0)]


def keep(light: Any, fields: Fields) -> Any:
    """Return a value with those of these fields that it has, in this order. One without any fields stays as it is.

    >>> keep({"a": 1, "b": 2, "c": 3}, ["c", "a"]), keep((1, 2, 3), ["-1", "0"])
    ({'c': 3, 'a': 1}, (3, 1))
    """
    if type(light) in MAPPINGS:
        kept = light.copy()
        kept.clear()
        for key in _chosen(light, [*fields, ATTRIBUTES]):
            kept[key] = light[key]
        return kept
    if (items := _items(light)) is not None:
        chosen = [items[position] for position in _positions(len(items), fields)]
        return chosen if type(light) is np.ndarray else type(light)(chosen)
    if isinstance(light, np.ndarray | np.void) and light.dtype.names:
        array, names = np.asarray(light), _chosen(light.dtype.names, fields)
        # A view would still hold the bytes of the other fields.
        packed = np.empty(array.shape, [(name, array.dtype[name]) for name in names])
        for name in names:
            packed[name] = array[name]
        return packed if isinstance(light, np.ndarray) else packed[()]
    if type(light) is Record:
        return _keep_record(light, fields)
    return _keep_foreign(light, fields) if type(light) is Foreign else light


def _chosen(keys: Iterable[Any], fields: Fields, label: Callable[[Any], str] = key_label) -> list[Any]:
    rank = {name: position for position, name in enumerate(dict.fromkeys(fields))}
    return sorted((key for key in keys if label(key) in rank), key=lambda key: rank[label(key)])


def _positions(count: int, fields: Fields, names: Sequence[str] = ()) -> list[int]:
    """To pass over a position that is missing or repeated would move the later ones up."""
    positions = [
        names.index(field) if field in names else int(field) for field in fields if field in names or is_position(field)
    ]
    if wrong := [position for position in positions if not -count <= position < count]:
        raise SourceError(f"a sample of {count} items has no field {wrong[0]}. Choose fields that all samples have.")
    positions = [position % count for position in positions]
    if len(set(positions)) < len(positions):
        raise SourceError(f"fields={list(fields)} names one position twice. Name it once, and copy it in a transform.")
    return positions


def _keep_record(record: Record, fields: Fields) -> Any:
    origin, contents = copy.copy(record.__origin__), contents_of(record)
    if type(contents) is tuple:
        positions = _positions(len(contents), fields, origin.arg_names)
        if positions == list(range(len(contents))):
            return record
        # Its class takes its items by position, so it is of that class no longer.
        items, names = (tuple(each[i] for i in positions if each) for each in (contents, origin.arg_names))
        return new_record(Origin("shardstore.Record", args=items, arg_names=names)) if names else items
    if origin.state is not None and origin.state is not record and not names_of(record):
        raise SourceError(f"a {origin.name} has a state that only its class can read. Leave out fields= (--fields).")
    if origin.items is not None:
        origin.items = keep(origin.items, fields)
    kept = new_record(origin)
    if origin.state is record:  # after self.__dict__ = self
        origin.state = kept
    attributes = vars(record)
    vars(kept).update({name: attributes[name] for name in _chosen(attributes, fields)})
    if contents is attributes.get("data") and "data" not in fields:
        vars(kept)["data"] = keep(contents, fields)
    return kept


def _keep_foreign(light: Foreign, fields: Fields) -> Foreign:
    parts = light.parts
    if light.kind.startswith("pyg."):
        return _keep_pyg(light, fields)
    if light.kind == "pandas.frame":
        return _keep_frame(light, fields)
    if light.kind == "dgl.graph":
        narrowed = [part for part in ("ndata", "edata") if part in parts and part not in fields]
        parts = parts | {part: [keep(features, fields) for features in parts[part]] for part in narrowed}
    elif light.kind == "numpy.subclass":
        parts = {"array": keep(parts["array"], fields)}
    elif light.kind == "numpy.fields":
        parts = keep(parts, fields)
    return Foreign(light.kind, parts, light.meta)


def _keep_frame(frame: Foreign, fields: Fields) -> Foreign:
    labels, columns = frame_labels(frame), frame_columns(frame)
    names = _chosen(columns, fields, lambda name: key_label(labels[name]))
    kept = {name: columns[name] for name in names}
    others = {name: part for name, part in frame.parts.items() if name not in columns}
    if "__columns__" in others and len(names) == len(columns) and names != list(columns):
        # A frame that has all its columns gives them its labels in turn.
        kept = dict(enumerate(kept.values()))
        others["__columns__"] = lighten(materialize(others["__columns__"]).take(names))
    return Foreign(frame.kind, kept | others, frame.meta)


def _keep_pyg(graph: Foreign, fields: Fields) -> Foreign:
    """A field names a whole node or edge type, or an attribute in every one of them."""
    parts, types, meta = graph.parts, graph_types(graph), dict(graph.meta)
    counts = list(_NODE_COUNTS[:1])
    if graph.kind == "pyg.batch":  # with what follow_batch adds
        counts = [*_NODE_COUNTS, *(f"{field}_{end}" for field in fields for end in ("batch", "ptr"))]

    def attributes(store: dict[Any, Any], wanted: Fields) -> dict[Any, Any]:
        bookkeeping = [name for name in store if not adapters.is_field(graph.kind, name)]
        return {name: store[name] for name in [*_chosen(store, [*wanted, *counts]), *bookkeeping]}

    kept = attributes(parts, fields)
    partial = [key for key in types if key not in kept and _chosen(parts[key], fields)]
    ends = {end for key in [*kept, *partial] if key in types and type(key) is tuple for end in (key[0], key[-1])}
    for key in types:
        # The nodes at the ends of a kept edge type keep their number, by which edges are shifted in a batch.
        if key in partial or (key not in kept and key in ends and _chosen(parts[key], counts)):
            kept[key] = attributes(parts[key], fields)
    if "nodes" in meta:
        meta["nodes"] = [key for key in kept if key in types and type(key) is str]
        meta["edges"] = [list(key) for key in kept if key in types and type(key) is tuple]
    for part in {"__slices__", "__offsets__"} & kept.keys():
        kept[part] = {
            key: {name: cuts for name, cuts in value.items() if name in kept[key]} if key in types else value
            for key, value in kept[part].items()
            if key in kept
        }
    return Foreign(graph.kind, kept, meta)


def may_need(paths: Sequence[Path], fields: Fields) -> list[bool]:
    """For each path to a leaf, whether `keep` may keep it. Paths do not show what kinds of value they go through."""
    tops = {path[0] for path in paths if path}
    if "__columns__" in tops or any(is_position(field) and field not in tops for field in fields):
        return [True] * len(paths)
    wanted = {*fields, *_NODE_COUNTS, *(f"{field}_{end}" for field in fields for end in ("batch", "ptr"))}
    wanted |= set() if tops & {*fields} else {"array"}  # all of a recarray
    return [
        not path
        or any(
            name in wanted or name.startswith(("__", "#")) for name in path[: 3 if path[0] in ("ndata", "edata") else 2]
        )
        for path in paths
    ]
