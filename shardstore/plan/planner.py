"""A position and a rank to the samples of each remaining step."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from ..base.permutations import derive_key
from ..base.values import Array
from .blocks import Blocks, BlockSequence
from .deal import CountedDeal, Deal, ListedDeal
from .order import Interval, Order
from .packing import balanced_cuts, divide, pack
from .position import Batching, Leg, Limits, Position

# With limits, every epoch must fit one number of steps, which some trial orders decide.
_TRIALS, _SMALL_TRIALS, _SMALL = 2, 12, 10_000  # few samples vary more, and cost little to try
_MARGIN = 1.01
_MOST_MARGIN = 1.1  # what may be added so that each rank can keep to its own stretch
_TRIES, _STRICT_TRIES = 16, 8


class Remainder:
    """The positions of an order that have not been handed out, as one row."""

    def __init__(self, intervals: list[Interval]) -> None:
        self.intervals = intervals
        self._bounds = [0, *accumulate(stop - start for start, stop in intervals)]
        self.count = self._bounds[-1]

    def cut(self, start: int, stop: int) -> list[Interval]:
        """Return the positions of a part of the row."""
        parts, number = [], bisect_right(self._bounds, start) - 1
        while start < stop:
            shift, end = self.intervals[number][0] - self._bounds[number], min(stop, self._bounds[number + 1])
            parts.append((start + shift, end + shift))
            start, number = end, number + 1
        return parts

    def after(self, deal: Deal, leg: Leg) -> "Remainder":
        """Return what is left once every rank has taken a leg's steps."""
        world, steps = leg.batching.world, min(leg.steps, deal.steps)
        ends = [*(deal.offset(rank, 0) for rank in range(1, world)), self.count]
        return Remainder([part for rank in range(world) for part in self.cut(deal.offset(rank, steps), ends[rank])])


@dataclass(frozen=True)
class Schedule:
    """One rank's steps from `first` on."""

    order: Order
    remainder: Remainder
    deal: Deal
    batching: Batching
    rank: int
    origin: Position  # without the current leg
    first: int

    @cached_property
    def _short(self) -> bool:
        """Whether the deal leaves this rank's last step empty."""
        steps = self.deal.steps
        return steps > 0 and self.deal.offset(self.rank, steps) == self.deal.offset(self.rank, steps - 1)

    @cached_property
    def steps(self) -> int:
        return self.deal.steps - (self._short and self.batching.tail == "exact")

    @property
    def repeats(self) -> int:
        """How many samples all ranks together hand out twice."""
        return max(0, self.deal.steps * self.batching.world - self.remainder.count) * (self.batching.tail == "even")

    def size(self, step: int) -> int:
        if step < self.deal.full:
            return self.batching.size
        return max(1, self.deal.offset(self.rank, step + 1) - self.deal.offset(self.rank, step))

    def intervals(self, first: int, last: int) -> list[Interval]:
        """Return the positions for these steps."""
        intervals = self.remainder.cut(self.deal.offset(self.rank, first), self.deal.offset(self.rank, last))
        if self._short and first < last == self.deal.steps:
            # A sample of its own where it has any, so that it reads no other rank's.
            again = self.deal.offset(self.rank, 0) if last > 1 else self.rank % self.remainder.count
            intervals += self.remainder.cut(again, again + 1)
        return intervals

    def position(self, steps: int) -> Position:
        """Return the position once every rank has taken this many steps."""
        if steps >= self.deal.steps:
            return Position(self.origin.epoch, (), True)
        return Position(
            self.origin.epoch, (*self.origin.legs, Leg(self.batching, steps)) if steps else self.origin.legs
        )


