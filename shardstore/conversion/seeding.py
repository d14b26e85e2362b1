"""A random transform's generators get a seed for each source, so that no draw depends on which process makes it."""

import contextlib
import dis
import functools
import importlib
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..store.records import Seeds, digest

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_GLOBAL_ONLY = sys.stdlib_module_names | {"numpy", "torch", "shardstore"}  # they draw from no generator of their own
_MAX_ITEMS = 1000  # a longer container is a table of data
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic)


class _Kind(NamedTuple):
    """How one kind of generator is handled. Each function takes the generator first."""

    get_state: Any
    set_state: Any
    seed: Any
    draw: Any


_PYTHON = _Kind(lambda g: g.getstate(), lambda g, s: g.setstate(s), lambda g, n: g.seed(n), lambda g: g.getrandbits(48))
_RANDOM_STATE = _Kind(
    lambda g: g.get_state(legacy=False),
    lambda g, state: g.set_state(state),
    lambda g, seed: _seed_random_state(g, seed),
    lambda g: int(g.random_sample() * 2**48),
)
_BIT_GENERATOR = _Kind(
    lambda g: g.state,
    lambda g, state: setattr(g, "state", state),
    lambda g, seed: setattr(g, "state", type(g)(seed).state),
    lambda g: int(g.random_raw()) >> 16,
)
_TORCH = _Kind(
    lambda g: g.get_state(),
    lambda g, state: g.set_state(state),
    lambda g, seed: g.manual_seed(seed),
    lambda g: int(sys.modules["torch"].randint(2**48, (), generator=g, device=g.device)),
)


def _seed_random_state(generator: Any, seed: int) -> None:
    try:
        generator.seed([seed >> 32, seed & 0xFFFFFFFF])
    except TypeError:  # one that is not a Mersenne Twister
        generator.set_state(type(generator._bit_generator)(seed).state)


def _kind_of(value: Any) -> _Kind | None:
    cls = type(value)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return _PYTHON
    if issubclass(cls, np.random.RandomState | np.random.BitGenerator):
        return _RANDOM_STATE if issubclass(cls, np.random.RandomState) else _BIT_GENERATOR
    return _TORCH if "torch" in sys.modules and issubclass(cls, sys.modules["torch"].Generator) else None


def _is_installed(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return file.startswith(_INSTALLED) if file else getattr(module, "__name__", "") in sys.stdlib_module_names


def _is_followed(module: Any) -> bool:
    return str(module).partition(".")[0] not in _GLOBAL_ONLY


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(one for inner in code.co_consts if type(inner) is CodeType for one in _codes(inner))]


def _named(names: list[str], space: dict[str, Any], depth: int = 0) -> Iterator[Any]:
    """Yield what these names may mean, also as in `helpers.rng`."""
    for value in [space[name] for name in names if name in space]:
        yield value
        if type(value) is ModuleType and depth < 4 and _is_followed(value.__name__):
            yield from _named(names, vars(value), depth + 1)


def _used_by(function: FunctionType) -> Iterator[Any]:
    codes = _codes(function.__code__)
    names = list(dict.fromkeys(name for code in codes for name in code.co_names))
    yield from _named(names, function.__globals__)
    if function.__code__.co_filename.startswith(_INSTALLED):
        return
    # What it imports when it runs must be there by then, or the first source in each worker would go unseeded.
    for name in (one.argval for code in codes for one in dis.get_instructions(code) if one.opname == "IMPORT_NAME"):
        with contextlib.suppress(Exception):  # the transform itself will say so, if it comes to that line
            module = importlib.import_module(name)
            yield from _named(names, vars(module)) if _is_followed(name) else ()


def _parts(value: Any) -> Iterator[Any]:
    """Yield what a value holds or refers to."""
    cls = type(value)
    if cls is FunctionType:
        yield from (value.__defaults__, value.__kwdefaults__, vars(value))
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield cell.cell_contents
        if _is_followed(value.__globals__.get("__name__")):
            yield from _used_by(value)
    elif cls in (MethodType, BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif issubclass(cls, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif cls in (staticmethod, classmethod, property):
        yield value.fget if cls is property else value.__func__
    elif issubclass(cls, np.random.Generator):
        yield value.bit_generator
    elif issubclass(cls, list | tuple | deque | dict):
        if len(value) <= _MAX_ITEMS:
            yield from list(value.values() if issubclass(cls, dict) else value)
    elif issubclass(cls, type):
        installed = _is_installed(sys.modules.get(value.__module__))
        members = [member for _, member in sorted(vars(value).items())]
        yield from filter(_kind_of, members) if installed else members  # MONAI's transforms share one of their class
        yield from value.__bases__
    elif not issubclass(cls, ModuleType) and not str(cls.__module__).startswith(("logging", "threading")):
        with contextlib.suppress(Exception):  # it has both attributes and slots, whatever its class defines
            yield object.__getstate__(value)
        yield cls


class Generators:
    """The global generators of `random`, numpy and torch, and those that a transform holds or names."""

    def __init__(self, transform: Any) -> None:
        self._own: list[tuple[_Kind, Any]] = []
        seen: dict[int, Any] = {}
        waiting = deque([transform])
        while waiting:
            value = waiting.popleft()
            if issubclass(type(value), _PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            if kind := _kind_of(value):
                self._own.append((kind, value))
            else:
                waiting.extend(_parts(value))

    def _all(self) -> list[tuple[_Kind, Any] | None]:
        torch = sys.modules.get("torch")
        of_torch = (_TORCH, torch.default_generator) if torch else None
        return [(_PYTHON, random), (_RANDOM_STATE, np.random), of_torch, *self._own]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Leave each generator as it was."""
        states = [(kind, one, kind.get_state(one)) for kind, one in filter(None, self._all())]
        try:
            yield
        finally:
            for kind, one, state in states:
                kind.set_state(one, state)

    def peek(self) -> Seeds:
        """Return each one's next draw. The seeds of a conversion come from these, and so follow the user's own."""
        with self.kept():
            return self.draw()

    def draw(self) -> Seeds:
        return tuple(one[0].draw(one[1]) if one else None for one in self._all())

    def advance(self, drawn: Iterable[Seeds]) -> None:
        """Move on those that a conversion drew from, so that the next one gets other draws."""
        used = {position for seeds in drawn for position, seed in enumerate(seeds) if seed is not None}
        for position, one in enumerate(self._all()):
            if one and position in used:
                one[0].draw(one[1])

    @contextlib.contextmanager
    def seeded(self, seeds: Seeds, drawn: list[int | None]) -> Iterator[None]:
        """Seed each, and at the end put into `drawn` the seeds of those that were drawn from."""
        self._seed(seeds)
        untouched = self.draw()
        self._seed(seeds)
        yield
        drawn[:] = [None if a is None or a == b else seed for seed, a, b in zip(seeds, untouched, self.draw())]
        while drawn and drawn[-1] is None:
            drawn.pop()

    def _seed(self, seeds: Seeds) -> None:
        for one, seed in zip(self._all(), seeds):
            if one and seed is not None:
                one[0].seed(one[1], seed)


def source_seeds(seeds: Seeds, label: Any) -> Seeds:
    """Return the seeds for one source. Generators that were in step, as for an image and its mask, stay so."""
    return tuple(None if seed is None else int(digest(seed, label)[:12], 16) for seed in seeds)
