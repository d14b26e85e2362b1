"""The blocks in a random order, and then the samples within each window of blocks. docs/order.md specifies it.

No window crosses a cut between two ranks' shares, so a rank reads only its own blocks.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ...base.permutations import derive_key, permutation, permutations, sorted_as_in_permutations
from ...base.selection import Selection
from ...base.values import Array
from ...columns.gather import expand_runs, running_total
from ...formats.entry import ShardEntry
from ..blocks import Blocks
from ..partition import Interval
from ..riffle import RIFFLED_FROM, Riffle
from ..shuffled_blocks import BYTES, SAMPLES, ShuffledBlocks
from ..slicing import SLICE, groups
from .order import EpochOrder, Order, OrderOptions, Span, Swept, room_for

_BLOCK_BYTES = 96  # while all of an epoch's blocks are held in their order


class BlockShuffle(Order):
    """The selection must be sorted."""

    name = "block_shuffle"
    redraws = True

    def __init__(self, entries: Sequence[ShardEntry], selection: Selection, options: OrderOptions) -> None:
        super().__init__(entries, selection, options)
        self.blocks = Blocks(entries, selection)
        self.windowed, self.line_bytes = not self.blocks.single, _BLOCK_BYTES * self.blocks.count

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
        (starts, stops), offsets = self._blocks.runs(0, self._count), self._blocks.totals(SAMPLES)
        stored = np.flatnonzero(stops > starts)[starts[stops > starts].argsort()]
        totals = np.zeros(self._count, np.int64)
        totals[stored] = np.add.reduceat(costs, starts[stored], dtype=np.int64)
        before = running_total(totals)
        targets = np.array([int(before[-1]) * part // parts for part in range(1, parts)], np.int64)
        holders = before.searchsorted(targets, "right") - 1
        divided, which = np.unique(holders, return_inverse=True)
        counts, cuts = (stops - starts)[divided], offsets[holders]
        bounds = running_total(counts)
        for first, last in groups(bounds):
            samples = self._inner_orders(divided[first:last], counts[first:last])
            reached = running_total(costs[samples + starts[divided[first:last]].repeat(counts[first:last])])
            own = slice(*which.searchsorted((first, last)))
            begins = bounds[which[own]] - bounds[first]
            cuts[own] += (
                reached.searchsorted(reached[begins] + targets[own] - before[holders[own]], "right") - 1 - begins
            )
        return list(cuts.tolist())

    def sweep(self) -> Iterator[Swept]:
        if not self.order.windowed:
            yield from super().sweep()
            return
        cuts, offsets, nbytes = np.unique(self._cuts), self._blocks.totals(SAMPLES), self._blocks.totals(BYTES)
        firsts, lasts = offsets.searchsorted(cuts[:-1], "right") - 1, offsets.searchsorted(cuts[1:])
        one_window = (nbytes[lasts] - nbytes[firsts] <= self.order.options.window) | (lasts - firsts == 1)
        small, start = one_window & (offsets[lasts] - offsets[firsts] < RIFFLED_FROM), 0
        for are_small, shares in groupby(small.tolist()):
            stop = start + len(list(shares))
            if are_small:
                for first, last in groups(cuts[start : stop + 1]):
                    own = slice(start + first, start + last)
                    yield self._small_shares(cuts[own.start : own.stop + 1], firsts[own], lasts[own], offsets)
            else:
                yield from self._swept(int(cuts[start]), int(cuts[stop]))
            start = stop

    def _small_shares(self, cuts: Array, firsts: Array, lasts: Array, offsets: Array) -> Swept:
        """Do at once for shares of one permuted window each what `_window_at` does for one. Many may share a block."""
        (starts, stops), begin = self._blocks.runs(firsts[0], lasts[-1]), offsets[firsts[0]]
        places, ends = np.arange(begin, offsets[lasts[-1]]), np.unique([firsts, lasts - 1])
        counts = offsets[ends + 1] - offsets[ends]
        places[expand_runs(offsets[ends] - begin, counts)] = self._inner_orders(ends, counts) + offsets[ends].repeat(
            counts
        )
        origins, keys = offsets[firsts].repeat(np.diff(cuts)), [self._window_key(cut) for cut in cuts[:-1].tolist()]
        rows = places[cuts[0] - begin : cuts[-1] - begin] - origins
        rows = sorted_as_in_permutations(rows, cuts - cuts[0], offsets[lasts] - offsets[firsts], keys)
        return Swept(cuts, expand_runs(starts, stops - starts)[rows + origins - begin])

    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        for start, stop in intervals:
            while start < stop:
                if self.order.windowed:
                    span = self._window_at(start, stop).picked()
                else:
                    span = Span(self._blocks.runs(start, stop), stop - start)
                yield span
                start += span.length

    def _inner_orders(self, indices: Array, counts: Array) -> Array:
        """Return the order of each block's own samples, which decides who gets them where a cut divides it."""
        return permutations(counts, [derive_key(self._key, "inside", index) for index in indices.tolist()])

    def _window_key(self, offset: int) -> int:
        return derive_key(self._key, "window", offset)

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
        runs, key = blocks.runs(first, last), self._window_key(opens)
        riffle = Riffle(end - begin, key) if end - begin >= RIFFLED_FROM else None

        def rows(room: Array | None, shuffled_piles: bool) -> Array:
            room = room_for(end - begin, room)
            order = riffle.order(room, shuffled_piles) if riffle else permutation(end - begin, key, room)
            if begin < low or end > high:  # a cut divides a block at its end
                mine, counts = np.ones(end - begin, bool), (runs.stops - runs.starts)[[0, -1]]
                head, tail = np.split(self._inner_orders(np.array([first, last - 1]), counts), counts[:1])
                mine[head[: opens - begin]] = False
                mine[tail[::-1][: max(0, end - high)] - len(tail)] = False
                if riffle and shuffled_piles:
                    riffle.shuffle_piles(mine)
                order = _compact(order, mine)
            return order[start - opens : stop - opens]

        return Span(runs, stop - start, rows, riffle)


def _compact(order: Array, kept: Array) -> Array:
    """Drop the numbers that are not kept, in place."""
    size = 0
    for first in range(0, len(order), SLICE):
        part = order[first : first + SLICE]
        part = part[kept[part]]
        order[size : size + len(part)] = part
        size += len(part)
    return order[:size]
