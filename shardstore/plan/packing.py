"""Batches that are filled up to limits."""

import array
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..base.permutations import derive_key
from ..base.values import Array
from ..columns.gather import expand_runs, running_total
from .orders.order import EpochOrder, Order
from .partition import CountedShares, Interval, ListedShares, Partition
from .slicing import SLICE, narrowest

_STEP = 1 << 13  # samples among which the ends of batches are looked for: the fewer, the faster
# These decide the order, so docs/order.md has them too.
_TRIALS, _SMALL_TRIALS, _SMALL = 2, 12, 10_000  # few samples vary more, and cost little to try
_MARGIN = 1.01
_MOST_MARGIN = 1.1  # what may be added so that each rank can keep to its own share
_ATTEMPTS, _STRICT_ATTEMPTS = 16, 8


class Packer:
    """Partitions an order among `world` ranks. `sizes` has a row for each of the `limits`.

    Where batches are `padded`, each of their samples counts as much as the largest.

    >>> sizes, whole = [np.array([3, 4, 1, 9, 1, 2])], np.array([0, 6])
    >>> [Packer(sizes, [8], 1, padded).pack(np.arange(6), whole).tolist() for padded in (False, True)]
    [[0, 3, 4, 6], [0, 2, 3, 4, 6]]
    """

    def __init__(self, sizes: Sequence[Array], limits: Sequence[int], world: int, padded: bool) -> None:
        self._sizes, self._limits, self._world, self._padded = sizes, limits, world, padded

    def reach(self, samples: Array) -> Array:
        """Return how many of these samples a batch would hold that starts with each."""
        reach, start, step = np.empty(len(samples), narrowest(len(samples))), 0, _STEP
        while start < len(samples):
            sizes = [row[samples[start : start + step]] for row in self._sizes]
            ends = (_padded_ends if self._padded else _ends)(sizes, self._limits)
            reach[start : start + len(ends)] = ends - np.arange(len(ends))
            known = len(ends) if start + step >= len(samples) else int(ends.searchsorted(len(ends)))
            start, step = start + known, max(_STEP, 4 * (len(ends) - known))
        return reach

    def pack(self, samples: Array, cuts: Array) -> Array:
        """Return the bounds of the batches that the samples between each two cuts fill in turn."""
        return _bounds(self.reach(samples), cuts)

    def usual_batch(self) -> int:
        """Return about how many samples a batch has."""
        count = len(self._sizes[0])
        return min(count, *(limit * count // max(1, int(row.sum())) for row, limit in zip(self._sizes, self._limits)))

    def partition(self, line: "PackedLine") -> Partition:
        """Pack all of a line, in as few steps as that allows."""
        whole = np.array([0, len(line)])
        bounds = line.pack(whole)
        batches = -(-(len(bounds) - 1) // self._world) * self._world
        if batches > len(line):
            return CountedShares(len(line), self._world, 1, False)
        return ListedShares(divide(bounds, whole, batches), self._world)

    def separate(self, order: EpochOrder) -> Array:
        """Separate an order into shares that are equal in what the tightest limit counts, and return their bounds."""
        capped = ((row.clip(max=min(limit, int(row.max()))), limit) for row, limit in zip(self._sizes, self._limits))
        costs = max(capped, key=lambda pair: int(pair[0].sum()) / pair[1])[0]
        cuts = order.balanced_cuts(costs.clip(1, out=costs), self._world)
        order.separate(cuts)
        return np.array([0, *cuts, order.order.length])

    def _draw(self, order: Order, epoch: int, label: tuple[str | int, ...]) -> tuple[EpochOrder, Array, "PackedLine"]:
        drawn = order.draw(epoch, derive_key(order.options.seed, *label))
        return drawn, self.separate(drawn), PackedLine(drawn.line(), self)

    def steps_for_all_epochs(self, order: Order) -> int:
        """Return a number of steps that most draws of an order fit, judged by some trial draws."""
        least = busiest = 0
        for trial in range(_trials(order)):
            _, cuts, line = self._draw(order, 0, ("trial", trial))
            busiest = max(busiest, int(np.diff(line.pack(cuts).searchsorted(cuts)).max()))
            least = max(least, -(-(len(line.pack(cuts[[0, -1]])) - 1) // self._world))
            del line  # before the next is drawn
        varied = any(row.min() < row.max() for row in self._sizes)
        roomy = min(int(busiest * _MARGIN) if varied else busiest, int(least * _MOST_MARGIN) + 1)
        return max(least, min(roomy, order.length // self._world))

    def fit(self, order: Order, epoch: int, steps: int) -> tuple[EpochOrder, Partition, "PackedLine"]:
        """Draw an epoch until it fits the steps. Every rank makes the same attempts, so none needs to ask another."""

        def attempt(label: tuple[str | int, ...], strict: bool) -> tuple[EpochOrder, Partition, PackedLine] | None:
            drawn, cuts, line = self._draw(order, epoch, label)
            bounds, batches = line.pack(cuts), steps
            if not np.diff(bounds.searchsorted(cuts)).max() <= steps <= np.diff(cuts).min():
                # A rank may then also take samples from its neighbour's share, at the cost of reading more.
                cuts, batches = cuts[[0, -1]], steps * self._world
                if strict or len(bounds := line.pack(cuts)) - 1 > batches:
                    return None
            return drawn, ListedShares(divide(bounds, cuts, batches), self._world), line

        labels = [*(("epoch", epoch, number) for number in range(_ATTEMPTS)), ("trial", epoch % _trials(order))]
        attempts = (attempt(label, number < _STRICT_ATTEMPTS) for number, label in enumerate(labels))
        return next(filter(None, attempts))  # a trial is known to fit


def _trials(order: Order) -> int:
    return _SMALL_TRIALS if order.length < _SMALL else _TRIALS


class PackedLine:
    """What is left of an epoch's samples, in order. Every leg packs it anew, so it keeps what one can tell the next."""

    def __init__(self, samples: Array, packer: Packer) -> None:
        self.samples, self._packer, self._reach = samples, packer, packer.reach(samples)

    def __len__(self) -> int:
        return len(self.samples)

    def pack(self, cuts: Array) -> Array:
        """Do as `Packer.pack` does."""
        return _bounds(self._reach, cuts)

    def keep(self, intervals: Sequence[Interval]) -> None:
        """Drop all but these parts. Only a batch that reaches the end of one can change."""
        longest, counts = int(self._reach.max(initial=0)), np.array([stop - start for start, stop in intervals])
        self.samples, self._reach = parts_of(self.samples, intervals), parts_of(self._reach, intervals)
        tails = np.minimum(counts, longest)
        heads = np.minimum(counts - tails, longest + 1)  # as far as a batch from the part before can see
        sections = np.stack([heads, counts - heads - tails, tails], axis=1).reshape(-1)
        near, in_tail = (np.tile([seen, False, True], len(counts)).repeat(sections) for seen in (True, False))
        self._reach[in_tail] = self._packer.reach(self.samples[near])[in_tail[near]]


def parts_of(values: Array, intervals: Sequence[Interval]) -> Array:
    return np.concatenate([values[:0], *(values[start:stop] for start, stop in intervals)])


def _ends(sizes: Sequence[Array], limits: Sequence[int]) -> Array:
    """Return where a batch would end that starts with each sample. An oversized one goes alone."""
    totals = map(running_total, sizes)
    ends = np.min([total.searchsorted(total[:-1] + limit, "right") for total, limit in zip(totals, limits)], axis=0)
    return np.maximum(ends - 1, np.arange(1, len(ends) + 1))


def _padded_ends(sizes: Sequence[Array], limits: Sequence[int]) -> Array:
    """Do as `_ends` does, with each sample of a batch as large as its largest."""
    starts = np.arange(len(sizes[0]))
    # How many samples a batch may have if it holds this one.
    room = np.min([limit // np.maximum(row, 1, dtype=np.int64) for row, limit in zip(sizes, limits)], axis=0)
    room = room.clip(1, len(starts))
    # A batch stops before the first sample that has no room for those before it, and sooner if an earlier one says so.
    stops = np.maximum.accumulate(starts - room).searchsorted(starts)
    counts = stops - starts
    levels = np.frexp(counts)[1] - 1
    for level in range(levels.max() + 1):  # `room` is by now the least of each 2 ** level samples in a row
        own, width = np.flatnonzero(levels == level), 1 << level
        counts[own] = np.minimum(counts[own], np.minimum(room[own], room[stops[own] - width]))
        room = np.minimum(room[:-width], room[width:])
    return starts + counts


def _bounds(reach: Array, cuts: Array) -> Array:
    bounds, steps = array.array("q"), reach.data
    add = bounds.append
    for start, stop in pairwise(cuts.tolist()):
        while start < stop:
            add(start)
            start += steps[start]
    add(cuts[-1])
    return np.frombuffer(bounds, np.int64)


def divide(bounds: Array, cuts: Array, batches: int) -> Array:
    """Halve the batches with the most samples until each two cuts have this many between them, which must be possible.

    >>> divide(np.array([0, 6, 8]), np.array([0, 8]), 3).tolist()
    [0, 3, 6, 8]
    """
    missing = batches - np.diff(bounds.searchsorted(cuts))

    def first_in_turn(starts: Array, sizes: Array) -> Array:
        """Return which of these batches would be halved if there were no others. `starts` ascend within a size."""
        shares = cuts.searchsorted(starts, "right") - 1
        order = np.lexsort((-sizes.astype(narrowest(sizes.max(initial=0))), shares.astype(narrowest(len(cuts)))))
        counts = np.bincount(shares, minlength=len(missing))
        order = order[expand_runs(running_total(counts)[:-1], np.minimum(counts, missing))]
        return np.sort(order[sizes[order] > 1])

    slices = ((first, bounds[first : first + SLICE + 1]) for first in range(0, len(bounds), SLICE))
    chosen = np.concatenate([first + first_in_turn(part[:-1], np.diff(part)) for first, part in slices])
    starts, sizes, new = bounds[chosen], bounds[chosen + 1] - bounds[chosen], np.ones(len(chosen), bool)
    while new.any():  # the halves of a batch may come before other batches, but never before itself
        halves = (sizes[new] + 1) // 2
        starts = np.concatenate([starts, starts[new], starts[new] + halves])
        sizes = np.concatenate([sizes, halves, sizes[new] - halves])
        chosen = starts.argsort(kind="stable")
        chosen = chosen[first_in_turn(starts[chosen], sizes[chosen])]
        starts, sizes, new = starts[chosen], sizes[chosen], chosen >= len(new)
    divided = np.append(bounds, starts + (sizes + 1) // 2)
    divided.sort(kind="stable")  # it merges the two
    return divided
