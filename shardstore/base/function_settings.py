"""A function's settings as a tree of digests: all that it was made with or names, whatever that is called."""

import copyreg
import functools
import hashlib
import os
import random
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .function_text import Picked, closure_of, definition_of, is_users, named_values, syntax
from .sizes import MIB

_FEW = 64  # a longer container is one setting
_LARGE = 16 * MIB  # such an array is read only once
_CONTAINERS = ("argparse", "collections", "types")  # their classes hold what the user put there
_VIEWS = {MappingProxyType: dict, type({}.keys()): set, type({}.values()): list, type({}.items()): dict}
_MEMBERS = {staticmethod: "__func__", classmethod: "__func__", property: "fget", functools.cached_property: "func"}
# A conversion seeds the generators itself, and most of the environment has nothing to do with it.
_NO_SETTINGS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, type(os.environ))
_NO_SETTINGS_BY_NAME = ("numpy.random.bit_generator.SeedSequence", "torch._C.Generator")


class Setting(NamedTuple):
    """A value. `own` is the digest of what is in none of its parts, and `whole` that of everything."""

    own: str
    parts: dict[str, "Setting"]
    whole: str

    @classmethod
    def of(cls, own: Any, parts: Iterable[tuple[str, "Setting"]] = ()) -> "Setting":
        named = dict(sorted(parts, key=lambda part: part[0]))
        return cls(own := _digest(own), named, _digest(own, [(name, part.whole) for name, part in named.items()]))

    def changes(self, later: "Setting", path: str = "") -> Iterator[str]:
        """Yield the path of each part that is another later on. A path is made of digests, as a key may be a secret."""
        if self.own != later.own:
            yield path
        elif self.whole != later.whole:
            for name in self.parts.keys() | later.parts.keys():
                if name in self.parts and name in later.parts:
                    yield from self.parts[name].changes(later.parts[name], _below(path, name))
                else:
                    yield _below(path, name)

    def without(self, paths: Collection[str], path: str = "") -> "Setting":
        """Return this but for the parts at these paths."""
        if not (inside := {one for one in paths if one.startswith(f"{path}/")}):
            return self
        kept = [(name, part) for name, part in self.parts.items() if _below(path, name) not in inside]
        return Setting.of(self.own, [(name, part.without(inside, _below(path, name))) for name, part in kept])


def _digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _below(path: str, name: str) -> str:
    return f"{path}/{_digest(name)[:6]}"


