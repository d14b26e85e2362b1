"""Telling whether a transform or a source is the one that an earlier run had."""

import functools
import hashlib
import io
import logging
import os
import pickle
import sys
import sysconfig
import uuid
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from google_crc32c import extend

from ..files import is_remote
from ..sizes import MIB
from ..sources.find import Source
from ..store.records import Taken

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def digest(*parts: Any) -> str:
    """Return a short hash of plain values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def function_digest(function: Any) -> str:
    """Return a hash of a callable's code and of the values that it uses. If in doubt, it matches no other."""
    try:
        return digest(_describe(function, {}))
    except Exception:
        return uuid.uuid4().hex[:16]


def _describe(value: Any, seen: dict[int, Any]) -> Any:
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return value
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, logging.Logger | io.IOBase):  # where it reports to changes no result
        return type(value).__name__
    if isinstance(value, list | tuple | set | frozenset | dict):
        parts = [ascii(_describe(part, seen)) for part in (value.items() if isinstance(value, dict) else value)]
        return sorted(parts) if isinstance(value, set | frozenset) else parts
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _describe(value.co_consts, seen)
    if isinstance(getattr(value, "__wrapped__", None), FunctionType) and not isinstance(value, FunctionType):
        return _describe(value.__wrapped__, seen)  # as under functools.cache
    if isinstance(value, FunctionType | type):
        name = (value.__module__, value.__qualname__)
        if id(value) in seen:
            return name
        seen[id(value)] = value
        if isinstance(value, type):
            return name, _describe(_members(value), seen)
        if value.__code__.co_filename.startswith(_INSTALLED):  # a library's globals lead everywhere
            return name, _describe([value.__code__, _enclosed(value)], seen)
        used = {key: value.__globals__[key] for key in _names(value.__code__) if key in value.__globals__}
        return _describe([value.__code__, value.__defaults__, value.__kwdefaults__, _enclosed(value), used], seen)
    if isinstance(value, MethodType):
        return _describe([value.__func__, value.__self__], seen)
    if isinstance(value, functools.partial):
        return _describe([value.func, value.args, value.keywords], seen)
    if hasattr(value, "detach"):  # a tensor's pickle holds its address
        return str(value.dtype), _describe(value.detach().cpu().double().numpy(), seen)
    if hasattr(value, "__dict__") and not hasattr(value, "__array__") and vars(value):
        if id(value) in seen:
            return list(seen).index(id(value))
        seen[id(value)] = value
        return _describe([type(value), vars(value)], seen)
    return _describe(type(value), seen), hashlib.sha256(pickle.dumps(value)).hexdigest()


def _members(cls: type) -> list[Any]:
    """Return what a class's behaviour depends on. Of a library's class, that is taken to be its own methods."""
    found: list[Any] = [member for member in vars(cls).values() if isinstance(member, FunctionType)]
    if _is_installed(cls):
        return found
    for name, member in vars(cls).items():
        if isinstance(member, staticmethod | classmethod):
            found.append(member.__func__)
        elif isinstance(member, property):
            found.append(member.fget)
        elif isinstance(member, functools.cached_property):
            found.append(member.func)
        elif hasattr(member, "__wrapped__"):
            found.append(member)
        elif not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__")):  # not Python's bookkeeping
            found.append((name, member))
    return found + [base for base in cls.__bases__ if not _is_installed(base)]


def _is_installed(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return cls.__module__ in sys.builtin_module_names or file.startswith(_INSTALLED)


def _enclosed(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def content_crc(source: Source) -> int | None:
    """Return the CRC32C of a local file. Other sources are known by their stamps alone."""
    if source.is_store or source.is_zarr or is_remote(source.location):
        return None
    crc = 0
    with open(source.location, "rb", buffering=0) as file:
        while data := file.read(min(source.size + 1, MIB)):
            crc = extend(crc, data)
    return crc


def is_unchanged(source: Source, taken: Taken) -> bool:
    """Whether a source still holds what was taken from it, even if it has been touched or copied since."""
    if (source.key, source.stamp) == (taken.key, taken.stamp):
        return True
    return source.size == taken.size and taken.crc is not None and content_crc(source) == taken.crc


class Known:
    """The sources that a store was made from."""

    def __init__(self, taken: list[Taken]) -> None:
        self._by_key = {one.key: one for one in taken}
        self._by_content: dict[tuple[int, int | None], list[Taken]] = {}
        for one in self._by_key.values():
            self._by_content.setdefault((one.size, one.crc), []).append(one)
        self._sizes = {one.size for one in taken}
        self._names = {os.path.basename(one.key) for one in taken}
        self._matched: set[str] = set()

    def find(self, source: Source) -> Taken | None:
        """Return what was taken from this path, or from this file before it was moved."""
        if source.key in self._by_key:
            return self._by_key[source.key]
        # Among 100,000 files a checksum alone would match by chance, and the file would be left out.
        name = os.path.basename(source.key)
        for one in self._alike(source) if name in self._names else ():
            if os.path.basename(one.key) == name and one.key not in self._matched and not os.path.exists(one.key):
                self._matched.add(one.key)  # one file cannot have moved to two places
                return one
        return None

    def find_original(self, source: Source) -> Taken | None:
        """Return what was taken from this path, or else from a file of any name with the same checksum."""
        if source.key in self._by_key:
            return self._by_key[source.key]
        name = os.path.basename(source.key)
        unmatched = [one for one in self._alike(source) if one.key not in self._matched]
        found = max(unmatched, key=lambda one: os.path.basename(one.key) == name, default=None)
        if found is not None:
            self._matched.add(found.key)
        return found

    def _alike(self, source: Source) -> list[Taken]:
        crc = content_crc(source) if source.size in self._sizes else None
        return [] if crc is None else self._by_content.get((source.size, crc), [])
