"""How a row of samples is dealt to ranks and steps. Each rank gets one stretch of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ..base.values import Array

TAILS = ("even", "exact", "drop")


class Deal(Protocol):
    """Only a rank's last step can be empty."""

    @property
    def steps(self) -> int: ...

    @property
    def full(self) -> int:
        """How many of the first steps are known to have the batch size."""

    def offset(self, rank: int, step: int) -> int:
        """Return where a rank's step starts in the row. `step` may be `steps`, and `rank` the world size."""


@dataclass(frozen=True)
class CountedDeal:
    """Full batches, then the rest spread evenly over the last two steps, or dropped.

    >>> deal = CountedDeal(samples=101, world=2, batch=16, drop=False)
    >>> [deal.offset(0, step + 1) - deal.offset(0, step) for step in range(deal.steps)]
    [16, 16, 10, 9]
    """

    samples: int
    world: int
    batch: int
    drop: bool

    @cached_property
    def steps(self) -> int:
        per_step = self.world * self.batch
        return self.samples // per_step if self.drop else -(-self.samples // per_step)

    @cached_property
    def full(self) -> int:
        return self.steps if self.drop else max(0, self.steps - 2)

    def offset(self, rank: int, step: int) -> int:
        steps, full = self.steps, self.full
        if full == steps:
            return (rank * steps + step) * self.batch
        size, larger = divmod(self.samples - full * self.world * self.batch, (steps - full) * self.world)
        offset = (rank * full + min(step, full)) * self.batch
        # The larger batches go to the earlier step, then to the lower ranks.
        for late in range(steps - full):
            ranks = rank + (full + late < step)
            offset += ranks * size + min(ranks, max(0, larger - late * self.world))
        return offset


@dataclass(frozen=True)
class ListedDeal:
    """Batches with given bounds, the same number for each rank."""

    bounds: Array
    steps: int
    full = 0

    def offset(self, rank: int, step: int) -> int:
        return int(self.bounds[rank * self.steps + step])
