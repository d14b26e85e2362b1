"""Each sample about as often as its weight says. A block is visited as often as it takes to hand out its copies."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...base.permutations import derive_key, hashes, permutation
from ...base.selection import Selection
from ...base.values import Array
from ...columns.gather import expand_runs, running_total
from ...formats.entry import ShardEntry
from ..blocks import Blocks, Runs
from ..spread import spread_at
from .listed import PLACE_BYTES, SINGLE_WINDOW, EpochList, Listed, Stretch, most_bytes
from .order import OrderOptions

_VISIT_BYTES = 100  # while an epoch's visits are put in order
_AT_ONCE = 1 << 16  # samples


def _visits(copies: Array, samples: Array) -> Array:
    """A block that has up to an eighth more copies than samples is not worth a further visit."""
    return np.maximum(-(-(copies - samples // 8) // samples), copies > 0)


class Weighted(Listed):
    """The selection must be sorted. Expected counts are in fixed point, so that they add up alike on every machine."""

    name = "weighted"
    resamples = True

    def __init__(self, entries: Sequence[ShardEntry], selection: Selection, options: OrderOptions) -> None:
        super().__init__(entries, selection, options)
        assert options.weights is not None
        blocks, self.length = Blocks(entries, selection), options.epoch_size or len(selection)
        self.bits, self.windowed = min(40, 62 - self.length.bit_length()), not blocks.single
        scaled = options.weights * (self.length * 2.0**self.bits / math.fsum(options.weights.data))
        self.expected = np.rint(scaled, out=scaled).astype(np.int64)
        (starts, stops), weights = blocks.at(np.arange(blocks.count))
        used = stops > starts
        self.starts, self.samples, self.weights = starts[used], (stops - starts)[used], weights[used]
        self.totals = np.add.reduceat(self.expected, self.starts)
        self.most_copies = (int(self.expected.max()) >> self.bits) + 1
        # An epoch many times its store would have too many visits of a block's own size.
        least = min(self.length >> 16, options.window // (256 * PLACE_BYTES)) * self.windowed
        self.per_visit = np.maximum(self.samples, least)
        self._most_visits = _visits((self.totals >> self.bits) + (self.totals > 0), self.per_visit)
        self.nbytes = 32 * len(selection) + _VISIT_BYTES * (len(self.starts) + int(self._most_visits.sum()))
        self.passing_bytes = 16 * len(selection)  # the weights and `expected` stay

    @staticmethod
    def serves(options: OrderOptions) -> bool:
        return options.weights is not None

    def list(self, epoch: int, key: int) -> EpochList:
        return _List(self, key)

    def largest_window(self, window: int) -> tuple[int, int]:
        more, largest = 2 * (self.options.global_size or 0), int(self.weights.max())
        fewest = np.maximum(1, (self.totals >> self.bits) // np.maximum(1, self._most_visits))
        nbytes = window + 3 * (largest + 2 * PLACE_BYTES * int(self.per_visit.max()))
        nbytes += more and most_bytes(fewest, self.weights, more, self._most_visits) + PLACE_BYTES * more
        nbytes = min(nbytes, int(self.weights.sum()) + PLACE_BYTES * self.length)
        read = min(len(self.expected), int(nbytes / (self.weights / self.samples).min()) + 1)
        return nbytes, max(read, min(self.length, nbytes // PLACE_BYTES))


class _List(EpochList):
    """Points one apart fall on the expected counts end to end, and a sample gets those that fall on its own."""

    def __init__(self, order: Weighted, key: int) -> None:
        self._order, self._key, count, one = order, key, len(order.starts), 1 << order.bits
        self._blocks = spread_at(np.arange(count), count, derive_key(key, "blocks"))
        totals = running_total(order.totals[self._blocks])
        missing = order.length * one - int(totals[-1])  # by rounding. The phase makes up for it.
        totals += max(0, missing) + derive_key(key, "phase") % (one - abs(missing))
        copies = np.diff(totals >> order.bits)
        self._phases, self._visits = totals[:-1] % one, _visits(copies, order.per_visit[self._blocks])
        index = np.arange(count).repeat(self._visits)
        turn, visits = expand_runs(np.zeros(count, np.int64), self._visits), self._visits[index]
        by_time = np.argsort((turn + (index + 0.5) / count) / visits, kind="stable")
        sizes = ((copies[index] - turn + visits - 1) // visits)[by_time]
        self._index, self._turn, self._bounds = index[by_time], turn[by_time], running_total(sizes)
        costs = order.weights[self._blocks[self._index]] + PLACE_BYTES * sizes
        self._costs = running_total(costs) if order.windowed else self._bounds
        self._inner = permutation(int(order.samples.max()), derive_key(key, "inside"))

    def _cost(self, low: int, high: int) -> tuple[int, int]:
        first, last = self._bounds.searchsorted((low, high - 1), "right") - 1
        return int(self._costs[first]), int(self._costs[last + 1] - self._costs[first])

    def windows(self, low: int, high: int) -> int:
        return -(-self._cost(low, high)[1] // (self._order.options.window if self._order.windowed else SINGLE_WINDOW))

    def edge(self, low: int, high: int, number: int, windows: int) -> int:
        base, total = self._cost(low, high)
        return min(high, max(low, int(self._bounds[self._costs.searchsorted(base + total * number // windows)])))

    def stretch(self, cuts: tuple[int, ...]) -> Stretch:
        order, (first, last) = self._order, (self._bounds.searchsorted((cuts[0], cuts[-1] - 1), "right") - 1).tolist()
        part = slice(cuts[0] - int(self._bounds[first]), cuts[-1] - int(self._bounds[first]))
        blocks, which = np.unique(self._blocks[self._index[first : last + 1]], return_inverse=True)
        bases, visits = running_total(order.samples[blocks])[which], range(first, last + 1)
        runs = Runs(order.starts[blocks], order.starts[blocks] + order.samples[blocks])
        return Stretch(runs, lambda: self._rows(visits, bases)[part], lambda: self._copies(visits)[part])

    def _rows(self, visits: range, bases: Array) -> Array:
        """Return the rows that some visits hand out, given the first row of each one's block."""
        found = np.empty(self._bounds[visits.stop] - self._bounds[visits.start], np.int64)
        for dealt in self._dealt(visits):
            dealt.rows[:] += bases[dealt.visits, None]
            dealt.rows.take(dealt.owners, out=found[dealt.places], mode="clip")
        return found

    def _copies(self, visits: range) -> Array:
        """Return which copy of its sample each of those is."""
        found = np.empty(self._bounds[visits.stop] - self._bounds[visits.start], np.int64)
        bounds = self._bounds[visits.start : visits.stop + 1]
        strides, turns = self._visits[self._index[visits.start : visits.stop]], self._turn[visits.start : visits.stop]
        for dealt in self._dealt(visits):
            sizes, before = np.diff(bounds[dealt.visits.start : dealt.visits.stop + 1]), np.zeros_like(dealt.points)
            before[:, 1:] = dealt.points[:, :-1]
            points = expand_runs(np.zeros_like(sizes), sizes) * strides[dealt.visits].repeat(sizes)
            found[dealt.places] = points + turns[dealt.visits].repeat(sizes) - before.take(dealt.owners)
        return found

    def _dealt(self, visits: range) -> Iterator["_Dealt"]:
        """Work out some visits, as many at a time as stay in the cache."""
        order, index = self._order, self._index[visits.start : visits.stop]
        blocks, bounds = self._blocks[index], self._bounds[visits.start : visits.stop + 1] - self._bounds[visits.start]
        starts, sizes = order.starts[blocks], order.samples[blocks]
        strides, phases = self._visits[index], self._phases[index]
        cuts = (hashes(blocks.view(np.uint64), derive_key(self._key, "turns")) % sizes.view(np.uint64)).view(np.int64)
        ahead = strides - 1 - self._turn[visits.start : visits.stop]
        # One sum runs through all these blocks, so each begins by taking back what the one before has come to.
        carried = phases + order.totals[blocks]
        together, tables = max(1, _AT_ONCE // int(sizes.max())), lru_cache(1)(self._tables)
        for first in range(0, len(blocks), together):
            own = slice(first, min(first + together, len(blocks)))
            kinds, low, high = sorted(set(sizes[own].tolist())), bounds[own.start], bounds[own.stop]
            (orders, lines), width = tables(*kinds), kinds[-1]
            rows, firsts = (
                orders[np.searchsorted(kinds, sizes[own]), cuts[own]],
                np.minimum(starts[own], len(lines) - 1),
            )
            # Whole blocks come from memory faster than their rows do one by one.
            shifts = starts[own] - firsts + np.arange(0, rows.size, width)
            expected = lines[firsts].take(rows + shifts[:, None], mode="clip")
            if len(kinds) > 1:
                expected *= np.arange(width) < sizes[own, None]
            expected[:, 0] += phases[own]
            expected[1:, 0] -= carried[own][:-1]
            points = np.add.accumulate(expected.reshape(-1)).reshape(-1, width)
            points >>= order.bits
            # Where in the list each sample's copies end. A copy is of the sample that follows all who end by it.
            ends = np.add(points, (ahead[own] + (bounds[own] - low) * strides[own])[:, None], out=expected)
            if strides[own].max() > 1:
                ends //= strides[own, None]
            owners = np.add.accumulate(np.bincount(ends.reshape(-1))[: high - low])
            yield _Dealt(own, slice(low, high), rows, points, owners)

    def _tables(self, *sizes: int) -> tuple[Array, Array]:
        """Return the order of a block's rows for each size and each turn, and what is expected from each sample on.

        Both have lines as long as the last size. A smaller block's is padded.
        """
        twice = np.zeros((len(sizes), 2 * sizes[-1]), np.int64)
        for line, size in zip(twice, sizes):
            line[:size] = line[size : 2 * size] = self._inner[self._inner < size]
        return sliding_window_view(twice, sizes[-1], 1), sliding_window_view(self._order.expected, sizes[-1])


class _Dealt(NamedTuple):
    """Some of a stretch's visits."""

    visits: slice
    places: slice  # that their copies have in the stretch
    rows: Array  # a line for each visit: the rows of its block, in their order
    points: Array  # for each of those, the copies that it and the earlier ones have in all visits
    owners: Array  # for each place, where in `rows` its sample is
