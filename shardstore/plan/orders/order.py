"""What an order is. It lines up an epoch's samples; the planner gives the line to ranks and cuts it into batches.

A *sample* is known by its number in the dataset, and an *offset* is a number along the line.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from ...base.bitset import Selection
from ...base.values import Array
from ...columns.gather import expand_runs
from ...formats.entry import ShardEntry
from ..blocks import Runs
from ..partition import Interval, Partition, Remainder
from ..position import Batching
from ..riffle import Riffle

_SLICE = 1 << 16


class OrderOptions(NamedTuple):
    """The arguments of `ShardDataset` that choose an order."""

    shuffle: bool
    seed: int
    window: int


class Span(NamedTuple):
    """The next `length` samples of an order: what to read for them, and which rows to take of what was read.

    `rows` takes 8 bytes of room for each sample read, and whether the piles of `riffle` have been shuffled. Without it,
    all are taken as read.
    """

    runs: Runs
    length: int
    rows: Callable[[Array | None, bool], Array] | None = None
    riffle: Riffle | None = None


class Order(ABC):
    """The rule for all epochs. Once it is released under a name, what it gives must never change."""

    name: ClassVar[str]  # in a saved state
    redraws = False  # whether another key gives the same samples in another order
    resamples = False  # whether epochs differ in which samples they hold, or how often
    windowed = False  # whether spans have `rows`
    nbytes = 0  # what it keeps for each sample, in all

    def __init__(self, entries: Sequence[ShardEntry], selection: Selection, options: OrderOptions) -> None:
        self.options, self.length = options, len(selection)  # the samples in an epoch

    @staticmethod
    @abstractmethod
    def serves(options: OrderOptions) -> bool:
        """Return whether these options ask for this order."""

    @abstractmethod
    def draw(self, epoch: int, key: int) -> "EpochOrder":
        """Return one epoch's order, with randomness from `key`. `len()` calls this, so costly work should wait."""

    def settings(self) -> dict[str, Any]:
        """Return what a saved state must share with this order, as JSON values."""
        options = self.options
        return {"order": self.name, "seed": options.seed, "shuffle": options.shuffle, "shuffle_window": options.window}

    def largest_window(self, window: int) -> tuple[int, int]:
        """Return bounds on the bytes and the samples that one span with `rows` reads, given this `shuffle_window`."""
        return 0, 0


class EpochOrder(ABC):
    """One epoch's line of samples. It is computed a span at a time, and never held whole."""

    def __init__(self, order: Order) -> None:
        self.order = order

    @abstractmethod
    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        """Yield the spans of these offsets, in order."""

    def samples(self, intervals: Sequence[Interval]) -> Iterator[Array]:
        """Yield the samples at these offsets, some at a time."""
        if not self.order.windowed:
            intervals = [(low, min(low + _SLICE, stop)) for at, stop in intervals for low in range(at, stop, _SLICE)]
        for runs, _, rows, _ in self.spans(intervals):
            samples = expand_runs(runs.starts, runs.stops - runs.starts)
            yield samples if rows is None else samples[rows(None, False)]

    def balanced_cuts(self, costs: Array, parts: int) -> list[int]:
        """Return the offsets that divide the line into parts of about equal cost, given each sample's."""
        return [self.order.length * part // parts for part in range(1, parts)]

    def separate(self, cuts: Sequence[int]) -> None:  # noqa: B027
        """Learn where the line will be cut, before any span is asked for. Mixing across a cut costs extra reads."""

    def partition(self, remainder: Remainder, batching: Batching) -> Partition | None:
        """Return a partition of its own, if the point of the order is which samples share a step."""
        return None
