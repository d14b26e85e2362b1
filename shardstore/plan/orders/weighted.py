"""Each sample about as often as its weight says. A block is visited as often as it takes to hand out its copies."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...base.bitset import Selection
from ...base.permutations import derive_key, hashes, permutation
from ...base.values import Array
from ...columns.gather import expand_runs, running_total
from ...formats.entry import ShardEntry
from ..blocks import Blocks, Runs
from ..spread import spread_at
from .listed import PLACE_BYTES, SINGLE_WINDOW, EpochList, Listed, Stretch, most_bytes
from .order import OrderOptions

_VISIT_BYTES = 100  # while an epoch's visits are put in order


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
        bases = running_total(order.samples[blocks])[which].tolist()
        rows = [(inner + base).repeat(counts) for base, (inner, counts, _) in zip(bases, self._dealt(first, last))]

        def copies() -> Array:
            found = []
            for visit, (_, counts, before) in enumerate(self._dealt(first, last), first):
                points = np.arange(counts.sum()) * self._visits[self._index[visit]] + self._turn[visit]
                found.append(points - before.repeat(counts))
            return np.concatenate(found)[part]

        runs = Runs(order.starts[blocks], order.starts[blocks] + order.samples[blocks])
        return Stretch(runs, np.concatenate(rows)[part], copies)

    def _dealt(self, first: int, last: int) -> Iterator[tuple[Array, Array, Array]]:
        """Yield for each visit its block's rows in a random order, each one's copies in it, and all copies before."""
        order, index = self._order, self._index[first : last + 1]
        blocks, twice = self._blocks[index], dict[int, Array]()
        turned = hashes(blocks.view(np.uint64), derive_key(self._key, "turns")) % order.samples[blocks].view(np.uint64)
        facts = order.starts[blocks], order.samples[blocks], turned, self._phases[index], self._visits[index]
        for start, size, cut, phase, visits, turn in zip(
            *(one.tolist() for one in (*facts, self._turn[first:][: len(index)]))
        ):
            if size not in twice:
                twice = {size: np.tile(self._inner[self._inner < size], 2)}
            inner, points = twice[size][cut : cut + size], np.empty(size + 1, np.int64)
            points[0] = phase
            order.expected[start : start + size].take(inner, out=points[1:], mode="clip")
            np.cumsum(points, out=points)
            points >>= order.bits
            own = points if visits == 1 else (points + (visits - 1 - turn)) // visits
            yield inner, own[1:] - own[:-1], points[:-1]
