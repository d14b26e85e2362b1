"""How what is left of an epoch's order is divided among ranks and steps."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from ..base.values import Array

Interval = tuple[int, int]


class Remainder:
    """The offsets of an order that have not been handed out, numbered from zero.

    It is some `intervals` of an `earlier` remainder. Only what is asked for is traced back through those, so that
    planning after many resumes takes time in proportion to their number.
    """

    def __init__(self, intervals: Sequence[Interval], earlier: "Remainder | None" = None) -> None:
        bounds = [0, *accumulate(stop - start for start, stop in intervals)]
        self.count = bounds[-1]
        self._layers: list[tuple[Sequence[Interval], list[int]]] = [(intervals, bounds)]
        self._layers += earlier._layers if earlier else []

    def offsets(self, wanted: Sequence[Interval]) -> Sequence[Interval]:
        """Return the order's offsets for parts of this remainder.

        >>> Remainder([(1, 9)], Remainder([(0, 4), (10, 20)])).offsets([(2, 5)])
        [(3, 4), (10, 12)]
        """
        for intervals, bounds in self._layers:
            found = []
            for start, stop in wanted:
                while start < stop:
                    number = bisect_right(bounds, start) - 1
                    shift, end = intervals[number][0] - bounds[number], min(stop, bounds[number + 1])
                    found.append((start + shift, end + shift))
                    start = end
            wanted = found
        return wanted


class Partition(Protocol):
    """Which parts of a remainder each rank gets at each step. Only a rank's last step can be empty."""

    steps: int

    def size(self, rank: int, step: int) -> int: ...

    def sizes(self, rank: int, steps: range) -> list[int]:
        """Return the `size` of consecutive steps."""

    def taken(self, rank: int, first: int, last: int) -> list[Interval]:
        """Return what a rank gets from one step up to another."""

    def left(self, steps: int) -> list[Interval]:
        """Return what is left once every rank has taken this many steps."""


class _Contiguous(ABC):
    """A partition that gives each rank one contiguous share."""

    def __init__(self, samples: int, world: int, steps: int) -> None:
        self._samples, self._world, self.steps = samples, world, steps

    @abstractmethod
    def start(self, rank: int, step: int) -> int:
        """Return where a rank's step starts. `step` may be `steps`, and `rank` the world size."""

    def size(self, rank: int, step: int) -> int:
        return self.start(rank, step + 1) - self.start(rank, step)

    def taken(self, rank: int, first: int, last: int) -> list[Interval]:
        return [(self.start(rank, first), self.start(rank, last))]

    def left(self, steps: int) -> list[Interval]:
        ends = [*(self.start(rank, 0) for rank in range(1, self._world)), self._samples]
        return [(self.start(rank, steps), end) for rank, end in enumerate(ends)]


class CountedShares(_Contiguous):
    """Full batches, then the rest spread evenly over the last two steps, or dropped.

    >>> shares = CountedShares(samples=101, world=2, batch=16, drop=False)
    >>> [shares.size(0, step) for step in range(shares.steps)]
    [16, 16, 10, 9]
    """

    def __init__(self, samples: int, world: int, batch: int, drop: bool) -> None:
        super().__init__(samples, world, samples // (world * batch) if drop else -(-samples // (world * batch)))
        self._batch, self._full = batch, self.steps if drop else max(0, self.steps - 2)
        late = self.steps - self._full
        size, larger = divmod(samples - self._full * world * batch, late * world or 1)
        # The larger batches go to the earlier step, then to the lower ranks.
        self._late = [(self._full + number, size, max(0, larger - number * world)) for number in range(late)]

    def size(self, rank: int, step: int) -> int:
        return self._batch if step < self._full else super().size(rank, step)

    def sizes(self, rank: int, steps: range) -> list[int]:
        full = max(0, min(steps.stop, self._full) - steps.start)
        return [self._batch] * full + [self.size(rank, step) for step in steps[full:]]

    def start(self, rank: int, step: int) -> int:
        start = (rank * self._full + min(step, self._full)) * self._batch
        for late, size, larger in self._late:
            ranks = rank + (late < step)
            start += ranks * size + min(ranks, larger)
        return start


class ListedShares(_Contiguous):
    """Batches with given bounds, the same number for each rank."""

    def __init__(self, bounds: Array, world: int) -> None:
        super().__init__(int(bounds[-1]), world, (len(bounds) - 1) // world)
        self._bounds = bounds

    def start(self, rank: int, step: int) -> int:
        return int(self._bounds[rank * self.steps + step])

    def sizes(self, rank: int, steps: range) -> list[int]:
        bounds = self._bounds[rank * self.steps + steps.start :][: len(steps) + 1]
        return list((bounds[1:] - bounds[:-1]).tolist())
