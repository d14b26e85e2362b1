"""One epoch's order of all samples.

Shuffled, the blocks are permuted and their sequence is cut into a stretch for each rank. Each stretch is cut into
windows of about equal weight, and the samples of a window are permuted. So a rank reads only its own blocks.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base.permutations import derive_key, permutation
from ..base.values import Array
from ..columns.column import expand_runs, running_total
from .blocks import BlockSequence, Runs
from .riffle import RIFFLED_FROM, Riffle

Interval = tuple[int, int]  # of positions in an order

_SAMPLES, _WEIGHT = BlockSequence.SAMPLES, BlockSequence.WEIGHT
_STEP = 1 << 16
_PICKED_WINDOW = 1 << 21  # samples: picking permutes them outside the memory budget


class Span(NamedTuple):
    """Consecutive positions of an order: what to read for them, and how to take them from what was read.

    `rows` takes 8 bytes of room for each sample read, and whether the piles of `riffle` have been shuffled. Without it,
    the positions are all the samples, as read.
    """

    runs: Runs
    length: int
    rows: Callable[[Array | None, bool], Array] | None = None
    riffle: Riffle | None = None


class _Stretch(NamedTuple):
    """One rank's part of an order."""

    low: int  # positions
    high: int
    first: int  # places of blocks
    last: int
    base: int  # the weight before it
    weight: int


class Order:
    """Without a sequence, the store's own order. `cuts` are the positions at which stretches start."""

    def __init__(self, sequence: BlockSequence | None = None, cuts: Sequence[int] = (), window: int = 0) -> None:
        self._sequence, self._window = sequence, window
        self.windowed = sequence is not None and not sequence.blocks.single
        self._cuts = [0, *cuts, sequence.blocks.samples] if sequence else []
        self._stretch = _Stretch(0, 0, 0, 0, 0, 0)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """Yield the spans of these positions: one for each window, or one in all where there are no windows."""
        if start >= stop:
            return
        if self._sequence is None:
            yield Span(Runs(np.array([start]), np.array([stop])), stop - start)
        elif not self.windowed:
            yield Span(self._sequence.runs(start, stop), stop - start)
        else:
            while start < stop:
                span = self._window_at(self._sequence, start, stop)
                yield _picked(span)
                start += span.length

    def samples(self, start: int, stop: int) -> Iterator[Array]:
        """Yield the samples at these positions, in slices."""
        step = max(1, stop - start) if self.windowed else _STEP
        for first in range(start, stop, step):
            for runs, _, rows, _ in self.spans(first, min(first + step, stop)):
                samples = expand_runs(runs.starts, runs.stops - runs.starts)
                yield samples if rows is None else samples[rows(None, False)]

    def _stretch_at(self, sequence: BlockSequence, position: int) -> _Stretch:
        stretch = self._stretch  # kept, since its two ends may lie in slices of the sequence that are no longer held
        if not stretch.low <= position < stretch.high:
            number = bisect_right(self._cuts, position)
            low, high = self._cuts[number - 1], self._cuts[number]
            first, last = sequence.holding(_SAMPLES, low), sequence.holding(_SAMPLES, high - 1) + 1
            base = sequence.before(_WEIGHT, first)
            stretch = self._stretch = _Stretch(low, high, first, last, base, sequence.before(_WEIGHT, last) - base)
        return stretch

    def _window_at(self, sequence: BlockSequence, start: int, stop: int) -> Span:
        low, high, first, last, base, total = self._stretch_at(sequence, start)
        windows = -(-total // self._window)
        number = (sequence.before(_WEIGHT, sequence.holding(_SAMPLES, start)) - base) * windows // total
        # A block belongs to the window in whose share of the weight it starts.
        if number:
            first = sequence.holding(_WEIGHT, base + (number * total - 1) // windows) + 1
        last = min(last, sequence.holding(_WEIGHT, base + ((number + 1) * total - 1) // windows) + 1)
        begin, end = sequence.before(_SAMPLES, first), sequence.before(_SAMPLES, last)
        opens, stop = max(begin, low), min(end, high, stop)
        key = derive_key(sequence.key, "window", opens)
        riffle = Riffle(end - begin, key) if end - begin >= RIFFLED_FROM else None

        def rows(room: Array | None, shuffled_piles: bool) -> Array:
            order = riffle.order(room, shuffled_piles) if riffle else permutation(end - begin, key, room)
            if begin < low or end > high:  # a block at its end is shared with a neighbour
                mine = np.ones(end - begin, bool)
                mine[sequence.inner_order(first)[: opens - begin]] = False
                if end > high:
                    shared = sequence.before(_SAMPLES, last - 1)
                    mine[sequence.inner_order(last - 1)[high - shared :] + shared - begin] = False
                if riffle and shuffled_piles:
                    riffle.shuffle_piles(mine)
                order = _compact(order, mine)
            return order[start - opens : stop - opens]

        return Span(sequence.runs(first, last), stop - start, rows, riffle)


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
    for first in range(0, len(order), _STEP):
        part = order[first : first + _STEP]
        part = part[kept[part]]
        order[size : size + len(part)] = part
        size += len(part)
    return order[:size]
