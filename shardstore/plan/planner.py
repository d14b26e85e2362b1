"""An order, a position and a rank to the samples of each remaining step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..base.permutations import derive_key
from ..base.values import Array
from .orders.order import EpochOrder, Order, Span
from .packing import Packer
from .partition import CountedShares, Interval, Partition, Remainder
from .position import Batching, Position, Segment


@dataclass(frozen=True)
class Schedule:
    """One rank's steps from `first` on."""

    order: EpochOrder
    remainder: Remainder
    partition: Partition
    batching: Batching
    rank: int
    origin: Position  # without the current segment
    first: int

    @cached_property
    def _short(self) -> bool:
        """Whether the partition leaves this rank's last step empty."""
        return self.partition.steps > 0 and not self.partition.size(self.rank, self.partition.steps - 1)

    @cached_property
    def steps(self) -> int:
        return self.partition.steps - (self._short and self.batching.tail == "exact")

    @cached_property
    def fewest_steps(self) -> int:
        """Those of the rank that has the fewest."""
        last, ranks = self.partition.steps - 1, range(self.batching.world if self.batching.tail == "exact" else 0)
        return last + (last < 0 or all(self.partition.size(rank, last) for rank in ranks))

    @property
    def windowed(self) -> bool:
        return self.order.order.windowed

    @property
    def repeats(self) -> int:
        """How many samples all ranks together hand out twice."""
        spare = self.partition.steps * self.batching.world - self.remainder.count
        return max(0, spare) if self.batching.tail == "even" else 0

    def size(self, step: int) -> int:
        return self.partition.size(self.rank, step) or 1

    def intervals(self, first: int, last: int) -> Sequence[Interval]:
        """Return the order's offsets from one step up to another."""
        taken = self.partition.taken(self.rank, first, last)
        if self._short and first < last == self.partition.steps:
            # A sample of its own where it has any, so that it reads no other rank's.
            again = self.partition.taken(self.rank, 0, 1)[0][0] if last > 1 else self.rank % self.remainder.count
            taken.append((again, again + 1))
        return self.remainder.offsets(taken)

    def spans(self, first: int, last: int) -> Iterator[Span]:
        """Yield what to read from one step up to another."""
        return self.order.spans(self.intervals(first, last))

    def position(self, steps: int) -> Position:
        """Return the position once every rank has taken this many steps."""
        epoch, earlier, _ = self.origin
        if steps >= self.partition.steps:
            return Position(epoch, (), True)
        return Position(epoch, (*earlier, Segment(self.batching, steps)) if steps else earlier)

    @property
    def end(self) -> Position:
        return self.position(self.partition.steps)


class Planner:
    """Plans the epochs of an order. `measure` gives each sample's size for the names of some limits."""

    def __init__(self, order: Order, measure: Callable[[tuple[str, ...]], Array]) -> None:
        self.order, self.measure = order, measure
        self._lengths: dict[tuple[Batching, int, int], int] = {}
        self._fixed: dict[Batching, int] = {}

    def length(self, batching: Batching, rank: int, epoch: int) -> int:
        """Return a rank's steps in a whole epoch."""
        key = (batching, rank, epoch if self.order.resamples else 0)
        if key not in self._lengths:
            self._lengths[key] = self._fixed_steps(batching) or self.schedule(Position(epoch), batching, rank).steps
        return self._lengths[key]

    def schedule(self, position: Position, batching: Batching, rank: int) -> Schedule:
        """Return a rank's steps from a position on. Nothing is replayed: earlier segments cost some arithmetic each."""
        earlier = list(position.segments)
        current = earlier.pop() if earlier and earlier[-1].batching == batching else Segment(batching, 0)
        segments = [*earlier, current]
        remainder = Remainder([] if position.ended else [(0, self.order.length)])
        order, partition = self._begin(position.epoch, segments[0].batching, remainder)
        for before, segment in pairwise(segments):
            remainder = Remainder(partition.left(min(before.steps, partition.steps)), remainder)
            partition = self._partition(order, remainder, segment.batching)
        origin = Position(position.epoch, tuple(earlier))
        return Schedule(order, remainder, partition, batching, rank, origin, current.steps)

    def _begin(self, epoch: int, batching: Batching, whole: Remainder) -> tuple[EpochOrder, Partition]:
        """Return an epoch's order, separated into shares for its first segment, and that segment's partition."""
        if whole.count and batching.limits and self.order.redraws:
            if steps := self._fixed_steps(batching):
                return self._packer(batching).fit(self.order, epoch, steps)
            batching = batching._replace(size=1, limits=())
        order = self.order.draw(epoch, derive_key("epoch", self.order.options.seed, epoch))
        if not batching.limits:
            shares = _counted(whole, batching)
            order.separate([shares.start(rank, 0) for rank in range(1, batching.world + 1)])
        elif whole.count:
            self._packer(batching).separate(order)
        return order, self._partition(order, whole, batching)

    def _partition(self, order: EpochOrder, remainder: Remainder, batching: Batching) -> Partition:
        if own := order.partition(remainder, batching):
            return own
        return self._packer(batching).partition(order, remainder) if batching.limits else _counted(remainder, batching)

    def _packer(self, batching: Batching) -> Packer:
        names, limits = zip(*batching.limits)
        return Packer(self.measure(names), np.array(limits, np.int64), batching.world)

    def _fixed_steps(self, batching: Batching) -> int:
        """Return the steps to which each epoch is fitted by drawing it again, or 0 where that is not done."""
        if not (batching.limits and self.order.redraws and self.order.length):
            return 0
        if batching not in self._fixed:
            self._fixed[batching] = self._packer(batching).steps_for_all_epochs(self.order)
        return self._fixed[batching] if self._fixed[batching] * batching.world <= self.order.length else 0


def _counted(remainder: Remainder, batching: Batching) -> CountedShares:
    return CountedShares(remainder.count, batching.world, batching.size, batching.tail == "drop")
