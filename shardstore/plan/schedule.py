"""One rank's steps of an epoch."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from .orders.listed import Columns
from .orders.order import EpochOrder, Span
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

    def sizes(self, steps: range) -> list[int]:
        """Return the `size` of consecutive steps."""
        return [size or 1 for size in self.partition.sizes(self.rank, steps)]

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


@dataclass(frozen=True)
class GlobalSchedule(Schedule):
    """Each rank takes a part of every step of one process: `partition` is that one's, over what is left."""

    partition: CountedShares
    done: int  # the steps of earlier segments

    def _part(self, rank: int, size: int) -> slice:
        each, larger = divmod(size, self.batching.world)
        start = rank * each + min(rank, larger) if rank < size else rank % size  # or it repeats another's sample
        return slice(start, start + max(1, each + (rank < larger)))

    def _steps_of(self, rank: int) -> int:
        """No step is larger than the one before, so a rank lacks only the last ones."""
        steps = self.partition.steps
        if self.batching.tail != "exact":
            return steps
        return bisect_left(range(steps), True, key=lambda step: self.partition.size(0, step) <= rank)

    @cached_property
    def steps(self) -> int:
        return self._steps_of(self.rank)

    @cached_property
    def fewest_steps(self) -> int:
        return self._steps_of(self.batching.world - 1)

    @property
    def repeats(self) -> int:
        steps, world = self.partition.steps, self.batching.world
        last = [max(0, world - self.partition.size(0, step)) for step in range(steps)[-2:]]
        return (sum(last) + (steps - len(last)) * max(0, world - self.batching.size)) * (self.batching.tail == "even")

    def size(self, step: int) -> int:
        each, larger = divmod(self.partition.size(0, step), self.batching.world)
        return each + (self.rank < larger) or 1

    def sizes(self, steps: range) -> list[int]:
        world = self.batching.world
        return [size // world + (self.rank < size % world) or 1 for size in self.partition.sizes(0, steps)]

    def intervals(self, first: int, last: int) -> Sequence[Interval]:
        if self.batching.world == 1:
            return self.remainder.offsets(self.partition.taken(0, first, last))
        steps = (
            (self.partition.start(0, n), self._part(self.rank, self.partition.size(0, n))) for n in range(first, last)
        )
        return self.remainder.offsets([(start + part.start, start + part.stop) for start, part in steps])

    def spans(self, first: int, last: int) -> Iterator[Span]:
        if not isinstance(self.order, Columns):
            return super().spans(first, last)
        steps = range(self.done + first, self.done + last)
        return self.order.parts(steps, self.batching.tail != "drop", partial(self._part, self.rank))
