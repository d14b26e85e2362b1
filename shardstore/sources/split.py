"""An object, light or live, to its items and its chosen fields, and which splits fit it."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from ..base.library import all_libraries, as_dataset
from ..base.limits import MAX_REPEATS, check_disk, past_limit
from ..base.values import Fields, Items
from ..columns.template import RowTemplate
from ..errors import ShardstoreError, SourceError
from ..record import Record
from ..tree.fields import ATTRIBUTES, contents_of, described, is_position, lacking, names_of, select
from ..tree.nodes import key_label
from ..tree.objects import MAPPINGS, lighten
from .walk import walk

_DROPPING = "transform=list (--transform builtins:list), or dict for a mapping"


def _joined(value: Any, fields: Fields | None = None) -> Items | None:
    """Return the items that a library has joined into a value, such as the graphs of a batch."""
    light = lighten(value)
    return next(filter(None, (library.items(light, value, fields) for library in all_libraries())), None)


def _with_attributes(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Return a mapping's items. A Zarr group's attributes are none: each member gets the group's and its own."""
    try:
        attributes = dict(json.loads(mapping.get(ATTRIBUTES, "")))
    except (TypeError, ValueError):
        return list(mapping.items())
    by_member: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, own in attributes.items():
        by_member[str(path)[1:].partition("/")[0]][path] = own
    return [
        (
            key,
            (value if type(value) is dict else {"data": value})
            | {ATTRIBUTES: json.dumps(by_member[""] | by_member[key])},
        )
        for key, value in mapping.items()
        if key != ATTRIBUTES
    ]


def _as_items(value: Any) -> Items | None:
    """Return the items of a container or of joined graphs, or None for any other value."""
    if joined := _joined(value):
        return joined
    contents = contents_of(lighten(value))
    if type(contents) in MAPPINGS:
        contents = _with_attributes(contents)
    elif type(contents) is deque or (
        type(contents) is np.ndarray and contents.dtype.kind == "O" and contents.ndim == 1
    ):
        contents = list(contents)
    return Items(len(contents), contents.__getitem__) if type(contents) in (list, tuple) else None


def _check_no_attributes(light: Any) -> None:
    """A container of the user's class may have attributes or a state, which no item would keep."""
    contents = contents_of(light)
    # Those of a state_dict only say which versions of torch's layers it is for.
    if type(light) in MAPPINGS and (lost := [name for name in getattr(light, "__dict__", ()) if name != "_metadata"]):
        raise SourceError(f'split="items" would lose its attributes {lost[:5]}', advice=f"To drop them: {_DROPPING}.")
    if type(light) is Record and contents is not light:
        mirrored = contents if type(contents) in MAPPINGS else ()  # as an attribute dict has them
        if lost := [name for name, value in vars(light).items() if value is not contents and name not in mirrored]:
            raise SourceError(
                f'split="items" would lose its attributes {lost[:5]}',
                advice=f"Put them into the items with transform= (--transform), or drop them: {_DROPPING}.",
            )
        if not isinstance(light.__origin__.state, NoneType | dict | Record):  # an attribute dict is its own state
            raise SourceError(
                'split="items" would lose its state',
                advice=f"Leave out split= (--split), or drop the state: {_DROPPING}.",
            )


def _check_sharing(light: Any, joined: Items, room: int | None) -> None:
    """What several items refer to is stored with each of them, and may be the whole of them again."""
    whole, nbytes, steps = walk(light), 0, 0
    check_disk(whole.nbytes, room)
    for done in range(1, joined.size + 1 if whole.shared else 0):
        item = walk(joined.get(done - 1))
        nbytes, steps = nbytes + item.nbytes, steps + item.steps
        if steps > 16 * whole.steps or done == joined.size:  # by then, the first items speak for the rest
            check_disk(nbytes * joined.size // done, room)
            if steps * joined.size // done > max(MAX_REPEATS // 16, 1000 * whole.steps):
                raise past_limit(
                    f"the walk of shared parts: each of its {joined.size:,} items would be stored with its own copy "
                    f"of about {steps // done:,} values that they share",
                    "Leave out what they share with fields= (--fields), or leave out split= (--split).",
                )
            return


def items(obj: Any, room: int | None = None) -> Iterator[Any]:
    """Yield the samples of split="items".

    >>> list(items({"a": 1, "b": 2}))
    [('a', 1), ('b', 2)]
    """
    joined = _as_items(obj)
    if joined is None:
        raise SourceError(
            f'split="items" needs a list, a tuple, a dict or joined graphs, and this is {described(lighten(obj))}',
            advice='Use split="rows" (--split rows) for arrays and tables, transform= (--transform) to reach a list '
            "inside it, or no split.",
        )
    _check_no_attributes(lighten(obj))
    _check_sharing(obj, joined, room)
    return map(joined.get, range(joined.size))


def choose_fields(obj: Any, fields: Fields | None, split: str | None) -> Any:
    """Return an object with only these fields, in this order.

    Under split="items" they are the fields of each item, unless they are all keys of the dict or positions in the
    tuple that is to be split. The values of a dict are its items here.

    >>> choose_fields([{"x": 1, "y": 2}], ["y"], "items"), choose_fields({"a": 1, "b": 2}, ["b", "a"], None)
    ([{'y': 2}], {'b': 2, 'a': 1})
    """
    if fields is None:
        return obj
    if split == "rows" and type(rows := contents_of(lighten(obj))) is list:  # its positions are rows, and no fields
        return [select(row, fields, f"its item {position}") for position, row in enumerate(rows)]
    if split != "items":
        return select(obj, fields)
    if joined := _joined(obj, fields):
        return list(map(joined.get, range(joined.size)))
    contents, joined = contents_of(lighten(obj)), _as_items(obj)
    if joined is None or (type(contents) in (tuple, *MAPPINGS) and not lacking(contents, fields)):
        return select(obj, fields)
    if type(contents) in MAPPINGS:
        if not any(names_of(lighten(value)) for value in contents.values()):
            return select(obj, fields)
        return {
            key: value if key_label(key) == ATTRIBUTES else select(value, fields, f"its item {key_label(key)[:60]}")
            for key, value in contents.items()
        }
    if type(contents) is list and all(map(is_position, fields)) and not any(names_of(lighten(x)) for x in contents):
        return select(obj, fields)
    return [select(joined.get(i), fields, f"its item {i}") for i in range(joined.size)]


def fitting_splits(obj: Any) -> dict[str, int]:
    """Return how many samples each split would give, for those that fit.

    >>> fitting_splits({"x": np.zeros((5, 2)), "y": np.zeros(5)})
    {'items': 2, 'rows': 5}
    """
    try:
        if dataset := as_dataset(obj):
            return {"items": dataset.size, "rows": dataset.size}
    except SourceError:
        return {}
    found = {}
    with suppress(SourceError):
        if joined := _as_items(obj):
            found["items"] = joined.size
    with suppress(ShardstoreError):
        found["rows"] = RowTemplate(obj).count
    return found
