"""Many ascending numbers in little memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .values import Array

_SLICE = 1 << 14


class Bitset:
    """Stands in for a sorted array of distinct numbers, at two bits for each number that could be in it."""

    def __init__(self, words: Array) -> None:
        """Bit i of these uint64 words, from the lowest of the first on, says whether i is in it."""
        self._words = words
        self._before = np.zeros(len(words) + 1, np.int64)
        np.cumsum(np.bitwise_count(words), out=self._before[1:])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            if start >= stop:
                return np.empty(0, np.int64)
            first, last = (self._before.searchsorted((start, stop - 1), "right") - 1).tolist()
            numbers = np.flatnonzero(_bits(self._words[first : last + 1]))[start - self._before[first] :][
                : stop - start
            ]
            return numbers + 64 * first
        if not np.ndim(index):
            return self[index % len(self) : index % len(self) + 1][0]
        found = np.empty(len(index), np.int64)
        for start in range(0, len(index), _SLICE):
            positions = index[start : start + _SLICE]
            words = self._before.searchsorted(positions, "right") - 1
            counts = _bits(self._words[words]).reshape(-1, 64).cumsum(axis=1, dtype=np.uint8)
            found[start : start + _SLICE] = 64 * words + (counts <= (positions - self._before[words])[:, None]).sum(1)
        return found

    def searchsorted(self, numbers: Any) -> Array:
        """Return how many of its numbers are below each of these."""
        numbers = np.clip(numbers, 0, 64 * len(self._words))
        words = self._words[np.minimum(numbers >> 6, len(self._words) - 1)]
        below = (np.uint64(1) << (numbers & 63).astype(np.uint64)) - np.uint64(1)
        return self._before[numbers >> 6] + np.bitwise_count(words & below)

    def slices(self) -> Iterator[Array]:
        """Yield all its numbers, some at a time."""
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


class Chain:
    """Stands in for ascending selections end to end, each raised by a shift."""

    def __init__(self, parts: Sequence["range | Bitset | Chain | Array"], shifts: Sequence[int]) -> None:
        self._parts, self._shifts = parts, shifts
        self._bounds = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self[np.arange(*index.indices(len(self)))]
        if not np.ndim(index):
            return self[np.array([index % len(self)])][0]
        found, owners = np.empty(len(index), np.int64), self._bounds.searchsorted(index, "right") - 1
        for number in np.flatnonzero(np.bincount(owners)).tolist():
            own = owners == number
            found[own] = numbers_at(self._parts[number], index[own] - self._bounds[number]) + self._shifts[number]
        return found

    def searchsorted(self, numbers: Any) -> Array:
        """Return how many of its numbers are below each of these."""
        return np.asarray(
            sum(count_below(part, np.subtract(numbers, shift)) for part, shift in zip(self._parts, self._shifts))
        )

    def slices(self) -> Iterator[Array]:
        """Yield all its numbers, some at a time."""
        for start in range(0, len(self), 64 * _SLICE):
            yield self[start : start + 64 * _SLICE]

    def describe(self) -> str | None:
        """Return a short text that only equal chains have, if all parts are ranges."""
        return repr((self._parts, self._shifts)) if all(isinstance(part, range) for part in self._parts) else None


# The catalog's number for each of a view's samples.
Selection = range | Bitset | Chain | Array


def numbers_at(selection: Selection, positions: Array) -> Array:
    return positions + selection.start if isinstance(selection, range) else selection[positions]


def count_below(selection: Selection, numbers: Array) -> Array:
    """Return how many numbers of an ascending selection are below each of these."""
    if isinstance(selection, range):
        return np.clip(numbers - selection.start, 0, len(selection))
    return selection.searchsorted(numbers)