class Planner:
    """Plans epochs over `samples` samples: shuffled if `blocks` are given. `measure` gives the sizes for limits."""

    def __init__(
        self, samples: int, blocks: Blocks | None, seed: int, window: int, measure: Callable[[tuple[str, ...]], Array]
    ) -> None:
        self.samples, self.seed, self.window, self.measure = samples, seed, window, measure
        self.blocks = blocks if samples else None
        self._trials = _SMALL_TRIALS if samples < _SMALL else _TRIALS
        self._steps: dict[tuple[int, Limits], int] = {}

    def length(self, batching: Batching, rank: int) -> int:
        """Return a rank's steps in a whole epoch."""
        if batching.limits and (steps := self._limited_steps(batching)) * batching.world <= self.samples:
            return steps
        deal = CountedDeal(
            self.samples, batching.world, 1 if batching.limits else batching.size, batching.tail == "drop"
        )
        return Schedule(Order(), Remainder([]), deal, batching, rank, Position(0), 0).steps

    def schedule(self, position: Position, batching: Batching, rank: int) -> Schedule:
        """Return a rank's steps from a position on. Nothing is replayed: earlier legs cost some arithmetic each."""
        legs = list(position.legs)
        current = legs.pop() if legs and legs[-1].batching == batching else Leg(batching, 0)
        first, *later = [*legs, current]
        remainder = Remainder([(0, self.samples)] if self.samples and not position.ended else [])
        order, deal = self._start(position.epoch, first.batching, remainder)
        for before, leg in pairwise([first, *later]):
            remainder = remainder.after(deal, before)
            deal = self._deal(order, remainder, leg.batching)
        return Schedule(order, remainder, deal, batching, rank, Position(position.epoch, tuple(legs)), current.steps)

    def _start(self, epoch: int, batching: Batching, remainder: Remainder) -> tuple[Order, Deal]:
        if self.blocks is None or not remainder.count:
            return Order(), self._deal(Order(), remainder, batching)
        if batching.limits:
            steps = self._limited_steps(batching)
            if steps * batching.world <= self.samples:
                return self._start_limited(epoch, batching, steps)
            batching = batching._replace(size=1, limits=())
        deal = self._deal(Order(), remainder, batching)
        cuts = [deal.offset(rank, 0) for rank in range(1, batching.world + 1)]
        return Order(BlockSequence(self.blocks, derive_key("epoch", self.seed, epoch)), cuts, self.window), deal

    def _deal(self, order: Order, remainder: Remainder, batching: Batching) -> Deal:
        if not batching.limits:
            return CountedDeal(remainder.count, batching.world, batching.size, batching.tail == "drop")
        bounds = self._pack(order, remainder.intervals, batching.limits)
        steps = math.ceil((len(bounds) - 1) / batching.world)
        if steps * batching.world > remainder.count:
            return CountedDeal(remainder.count, batching.world, 1, False)
        return ListedDeal(divide(bounds, steps * batching.world), steps)

    def _sizes(self, limits: Limits) -> tuple[Array, Array]:
        names, values = zip(*limits)
        return self.measure(names), np.array(values, np.int64)

    def _pack(self, order: Order, intervals: list[Interval], limits: Limits) -> Array:
        return pack((samples for part in intervals for samples in order.samples(*part)), *self._sizes(limits))

    def _arrange(self, batching: Batching, *key: int | str) -> tuple[Order, list[Interval]]:
        """Return a shuffled order, and each rank's stretch of it."""
        assert self.blocks is not None
        sequence = BlockSequence(self.blocks, derive_key(self.seed, *key))
        cuts = balanced_cuts(sequence, *self._sizes(batching.limits), batching.world)
        return Order(sequence, cuts, self.window), list(pairwise([0, *cuts, self.samples]))

    def _limited_steps(self, batching: Batching) -> int:
        key = (batching.world, batching.limits)
        if key not in self._steps:
            self._steps[key] = self._count_steps(batching)
        return self._steps[key]

    def _count_steps(self, batching: Batching) -> int:
        def batches(order: Order, stretch: Interval) -> int:
            return len(self._pack(order, [stretch], batching.limits)) - 1

        if self.blocks is None:
            return math.ceil(batches(Order(), (0, self.samples)) / batching.world)
        least = busiest = 0
        for trial in range(self._trials):
            order, stretches = self._arrange(batching, "trial", trial)
            least = max(least, math.ceil(batches(order, (0, self.samples)) / batching.world))
            busiest = max(busiest, *(batches(order, stretch) for stretch in stretches))
        varied = np.ptp(self._sizes(batching.limits)[0], axis=1).any()
        roomy = min(int(busiest * _MARGIN) if varied else busiest, int(least * _MOST_MARGIN) + 1)
        return max(least, min(roomy, self.samples // batching.world))

    def _start_limited(self, epoch: int, batching: Batching, steps: int) -> tuple[Order, Deal]:
        """Try orders until one fits the steps. Every rank makes the same tries, so none needs to ask another."""
        whole, batches = [(0, self.samples)], steps * batching.world
        keys = [("epoch", epoch, attempt) for attempt in range(_TRIES)]
        for attempt, key in enumerate([*keys, ("trial", epoch % self._trials)]):  # a trial is known to fit
            order, stretches = self._arrange(batching, *key)
            packed = [self._pack(order, [stretch], batching.limits) for stretch in stretches]
            if all(len(bounds) - 1 <= steps <= bounds[-1] for bounds in packed):
                starts = [divide(bounds, steps)[:-1] + start for bounds, (start, _) in zip(packed, stretches)]
                return order, ListedDeal(np.concatenate([*starts, [self.samples]]), steps)
            # From here on a rank may also take samples from its neighbour's stretch, at the cost of reading more.
            if attempt >= _STRICT_TRIES and len(bounds := self._pack(order, whole, batching.limits)) - 1 <= batches:
                break
        return order, ListedDeal(divide(bounds, batches), steps)
