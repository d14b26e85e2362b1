"""The blocks that hold a dataset's samples: the unit of reading, and so of any order that is cheap to read."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..base.selection import Selection
from ..base.values import Array
from ..columns.gather import running_total
from ..formats.entry import ShardEntry
from .slicing import SLICE

_ROW_BYTES = 16  # what a sample adds to a window besides its own bytes: its entry in the permutation


class Runs(NamedTuple):
    """Runs of consecutive samples."""

    starts: Array
    stops: Array


class Blocks:
    """The blocks that hold a sorted selection of some shards' samples. Samples are numbered within the selection."""

    def __init__(self, entries: Sequence[ShardEntry], selection: Selection) -> None:
        def column(values: Sequence[int]) -> Array:
            return np.array(values, np.int64)

        self.samples, self._selection = len(selection), selection
        counts = column([entry.samples for entry in entries])
        self._block = column([entry.block for entry in entries])
        self._block_bytes = column([entry.block_bytes for entry in entries])
        self._largest = column([max(entry.sizes)[0] for entry in entries])
        # The borders that entries list, end to end, and where each entry's begin among them.
        listed = [column([]) if entry.borders is None else entry.borders for entry in entries]
        self._borders, self._listed = (
            np.concatenate([column([]), *listed]),
            running_total(column(list(map(len, listed)))),
        )
        self._is_uneven = np.diff(self._listed) > 0
        blocks = np.where(self._is_uneven, np.diff(self._listed) - 1, -(-counts // self._block))
        self._bounds, self._firsts = running_total(counts), running_total(blocks)
        large = [
            (first + b, size) for first, entry in zip(self._firsts.tolist(), entries) for b, size in entry.large_blocks
        ]
        self._large, self._large_bytes = np.array([*sorted(large), (2**62, 0)], np.int64).T
        # Samples that fill a block are simply permuted: each is then a block here.
        self.single = not self.samples or bool((self._block == 1).all())
        self._first = self._block_of(0) if self.samples else 0
        self.count = self.samples if self.single else self._block_of(self.samples - 1) + 1 - self._first

    def _block_of(self, position: int) -> int:
        sample = self._selection.at(np.array([position])).item()
        shard = self._bounds.searchsorted(sample, "right") - 1
        own, borders = sample - self._bounds[shard], self._borders[self._listed[shard] : self._listed[shard + 1]]
        number = borders.searchsorted(own, "right") - 1 if len(borders) else own // self._block[shard]
        return int(self._firsts[shard] + number)

    def at(self, numbers: Array) -> tuple[Runs, Array]:
        """Return the samples of these blocks, and for each block a bound on its bytes in a window."""
        if self.single:
            return Runs(numbers, numbers + 1), np.ones(len(numbers), np.int64)
        numbers = numbers + self._first
        shards = self._firsts.searchsorted(numbers, "right") - 1
        starts = self._bounds[shards] + (numbers - self._firsts[shards]) * self._block[shards]
        stops = np.minimum(starts + self._block[shards], self._bounds[shards + 1])
        if len(self._borders):
            uneven = self._is_uneven[shards]
            places, firsts = (
                (self._listed[shards] + numbers - self._firsts[shards])[uneven],
                self._bounds[shards[uneven]],
            )
            starts[uneven], stops[uneven] = firsts + self._borders[places], firsts + self._borders[places + 1]
        starts, stops = self._selection.count_below(starts), self._selection.count_below(stops)
        sizes = (stops - starts) * self._largest[shards]
        if not self._selection.repeats:
            listed = self._large.searchsorted(numbers)
            whole = np.where(self._large[listed] == numbers, self._large_bytes[listed], self._block_bytes[shards])
            sizes = np.minimum(sizes, whole)
        return Runs(starts, stops), sizes + _ROW_BYTES * (stops - starts)

    @property
    def heaviest_sample(self) -> int:
        """The most bytes that one sample counts for."""
        return int(self._largest.max(initial=0)) + _ROW_BYTES

    @cached_property
    def extremes(self) -> tuple[int, float]:
        """The most bytes that a block counts for, and the fewest that a sample does."""
        largest, smallest = 0, float("inf")
        for first in range(0, self.count, SLICE):
            runs, sizes = self.at(np.arange(first, min(first + SLICE, self.count)))
            counts = runs.stops - runs.starts
            largest = max(largest, int(sizes.max()))
            smallest = (sizes[counts > 0] / counts[counts > 0]).min(initial=smallest)
        return largest, smallest

    @cached_property
    def kinds(self) -> tuple[Array, Array, Array]:
        """The samples and the weight of each kind of block, and how many there are of it."""
        if self.single:
            counts = np.diff(self._selection.count_below(self._bounds))
            return np.ones_like(counts), self._largest + _ROW_BYTES, counts
        found: Counter[tuple[int, int]] = Counter()
        for first in range(0, self.count, SLICE):
            runs, sizes = self.at(np.arange(first, min(first + SLICE, self.count)))
            pairs, times = np.unique((runs.stops - runs.starts) + 1j * sizes, return_counts=True)
            found.update(
                {(int(pair.real), int(pair.imag)): count for pair, count in zip(pairs.tolist(), times.tolist())}
            )
        samples, weights = np.array(list(found)).T
        return samples, weights, np.array(list(found.values()))
