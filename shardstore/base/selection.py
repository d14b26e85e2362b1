"""Which of some numbered samples are meant, and in what order: a run of them, a list, a bitset, or several of those."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from .values import Array

_SLICE = 1 << 14


class Selection(ABC):
    """A sequence of numbers. Each has a position in it."""

    ascending = True  # each number is above the one before
    repeats = False  # a number follows itself
    scattered = True  # it is not known to be one run

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def at(self, positions: Array) -> Array:
        """Return the numbers at these positions."""

    @abstractmethod
    def count_below(self, numbers: Array) -> Array:
        """Return how many of its numbers are below each of these. It must be sorted."""

    def numbers(self, start: int = 0, stop: int | None = None) -> Array:
        """Return the numbers from one position up to another."""
        return self.at(np.arange(*slice(start, stop).indices(len(self))))

    def in_runs(self, starts: Array, stops: Array) -> Array:
        """Return the numbers of these runs of positions."""
        counts = stops - starts
        return self.at((stops - counts.cumsum()).repeat(counts) + np.arange(counts.sum()))

    def as_runs(self, starts: Array, stops: Array) -> tuple[Array, Array] | None:
        """Return these runs of positions as runs of numbers, if they are known to be such."""
        return None

    def slices(self) -> Iterator[Array]:
        """Yield all its numbers, some at a time."""
        return (self.numbers(start, start + 64 * _SLICE) for start in range(0, len(self), 64 * _SLICE))

    def part(self, start: int, stop: int) -> "Selection":
        return Numbers(self.numbers(start, stop))

    def sorting(self) -> Array:
        """Return the positions in the order of their numbers."""
        return np.argsort(self.numbers(), kind="stable")

    def label(self) -> str:
        """Return a short text that only equal selections have. Saved states hold it, so it must never change."""
        digest = hashlib.sha256()
        for numbers in self.slices():
            digest.update(numbers.data)
        return digest.hexdigest()[:12]


def selection_of(numbers: range | Array) -> Selection:
    """Return these numbers. Consecutive ones are kept as a run, which streams fastest.

    >>> selection_of(np.array([3, 4, 5])), selection_of(np.array([5, 3])).ascending
    (range(3, 6), False)
    """
    if isinstance(numbers, range):
        return Run(numbers.start, numbers.stop)
    if not len(numbers):
        return Run(0, 0)
    listed = Numbers(numbers)
    is_run = numbers[-1] - numbers[0] == len(numbers) - 1 and listed.ascending
    return Run(int(numbers[0]), int(numbers[-1]) + 1) if is_run else listed


class Run(Selection):
    """Consecutive numbers."""

    scattered = False

    def __init__(self, start: int, stop: int) -> None:
        self._range = range(start, stop)

    def __len__(self) -> int:
        return len(self._range)

    def __repr__(self) -> str:
        return repr(self._range)

    def at(self, positions: Array) -> Array:
        return positions + self._range.start

    def count_below(self, numbers: Array) -> Array:
        return np.clip(numbers - self._range.start, 0, len(self))

    def as_runs(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        return self.at(starts), self.at(stops)

    def part(self, start: int, stop: int) -> Selection:
        return selection_of(self._range[start:stop])

    def label(self) -> str:
        return f"{self._range.start}:{self._range.stop}"


class Numbers(Selection):
    """Any numbers, in any order."""

    def __init__(self, numbers: Array) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @cached_property
    def ascending(self) -> bool:  # type: ignore[override]
        return bool((self._numbers[1:] > self._numbers[:-1]).all())

    @cached_property
    def repeats(self) -> bool:  # type: ignore[override]
        return bool((self._numbers[1:] == self._numbers[:-1]).any())

    def at(self, positions: Array) -> Array:
        return self._numbers[positions]

    def count_below(self, numbers: Array) -> Array:
        return self._numbers.searchsorted(numbers)

    def numbers(self, start: int = 0, stop: int | None = None) -> Array:
        return self._numbers[start:stop]


class Bitset(Selection):
    """Ascending numbers, at two bits for each number that could be among them."""

    def __init__(self, words: Array) -> None:
        """Bit i of these uint64 words, from the lowest of the first on, says whether i is in it."""
        self._words = words
        self._before = np.zeros(len(words) + 1, np.int64)
        np.cumsum(np.bitwise_count(words), out=self._before[1:])

    def __len__(self) -> int:
        return int(self._before[-1])

    def at(self, positions: Array) -> Array:
        found = np.empty(len(positions), np.int64)
        for start in range(0, len(positions), _SLICE):
            own = positions[start : start + _SLICE]
            words = self._before.searchsorted(own, "right") - 1
            counts = _bits(self._words[words]).reshape(-1, 64).cumsum(axis=1, dtype=np.uint8)
            found[start : start + _SLICE] = 64 * words + (counts <= (own - self._before[words])[:, None]).sum(1)
        return found

    def count_below(self, numbers: Array) -> Array:
        numbers = np.clip(numbers, 0, 64 * len(self._words))
        words = self._words[np.minimum(numbers >> 6, len(self._words) - 1)]
        below = (np.uint64(1) << (numbers & 63).astype(np.uint64)) - np.uint64(1)
        return self._before[numbers >> 6] + np.bitwise_count(words & below)

    def numbers(self, start: int = 0, stop: int | None = None) -> Array:
        start, stop, _ = slice(start, stop).indices(len(self))
        if start >= stop:
            return np.empty(0, np.int64)
        first, last = (self._before.searchsorted((start, stop - 1), "right") - 1).tolist()
        numbers = np.flatnonzero(_bits(self._words[first : last + 1]))[start - self._before[first] :]
        return numbers[: stop - start] + 64 * first

    def in_runs(self, starts: Array, stops: Array) -> Array:
        if 32 * len(starts) < (stops - starts).sum():
            return np.concatenate(list(map(self.numbers, starts.tolist(), stops.tolist())))
        return super().in_runs(starts, stops)

    def slices(self) -> Iterator[Array]:
        for first in range(0, len(self._words), _SLICE // 8):
            yield np.flatnonzero(_bits(self._words[first : first + _SLICE // 8])) + 64 * first


def _bits(words: Array) -> Array:
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)


def set_bits(words: Array, numbers: Array) -> None:
    """Add ascending numbers to the words of a Bitset that is still to be made."""
    if len(numbers):
        first = int(numbers[0]) >> 6
        bits = np.zeros(64 * ((int(numbers[-1]) >> 6) + 1 - first), bool)
        bits[numbers - 64 * first] = True
        words[first : first + len(bits) // 64] |= np.packbits(bits, bitorder="little").view("<u8")


class Chain(Selection):
    """Ascending selections end to end, each raised by a shift."""

    def __init__(self, parts: Sequence[Selection], shifts: Sequence[int]) -> None:
        self._parts, self._shifts = list(parts), list(shifts)
        self._bounds, self._starts = np.cumsum([0, *map(len, parts)]), np.array(shifts)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def at(self, positions: Array) -> Array:
        found = np.empty(len(positions), np.int64)
        for number, own in self._by_part(self._bounds, positions):
            found[own] = self._parts[number].at(positions[own] - self._bounds[number]) + self._shifts[number]
        return found

    def count_below(self, numbers: Array) -> Array:
        found = np.empty(len(numbers), np.int64)
        for number, own in self._by_part(self._starts, numbers):
            found[own] = self._parts[number].count_below(numbers[own] - self._shifts[number]) + self._bounds[number]
        return found

    def _by_part(self, starts: Array, values: Array) -> Iterator[tuple[int, Array]]:
        """Yield the parts that some values lie in, given where each starts, and with each the places of its own."""
        owners = starts[1 : len(self._parts)].searchsorted(values, "right")
        order = owners.argsort(kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        return zip(numbers.tolist(), np.split(order, firsts[1:]))

    def as_runs(self, starts: Array, stops: Array) -> tuple[Array, Array] | None:
        if not (stops > starts).all():
            return None
        firsts, lasts = self.at(starts), self.at(stops - 1)
        return (firsts, lasts + 1) if (lasts - firsts == stops - 1 - starts).all() else None

    def label(self) -> str:
        if any(part.scattered for part in self._parts):
            return super().label()
        return hashlib.sha256(repr((self._parts, self._shifts)).encode()).hexdigest()[:12]