class Settings:
    """What a function has at `first`. What has changed since, as a cache or a count of calls does, is its state."""

    def __init__(self, function: Any) -> None:
        self._function, self._is_first = function, True
        self._large: dict[int, tuple[Any, Setting]] = {}  # each holds its value, so that no other gets its id
        self.first = self._walk()
        self._is_first = False

    def state(self) -> set[str]:
        return set(self.first.changes(self._walk()))

    def _walk(self) -> Setting:
        self._seen = dict(self._large)
        setting, self._seen = self._visit(self._function, False), {}
        return setting

    def _visit(self, value: Any, in_library: bool) -> Setting:
        if value is None or type(value) in (bool, int, str, bytes, float):
            return Setting.of(_plain(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, Setting.of("a cycle")
            try:
                setting = self._describe(value, in_library)
            except Exception:  # pickle cannot save it: a lock, a file, or a library's client that holds one
                if in_library:
                    raise
                setting = Setting.of(type(value).__qualname__)
            self._seen[id(value)] = value, setting
        return self._seen[id(value)][1]

    def _describe(self, value: Any, in_library: bool) -> Setting:
        cls = type(value)
        if issubclass(cls, _NO_SETTINGS) or f"{cls.__module__}.{cls.__qualname__}" in _NO_SETTINGS_BY_NAME:
            return Setting.of(cls.__qualname__)
        if cls in (list, tuple, set, frozenset, dict, *_VIEWS):
            return self._container(_VIEWS[cls](value) if cls in _VIEWS else value, in_library)
        if issubclass(cls, np.number | np.bool_) or (cls in (np.ndarray, np.memmap) and not value.dtype.hasobject):
            return self._array(value, np.asarray(value))
        if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor) and value.layout is torch.strided:
            is_narrow = value.is_quantized or (value.is_floating_point() and value.itemsize < 4)  # numpy lacks some
            return self._array(value, (value.detach().dequantize() if is_narrow else value).numpy(force=True))
        own, parts, in_library = _taken_apart(value)
        return Setting.of(own, [(name, self._visit(part, in_library)) for name, part in sorted(parts.items())])

    def _container(self, value: Any, in_library: bool) -> Setting:
        def text(item: Any) -> str:
            return ascii(item) if type(item) in (int, str, bytes, float) else self._visit(item, in_library).whole

        if isinstance(value, set | frozenset):
            return Setting.of(sorted(map(text, value)))
        names = list(map(text, value)) if type(value) is dict else list(map(str, range(len(value))))
        items = zip(names, list(value.values() if type(value) is dict else value))
        if len(names) > _FEW:
            return Setting.of(sorted((name, text(item)) for name, item in items))
        return Setting.of(sorted(names), [(name, self._visit(item, in_library)) for name, item in items])

    def _array(self, value: Any, array: Any) -> Setting:
        running, flat = hashlib.sha256(), array.reshape(-1) if array.flags.c_contiguous else array.flat
        if array.dtype.kind == "f" and array.size <= _FEW:
            digits = max(5, np.finfo(array.dtype).precision - 1)
            return Setting.of((str(value.dtype), array.shape, [_plain(number, digits) for number in flat]))
        for start in range(0, array.size, MIB):  # it may be a map of a file that is larger than memory
            running.update(flat[start : start + MIB].tobytes())
        setting = Setting.of((str(value.dtype), array.shape, running.hexdigest()))
        if array.nbytes > _LARGE and self._is_first:
            self._large[id(value)] = value, setting
        return setting


def _plain(value: Any, digits: int = 14) -> str:
    """A float's last digits may depend on the machine that worked it out."""
    return f"{value:.{digits}g}" if isinstance(value, float | np.floating) else ascii(value)


def _is_users_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is None or cls.__module__ == "__main__" or is_users(getattr(module, "__file__", None))


def _written(members: dict[str, Any]) -> dict[str, Any]:
    """Leave out what Python adds to a class or a module, such as a dataclass's __init__: its versions differ there."""

    def is_written(name: str, one: Any) -> bool:
        if name in ("__call__", "__getitem__") or not name.startswith("__"):
            return True
        return type(one) is FunctionType and is_users(one.__code__.co_filename) and definition_of(one) is not None

    return {name: one for name, one in members.items() if is_written(name, one)}


def _taken_apart(value: Any) -> tuple[Any, dict[str, Any], bool]:
    """Return what a value is, its parts, and whether those are a library's. A script's name is no part of it."""
    if isinstance(value, FunctionType):
        users = is_users(value.__code__.co_filename)
        parts = named_values(value) if users else closure_of(value)
        parts |= (
            {"its defaults": [value.__defaults__, value.__kwdefaults__], "its attributes": vars(value)} if users else {}
        )
        return syntax(definition_of(value)) if users else value.__qualname__, parts, False
    if type(value) is Picked:
        return "some parts", value, False
    if isinstance(value, MethodType):
        return "method", {"self": value.__self__, "function": value.__func__}, False
    if isinstance(value, functools.partial):
        return "partial", {"function": value.func, "arguments": value.args, **value.keywords}, False
    for cls, name in _MEMBERS.items():
        if isinstance(value, cls):
            return "member", {"function": getattr(value, name)}, False
    if isinstance(value, ModuleType):
        if not is_users(getattr(value, "__file__", None)):
            return value.__name__, {}, False
        own = {name: one for name, one in vars(value).items() if not isinstance(one, ModuleType)}
        return "module", _written(own), False
    if isinstance(value, type):
        members = {name: one for cls in value.__mro__[::-1] if _is_users_class(cls) for name, one in vars(cls).items()}
        return value.__qualname__, _written(members), False
    reducer = copyreg.dispatch_table.get(type(value))
    if isinstance(
        reduced := reducer(value) if reducer else value.__reduce_ex__(4), str
    ):  # a compiled function, or one behind a cache
        return reduced, {"function": getattr(value, "__wrapped__", None)}, False
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    parts = state if type(state) is dict and all(type(name) is str for name in state) else {"its state": state}
    rest = {"its class": type(value), "its arguments": arguments, "its items": [list(items or ()), dict(pairs or ())]}
    return "object", parts | rest, not (_is_users_class(type(value)) or type(value).__module__ in _CONTAINERS)
