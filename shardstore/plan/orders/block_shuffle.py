"""The blocks in a random order, and then the samples within each window of blocks. docs/order.md specifies it.

No window crosses a cut between two ranks' shares, so a rank reads only its own blocks.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...base.bitset import Selection
from ...base.permutations import derive_key, permutation, permutation_at
from ...base.values import Array
from ...columns.gather import running_total
from ...formats.entry import ShardEntry
from ..blocks import SLICE, Blocks, Runs
from ..partition import Interval
from ..riffle import RIFFLED_FROM, Riffle
from ..spread import spread_at
from .order import EpochOrder, Order, OrderOptions, Span

_SAMPLES, _BYTES = 0, 1
_PICKED_WINDOW = 1 << 21  # samples: picking permutes them outside the memory budget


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


class _Slice(NamedTuple):
    runs: Runs
    totals: tuple[Array, Array]  # within the slice, the samples and the bytes before each block and after the last


class _ShuffledBlocks:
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
        self._key, self._count, self._blocks = key, order.blocks.count, _ShuffledBlocks(order.blocks, key)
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
            cuts.append(
                self._blocks.before(_SAMPLES, index) + int(inside.searchsorted(target - before[index], "right"))
            )
        return cuts

    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        for start, stop in intervals:
            while start < stop:
                if self.order.windowed:
                    span = _picked(self._window_at(start, stop))
                else:
                    span = Span(self._blocks.runs(start, stop), stop - start)
                yield span
                start += span.length

    def _inner_order(self, index: int) -> Array:
        """Return the order of a block's own samples, which decides who gets them where a cut divides it."""
        count = self._blocks.before(_SAMPLES, index + 1) - self._blocks.before(_SAMPLES, index)
        return permutation(count, derive_key(self._key, "inside", index))

    def _share_at(self, offset: int) -> _Share:
        if not self._share.low <= offset < self._share.high:
            blocks, number = self._blocks, bisect_right(self._cuts, offset)
            low, high = self._cuts[number - 1], self._cuts[number]
            first, last = blocks.holding(_SAMPLES, low), blocks.holding(_SAMPLES, high - 1) + 1
            base = blocks.before(_BYTES, first)
            self._share = _Share(low, high, first, last, base, blocks.before(_BYTES, last) - base)
        return self._share

    def _window_at(self, start: int, stop: int) -> Span:
        blocks, (low, high, first, last, base, total) = self._blocks, self._share_at(start)
        windows = -(-total // self.order.options.window)
        number = (blocks.before(_BYTES, blocks.holding(_SAMPLES, start)) - base) * windows // total
        # A block belongs to the window in whose part of the bytes it starts.
        if number:
            first = blocks.holding(_BYTES, base + (number * total - 1) // windows) + 1
        last = min(last, blocks.holding(_BYTES, base + ((number + 1) * total - 1) // windows) + 1)
        begin, end = blocks.before(_SAMPLES, first), blocks.before(_SAMPLES, last)
        opens, stop = max(begin, low), min(end, high, stop)
        key = derive_key(self._key, "window", opens)
        riffle = Riffle(end - begin, key) if end - begin >= RIFFLED_FROM else None

        def rows(room: Array | None, shuffled_piles: bool) -> Array:
            order = riffle.order(room, shuffled_piles) if riffle else permutation(end - begin, key, room)
            if begin < low or end > high:  # a cut divides a block at its end
                mine = np.ones(end - begin, bool)
                mine[self._inner_order(first)[: opens - begin]] = False
                if end > high:
                    divided = blocks.before(_SAMPLES, last - 1)
                    mine[self._inner_order(last - 1)[high - divided :] + divided - begin] = False
                if riffle and shuffled_piles:
                    riffle.shuffle_piles(mine)
                order = _compact(order, mine)
            return order[start - opens : stop - opens]

        return Span(blocks.runs(first, last), stop - start, rows, riffle)


def _picked(span: Span) -> Span:
    """Read only the samples themselves where far fewer are wanted than a window has blocks: a repeated one, say."""
    (starts, stops), length, rows, _ = span
    if rows is None or 2 * length > len(starts) or (stops - starts).sum() > _PICKED_WINDOW:
        return span
    bounds, wanted = running_total(stops - starts), rows(None, False)
    blocks = bounds.searchsorted(wanted, "right") - 1
    samples = starts[blocks] + wanted - bounds[blocks]
    return Span(Runs(samples, samples + 1), length)


def _compact(order: Array, kept: Array) -> Array:
    """Drop the numbers that are not kept, in place."""
    size = 0
    for first in range(0, len(order), SLICE):
        part = order[first : first + SLICE]
        part = part[kept[part]]
        order[size : size + len(part)] = part
        size += len(part)
    return order[:size]
