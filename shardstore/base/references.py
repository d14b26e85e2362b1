"""One walk over all that a function holds or names. It imports nothing, and stops at no depth or size."""

import contextlib
import functools
import gc
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NOT_ENTERED = sys.stdlib_module_names | {"numpy", "torch", "shardstore"}  # their code has no generator of its own
_OPAQUE = ("builtins", "functools", "itertools", "_thread")  # a cache or an iterator shows parts only to the collector
_PLAIN = (str, bytes, int, float, type(None), CodeType, FrameType, np.generic)
_CONTAINERS = frozenset({list, tuple, deque, dict, set, frozenset})
_SLICE = 1000


class _Far(NamedTuple):
    """A part that may depend on what a process has imported, or on a library's version."""

    value: Any


def find(function: Any, is_wanted: Callable[[Any], Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each wanted value with whether it is far. Those come last, so the others' places never depend on them."""
    seen: dict[int, Any] = {}
    near, far = deque([function]), deque[Any]()
    for waiting in (near, far):
        while waiting:
            value = waiting.popleft()
            if type(value) is _Far:
                far.append(value.value)
            elif not issubclass(type(value), _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                if is_wanted(value):
                    yield value, waiting is far
                else:
                    waiting.extend(_parts(value, is_wanted))


def _parts(value: Any, is_wanted: Callable[[Any], Any]) -> Iterator[Any]:
    cls = type(value)
    if cls is FunctionType:
        yield from _of_function(value)
    elif cls in (MethodType, BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif cls in (staticmethod, classmethod, property):
        yield value.fget if cls is property else value.__func__
    elif issubclass(cls, type):
        members = [member for _, member in sorted(vars(value).items())]
        if _is_installed(module := sys.modules.get(value.__module__)):
            # Its methods name the whole library. What it and its module hold is enough, as for MONAI's transforms.
            yield from (*filter(is_wanted, members), _Far(module))
        else:
            yield from members
        yield from value.__bases__
    elif issubclass(cls, ModuleType):
        if cls is ModuleType and _is_entered(value.__name__):
            yield from map(_Far, filter(is_wanted, list(vars(value).values())))
    elif (items := _items(value)) is not None:
        yield from items
        yield from map(_Far, _attributes(value)) if cls not in _CONTAINERS and cls is not np.ndarray else ()
    elif not str(cls.__module__).startswith("logging"):  # a logger leads to every other, and to their streams
        yield from _attributes(value)


def _items(value: Any) -> Iterable[Any] | None:
    """Return what a container holds, or None for another kind of value."""
    cls = type(value)
    if issubclass(cls, functools.partial):
        return value.func, value.args, value.keywords
    if issubclass(cls, np.random.Generator):
        return [value.bit_generator]
    if issubclass(cls, np.ndarray):
        return [array.ravel().tolist()] if (array := np.asarray(value)).dtype.hasobject else ()
    # A subclass's own methods may do anything: some of transformers' mappings import every model.
    base: Any = next((one for one in (list, tuple, deque, dict) if issubclass(cls, one)), None)
    if base is None:
        return None
    items = [*(dict.values(value) if base is dict else ()), *base.__iter__(value)]
    parts = (items[start : start + _SLICE] for start in range(0, len(items), _SLICE))
    return items if len(items) < _SLICE else [item for part in parts if not _is_table(part) for item in part]


def _is_table(level: list[Any]) -> bool:
    """Whether these are only containers of plain values. It is a shortcut: millions of them need no loop in Python."""
    for _ in range(8):  # what is deeper, or a cycle, is left to the walk
        kinds = list(map(type, level))
        if not all(kind in _CONTAINERS or issubclass(kind, _PLAIN) for kind in set(kinds)):
            return False
        if not (inner := list(compress(level, map(_CONTAINERS.__contains__, kinds)))):
            return True
        level = gc.get_referents(*dict(zip(map(id, inner), inner)).values())
    return False


def _attributes(value: Any) -> Iterator[Any]:
    with contextlib.suppress(Exception):  # it has both attributes and slots, whatever its class defines
        yield object.__getstate__(value)
    yield from gc.get_referents(value) if type(value).__module__ in _OPAQUE else [type(value)]


def _of_function(function: FunctionType) -> Iterator[Any]:
    held = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    yield from (function.__defaults__, function.__kwdefaults__, vars(function), *held)
    if not _is_entered(function.__globals__.get("__name__")):
        return
    names = list(dict.fromkeys(_names(function.__code__)))
    modules: set[int] = set()
    yield from _named(names, function.__globals__, modules)
    # Those that it imports as it runs are named too. One that is not there yet is found after the first call.
    package = function.__globals__.get("__package__")
    imported = [sys.modules.get(name) or sys.modules.get(f"{package}.{name}") for name in names]
    for module in (*held, *imported):
        yield from map(_Far, _within(names, module, modules))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if type(inner) is CodeType else ()


def _named(names: list[str], space: dict[str, Any], modules: set[int]) -> Iterator[Any]:
    """Yield what these names may mean, also as in `helpers.rng`."""
    for value in [space[name] for name in names if name in space]:
        yield value
        yield from _within(names, value, modules)


def _within(names: list[str], module: Any, modules: set[int]) -> Iterator[Any]:
    if type(module) is ModuleType and id(module) not in modules and _is_entered(module.__name__):
        modules.add(id(module))
        yield from _named(names, vars(module), modules)


def _is_installed(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return file.startswith(INSTALLED) if file else getattr(module, "__name__", "") in sys.stdlib_module_names


def _is_entered(module: Any) -> bool:
    return str(module).partition(".")[0] not in _NOT_ENTERED
