"""The random generators that a transform draws from. Unless seeded, each worker's copies would draw alike."""

import contextlib
import ctypes
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .permutations import derive_key
from .references import find

Seeds = tuple[int | None, ...]  # for each generator; None for one that is left as it is
GLOBALS = 3  # the first are those of `random`, numpy and torch

_TWISTER_BYTES = 625 * 4  # numpy's Mersenne Twister: its words, and a position
_SHARED = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]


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
    lambda g: _save_random_state(g),
    lambda g, state: _restore_random_state(g, state),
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


def _bits_of(generator: Any) -> Any:
    return (_SHARED[1] if generator is np.random else generator)._bit_generator


def _save_random_state(generator: Any) -> Any:
    """`get_state` and `set_state` take 30 microseconds each, more than a small batch. A copy of the bytes takes one."""
    if type(bits := _bits_of(generator)) is not np.random.MT19937:
        return generator.get_state(legacy=False)
    address = bits.ctypes.state_address
    words = ctypes.string_at(address, _TWISTER_BYTES)
    if (normal := _take_kept_normal(generator, address)) is None:
        ctypes.memmove(address, words, _TWISTER_BYTES)
        return bits, words
    *key, position = np.frombuffer(words, np.uint32).tolist()
    state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}, "has_gauss": 1, "gauss": normal}
    generator.set_state(state)
    return state


def _restore_random_state(generator: Any, state: Any) -> None:
    if isinstance(state, dict):
        generator.set_state(state)
    else:
        _take_kept_normal(generator, address := state[0].ctypes.state_address)
        ctypes.memmove(address, state[1], _TWISTER_BYTES)


def _take_kept_normal(generator: Any, address: int) -> float | None:
    """Normal numbers come in pairs, and the second is kept apart from the words. Only a draw shows if one is there."""
    words, normal = ctypes.string_at(address, _TWISTER_BYTES), generator.standard_normal()
    if ctypes.string_at(address, _TWISTER_BYTES) == words:
        return normal
    generator.standard_normal()
    return None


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

    def _search(self) -> list[tuple[_Handling, Any]]:
        known, torch = {id(one) for _, one in self._own}, sys.modules.get("torch")
        shared = {id(one) for one in (*_SHARED, _bits_of(np.random), torch and torch.default_generator)}
        # Much code refers to a global one somewhere. That is no reason to seed it a second time.
        found = (one for one, is_far in find(self._transform, _kind_of) if not (is_far and id(one) in shared))
        return [(kind, one) for one in found if id(one) not in known and (kind := _kind_of(one))]

    def adopt_late(self) -> bool:
        """Take in, once, those that the transform has made on its first use, and return whether there are any.

        What it made with them must be made again, with seeds.
        """
        if self.late or not (found := self._search()):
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
        return (*seeds, *(derived_seed(str(seeds[0]), number) for number in self.late))

    def seeders(self) -> list[Callable[[int], Any]]:
        """Return what seeds each, for a caller that does so at every sample and has imported torch."""
        return [partial(kind.seed, one) for kind, one in filter(None, self._all())]

    def seed(self, seeds: Seeds) -> None:
        for one, seed in zip(self._all(), self._with_late(seeds)):
            if one and seed is not None:
                one[0].seed(one[1], seed)


def derived_seed(*parts: int | str) -> int:
    return derive_key(*parts) >> 16


def derived_seeds(seeds: Seeds, *label: int | str) -> Seeds:
    """Return the seeds for one source or batch. Generators that were in step, as for an image and its mask, stay so."""
    return tuple(None if seed is None else derived_seed(seed, *label) for seed in seeds)
