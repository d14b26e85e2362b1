"""Batches that are filled up to limits."""

import array
import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from ..base.permutations import derive_key
from ..base.values import Array
from ..columns.gather import running_total
from .orders.order import EpochOrder, Order
from .partition import CountedShares, Interval, ListedShares, Partition, Remainder

_STEP = 1 << 16
# These decide the order, so docs/order.md has them too.
_TRIALS, _SMALL_TRIALS, _SMALL = 2, 12, 10_000  # few samples vary more, and cost little to try
_MARGIN = 1.01
_MOST_MARGIN = 1.1  # what may be added so that each rank can keep to its own share
_ATTEMPTS, _STRICT_ATTEMPTS = 16, 8


class Packer:
    """Partitions an order among `world` ranks. `sizes` has a row for each of the `limits`.

    Where batches are `padded`, each of their samples counts as much as the largest.
    """

    def __init__(self, sizes: Array, limits: Array, world: int, padded: bool) -> None:
        self._sizes, self._limits, self._world, self._padded = sizes, limits, world, padded

    def pack(self, slices: Iterable[Array]) -> Array:
        """Return the bounds of the batches that these samples fill in turn."""
        return (pack_padded if self._padded else pack)(slices, self._sizes, self._limits)

    def usual_batch(self) -> int:
        """Return about how many samples a batch has."""
        totals, count = self._sizes.sum(axis=1).tolist(), self._sizes.shape[1]
        return min(count, *(limit * count // max(1, total) for limit, total in zip(self._limits.tolist(), totals)))

    def _pack(self, order: EpochOrder, intervals: Sequence[Interval]) -> Array:
        return self.pack(order.samples(intervals))

    def partition(self, order: EpochOrder, remainder: Remainder) -> Partition:
        """Pack all that is left, in as few steps as that allows."""
        bounds = self._pack(order, remainder.offsets([(0, remainder.count)]))
        batches = math.ceil((len(bounds) - 1) / self._world) * self._world
        if batches > remainder.count:
            return CountedShares(remainder.count, self._world, 1, False)
        return ListedShares(divide(bounds, batches), self._world)

    def separate(self, order: EpochOrder) -> list[Interval]:
        """Separate an order into shares that are equal in what the tightest limit counts, and return them."""
        sizes, limit = max(
            zip(self._sizes, self._limits.tolist()), key=lambda pair: int(np.minimum(*pair).sum()) / pair[1]
        )
        cuts = order.balanced_cuts(np.clip(sizes, 1, limit), self._world)
        order.separate(cuts)
        return list(pairwise([0, *cuts, order.order.length]))

    def steps_for_all_epochs(self, order: Order) -> int:
        """Return a number of steps that most draws of an order fit, judged by some trial draws."""
        least = busiest = 0
        for trial in range(_trials(order)):
            drawn = order.draw(0, derive_key(order.options.seed, "trial", trial))
            busiest = max(busiest, *(len(self._pack(drawn, [share])) - 1 for share in self.separate(drawn)))
            least = max(least, math.ceil((len(self._pack(drawn, [(0, order.length)])) - 1) / self._world))
        varied = np.ptp(self._sizes, axis=1).any()
        roomy = min(int(busiest * _MARGIN) if varied else busiest, int(least * _MOST_MARGIN) + 1)
        return max(least, min(roomy, order.length // self._world))

    def fit(self, order: Order, epoch: int, steps: int) -> tuple[EpochOrder, Partition]:
        """Draw an epoch until it fits the steps. Every rank makes the same attempts, so none needs to ask another."""
        whole, batches = [(0, order.length)], steps * self._world
        labels = [("epoch", epoch, attempt) for attempt in range(_ATTEMPTS)]
        for attempt, label in enumerate([*labels, ("trial", epoch % _trials(order))]):  # a trial is known to fit
            drawn = order.draw(epoch, derive_key(order.options.seed, *label))
            shares = self.separate(drawn)
            packed = [self._pack(drawn, [share]) for share in shares]
            if all(len(bounds) - 1 <= steps <= bounds[-1] for bounds in packed):
                starts = [divide(bounds, steps)[:-1] + start for bounds, (start, _) in zip(packed, shares)]
                return drawn, ListedShares(np.concatenate([*starts, [order.length]]), self._world)
            # From here on a rank may also take samples from its neighbour's share, at the cost of reading more.
            if attempt >= _STRICT_ATTEMPTS and len(bounds := self._pack(drawn, whole)) - 1 <= batches:
                break
        return drawn, ListedShares(divide(bounds, batches), self._world)


def _trials(order: Order) -> int:
    return _SMALL_TRIALS if order.length < _SMALL else _TRIALS


def pack(slices: Iterable[Array], sizes: Array, limits: Array) -> Array:
    """Fill batches in order, and return their bounds. `sizes` has a row for each limit; `slices` give the samples.

    >>> pack([np.arange(5)], np.array([[3, 4, 9, 1, 2]]), np.array([8])).tolist()
    [0, 2, 3, 5]
    """
    bounds = array.array("q", [0])
    open_batch = sizes[:, :0]
    for samples in slices:
        for first in range(0, len(samples), _STEP):
            row = np.hstack([open_batch, sizes[:, samples[first : first + _STEP]]])
            count = row.shape[1]
            totals = [running_total(values) for values in row]
            reach = [total.searchsorted(total[:-1] + limit, "right") - 1 for total, limit in zip(totals, limits)]
            ends = np.maximum(np.min(reach, axis=0), np.arange(1, count + 1)).data  # an oversized sample goes alone
            base, start = bounds[-1], 0
            while ends[start] < count:
                start = ends[start]
                bounds.append(base + start)
            open_batch = row[:, start:]
    if open_batch.shape[1]:
        bounds.append(bounds[-1] + open_batch.shape[1])
    return np.array(bounds, np.int64)


def pack_padded(slices: Iterable[Array], sizes: Array, limits: Array) -> Array:
    """Do as `pack` does, with each sample of a batch as large as its largest.

    >>> pack_padded([np.arange(5)], np.array([[3, 4, 9, 1, 2]]), np.array([8])).tolist()
    [0, 2, 3, 5]
    """
    bounds, room = array.array("q", [0]), np.empty(0, np.int64)
    for samples in slices:
        # How many samples a batch may have if it holds this one.
        room = np.append(room, (limits[:, None] // np.maximum(sizes[:, samples], 1)).min(axis=0))
        counts, ahead = np.arange(1, len(room) + 1), 64
        while len(room):
            fits = np.minimum.accumulate(room[:ahead]) >= counts[: min(ahead, len(room))]
            if not fits[-1]:
                size = max(1, int(fits.argmin()))
                bounds.append(bounds[-1] + size)
                room, ahead = room[size:], 2 * size + 16
            elif ahead < len(room):
                ahead *= 4
            else:
                break
    if len(room):
        bounds.append(bounds[-1] + len(room))
    return np.array(bounds, np.int64)


def divide(bounds: Array, batches: int) -> Array:
    """Halve the batches with the most samples until there are this many. There must be enough samples.

    >>> divide(np.array([0, 6, 8]), 3).tolist()
    [0, 3, 6, 8]
    """
    missing = batches - (len(bounds) - 1)
    longest = np.argsort(-np.diff(bounds), kind="stable")[:missing]
    heap = sorted(zip((bounds[longest] - bounds[longest + 1]).tolist(), bounds[longest].tolist()))
    added = []
    for _ in range(missing):
        negative, start = heapq.heappop(heap)
        half = (1 - negative) // 2
        added.append(start + half)
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (negative + half, start + half))
    return np.sort(np.append(bounds, np.array(added, np.int64)))


def most_in_a_batch(values: Array, sizes: Array, limits: Array, copies: int = 1) -> int:
    """Return a bound on the sum of `values` over any batch: what the samples with the most of it per size reach."""
    bound = int(values.sum()) * copies
    for row, limit in zip(sizes, limits.tolist()):
        best = np.argsort(row / np.maximum(values, 1e-9), kind="stable")
        fitting = int(np.cumsum(row[best]).searchsorted(limit // copies, "right"))
        partly = (int(values[one]) * min(copies, limit // int(row[one]) + 1) for one in best[fitting : fitting + 1])
        bound = min(bound, int(values[best[:fitting]].sum()) * copies + sum(partly))
    return max(bound, int(values.max(initial=0)))
