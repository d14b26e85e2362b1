"""What `fields=` means, for converting and for opening alike. Values are light, and their parts may be anything."""

import copy
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from ..base.library import all_libraries, library_of
from ..base.values import Fields, Foreign, Path, TensorData
from ..errors import SourceError
from ..record import Origin, Record, new_record, wrapped_dict
from .nodes import key_label
from .objects import MAPPINGS, lighten

ATTRIBUTES = "__attrs__"  # a Zarr source's, which describe whichever of its arrays are kept
_LISTED_FIELDS = 30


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
        inner = names_of(wrapped_dict(light) if contents is light else contents)
        return [*light.__origin__.arg_names, *inner, *vars(light)]
    return _labels(library_of(light.kind).fields(light)) if type(light) is Foreign else []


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
        for key in chosen_keys(light, [*fields, ATTRIBUTES]):
            kept[key] = light[key]
        return kept
    if (items := _items(light)) is not None:
        chosen = [items[position] for position in _positions(len(items), fields)]
        return chosen if type(light) is np.ndarray else type(light)(chosen)
    if isinstance(light, np.ndarray | np.void) and light.dtype.names:
        array, names = np.asarray(light), chosen_keys(light.dtype.names, fields)
        # A view would still hold the bytes of the other fields.
        packed = np.empty(array.shape, [(name, array.dtype[name]) for name in names])
        for name in names:
            packed[name] = array[name]
        return packed if isinstance(light, np.ndarray) else packed[()]
    if type(light) is Record:
        return _keep_record(light, fields)
    return (library_of(light.kind).keep(light, fields) or light) if type(light) is Foreign else light


def select(value: Any, fields: Fields, what: str = "it") -> Any:
    """Return a live or light value with only these fields, all of which it must have. Errors call it `what`."""
    light = lighten(value)
    if missing := lacking(light, fields):
        if not (names := list(dict.fromkeys(names_of(light)))):
            raise SourceError(
                f"fields= needs something with fields, and {what} is {described(light)}",
                advice="Leave out fields= (--fields).",
            )
        listed = ", ".join(name[:60] for name in names[:_LISTED_FIELDS]) + ", ..." * (len(names) > _LISTED_FIELDS)
        hint = 'For the fields of its items, add split="items" (--split items).' * (
            type(light) is list and what == "it"
        )
        raise SourceError(f"{what} has no field {missing[0]!r}. Its fields are: {listed}", advice=hint)
    return keep(light, fields)


def chosen_keys(keys: Iterable[Any], fields: Fields, label: Callable[[Any], str] = key_label) -> list[Any]:
    """Return the keys that these fields name, in their order."""
    rank = {name: position for position, name in enumerate(dict.fromkeys(fields))}
    return sorted((key for key in keys if label(key) in rank), key=lambda key: rank[label(key)])


def _positions(count: int, fields: Fields, names: Sequence[str] = ()) -> list[int]:
    """To pass over a position that is missing or repeated would move the later ones up."""
    positions = [
        names.index(field) if field in names else int(field) for field in fields if field in names or is_position(field)
    ]
    if wrong := [position for position in positions if not -count <= position < count]:
        raise SourceError(
            f"a sample of {count} items has no field {wrong[0]}", advice="Choose fields that all samples have."
        )
    positions = [position % count for position in positions]
    if len(set(positions)) < len(positions):
        raise SourceError(
            f"fields={list(fields)} names one position twice", advice="Name it once, and copy it in a transform."
        )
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
        raise SourceError(
            f"a {origin.name} has a state that only its class can read", advice="Leave out fields= (--fields)."
        )
    if origin.items is not None:
        origin.items = keep(origin.items, fields)
    kept = new_record(origin)
    if origin.state is record:  # after self.__dict__ = self
        origin.state = kept
    attributes = vars(record)
    vars(kept).update({name: attributes[name] for name in chosen_keys(attributes, fields)})
    if contents is attributes.get("data") and "data" not in fields:
        vars(kept)["data"] = keep(contents, fields)
    elif "data" not in fields and (items := keep(wrapped_dict(record), [f for f in fields if f not in attributes])):
        vars(kept)["data"] = items
    return kept


def may_need(paths: Sequence[Path], fields: Fields) -> list[bool]:
    """For each path to a leaf, whether `keep` may keep it. Paths do not show what kinds of value they go through."""
    tops, wanted = {path[0] for path in paths if path}, set(fields)
    if any(is_position(field) and field not in tops for field in fields):
        return [True] * len(paths)
    also = {path for library in all_libraries() for path in library.also_read(paths, fields)}
    return [not path or path in also or any(may_name(step, wanted) for step in path[:2]) for path in paths]


def may_name(label: str, fields: Container[str]) -> bool:
    """Whether a step of a path may be kept: it is one of these fields, or bookkeeping, or a key without a label."""
    return label in fields or label.startswith(("__", "#"))
