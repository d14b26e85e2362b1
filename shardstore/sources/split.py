"""Choosing an object's fields, and taking its items. Objects may be light or live."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .. import adapters
from ..adapters.pandas_forms import frame_labels
from ..errors import ShardstoreError, SourceError
from ..record import Record, new_record
from ..tree.nodes import key_label
from ..tree.objects import MAPPINGS, lighten
from ..tree.rows import count_rows
from ..values import Foreign, TensorData
from .expansion import weigh
from .graphs import Joined, joined_graphs
from .limits import OBJECT_BYTES, allowance

_LISTED_FIELDS = 30


def _what(light: Any) -> str:
    if type(light) is Foreign:
        return f"a {light.kind}"
    if type(light) is Record:
        return f"a {light.__origin__.name}"
    return (
        "a tensor"
        if type(light) is TensorData
        else "an array"
        if isinstance(light, np.ndarray)
        else f"a {type(light).__name__}"
    )


def _contents(light: Any) -> Any:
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


def _as_items(value: Any) -> Joined | None:
    if joined := joined_graphs(value):
        return joined
    contents = _contents(lighten(value))
    if type(contents) in MAPPINGS:
        contents = list(contents.items())
    elif type(contents) is deque or (
        type(contents) is np.ndarray and contents.dtype.kind == "O" and contents.ndim == 1
    ):
        contents = list(contents)
    return Joined(len(contents), contents.__getitem__) if type(contents) in (list, tuple) else None


def _check_no_attributes(light: Any) -> None:
    """A container of the user's class may have attributes, which no item would keep."""
    contents = _contents(light)
    if type(light) is Record and contents is not light:
        mirrored = contents if type(contents) in MAPPINGS else ()  # as an attribute dict has them
        if lost := [name for name, value in vars(light).items() if value is not contents and name not in mirrored]:
            raise SourceError(
                f'split="items" would lose its attributes {lost[:5]}. Put them into the items with transform=, or '
                "drop them: transform=list (--transform builtins:list), or dict for a mapping."
            )


def _check_sharing(light: Any, joined: Joined) -> None:
    """What several items refer to is stored with each of them, and may be the whole of them again."""
    whole = weigh(light)
    if whole.shared:
        limit, total = allowance(OBJECT_BYTES, whole.size), 0
        for position in range(joined.size):
            total += weigh(joined.get(position)).size
            # Once the first items outweigh the whole many times over, they speak for the rest.
            if total * (joined.size / (position + 1) if total > 16 * whole.size else 1) > limit:
                raise SourceError(
                    f"its items share so much that storing each by itself would take over {OBJECT_BYTES[1]} times "
                    "the space. Leave out what they share with fields=, or leave out split=."
                )


def items(obj: Any) -> Iterator[Any]:
    """Yield the samples of split="items".

    >>> list(items({"a": 1, "b": 2}))
    [('a', 1), ('b', 2)]
    """
    joined = _as_items(obj)
    if joined is None:
        raise SourceError(
            f'split="items" needs a list, a tuple, a dict or joined graphs, and this is {_what(lighten(obj))}. '
            'Use split="rows" for arrays and tables, transform= to reach a list inside it, or no split.'
        )
    _check_no_attributes(lighten(obj))
    _check_sharing(obj, joined)
    return map(joined.get, range(joined.size))


def fitting_splits(obj: Any) -> dict[str, int]:
    """Return how many samples each split would give, for those that fit.

    >>> fitting_splits({"x": np.zeros((5, 2)), "y": np.zeros(5)})
    {'items': 2, 'rows': 5}
    """
    found = {}
    with suppress(SourceError):
        if joined := _as_items(obj):
            found["items"] = joined.size
    with suppress(ShardstoreError):
        found["rows"] = count_rows(obj)
    return found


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
        contents = _contents(light)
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
    origin, contents = copy.copy(record.__origin__), _contents(record)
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
            raise SourceError(f"fields= needs something with fields, and {what} is {_what(light)}. Leave out fields=.")
        listed = ", ".join(name[:60] for name in list(names)[:_LISTED_FIELDS]) + ", ..." * (len(names) > _LISTED_FIELDS)
        hint = ' For the fields of its items, add split="items".' if type(light) is list and what == "it" else ""
        raise SourceError(f"{what} has no field {missing[0]!r}. Its fields are: {listed}.{hint}")
    return _keep(light, frozenset(fields))


def _select_in_graph_sample(sample: Any, fields: Sequence[str], what: str) -> Any:
    """The samples of a saved DGL list are (graph, labels), and a field may be in either."""
    if type(sample) is not tuple:
        return _select(sample, fields, what)
    graph, labels = sample
    return _select(graph, [field for field in fields if field not in labels], what), _keep(labels, frozenset(fields))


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
    contents, joined = _contents(lighten(obj)), _as_items(obj)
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
