"""A store's blocks in a random order, worked out a slice at a time."""

from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..base.permutations import derive_key, permutation, permutation_at
from ..base.values import Array
from ..columns.gather import running_total
from .blocks import Blocks, Runs
from .slicing import SLICE
from .spread import spread_at

SAMPLES, BYTES = 0, 1  # what is measured


class _Slice(NamedTuple):
    runs: Runs
    totals: tuple[Array, Array]  # within the slice, the samples and the bytes before each block and after the last


class ShuffledBlocks:
    """All blocks in a random order, in which each has an index. Two slices are held at most, at any size."""

    def __init__(self, blocks: Blocks, key: int) -> None:
        self._blocks, self._key = blocks, derive_key(key, "blocks")
        self._held: dict[int, _Slice] = {}

    def _slice(self, number: int) -> _Slice:
        if (held := self._held.get(number)) is None:
            count, key = self._blocks.count, self._key
            indices = np.arange(number * SLICE, min((number + 1) * SLICE, count))
            if not self._blocks.single:
                numbers = spread_at(indices, count, key)
            else:
                numbers = permutation(count, key) if count < SLICE else permutation_at(indices, count, key)
            runs, sizes = self._blocks.at(numbers)
            held = _Slice(runs, (running_total(runs.stops - runs.starts), running_total(sizes)))
            self._held = {**dict([*self._held.items()][-1:]), number: held}
        return held

    @cached_property
    def _marks(self) -> list[list[int]]:
        """The samples and the bytes before each slice."""
        sums = [[totals[-1] for totals in self._slice(n).totals] for n in range(self._blocks.count // SLICE)]
        return np.cumsum([[0, 0], *sums], axis=0).T.tolist()

    def before(self, measure: int, index: int) -> int:
        """Return the samples or the bytes of the blocks before an index."""
        return self._marks[measure][index // SLICE] + int(self._slice(index // SLICE).totals[measure][index % SLICE])

    def holding(self, measure: int, amount: int) -> int:
        """Return the last index that has at most this many samples, or bytes, before it."""
        number = bisect_right(self._marks[measure], amount) - 1
        totals = self._slice(number).totals[measure]
        return number * SLICE + int(totals.searchsorted(amount - self._marks[measure][number], "right")) - 1

    def runs(self, first: int, last: int) -> Runs:
        """Return the blocks from one index up to another."""
        parts = [
            [edges[max(first - number * SLICE, 0) : last - number * SLICE] for edges in self._slice(number).runs]
            for number in range(first // SLICE, (last - 1) // SLICE + 1)
        ]
        return Runs(*map(np.concatenate, zip(*parts)))

    def totals(self, measure: int) -> Array:
        """Return what is `before` every index."""
        parts = [self._slice(n).totals[measure][1:] + mark for n, mark in enumerate(self._marks[measure])]
        return np.concatenate([[0], *parts])

    def between(self, start: int, stop: int) -> Runs:
        """Return the samples from one count of them up to another."""
        if self._blocks.single:
            return self.runs(start, stop)
        first, last = self.holding(SAMPLES, start), self.holding(SAMPLES, stop - 1) + 1
        starts, stops = self.runs(first, last)
        starts[0] += start - self.before(SAMPLES, first)
        stops[-1] -= self.before(SAMPLES, last) - stop
        return Runs(starts[stops > starts], stops[stops > starts])
