"""Taking an object's items, and telling which splits fit it. Objects may be light or live."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from ...columns.rows import count_rows
from ...errors import ShardstoreError, SourceError
from ...libraries.torch.datasets import as_dataset, is_dataset
from ...record import Record
from ...tree.fields import contents_of, described
from ...tree.objects import MAPPINGS, lighten
from ..expansion import weigh
from ..limits import OBJECT_BYTES, allowance
from .graphs import Joined, joined_graphs

_DROPPING = "transform=list (--transform builtins:list), or dict for a mapping"


def as_items(value: Any) -> Joined | None:
    """Return the items of a container or of joined graphs, or None for any other value."""
    if joined := joined_graphs(value):
        return joined
    contents = contents_of(lighten(value))
    if type(contents) in MAPPINGS:
        contents = list(contents.items())
    elif type(contents) is deque or (
        type(contents) is np.ndarray and contents.dtype.kind == "O" and contents.ndim == 1
    ):
        contents = list(contents)
    return Joined(len(contents), contents.__getitem__) if type(contents) in (list, tuple) else None


def _check_no_attributes(light: Any) -> None:
    """A container of the user's class may have attributes or a state, which no item would keep."""
    contents = contents_of(light)
    # Those of a state_dict only say which versions of torch's layers it is for.
    if type(light) in MAPPINGS and (lost := [name for name in getattr(light, "__dict__", ()) if name != "_metadata"]):
        raise SourceError(f'split="items" would lose its attributes {lost[:5]}. To drop them: {_DROPPING}.')
    if type(light) is Record and contents is not light:
        mirrored = contents if type(contents) in MAPPINGS else ()  # as an attribute dict has them
        if lost := [name for name, value in vars(light).items() if value is not contents and name not in mirrored]:
            raise SourceError(
                f'split="items" would lose its attributes {lost[:5]}. Put them into the items with transform= '
                f"(--transform), or drop them: {_DROPPING}."
            )
        if not isinstance(light.__origin__.state, NoneType | dict | Record):  # an attribute dict is its own state
            raise SourceError(
                f'split="items" would lose its state. Leave out split= (--split), or drop the state: {_DROPPING}.'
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
                    "the space. Leave out what they share with fields= (--fields), or leave out split= (--split)."
                )


def items(obj: Any) -> Iterator[Any]:
    """Yield the samples of split="items".

    >>> list(items({"a": 1, "b": 2}))
    [('a', 1), ('b', 2)]
    """
    joined = as_items(obj)
    if joined is None:
        raise SourceError(
            f'split="items" needs a list, a tuple, a dict or joined graphs, and this is {described(lighten(obj))}. '
            'Use split="rows" (--split rows) for arrays and tables, transform= (--transform) to reach a list '
            "inside it, or no split."
        )
    _check_no_attributes(lighten(obj))
    _check_sharing(obj, joined)
    return map(joined.get, range(joined.size))


def fitting_splits(obj: Any) -> dict[str, int]:
    """Return how many samples each split would give, for those that fit.

    >>> fitting_splits({"x": np.zeros((5, 2)), "y": np.zeros(5)})
    {'items': 2, 'rows': 5}
    """
    found: dict[str, int] = {}
    if is_dataset(obj):
        with suppress(SourceError):
            if dataset := as_dataset(obj):
                found = {"items": dataset.size, "rows": dataset.size}
        return found
    with suppress(SourceError):
        if joined := as_items(obj):
            found["items"] = joined.size
    with suppress(ShardstoreError):
        found["rows"] = count_rows(obj)
    return found
