"""Each store as an endless run of shuffled passes, of which every epoch takes the next stretch."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ...base.permutations import derive_key, hashes
from ...base.selection import Selection
from ...base.sizes import MIB
from ...base.values import Array
from ...columns.gather import expand_runs, running_total
from ...formats.entry import ShardEntry
from ..blocks import Blocks, Runs
from ..shuffled_blocks import ShuffledBlocks
from .listed import PLACE_BYTES, SINGLE_WINDOW, EpochList, Listed, Stretch, most_bytes
from .order import OrderOptions, Part, look_up

_TINY_BYTES = 8 * MIB  # a store within its share of this is read whole for each window, and so can be permuted freely
_SLABS = 64


class _Store(NamedTuple):
    blocks: Blocks
    first: int  # its first sample's number
    nbytes: int
    is_tiny: bool


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Divide a number by weights, so that no part shrinks when the number grows.

    >>> apportion(10, [7, 3]), apportion(11, [7, 3])
    ([7, 3], [8, 3])
    """
    parts, rest = [], sum(weights)
    for weight in weights:
        parts.append((2 * total * weight + rest) // (2 * rest) if weight else 0)
        total, rest = total - parts[-1], rest - weight
    return parts


class Passes(Listed):
    """Selections must be sorted."""

    name = "passes"

    def __init__(self, entries: Sequence[ShardEntry], selection: Selection, options: OrderOptions) -> None:
        super().__init__(entries, selection, options)
        parts = options.mix or (Part(entries, selection, 1.0),)
        self.length, self.resamples = options.epoch_size or len(selection), bool(options.mix or options.epoch_size)
        largest = max(part.weight for part in parts)
        self.weights = [round(part.weight / largest * 2**52) for part in parts]
        self.stores = []
        for part, first in zip(parts, accumulate((len(part.selection) for part in parts), initial=0)):
            blocks = Blocks(part.entries, part.selection)
            nbytes = int((blocks.kinds[1] * blocks.kinds[2]).sum())
            self.stores.append(_Store(blocks, first, nbytes, nbytes * len(parts) <= _TINY_BYTES and not blocks.single))
        self.windowed = not all(store.blocks.single for store in self.stores)
        self.window_samples = self._samples_in(options.window)
        self.most_copies = (
            max((count + 1) // store.blocks.samples + 2 for store, count in self._drawn(self.length))
            if self.resamples
            else 1
        )

    @staticmethod
    def serves(options: OrderOptions) -> bool:
        return options.shuffle and bool(options.mix or options.epoch_size or options.global_size)

    def list(self, epoch: int, key: int) -> EpochList:
        return _List(self, epoch * self.length)

    def _drawn(self, count: int) -> Sequence[tuple[_Store, int]]:
        """Return the most that each store gives to so many samples in a row."""
        drawn, total = [], sum(self.weights)
        rest, passed_on = total, 0.0
        for store, weight in zip(self.stores, self.weights):
            if weight:
                # `apportion` rounds by half a sample at either end, and the later stores make up for that by weight.
                drawn.append((store, count * weight // total + 2 + math.ceil(passed_on * weight)))
                rest -= weight
                passed_on += 1 / max(1, rest)
        return drawn

    def _samples_in(self, window: int) -> int:
        if not self.windowed:
            return SINGLE_WINDOW
        pairs = zip(self.stores, self.weights)
        return max(1, window * sum(self.weights) // sum(w * s.nbytes // s.blocks.samples for s, w in pairs if w))

    def largest_window(self, window: int) -> tuple[int, int]:
        held = min(self.length, self._samples_in(window) + 2 * (self.options.global_size or 0))
        nbytes, read = (PLACE_BYTES - 16) * held, 0
        for store, count in self._drawn(held):
            samples, weights, times = store.blocks.kinds
            passes = count // store.blocks.samples + 2 if self.resamples else 1
            bound = most_bytes(samples, weights, count, times * passes) + 2 * int(weights.max())
            bound = min(bound, store.nbytes * passes, count * store.blocks.heaviest_sample)
            nbytes += store.nbytes + 16 * count if store.is_tiny else bound
            read += store.blocks.samples if store.is_tiny else count
        return nbytes, max(held, read)


class _List(EpochList):
    def __init__(self, order: Passes, before: int) -> None:
        self._order, self._before = order, before
        self.slabs = _SLABS * (len(order.stores) > 1)
        self._passes: dict[int, tuple[int, ShuffledBlocks]] = {}  # each store's latest

    def windows(self, low: int, high: int) -> int:
        return -(-(high - low) // self._order.window_samples)

    def edge(self, low: int, high: int, number: int, windows: int) -> int:
        return low + (high - low) * number // windows

    def stretch(self, cuts: tuple[int, ...]) -> Stretch:
        reached = np.array([apportion(self._before + cut, self._order.weights) for cut in cuts])
        counts, starts = reached[-1] - reached[0], reached[0]
        parts = [
            self._of_store(n, start, start + count)
            for n, (start, count) in enumerate(zip(starts.tolist(), counts.tolist()))
            if count
        ]

        def turns() -> Array:
            """Return the places in the stores' parts end to end, as the list has them."""
            firsts = running_total(counts)[:-1] + reached[:-1] - starts
            return expand_runs(firsts.reshape(-1), np.diff(reached, axis=0).reshape(-1))

        def rows() -> Array:
            read = pairwise(accumulate((int((p.runs.stops - p.runs.starts).sum()) for p in parts), initial=0))
            own = (np.arange(a, b) if part.rows is None else part.rows() + a for part, (a, b) in zip(parts, read))
            return look_up(np.concatenate(list(own)), turns())

        def copies() -> Array:
            return look_up(np.concatenate([part.copies() for part in parts]), turns())

        runs = Runs(*map(np.concatenate, zip(*(part.runs for part in parts))))
        if any(part.rows is not None for part in parts):
            return Stretch(runs, rows, copies)
        return Stretch(runs, turns if len(cuts) > 2 and len(parts) > 1 else None, copies)

    def _of_store(self, number: int, start: int, stop: int) -> Stretch:
        """Return a part of a store's endless run. A sample's copy is known by the number of its pass."""
        blocks, first, _, is_tiny = self._order.stores[number]
        size, key = blocks.samples, derive_key("passes", self._order.options.seed, number)
        passes, copies = range(start // size, (stop - 1) // size + 1), partial(_passes_of, start, stop, size)
        if is_tiny:
            return Stretch(
                Runs(np.array([first]), np.array([first + size])), partial(_sorted, start, stop, size, key), copies
            )
        runs = []
        for one in passes:
            if self._passes.get(number, (None,))[0] != one:
                self._passes[number] = one, ShuffledBlocks(blocks, derive_key(key, one))
            runs.append(self._passes[number][1].between(max(0, start - one * size), min(size, stop - one * size)))
        starts, stops = map(np.concatenate, zip(*runs))
        return Stretch(Runs(starts + first, stops + first), None, copies)


def _sorted(start: int, stop: int, size: int, key: int) -> Array:
    """Return a part of the passes of a tiny store."""
    drawn = hashes(np.arange(start - start % size, stop + -stop % size, dtype=np.uint64), key)
    return drawn.reshape(-1, size).argsort().reshape(-1)[start % size :][: stop - start]


def _passes_of(start: int, stop: int, size: int) -> Array:
    return np.arange(start, stop) // size
