"""Another order, rearranged so that each batch has samples of like length."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from ...base.permutations import derive_key, permutations
from ...base.values import Array
from ...columns.gather import expand_runs, running_total
from ..packing import Packer
from ..partition import Interval
from ..slicing import groups, narrowest
from .order import EpochOrder, Order, OrderOptions, Span, Swept

_POOL_SAMPLES, _POOL_BATCHES = 4096, 128  # a larger pool pads less, but its batches differ less between epochs
_FEWEST_BATCHES = 8
PLACE_BYTES = 48  # of a sample in a window, while it is rearranged


class Bucketed(Order):
    """Its batches are those of a `packer`, or else have `size` samples."""

    def __init__(self, base: Order, lengths: Array, packer: Packer | None, size: int) -> None:
        self.base, self.lengths, self.packer, self.size = base, lengths, packer, size
        self.options, self.count, self.length, self.windowed = base.options, base.count, base.length, base.windowed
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
        self._own, self._base, self._key, self._cuts = order, base, key, np.array([0, order.length])
        self._latest: tuple[int, Array] = -1, np.empty(0)  # without windows: a pool's start, and its labels

    def balanced_cuts(self, costs: Array, parts: int) -> list[int]:
        return self._base.balanced_cuts(costs, parts)

    def separate(self, cuts: Sequence[int]) -> None:
        self._base.separate(cuts)
        self._cuts = np.array([0, *cuts, self.order.length])

    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        for start, stop in intervals:
            while start < stop:
                span = self._of_window(start, stop) if self.order.windowed else self._of_pool(start, stop)
                yield span
                start += span.length

    def sweep(self) -> Iterator[Swept]:
        for bounds, samples in self._base.sweep() if self.order.windowed else self._pools():
            yield Swept(bounds, samples[self._pooled(samples, bounds)])

    def _pools(self) -> Iterator[Swept]:
        """Yield the line that is to be rearranged, cut as if each pool were a window."""
        starts = (range(low, high, self._own.pool) for low, high in pairwise(self._cuts.tolist()))
        bounds, line = np.array([*(start for own in starts for start in own), self.order.length]), self._base.line()
        for first, last in groups(bounds):
            yield Swept(bounds[first : last + 1], line[bounds[first] : bounds[last]])

    def _of_window(self, start: int, stop: int) -> Span:
        low, high = self._base.window(start)
        (span,) = self._base.spans([(low, high)])

        @cache
        def places() -> Array:
            return self._pooled(span.samples(), np.array([low, high]))[start - low : stop - low]

        def rows(room: Array | None, _: bool) -> Array:
            return places().copy() if span.rows is None else span.rows(room, False)[places()]

        def copies() -> Array:
            return span.copies()[places()] if span.copies else np.zeros_like(places())

        return Span(span.runs, min(stop, high) - start, rows, copies=copies).picked()

    def _of_pool(self, start: int, stop: int) -> Span:
        share = self._cuts.searchsorted(start, "right")
        opens, closes = self._cuts[share - 1 : share + 1].tolist()
        low = start - (start - opens) % self._own.pool
        if self._latest[0] != low:
            high = min(low + self._own.pool, closes)
            labels = np.hstack([span.labels() for span in self._base.spans([(low, high)])])
            self._latest = low, labels[:, self._pooled(labels[0], np.array([low, high]))]
        return Span.of(self._latest[1][:, start - low : stop - low])

    def _pooled(self, samples: Array, windows: Array) -> Array:
        """Return the places of all pools in the windows between these offsets."""
        own, counts, places = self._own, np.diff(windows), np.empty(len(samples), np.int64)
        # A sample's copies would share a batch, so a pool is kept to few of them.
        pairs = _equal_pairs(samples, counts, own.count)
        capped = np.clip(counts * counts // np.maximum(2 * pairs, 1), _FEWEST_BATCHES * own.batch, own.pool)
        pools = -(-counts // np.where(pairs, capped, own.pool))
        inside = counts.repeat(pools) * expand_runs(np.zeros_like(pools), pools) // pools.repeat(pools)
        offsets = np.append(windows[:-1].repeat(pools) + inside, windows[-1])
        for first, last in groups(offsets):
            low, high = offsets[[first, last]] - windows[0]
            places[low:high] = low + self._arranged(samples[low:high], offsets[first : last + 1])
        return places

    def _arranged(self, samples: Array, offsets: Array) -> Array:
        """Return the places of the pools between these offsets, batch by batch.

        Filled longest first, a batch has no room for its follower's first, so cutting the line into batches finds them
        again. Those that are not full stay at the pool's ends.
        """
        own, counts, lows, highs = self._own, np.diff(offsets), offsets[:-1] - offsets[0], offsets[1:] - offsets[0]
        places = np.lexsort(
            (-own.lengths[samples], np.arange(len(counts), dtype=narrowest(len(counts))).repeat(counts))
        )
        if own.packer:
            bounds, heads = own.packer.pack(samples[places], offsets - offsets[0]), np.zeros_like(counts)
            firsts = bounds.searchsorted(lows)
            full = bounds.searchsorted(highs) - firsts - 1
        else:
            opens = self._cuts[self._cuts.searchsorted(offsets[:-1], "right") - 1]
            heads = np.minimum(counts, (opens - offsets[:-1]) % own.size)
            full = (counts - heads) // own.size
            bounds = lows.repeat(full + 1) + own.size * expand_runs(np.zeros_like(full), full + 1)
            firsts = running_total(full + 1)[:-1]
        keys = [derive_key(self._key, "bucket", offset) for offset in offsets[:-1].tolist()]
        batches, rests = permutations(full, keys) + firsts.repeat(full), bounds[firsts + full]
        # Each pool has its head, its full batches and its rest.
        starts = np.concatenate([highs - heads, bounds[batches], rests])
        stops = np.concatenate([highs, bounds[batches + 1], highs - heads])
        by_pool = np.concatenate([lows, lows.repeat(full), lows]).argsort(kind="stable")
        return places[expand_runs(starts[by_pool], (stops - starts)[by_pool])]


def _equal_pairs(samples: Array, counts: Array, below: int) -> Array:
    """Return how many ordered pairs of places hold the same sample, in each of some windows of so many samples."""
    keys = (np.arange(len(counts)) * below).repeat(counts)
    keys += samples
    keys.sort()
    again = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    earlier = again - keys.searchsorted(keys[again])
    return 2 * np.bincount(keys[again] // below, earlier, len(counts)).astype(np.int64)
