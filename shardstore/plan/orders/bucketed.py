"""Another order, rearranged so that each batch has samples of like length."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ...base.permutations import derive_key, permutation
from ...base.values import Array
from ...columns.gather import expand_runs
from ..packing import Packer
from ..partition import Interval
from .order import EpochOrder, Order, OrderOptions, Span

_POOL_SAMPLES, _POOL_BATCHES = 4096, 128  # a larger pool pads less, but its batches differ less between epochs
_FEWEST_BATCHES = 8
PLACE_BYTES = 48  # of a sample in a window, while it is rearranged


class Bucketed(Order):
    """Its batches are those of a `packer`, or else have `size` samples."""

    def __init__(self, base: Order, lengths: Array, packer: Packer | None, size: int) -> None:
        self.base, self.lengths, self.packer, self.size = base, lengths, packer, size
        self.options, self.length, self.windowed = base.options, base.length, base.windowed
        self.redraws, self.resamples = base.redraws, base.resamples
        self.batch = max(1, packer.usual_batch() if packer else size)
        self.pool = max(_POOL_SAMPLES, _POOL_BATCHES * self.batch)

    @staticmethod
    def serves(options: OrderOptions) -> bool:
        return options.shuffle and options.bucket is not None

    def draw(self, epoch: int, key: int) -> EpochOrder:
        return _Epoch(self, self.base.draw(epoch, key), key)


class _Epoch(EpochOrder):
    def __init__(self, order: Bucketed, base: EpochOrder, key: int) -> None:
        super().__init__(order)
        self._own, self._base, self._key, self._cuts = order, base, key, [0, order.length]
        self._latest: tuple[int, Array] = -1, np.empty(0)  # without windows: a pool's start, and its labels

    def balanced_cuts(self, costs: Array, parts: int) -> list[int]:
        return self._base.balanced_cuts(costs, parts)

    def separate(self, cuts: Sequence[int]) -> None:
        self._base.separate(cuts)
        self._cuts = [0, *cuts, self.order.length]

    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        for start, stop in intervals:
            while start < stop:
                share = bisect_right(self._cuts, start)
                span = (self._of_window if self.order.windowed else self._of_pool)(
                    start, stop, *self._cuts[share - 1 : share + 1]
                )
                yield span
                start += span.length

    def _of_window(self, start: int, stop: int, opens: int, _: int) -> Span:
        low, high = self._base.window(start)
        (span,) = self._base.spans([(low, high)])
        places = self._pooled(span.samples(), low, opens)[start - low : stop - low]
        rows = places if span.rows is None else span.rows(None, False)[places]
        return Span(span.runs, len(places), lambda *_: rows.copy(), copies=lambda: span.labels()[1, places]).picked()

    def _of_pool(self, start: int, stop: int, opens: int, closes: int) -> Span:
        low = start - (start - opens) % self._own.pool
        if self._latest[0] != low:
            spans = self._base.spans([(low, min(low + self._own.pool, closes))])
            labels = np.hstack([span.labels() for span in spans])
            self._latest = low, labels[:, self._pooled(labels[0], low, opens)]
        return Span.of(self._latest[1][:, start - low : stop - low])

    def _pooled(self, samples: Array, offset: int, opens: int) -> Array:
        """Return the places of all pools. A sample's copies would share a batch, so a pool is kept to few of them."""
        count, size = len(samples), self._own.pool
        copies = np.unique(samples, return_counts=True)[1]
        if pairs := int(copies @ (copies - 1)):
            size = min(size, max(_FEWEST_BATCHES * self._own.batch, count * count // (2 * pairs)))
        pools = -(-count // size)
        bounds = pairwise(count * number // pools for number in range(pools + 1))
        return np.concatenate([a + self._arranged(samples[a:b], offset + a, opens) for a, b in bounds])

    def _arranged(self, samples: Array, offset: int, opens: int) -> Array:
        """Return a pool's places, batch by batch. Filled longest first, a batch has no room for its follower's first.

        Cutting the line into batches so finds them again. Those that are not full stay at the pool's ends.
        """
        own, count, head = self._own, len(samples), 0
        places = np.argsort(-own.lengths[samples], kind="stable")
        if own.packer:
            bounds = own.packer.pack([samples[places]])[:-1]
        else:
            head = min(count, (opens - offset) % own.size)
            bounds = np.arange(0, count - head + 1, own.size)
        batches = permutation(len(bounds) - 1, derive_key(self._key, "bucket", offset))
        shuffled = places[expand_runs(bounds[batches], np.diff(bounds)[batches])]
        return np.concatenate([places[count - head :], shuffled, places[bounds[-1] : count - head]])
