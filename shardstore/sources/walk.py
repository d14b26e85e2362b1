"""Going through a light tree. A store keeps containers once, but arrays and text at every mention."""

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from ..base.limits import MAX_DTYPE_FIELDS, past_limit
from ..base.values import Foreign, TensorData
from ..record import Record
from ..tree.objects import MAPPINGS, SEQUENCES, SETS

_NUMBERS = {int, float, bool, type(None), complex}
_COLLECTIONS = {*SEQUENCES, *SETS}


class Walk(NamedTuple):
    """What a tree holds."""

    nbytes: int  # of its arrays, text and numbers
    steps: int  # the values that had to be looked at
    shared: bool  # whether any container is mentioned twice
    containers: list[Any]
    watched: list[Any]
    others: list[Any]  # values of the less common types


def check_fields(dtype: np.dtype[Any]) -> None:
    """Count a dtype's fields at all depths. Fields that share a dtype can multiply."""
    total, todo = 0, [dtype]
    while todo:
        inner = todo.pop().base
        todo += [inner[name] for name in inner.names or ()]
        total += sum(1 + len(name) // 64 for name in inner.names or ())
        if total > MAX_DTYPE_FIELDS:
            raise past_limit(f"a dtype's fields, {MAX_DTYPE_FIELDS:,}")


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
        return [vars(value), *origin.args, origin.kwargs or None, origin.items, origin.state]
    if cls in MAPPINGS:
        return [*value, *value.values(), getattr(value, "default_factory", None), getattr(value, "__dict__", None)]
    if cls is np.ndarray:
        return [*value.flat]
    return [value.start, value.stop, value.step] if cls is slice else None


def walk(root: Any, watch: Container[int] = ()) -> Walk:
    """Walk a tree without recursion. Values whose ids are in `watch` are not entered."""
    nbytes, steps, shared = 0, 0, False
    seen: dict[int, Any] = {}
    watched, others = [], []
    todo = [root]
    while todo:
        value = todo.pop()
        cls = type(value)
        if cls is str or cls is bytes or cls is bytearray:
            nbytes += len(value)
        elif cls is TensorData:
            nbytes += value.array.nbytes
        elif cls in _NUMBERS:
            nbytes += 8
        elif cls is np.ndarray and value.dtype.kind != "O":
            nbytes += value.nbytes
        elif id(value) in seen:
            shared = shared or cls is not tuple or bool(value)
        elif id(value) in watch:
            watched.append(value)
        elif (parts := _parts(value)) is None:
            others.append(value)
        else:
            seen[id(value)] = value
            if len(parts) < 32 or not _NUMBERS.issuperset(map(type, parts)):
                todo += parts
                steps += len(parts)
            else:
                nbytes += 8 * len(parts)
    return Walk(nbytes, steps, shared, list(seen.values()), watched, others)
