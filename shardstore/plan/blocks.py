"""The blocks of a store, and their shuffled sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base.permutations import derive_key, permutation, permutation_at
from ..base.values import Array
from ..columns.column import running_total
from ..formats.entry import ShardEntry
from .spread import spread_at

SAMPLE_WEIGHT = 16  # what a sample adds to a window besides its bytes: its place in the permutation
_SLICE = 1 << 16


class Runs(NamedTuple):
    """Runs of consecutive samples."""

    starts: Array
    stops: Array


class Blocks:
    """The blocks that hold a sorted selection of some shards' samples. Samples are numbered within the selection."""

    def __init__(self, entries: Sequence[ShardEntry], selection: range | Array) -> None:
        def column(values: Sequence[int]) -> Array:
            return np.array(values, np.int64)

        self.samples, self._selection = len(selection), selection
        counts = column([entry.samples for entry in entries])
        self._block = column([entry.block for entry in entries])
        self._block_bytes = column([entry.block_bytes for entry in entries])
        self._largest = column([max(entry.sizes)[0] for entry in entries])
        self._bounds, self._firsts = running_total(counts), running_total(-(-counts // self._block))
        large = [
            (first + b, size) for first, entry in zip(self._firsts.tolist(), entries) for b, size in entry.large_blocks
        ]
        self._large, self._large_bytes = np.array([*sorted(large), (2**62, 0)], np.int64).T
        self.repeats = not isinstance(selection, range) and bool((selection[1:] == selection[:-1]).any())
        # Samples that fill a block are simply permuted: each is then a block here.
        self.single = bool((self._block == 1).all())
        self._first = self._number_of(selection[0]) if self.samples else 0
        self.count = (
            self.samples if self.single or not self.samples else self._number_of(selection[-1]) + 1 - self._first
        )

    def _number_of(self, sample: int) -> int:
        shard = self._bounds.searchsorted(sample, "right") - 1
        return int(self._firsts[shard] + (sample - self._bounds[shard]) // self._block[shard])

    def at(self, numbers: Array) -> tuple[Runs, Array]:
        """Return the samples of these blocks, and for each its weight: a bound on its bytes in a window."""
        if self.single:
            return Runs(numbers, numbers + 1), np.ones(len(numbers), np.int64)
        numbers = numbers + self._first
        shards = self._firsts.searchsorted(numbers, "right") - 1
        starts = self._bounds[shards] + (numbers - self._firsts[shards]) * self._block[shards]
        stops = np.minimum(starts + self._block[shards], self._bounds[shards + 1])
        if isinstance(self._selection, range):
            starts, stops = (np.clip(edge - self._selection.start, 0, self.samples) for edge in (starts, stops))
        else:
            starts, stops = self._selection.searchsorted(starts), self._selection.searchsorted(stops)
        sizes = (stops - starts) * self._largest[shards]
        if not self.repeats:
            listed = self._large.searchsorted(numbers)
            whole = np.where(self._large[listed] == numbers, self._large_bytes[listed], self._block_bytes[shards])
            sizes = np.minimum(sizes, whole)
        return Runs(starts, stops), sizes + SAMPLE_WEIGHT * (stops - starts)

    def extremes(self) -> tuple[int, float]:
        """Return the largest weight of a block, and the least weight that a sample has."""
        heaviest, lightest = 0, float("inf")
        for first in range(0, self.count, _SLICE):
            runs, weights = self.at(np.arange(first, min(first + _SLICE, self.count)))
            counts = runs.stops - runs.starts
            heaviest = max(heaviest, int(weights.max()))
            lightest = (weights[counts > 0] / counts[counts > 0]).min(initial=lightest)
        return heaviest, lightest


class _Slice(NamedTuple):
    runs: Runs
    totals: tuple[Array, Array]  # the samples and the weight before each place, and after the last


class BlockSequence:
    """All blocks in a shuffled order. Only a slice of it is held at a time, so its memory is the same at any size."""

    SAMPLES, WEIGHT = 0, 1

    def __init__(self, blocks: Blocks, key: int) -> None:
        self.blocks, self.key = blocks, key
        self._held: dict[int, _Slice] = {}
        self._marks: tuple[list[int], list[int]] = ([0], [0])  # the totals before each slice
        for number in range(blocks.count // _SLICE + 1):
            for marks, totals in zip(self._marks, self._slice(number).totals):
                marks.append(int(totals[-1]))

    def _slice(self, number: int) -> _Slice:
        held = self._held.get(number)
        if held is None:
            places = np.arange(number * _SLICE, min((number + 1) * _SLICE, self.blocks.count))
            runs, weights = self.blocks.at(self._numbers_at(places))
            samples = running_total(runs.stops - runs.starts) + self._marks[0][number]
            held = _Slice(runs, (samples, running_total(weights) + self._marks[1][number]))
            self._held = {**dict([*self._held.items()][-1:]), number: held}
        return held

    def _numbers_at(self, places: Array) -> Array:
        count, key = self.blocks.count, derive_key(self.key, "blocks")
        if not self.blocks.single:
            return spread_at(places, count, key)
        return permutation(count, key) if count < _SLICE else permutation_at(places, count, key)

    def before(self, measure: int, place: int) -> int:
        """Return the samples or the weight of the blocks before a place."""
        return int(self._slice(place // _SLICE).totals[measure][place % _SLICE])

    def holding(self, measure: int, amount: int) -> int:
        """Return the last place that has at most this many samples, or this much weight, before it."""
        number = int(np.searchsorted(self._marks[measure][:-1], amount, "right")) - 1
        return number * _SLICE + int(self._slice(number).totals[measure].searchsorted(amount, "right")) - 1

    def runs(self, first: int, last: int) -> Runs:
        """Return the blocks from one place up to another."""
        parts = [
            [edges[max(first - number * _SLICE, 0) : last - number * _SLICE] for edges in self._slice(number).runs]
            for number in range(first // _SLICE, (last - 1) // _SLICE + 1)
        ]
        return Runs(*map(np.concatenate, zip(*parts)))

    def inner_order(self, place: int) -> Array:
        """Return the order of a block's own samples, which decides who gets them where two ranks share it."""
        count = self.before(self.SAMPLES, place + 1) - self.before(self.SAMPLES, place)
        return permutation(count, derive_key(self.key, "inside", place))
