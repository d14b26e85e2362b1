"""How large a light tree becomes in a store, which keeps containers once but arrays and text at every mention."""

import re
from collections.abc import Container
from datetime import datetime, time, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ..base.values import Array, Foreign, TensorData
from ..record import Placeholder, Record
from ..tree.objects import MAPPINGS, SEQUENCES, SETS
from .failures import damaged
from .limits import MAX_DTYPE_FIELDS

MENTION = 16  # the bytes counted for any value

_FIXED = {float, bool, type(None), complex}
_COLLECTIONS = {*SEQUENCES, *SETS}


class Weight(NamedTuple):
    """The result of a walk."""

    size: int
    shared: bool  # whether any container is mentioned twice
    containers: list[Any]
    watched: list[Any]
    others: list[Any]  # values of the less common types


def count_fields(dtype: np.dtype[Any]) -> int:
    """Return the number of a dtype's fields at all depths. Fields that share a dtype can multiply."""
    total, todo = 0, [dtype]
    while todo:
        inner = todo.pop().base
        todo += [inner[name] for name in inner.names or ()]
        total += sum(1 + len(name) // 64 for name in inner.names or ())
        if total > MAX_DTYPE_FIELDS:
            raise damaged(f"a dtype has more than {MAX_DTYPE_FIELDS:,} fields")
    return total


def array_size(array: Array) -> int:
    """An empty array counts by its longest axis, since each of its rows can become a sample."""
    size = array.nbytes or max(array.shape, default=0)
    if array.dtype.metadata:
        size += weigh(dict(array.dtype.metadata)).size
    return size + MENTION * count_fields(array.dtype) if array.dtype.names else size


def _parts(value: Any) -> list[Any] | None:
    cls = type(value)
    if cls in _COLLECTIONS:
        return list(value)
    if cls is dict:
        return [*value, *value.values()]
    if cls is Foreign:
        return [value.parts, value.meta] if value.meta else [value.parts]
    if cls is Record:
        origin = value.__origin__
        return [vars(value), origin.name, *origin.args, origin.kwargs or None, origin.items, origin.state]
    if cls in MAPPINGS:
        return [*value, *value.values(), getattr(value, "default_factory", None), getattr(value, "__dict__", None)]
    if cls is np.ndarray:
        return [*value.flat]
    return [value.start, value.stop, value.step] if cls is slice else None


def plain_size(value: Any) -> int:
    """Return the size of a less common value that has no parts."""
    if isinstance(value, np.generic):
        return array_size(np.asarray(value))
    if isinstance(value, np.dtype):
        return MENTION * count_fields(value)
    if isinstance(value, range | Fraction):
        numbers = (value.start, value.stop, value.step) if isinstance(value, range) else value.as_integer_ratio()
        return sum(number.bit_length() for number in numbers) // 4
    if isinstance(value, Placeholder):
        return len(value.stored_name)
    if isinstance(value, re.Pattern):
        return len(value.pattern)
    if isinstance(value, datetime | time):
        value = value.tzinfo
    return len(str(value)) if isinstance(value, Decimal | PurePath | timezone) else 0


def weigh(root: Any, watch: Container[int] = ()) -> Weight:
    """Walk a tree without recursion. Values whose ids are in `watch` are not entered."""
    size, shared = 0, False
    seen: dict[int, Any] = {}
    watched, others = [], []
    todo = [root]
    while todo:
        value = todo.pop()
        cls = type(value)
        if cls is str or cls is bytes or cls is bytearray:
            size += len(value)
        elif cls is TensorData:
            size += value.array.nbytes or array_size(value.array)
        elif cls is int:
            size += value.bit_length() >> 3
        elif cls in _FIXED:
            pass
        elif cls is np.ndarray and value.dtype.kind != "O":
            size += array_size(value)
        elif id(value) in seen:
            shared = shared or cls is not tuple or bool(value)
        elif id(value) in watch:
            watched.append(value)
        elif (parts := _parts(value)) is None:
            size += plain_size(value)
            others.append(value)
        else:
            seen[id(value)] = value
            size += MENTION * len(parts)
            if len(parts) < 32 or not _FIXED.issuperset(map(type, parts)):
                todo += parts
    return Weight(size, shared, list(seen.values()), watched, others)
