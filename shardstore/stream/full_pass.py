"""Every sample once, for `FullBatch`, `gather`, `moments` and `map`."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ..distributed.rank import Rank
from ..plan.position import Position
from ..plan.schedule import Schedule
from .dataset import ShardDataset
from .stats import Stats

Batches = Generator[tuple[Any, int], None, None]

_epochs: weakref.WeakKeyDictionary[ShardDataset, Iterator[int]] = weakref.WeakKeyDictionary()


class FullPass:
    """Every sample once, whatever a dataset's tail, shuffle and epoch. With `any_order`, a subset is read as stored."""

    def __init__(self, dataset: ShardDataset, any_order: bool = False) -> None:
        if not isinstance(dataset, ShardDataset):
            raise TypeError(f"dataset must be a ShardDataset, not a {type(dataset).__name__}: use ShardDataset(store)")
        if dataset._options.weights is not None or dataset._options.epoch_size:
            raise ValueError(
                "FullBatch, gather, moments and map visit every sample once, so the dataset must have neither weights "
                "nor epoch_size. Make a second ShardDataset without them; to weight a loss, use with_index=True."
            )
        self._dataset, self._pipeline = dataset, dataset._unshuffled(any_order)
        self.options, self.identity, self.samples = self._pipeline.options, dataset._view.identity, dataset.num_samples
        self.view = dataset._view

    @property
    def has_functions(self) -> bool:
        """Whether a batch passes through any function of the user's."""
        return self._pipeline.has_functions

    def next_epoch(self) -> int:
        """Count one more epoch of the dataset's full passes, and return its number. It decides their random draws."""
        return next(_epochs.setdefault(self._dataset, itertools.count()))

    def steps(self, rank: Rank) -> int:
        return self._pipeline.planner.length(self.options.batching(rank.world, "exact"), rank.number, 0)

    def step_starts(self, world: int) -> tuple[int, Callable[[int], int]]:
        """Return the most steps of a share, and what gives the first sample of a step, counted through all shares."""
        partition = self._schedule(Rank(0, world)).partition

        def start_of(number: int) -> int:
            rank, step = divmod(number, partition.steps)
            return partition.taken(rank, step, step)[0][0] if rank < world else self.samples

        return partition.steps, start_of

    def share(self, rank: Rank, first: int = 0, epoch: int = 0, stop: int | None = None) -> Batches:
        """Return a rank's batches from step `first` up to `stop`, each with its number of samples."""
        schedule, stats = self._schedule(rank), self._new_stats()
        steps = range(schedule.steps)[first:stop]
        return self._counted(self._pipeline.batches(schedule, steps, stats, epoch), schedule, steps, stats)

    def raw(self, rank: Rank, first: int = 0) -> Generator[Any, None, None]:
        """Return what each step from `first` on holds before the user's functions. It can be pickled."""
        schedule, stats = self._schedule(rank), self._new_stats()
        steps = range(first, schedule.steps)
        parts = self._counted(self._pipeline.tables(schedule, steps, stats), schedule, steps, stats)
        return (part for part, _ in parts)

    def finish(self, raws: Iterator[Any], rank: Rank, epoch: int) -> Batches:
        """Return what `share` does, given what `raw` gave for all of a rank's steps. Those are used up."""
        schedule, stats = self._schedule(rank), Stats()
        steps = range(schedule.steps)
        return self._counted(self._pipeline.batches(schedule, steps, stats, epoch, raws), schedule, steps, stats)

    def _schedule(self, rank: Rank) -> Schedule:
        return self._pipeline.planner.schedule(Position(0), self.options.batching(rank.world, "exact"), rank.number)

    def _new_stats(self) -> Stats:
        self._dataset._stats = Stats()
        return self._dataset._stats

    def _counted(self, items: Any, schedule: Schedule, steps: range, stats: Stats) -> Batches:
        with contextlib.closing(items):
            for step in steps:
                asked = time.perf_counter()
                ready = [next(items)]
                stats.count_batch(schedule.size(step), time.perf_counter() - asked)
                yield ready.pop(), schedule.size(step)
