"""One module per library: each takes the library's objects apart into light forms, and builds them again.

An adapter has `take_apart(value)`, which returns a light form or None, and `build(foreign, find_class)`, whose
parts are real values by then. It imports its library inside those functions only. Its `..._form` functions make
the light forms, for `take_apart` and for the decoders of files alike.

A part whose name starts and ends with "__" is bookkeeping and no field: choosing fields must keep it.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from ..base.values import Array, FindClass, Foreign
from ..errors import ShardstoreError

# Top-level package -> adapter module.
_ADAPTERS = {
    "dgl": "dgl",
    "numpy": "numpy",
    "pandas": "pandas",
    "scipy": "scipy",
    "torch": "torch",
    "torch_geometric": "pyg",
}
# The kinds whose parts the user named. The parts of any other kind are all needed to build it.
_WITH_FIELDS = {"pandas.frame", "pyg.batch", "pyg.data", "pyg.hetero", "dgl.graph"}

Path = tuple[str, ...]


@cache
def _adapter(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}.parts")


@lru_cache(maxsize=1024)
def _adapters_for(cls: type) -> list[ModuleType]:
    packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return [_adapter(_ADAPTERS[package]) for package in packages if package in _ADAPTERS]


@lru_cache(maxsize=256)
def _adapter_of(kind: str) -> ModuleType:
    name = kind.partition(".")[0]
    if name not in _ADAPTERS.values():
        raise ShardstoreError(f"this version cannot build a {kind!r}. Upgrade shardstore.")
    return _adapter(name)


def take_apart(value: Any) -> Any:
    """Return the light form of a library's object, or None if no adapter knows it."""
    cls: type = type(value)
    for adapter in _adapters_for(cls):
        if (light := adapter.take_apart(value)) is not None:
            return light
    return None


def build(foreign: Foreign, find_class: FindClass) -> Any:
    """Return the library's object for a light form."""
    try:
        built = _adapter_of(foreign.kind).build(foreign, find_class)
    except (ShardstoreError, MemoryError):
        raise
    except Exception as error:
        raise ShardstoreError(
            f"a stored {foreign.kind} cannot be built ({type(error).__name__}: {str(error)[:300]}). "
            "Its source may have been damaged, or it may need another version of that library."
        ) from error
    if built is None:
        raise ShardstoreError(f"this version cannot build a {foreign.kind!r}. Upgrade shardstore.")
    return built


def is_field(kind: str, name: Any) -> bool:
    """Whether a part of this kind of light form may be left out."""
    return kind in _WITH_FIELDS and not (isinstance(name, str) and name.startswith("__") and name.endswith("__"))


def find_value(name: str) -> Any:
    """Return a library's class or constant that may stand for its stored name, or None. Only a fixed list does."""
    if name.startswith("torch_geometric."):
        return _adapter("pyg").find_value(name)
    return _adapter("torch").find_value(name) if name.startswith("torch.") else None


def columns(foreign: Foreign) -> Any | None:
    """Return what `split="rows"` cuts a light form into: a dict of columns or one column. None if it has no rows."""
    find = getattr(_adapter_of(foreign.kind), "columns", None)
    return find(foreign) if find else None


def measure(
    kind: str,
    meta: dict[str, Any],
    shapes: dict[Path, Array],
    value: Callable[[Path], Array],
    what: Literal["nodes", "edges"],
) -> Array | None:
    """Return the node or edge counts of n graphs of one structure, or None if only the built graphs can tell.

    `shapes` has each leaf's (n, ndim) shapes by its path under the graph, in the order of the nodes. `value` returns
    a small leaf's values for all n graphs, joined flat.
    """
    count = getattr(_adapter_of(kind), "measure", None)
    return count(kind, meta, shapes, value, what) if count and shapes else None
