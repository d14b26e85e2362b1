"""The user's functions, each with the random generators seeded for its sample or its step."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from ..base.generators import GLOBALS, Generators, derived_seed
from ..base.values import Array

Function = Callable[[Any], Any]


class Step(NamedTuple):
    """What the cut has made for a step."""

    number: int  # in the epoch, also after resuming on other ranks
    labels: Array | None  # a row with each sample's position, and one with which of its copies it is
    value: Any


class Unseeded(BaseException):
    """A function has made or imported a generator on its first use. It is known now, so make that step again."""


class _Seeded:
    """Some functions and their generators. Those that are in step stay so, as for an image and its mask."""

    def __init__(self, *functions: Function | None) -> None:
        self._functions, self._is_first = [*filter(callable, functions)], True
        self._find()

    def _find(self) -> None:
        self.generators = Generators(self._functions)
        draws = self.generators.peek()[GLOBALS:] if self.generators.own else ()
        origins = (*range(GLOBALS), *(GLOBALS + draws.index(draw) for draw in draws))
        self._seeders = list(zip(origins, self.generators.seeders()))

    def __call__(self, value: Any, label: str) -> Any:
        """Run the functions with the generators seeded for a label. The caller keeps their states."""
        for origin, seed in self._seeders:
            seed(derived_seed(f"{origin} {label}"))
        try:
            for function in self._functions:
                value = function(value)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError("the transform or collate function raised StopIteration") from error
        was_first, self._is_first = self._is_first, False
        if was_first and self.generators.adopt_late():
            self._find()
            raise Unseeded
        return value


@dataclass(frozen=True)
class Functions:
    """Turns a pass's steps into batches. It is sent to workers, which then draw what this process would."""

    sample_transform: Function | None
    stack: Function | None  # ours, for what that makes
    collate: Function | None
    transform: Function | None
    seed: int
    store: str
    epoch: int = 0
    rank: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Functions, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _of_samples(self) -> _Seeded:
        return _Seeded(self.sample_transform)

    @cached_property
    def _of_batches(self) -> _Seeded:
        return _Seeded(self.collate, self.transform)

    def __call__(self, step: Step) -> Any:
        value = step.value
        if self.sample_transform is not None:
            assert step.labels is not None
            is_single = self.stack is None and self.collate is None
            value = self.transformed([value] if is_single else value, step.labels)
            value = value[0] if is_single else value if self.stack is None else self.stack(value)
        if self.collate is None and self.transform is None:
            return value
        with self._of_batches.generators.kept():
            return self._of_batches(value, f"step {self.seed} {self.store} {self.epoch} {step.number} {self.rank}")

    def transformed(self, samples: list[Any], labels: Array) -> list[Any]:
        """Replace each sample with what `sample_transform` makes of it."""
        seeded = self._of_samples
        with seeded.generators.kept():
            for number, (position, copy) in enumerate(labels.T.tolist()):
                try:
                    samples[number] = seeded(samples[number], f"{self.seed} {self.epoch} {position} {copy}")
                except Exception as error:
                    error.add_note(f"sample_transform raised this for the sample at position {position}.")
                    raise
        return samples
