"""The blocks in a random order, and then the samples within each window of blocks. docs/order.md specifies it.

No window crosses a cut between two ranks' shares, so a rank reads only its own blocks.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...base.bitset import Selection
from ...base.permutations import derive_key, permutation
from ...base.values import Array
from ...columns.gather import running_total
from ...formats.entry import ShardEntry
from ..blocks import SLICE, Blocks
from ..partition import Interval
from ..riffle import RIFFLED_FROM, Riffle
from ..shuffled_blocks import BYTES, SAMPLES, ShuffledBlocks
from .order import EpochOrder, Order, OrderOptions, Span


class BlockShuffle(Order):
    """The selection must be sorted."""

    name = "block_shuffle"
    redraws = True

    def __init__(self, entries: Sequence[ShardEntry], selection: Selection, options: OrderOptions) -> None:
        super().__init__(entries, selection, options)
        self.blocks = Blocks(entries, selection)
        self.windowed = not self.blocks.single

    @staticmethod
    def serves(options: OrderOptions) -> bool:
        return options.shuffle

    def draw(self, epoch: int, key: int) -> EpochOrder:
        return _Epoch(self, key)

    def largest_window(self, window: int) -> tuple[int, int]:
        largest_block, smallest_sample = self.blocks.extremes
        return window + largest_block, min(self.length, math.ceil((window + largest_block) / smallest_sample))


class _Share(NamedTuple):
    """The line between two cuts."""

    low: int  # offsets
    high: int
    first: int  # indices of blocks
    last: int
    base: int  # the bytes before it
    nbytes: int


class _Epoch(EpochOrder):
    def __init__(self, order: BlockShuffle, key: int) -> None:
        super().__init__(order)
        self._key, self._count, self._blocks = key, order.blocks.count, ShuffledBlocks(order.blocks, key)
        self._cuts = [0, order.length]
        self._share = _Share(0, 0, 0, 0, 0, 0)  # kept, since its ends may lie in slices that are no longer held

    def separate(self, cuts: Sequence[int]) -> None:
        self._cuts = [0, *cuts, self.order.length]

    def balanced_cuts(self, costs: Array, parts: int) -> list[int]:
        totals, runs = running_total(costs), self._blocks.runs(0, self._count)
        before = running_total(totals[runs.stops] - totals[runs.starts])
        cuts = []
        for part in range(1, parts):
            target = int(before[-1]) * part // parts
            index = int(before.searchsorted(target, "right")) - 1
            inside = np.cumsum(costs[runs.starts[index] + self._inner_order(index)])
            cuts.append(self._blocks.before(SAMPLES, index) + int(inside.searchsorted(target - before[index], "right")))
        return cuts

    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        for start, stop in intervals:
            while start < stop:
                if self.order.windowed:
                    span = self._window_at(start, stop).picked()
                else:
                    span = Span(self._blocks.runs(start, stop), stop - start)
                yield span
                start += span.length

    def _inner_order(self, index: int) -> Array:
        """Return the order of a block's own samples, which decides who gets them where a cut divides it."""
        count = self._blocks.before(SAMPLES, index + 1) - self._blocks.before(SAMPLES, index)
        return permutation(count, derive_key(self._key, "inside", index))

    def _share_at(self, offset: int) -> _Share:
        if not self._share.low <= offset < self._share.high:
            blocks, number = self._blocks, bisect_right(self._cuts, offset)
            low, high = self._cuts[number - 1], self._cuts[number]
            first, last = blocks.holding(SAMPLES, low), blocks.holding(SAMPLES, high - 1) + 1
            base = blocks.before(BYTES, first)
            self._share = _Share(low, high, first, last, base, blocks.before(BYTES, last) - base)
        return self._share

    def window(self, offset: int) -> Interval:
        (first, last), share = self._blocks_at(offset), self._share_at(offset)
        return max(self._blocks.before(SAMPLES, first), share.low), min(self._blocks.before(SAMPLES, last), share.high)

    def _blocks_at(self, start: int) -> tuple[int, int]:
        """Return the indices at which the window of an offset starts and stops."""
        blocks, (_, _, first, last, base, total) = self._blocks, self._share_at(start)
        windows = -(-total // self.order.options.window)
        number = (blocks.before(BYTES, blocks.holding(SAMPLES, start)) - base) * windows // total
        # A block belongs to the window in whose part of the bytes it starts.
        if number:
            first = blocks.holding(BYTES, base + (number * total - 1) // windows) + 1
        return first, min(last, blocks.holding(BYTES, base + ((number + 1) * total - 1) // windows) + 1)

    def _window_at(self, start: int, stop: int) -> Span:
        blocks, (first, last), (low, high, *_) = self._blocks, self._blocks_at(start), self._share_at(start)
        begin, end = blocks.before(SAMPLES, first), blocks.before(SAMPLES, last)
        opens, stop = max(begin, low), min(end, high, stop)
        key = derive_key(self._key, "window", opens)
        riffle = Riffle(end - begin, key) if end - begin >= RIFFLED_FROM else None

        def rows(room: Array | None, shuffled_piles: bool) -> Array:
            order = riffle.order(room, shuffled_piles) if riffle else permutation(end - begin, key, room)
            if begin < low or end > high:  # a cut divides a block at its end
                mine = np.ones(end - begin, bool)
                mine[self._inner_order(first)[: opens - begin]] = False
                if end > high:
                    divided = blocks.before(SAMPLES, last - 1)
                    mine[self._inner_order(last - 1)[high - divided :] + divided - begin] = False
                if riffle and shuffled_piles:
                    riffle.shuffle_piles(mine)
                order = _compact(order, mine)
            return order[start - opens : stop - opens]

        return Span(blocks.runs(first, last), stop - start, rows, riffle)


def _compact(order: Array, kept: Array) -> Array:
    """Drop the numbers that are not kept, in place."""
    size = 0
    for first in range(0, len(order), SLICE):
        part = order[first : first + SLICE]
        part = part[kept[part]]
        order[size : size + len(part)] = part
        size += len(part)
    return order[:size]
