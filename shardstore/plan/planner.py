"""An order, a position and a rank to the samples of each remaining step."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from ..base.permutations import derive_key
from ..base.values import Array
from .orders.bucketed import Bucketed
from .orders.order import EpochOrder, Order
from .packing import PackedLine, Packer, parts_of
from .partition import CountedShares, Partition, Remainder
from .position import Batching, Position, Segment
from .schedule import GlobalSchedule, Schedule


class Planner:
    """Plans the epochs of an order. `measure` gives each sample's size for the names of some limits."""

    def __init__(self, order: Order, measure: Callable[[tuple[str, ...]], Sequence[Array]]) -> None:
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
        """Return a rank's steps from a position on. No data is replayed: earlier segments cost some arithmetic each."""
        earlier = list(position.segments)
        current = earlier.pop() if earlier and earlier[-1].batching == batching else Segment(batching, 0)
        segments = [*earlier, current]
        if self.order.options.global_size:
            return self._global(position, earlier, current, rank)
        remainder = Remainder([] if position.ended else [(0, self.order.length)])
        order, partition, line = self._begin(position.epoch, segments[0].batching, remainder)
        packed = segments[0].batching.limits
        for before, segment in pairwise(segments):
            left, limits = partition.left(min(before.steps, partition.steps)), segment.batching.limits
            remainder = Remainder(left, remainder)
            if line is not None:
                line.keep(left)
            if limits and (line is None or limits != packed):
                samples = (
                    parts_of(order.line(), remainder.offsets([(0, remainder.count)])) if line is None else line.samples
                )
                line, packed = PackedLine(samples, self._packer(segment.batching)), limits
            partition = self._partition(line, remainder, segment.batching)
        origin = Position(position.epoch, tuple(earlier))
        return Schedule(order, remainder, partition, batching, rank, origin, current.steps)

    def _global(self, position: Position, earlier: list[Segment], current: Segment, rank: int) -> Schedule:
        batching, length, done = current.batching, self.order.length, sum(segment.steps for segment in earlier)
        drop = batching.tail == "drop"
        whole = CountedShares(length, 1, batching.size, drop)
        start = length if position.ended or done >= whole.steps else whole.start(0, done)
        left, origin = CountedShares(length - start, 1, batching.size, drop), Position(position.epoch, tuple(earlier))
        order = self.order.draw(position.epoch, self._key(position.epoch))
        return GlobalSchedule(order, Remainder([(start, length)]), left, batching, rank, origin, current.steps, done)

    def _key(self, epoch: int) -> int:
        return derive_key("epoch", self.order.options.seed, epoch)

    def _order(self, batching: Batching) -> Order:
        """Return the order of an epoch that begins with this batching."""
        options = self.order.options
        if not Bucketed.serves(options):
            return self.order
        lengths = self.measure((options.bucket or "",))[0]
        return Bucketed(self.order, lengths, self._packer(batching) if batching.limits else None, batching.size)

    def _begin(
        self, epoch: int, batching: Batching, whole: Remainder
    ) -> tuple[EpochOrder, Partition, PackedLine | None]:
        """Return an epoch's order, separated into shares for its first segment, and that segment's partition."""
        if not whole.count:
            batching = batching._replace(limits=())
        elif batching.limits and self.order.redraws:
            if steps := self._fixed_steps(batching):
                return self._packer(batching).fit(self._order(batching), epoch, steps)
            batching = batching._replace(size=1, limits=())
        order, line = self._order(batching).draw(epoch, self._key(epoch)), None
        if batching.limits:
            self._packer(batching).separate(order)
            line = PackedLine(order.line(), self._packer(batching))
        else:
            shares = _counted(whole, batching)
            order.separate([shares.start(rank, 0) for rank in range(1, batching.world + 1)])
        return order, self._partition(line, whole, batching), line

    def _partition(self, line: PackedLine | None, remainder: Remainder, batching: Batching) -> Partition:
        if line is None or not batching.limits:
            return _counted(remainder, batching)
        return self._packer(batching).partition(line)

    def _packer(self, batching: Batching) -> Packer:
        names, limits = zip(*batching.limits)
        return Packer(self.measure(names), limits, batching.world, bool(self.order.options.padding))

    def _fixed_steps(self, batching: Batching) -> int:
        """Return the steps to which each epoch is fitted by drawing it again, or 0 where that is not done."""
        if not (batching.limits and self.order.redraws and self.order.length):
            return 0
        if batching not in self._fixed:
            self._fixed[batching] = self._packer(batching).steps_for_all_epochs(self._order(batching))
        return self._fixed[batching] if self._fixed[batching] * batching.world <= self.order.length else 0


def _counted(remainder: Remainder, batching: Batching) -> CountedShares:
    return CountedShares(remainder.count, batching.world, batching.size, batching.tail == "drop")
