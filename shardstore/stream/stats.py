"""What one pass has done so far."""

from typing import Any

from ..base import engines
from ..plan.schedule import Schedule


class Stats:
    """See `ShardDataset.stats`."""

    def __init__(self) -> None:
        self.batches, self.waited, self.bytes_read, self.engine = 0, 0.0, 0, engines.name()
        self._samples = 0
        self._followed: tuple[Schedule, range, int] | None = None

    def count_batch(self, samples: int, waited: float) -> None:
        self.batches += 1
        self._samples += samples
        self.waited += waited

    def count_read(self, size: int) -> None:
        self.bytes_read += size

    def follow(self, schedule: Schedule, steps: range) -> None:
        """Take further `batches` for these steps. Their samples are then counted only when someone asks."""
        self._followed = schedule, steps, self.batches

    def settle(self) -> None:
        """Let the schedule go."""
        self._samples, self._followed = self.samples, None

    @property
    def samples(self) -> int:
        if self._followed is None:
            return self._samples
        schedule, steps, before = self._followed
        return self._samples + _samples_in(schedule, steps[: self.batches - before])

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("batches", "samples", "waited", "bytes_read", "engine")}


def _samples_in(schedule: Schedule, steps: range) -> int:
    if len(steps) < 3 or (schedule.batching.limits and steps.step > 1):
        return sum(map(schedule.size, steps))
    if schedule.batching.limits:
        return sum(stop - start for start, stop in schedule.intervals(steps.start, steps.stop))
    return schedule.size(steps.start) * (len(steps) - 2) + _samples_in(schedule, steps[-2:])  # only those may be short
