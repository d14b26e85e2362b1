"""One module per library: each takes the library's objects apart into light forms, and builds them again.

An adapter has `take_apart(value)`, which returns a light form or None, and `build(foreign, find_class)`, whose
parts are real values by then. It imports its library inside those functions only.
"""

from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

from ..errors import ShardstoreError
from ..values import FindClass, Foreign

# Top-level package -> adapter module.
_ADAPTERS = {"torch": "torch"}


@lru_cache(maxsize=1024)
def _adapters_for(cls: type) -> list[ModuleType]:
    packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return [import_module(f"{__name__}.{_ADAPTERS[package]}") for package in packages if package in _ADAPTERS]


def take_apart(value: Any) -> Any:
    """Return the light form of a library's object, or None if no adapter knows it."""
    for adapter in _adapters_for(type(value)):
        if (light := adapter.take_apart(value)) is not None:
            return light
    return None


def build(foreign: Foreign, find_class: FindClass) -> Any:
    """Return the library's object for a light form."""
    name = foreign.kind.partition(".")[0]
    if name not in _ADAPTERS.values():
        raise ShardstoreError(f"this version cannot build a {foreign.kind!r}. Upgrade shardstore.")
    return import_module(f"{__name__}.{name}").build(foreign, find_class)


def find_value(name: str) -> Any:
    """Return a library's class or constant that may stand for its stored name, or None. Only a fixed list does."""
    return None


def columns(foreign: Foreign) -> Any | None:
    """Return what `split="rows"` cuts a light form into: a dict of columns or one column. None if it has no rows."""
    return None
