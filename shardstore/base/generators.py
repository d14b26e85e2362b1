"""The random generators that a transform draws from. Unless seeded, each worker's copies would draw alike."""

import contextlib
import dis
import functools
import gc
import importlib
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .permutations import derive_key

Seeds = tuple[int | None, ...]  # for each generator; None for one that is left as it is
GLOBALS = 3  # the first are those of `random`, numpy and torch

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_GLOBAL_ONLY = sys.stdlib_module_names | {"numpy", "torch", "shardstore"}  # they draw from no generator of their own
_OPAQUE = ("builtins", "functools", "itertools")  # a cache or an iterator shows its parts only to the collector
_MAX_ITEMS = 1000  # a longer container is a table of data
_PLAIN = (str, bytes, int, float, type(None), CodeType, FrameType, np.ndarray, np.generic)


class _Handling(NamedTuple):
    """How one kind of generator is handled. Each function takes the generator first."""

    get_state: Any
    set_state: Any
    seed: Any
    draw: Any


_PYTHON = _Handling(
    lambda g: g.getstate(), lambda g, s: g.setstate(s), lambda g, n: g.seed(n), lambda g: g.getrandbits(48)
)
_RANDOM_STATE = _Handling(
    lambda g: g.get_state(legacy=False),
    lambda g, state: g.set_state(state),
    lambda g, seed: _seed_random_state(g, seed),
    lambda g: int(g.random_sample() * 2**48),
)
# With its seed sequence, from which `spawn` makes further generators.
_BIT_GENERATOR = _Handling(
    lambda g: g.__getstate__(),
    lambda g, state: g.__setstate__(state),
    lambda g, seed: g.__setstate__(type(g)(seed).__getstate__()),
    lambda g: (int(g.random_raw()) >> 16) + getattr(g.seed_seq, "n_children_spawned", 0),
)
_SEED_SEQUENCE = _Handling(
    lambda g: g.state,
    lambda g, state: g.__init__(**state),
    lambda g, seed: g.__init__(seed),
    lambda g: int(g.spawn(1)[0].generate_state(1, np.uint64)[0]) >> 16,
)
_TORCH = _Handling(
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


def _kind_of(value: Any) -> _Handling | None:
    cls = type(value)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return _PYTHON
    if cls is np.random.SeedSequence:
        return _SEED_SEQUENCE
    if issubclass(cls, np.random.RandomState | np.random.BitGenerator):
        return _RANDOM_STATE if issubclass(cls, np.random.RandomState) else _BIT_GENERATOR
    return _TORCH if "torch" in sys.modules and issubclass(cls, sys.modules["torch"].Generator) else None


def _is_installed(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return file.startswith(INSTALLED) if file else getattr(module, "__name__", "") in sys.stdlib_module_names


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
    if function.__code__.co_filename.startswith(INSTALLED):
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
        yield from gc.get_referents(value) if cls.__module__ in _OPAQUE else [cls]


class Generators:
    """The global generators of `random`, numpy and torch, and those that a transform holds or names."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        self._own: list[tuple[_Handling, Any]] = []
        self.late: list[int] = []  # for each that `adopt_late` found, the first such that was in step with it
        self._own += self._search()

    @property
    def own(self) -> list[Any]:
        """All but the global ones."""
        return [one for _, one in self._own]

    def _search(self) -> Iterator[tuple[_Handling, Any]]:
        seen: dict[int, Any] = {id(one): one for _, one in self._own}
        waiting = deque([self._transform])
        while waiting:
            value = waiting.popleft()
            if issubclass(type(value), _PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            if kind := _kind_of(value):
                yield kind, value
            else:
                waiting.extend(_parts(value))

    def adopt_late(self) -> bool:
        """Take in, once, those that the transform has made on its first use, and return whether there are any.

        What it made with them must be made again, with seeds.
        """
        if self.late or not (found := list(self._search())):
            return False
        self._own += found
        draws = self.peek()[-len(found) :]
        self.late = list(map(draws.index, draws))
        return True

    def _all(self) -> list[tuple[_Handling, Any] | None]:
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
        used |= {0} if used and max(used) >= len(self._all()) else set()  # a worker's late ones follow the first
        for position, one in enumerate(self._all()):
            if one and position in used:
                one[0].draw(one[1])

    @contextlib.contextmanager
    def seeded(self, seeds: Seeds, drawn: list[int | None]) -> Iterator[None]:
        """Seed each, and at the end put into `drawn` the seeds of those that were drawn from."""
        seeds = self._with_late(seeds)
        self.seed(seeds)
        untouched = self.draw()
        self.seed(seeds)
        yield
        drawn[:] = [None if a is None or a == b else seed for seed, a, b in zip(seeds, untouched, self.draw())]
        while drawn and drawn[-1] is None:
            drawn.pop()

    def _with_late(self, seeds: Seeds) -> Seeds:
        if len(seeds) + len(self.late) != len(self._all()):
            return seeds
        return (*seeds, *(derive_key(str(seeds[0]), number) >> 16 for number in self.late))

    def seed(self, seeds: Seeds) -> None:
        for one, seed in zip(self._all(), self._with_late(seeds)):
            if one and seed is not None:
                one[0].seed(one[1], seed)


def derived_seeds(seeds: Seeds, *label: int | str) -> Seeds:
    """Return the seeds for one source or batch. Generators that were in step, as for an image and its mask, stay so."""
    return tuple(None if seed is None else derive_key(seed, *label) >> 16 for seed in seeds)
