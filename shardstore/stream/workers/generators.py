"""The random generators that a transform draws from. A worker's copies would repeat every other worker's draws."""

import gc
import hashlib
import pickle
import random
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ...base.permutations import derive_key

# Their code draws only from the process's generators, and there is much of it to search.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "shardstore"}
_LEAVES = frozenset({str, bytes, int, float, bool, type(None), CodeType, FrameType})
_KINDS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
OF_THE_PROCESS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


class Generators:
    """Those that can be reached from some functions or objects.

    A new seed also depends on the state that a generator was found in. So the user's own seed still counts, and two
    generators that were seeded alike, for an image and its mask, stay alike.
    """

    def __init__(self, *roots: Any) -> None:
        self._found = [(generator, _fingerprint(generator)) for generator in _search(roots)]

    def seed(self, key: int) -> None:
        for generator, fingerprint in self._found:
            _seed(generator, derive_key(key, fingerprint))


def seed_process(key: int) -> None:
    """Seed `random`, `numpy.random` and torch."""
    for generator in OF_THE_PROCESS:
        _seed(generator, key)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed([seed >> 32, seed & 0xFFFFFFFF])
    else:
        generator.seed(seed)


def _fingerprint(generator: Any) -> str:
    state: Any
    if isinstance(generator, torch.Generator):
        state = generator.get_state().numpy()
    elif isinstance(generator, np.random.BitGenerator):
        state = generator.state
    else:
        state = generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    return hashlib.sha256(pickle.dumps(state)).hexdigest()


def _can_be_seeded(value: Any) -> bool:
    kind = type(value)  # isinstance would ask a proxy for its class, and so run its code
    if issubclass(kind, np.random.RandomState):  # around another algorithm, it is seeded through that
        return bool(value.get_state(legacy=False)["bit_generator"] == "MT19937")
    if issubclass(kind, torch.Generator):
        return bool(value.device.type == "cpu")
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def _search(roots: tuple[Any, ...]) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    modules: dict[int, ModuleType] = {}
    names: set[str] = set()
    waiting = list(roots)
    while waiting:
        while waiting:
            value = waiting.pop()
            if (kind := type(value)) in _LEAVES or id(value) in seen:
                continue
            seen[id(value)] = value
            if _can_be_seeded(value):
                yield value
            elif issubclass(kind, ModuleType):
                if not _of_a_library(vars(value).get("__name__")):
                    modules[id(value)] = value
            elif kind is FunctionType:
                waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
                if not _of_a_library(value.__globals__.get("__name__")):
                    used = set(_names(value.__code__))
                    names |= used
                    waiting += [value.__globals__.get(name) for name in used]
                    waiting += [sys.modules.get(name) for name in used]  # imported inside the function
            elif not issubclass(kind, type) or not _of_a_library(value.__module__):
                waiting += gc.get_referents(value)
        # Of a module, only what some code names.
        members = (vars(module)[name] for module in modules.values() for name in names & vars(module).keys())
        waiting = [member for member in members if id(member) not in seen and type(member) not in _LEAVES]


def _of_a_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
