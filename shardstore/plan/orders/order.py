"""What an order is. It lines up an epoch's samples; the planner gives the line to ranks and cuts it into batches.

A *sample* is known by its number in the dataset, and an *offset* is a number along the line.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...base.selection import Selection
from ...base.values import Array
from ...columns.gather import expand_runs, running_total
from ...formats.entry import ShardEntry
from ..blocks import Runs
from ..partition import Interval
from ..riffle import Riffle
from ..slicing import SLICE, narrowest
from ..state import OPTIONAL_SETTINGS

_PICKED_WINDOW = 1 << 21  # samples: picking permutes them outside the memory budget


class OrderOptions(NamedTuple):
    """The arguments of `ShardDataset` that choose an order."""

    shuffle: bool
    seed: int
    window: int
    weights: Array | None = None  # for each sample
    mix: tuple["Part", ...] = ()
    epoch_size: int | None = None
    global_size: int | None = None
    padding: int = 0  # the multiple to which batches are padded, if they are
    bucket: str | None = None


class Part(NamedTuple):
    """One store of a mix. Its samples follow those of the one before."""

    entries: Sequence[ShardEntry]
    selection: Selection
    weight: float


class Span(NamedTuple):
    """The next `length` samples of an order: what to read for them, and which rows to take of what was read.

    `rows` takes room to work in, best 8 bytes for each sample that is read or taken, and whether the piles of `riffle`
    have been shuffled. Without it, all are taken as read. `copies` tells apart the times that a sample comes in one
    epoch. Both do the work that there is for each row, on any thread, and return an array that is the caller's.
    """

    runs: Runs
    length: int
    rows: Callable[[Array | None, bool], Array] | None = None
    riffle: Riffle | None = None
    copies: Callable[[], Array] | None = None

    def samples(self) -> Array:
        starts, counts = self.runs.starts, self.runs.stops - self.runs.starts
        if self.rows is None:
            return expand_runs(starts, counts)
        if 16 * self.length > counts.sum():
            return look_up(expand_runs(starts, counts), self.rows(None, False))
        rows, bounds = self.rows(None, False), running_total(counts)
        return rows + (starts - bounds[:-1])[bounds.searchsorted(rows, "right") - 1]

    def labels(self) -> Array:
        """Return a row with its samples, and one with which copy each is."""
        return np.stack([self.samples(), self.copies() if self.copies else np.zeros(self.length, np.int64)])

    @classmethod
    def of(cls, labels: Array) -> "Span":
        """Return the span that reads just these samples."""
        return cls(Runs(labels[0], labels[0] + 1), labels.shape[1], copies=lambda: labels[1])

    def picked(self) -> "Span":
        """Read only the samples themselves where far fewer are wanted than there are runs: a repeated one, say."""
        starts, stops = self.runs
        is_sparse = (
            self.rows is not None and 2 * self.length <= len(starts) and (stops - starts).sum() <= _PICKED_WINDOW
        )
        return Span.of(self.labels()) if is_sparse else self


class Swept(NamedTuple):
    """A part of a line. Where there are windows, it is some whole ones."""

    bounds: Array  # the offsets at which they start, and the last one stops
    samples: Array


def room_for(count: int, room: Array | None) -> Array:
    """Return so many int64s, of the room that `rows` was given if that has as many."""
    return np.empty(count, np.int64) if room is None or room.nbytes < 8 * count else room.view(np.int64)[:count]


def look_up(table: Array, places: Array) -> Array:
    """Replace each of these places by what a table has there."""
    return table.take(places, out=places, mode="clip")


class Order(ABC):
    """The rule for all epochs. Once it is released under a name, what it gives must never change."""

    name: ClassVar[str]  # in a saved state
    redraws = False  # whether another key gives the same samples in another order
    resamples = False  # whether epochs differ in which samples they hold, or how often
    windowed = False  # whether spans have `rows`
    nbytes = 0  # what it keeps for each sample, in all
    passing_bytes = 0  # the part of that which is free again once the order has been made
    line_bytes = 0  # what it needs besides to work out an epoch's whole line
    place_bytes = 9  # of a sample in a window, besides its own
    most_copies = 1  # of one sample in a batch or a window

    def __init__(self, entries: Sequence[ShardEntry], selection: Selection, options: OrderOptions) -> None:
        self.options, self.count = options, len(selection)  # the dataset's samples
        self.length = self.count  # an epoch's

    @staticmethod
    @abstractmethod
    def serves(options: OrderOptions) -> bool:
        """Return whether these options ask for this order."""

    @abstractmethod
    def draw(self, epoch: int, key: int) -> "EpochOrder":
        """Return one epoch's order, with randomness from `key`. `len()` calls this, so costly work should wait."""

    @cached_property
    def _weights_digest(self) -> str | None:
        """A loader may ask for the state at every step."""
        weights = self.options.weights
        return None if weights is None else hashlib.sha256(weights.data).hexdigest()[:16]

    def settings(self) -> dict[str, Any]:
        """Return what a saved state must share with this order, as JSON values."""
        options = self.options
        weights = self._weights_digest or [part.weight for part in options.mix]
        given = weights, options.epoch_size, options.global_size, options.padding, options.bucket
        basics = {
            "order": self.name,
            "seed": options.seed,
            "shuffle": options.shuffle,
            "shuffle_window": options.window,
        }
        return basics | {name: value for name, value in zip(OPTIONAL_SETTINGS, given) if value}

    def largest_window(self, window: int) -> tuple[int, int]:
        """Return bounds on the bytes and the samples that one span with `rows` reads, given this `shuffle_window`."""
        return 0, 0


class EpochOrder(ABC):
    """One epoch's line of samples. It is computed a span at a time, and held whole only to pack it."""

    def __init__(self, order: Order) -> None:
        self.order = order

    @abstractmethod
    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        """Yield the spans of these offsets, in order."""

    def sweep(self) -> Iterator[Swept]:
        """Yield the whole line, at a cost that does not grow with the number of shares, however small they are."""
        return self._swept(0, self.order.length)

    def _swept(self, start: int, stop: int) -> Iterator[Swept]:
        """Yield a part of the line, a span at a time."""
        step = stop - start if self.order.windowed else SLICE
        for span in self.spans([(low, min(low + step, stop)) for low in range(start, stop, step or 1)]):
            yield Swept(np.array([start, start + span.length]), span.samples())
            start += span.length

    def line(self) -> Array:
        """Return the sample at every offset."""
        line = np.empty(self.order.length, narrowest(self.order.count))
        for bounds, samples in self.sweep():
            line[bounds[0] : bounds[-1]] = samples
        return line

    def window(self, offset: int) -> Interval:
        """Return the offsets around one that a span can hold at most, if there are windows."""
        raise NotImplementedError

    def balanced_cuts(self, costs: Array, parts: int) -> list[int]:
        """Return the offsets that divide the line into parts of about equal cost, given each sample's."""
        return [self.order.length * part // parts for part in range(1, parts)]

    def separate(self, cuts: Sequence[int]) -> None:  # noqa: B027
        """Learn where the line will be cut, before any span is asked for. Mixing across a cut costs extra reads."""
