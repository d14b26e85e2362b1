"""What `fields=` means, for converting and for opening alike. Values are light, and their parts may be anything."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import compress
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
    unknown = [name for name in fields if name not in names and not (is_position(name) and -count <= int(name) < 0)]
    return [name for name in unknown if "." not in name or not _has_path(light, name)]


def _has_path(light: Any, path: str) -> bool:
    found = []

    def look(label: str, part: Any) -> Any:
        if inner := below(label, [path]):
            part = lighten(part)
            found.append(not lacking(part, inner) or (type(part) is Foreign and inner[0] in _labels(part.parts)))
        return part

    _with_parts(light.parts if type(light) is Foreign else light, look)
    return any(found)


def below(label: str, fields: Fields) -> list[str]:
    """Return the rest of each dotted path that leads through a part.

    >>> below("obs", ["obs.arm.joints", "action"])
    ['arm.joints']
    """
    return [field[len(label) + 1 :] for field in fields if field.startswith(f"{label}.")]


def first_steps(field: str) -> list[str]:
    """Return the keys that a dotted path may start with, since keys may have dots too."""
    return [field[:at] for at, letter in enumerate(field) if letter == "."]


def keep(light: Any, fields: Fields) -> Any:
    """Return a value with those of these fields that it has, in this order. One without any fields stays as it is.

    A field that is no key of it is a dotted path.

    >>> keep({"a": 1, "b": {"x": 2, "y": 3}, "c": 4}, ["c", "b.y"]), keep((1, 2, 3), ["-1", "0"])
    ({'c': 4, 'b': {'y': 3}}, (3, 1))
    """
    if not any("." in field for field in fields):
        return _keep_parts(light, fields)
    names = set(names_of(light))
    paths = [field for field in fields if field not in names]
    if type(light) is Foreign:
        library = library_of(light.kind)
        is_cut = light.kind not in library.inner_fields and any(below(name, paths) for name in _labels(light.parts))
        return keep(light.parts, fields) if is_cut else _keep_parts(light, fields)

    def narrowed(label: str, part: Any) -> Any:
        if label in fields or not (inner := below(label, paths)):
            return part
        part = lighten(part)
        return keep(part.parts if type(part) is Foreign and not names_of(part) else part, inner)

    def tops(field: str) -> list[str]:
        steps = [] if field in names else first_steps(field)
        return [step for step in steps if step in names] or steps[:1] * is_position("".join(steps[:1])) or [field]

    return _keep_parts(_with_parts(light, narrowed), list(dict.fromkeys(top for one in fields for top in tops(one))))


def _with_parts(light: Any, change: Callable[[str, Any], Any]) -> Any:
    """Copy a container or an object with each part changed, given its label."""
    if type(light) in MAPPINGS:
        changed = light.copy()
        for key, part in light.items():
            changed[key] = change(key_label(key), part)
        return changed
    if (items := _items(light)) is not None:
        parts = [change(str(position), item) for position, item in enumerate(items)]
        return parts if type(light) is np.ndarray else type(light)(parts)
    if type(light) is not Record:
        return light
    record = new_record(origin := copy.copy(light.__origin__))
    vars(record).update(_with_parts(vars(light), change))
    if (contents := contents_of(light)) is vars(light).get("data") or wrapped_dict(light) is not None:
        record.data = _with_parts(record.data, change)  # type: ignore[attr-defined]
    elif type(contents) is tuple:
        named = dict(zip(map(str, range(len(contents))), origin.arg_names))
        args = _with_parts(contents, lambda at, item: change(at, change(named[at], item) if at in named else item))
        origin.args = (args,) if origin.how == "tuple" else args
    origin.items = _with_parts(origin.items, change)
    origin.state = record if origin.state is light else origin.state
    return record


def _keep_parts(light: Any, fields: Fields) -> Any:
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
    if dotted := [field for field in fields if "." in field and field not in tops]:
        steps, inside = {step for field in dotted for step in first_steps(field)}, defaultdict(list)
        for path in paths:
            for depth in (at + 1 for at, step in enumerate(path[:2]) if step in steps):
                inside[path[:depth]].append(path[depth:])
        for top, rest in inside.items():
            also.update(top + path for path in compress(rest, may_need(rest, below(top[-1], dotted))))
    return [not path or path in also or any(may_name(step, wanted) for step in path[:2]) for path in paths]


def may_name(label: str, fields: Container[str]) -> bool:
    """Whether a step of a path may be kept: it is one of these fields, or bookkeeping, or a key without a label."""
    return label in fields or label.startswith(("__", "#"))
