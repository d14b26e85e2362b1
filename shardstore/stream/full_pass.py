"""Every sample once, for `FullBatch`, `gather` and `moments`."""

import contextlib
import time
from collections.abc import Generator
from typing import Any

import torch

from ..distributed.rank import Rank
from ..plan.position import Position
from .dataset import ShardDataset, _next
from .stats import Stats


class FullPass:
    """Every sample once, whatever a dataset's tail, shuffle and epoch. With `any_order`, a subset is read as stored."""

    def __init__(self, dataset: ShardDataset, any_order: bool = False) -> None:
        if not isinstance(dataset, ShardDataset):
            raise TypeError(f"dataset must be a ShardDataset, not a {type(dataset).__name__}: use ShardDataset(store)")
        if dataset._options.weights is not None or dataset._options.epoch_size:
            raise ValueError(
                "FullBatch, gather and moments visit every sample once, so the dataset must have neither weights nor "
                "epoch_size. Make a second ShardDataset without them; to weight a loss, use with_index=True."
            )
        self._dataset, self._pipeline = dataset, dataset._unshuffled(any_order)
        self.options, self.identity, self.samples = self._pipeline.options, dataset._view.identity, dataset.num_samples

    def steps(self, rank: Rank) -> int:
        return self._pipeline.planner.length(self.options.batching(rank.world, "exact"), rank.number, 0)

    def share(self, rank: Rank, first: int = 0, watched: bool = False) -> Generator[tuple[Any, int], None, None]:
        """Return a rank's batches from step `first` on, each with its number of samples. See `Pipeline.batches`."""
        schedule = self._pipeline.planner.schedule(Position(0), self.options.batching(rank.world, "exact"), rank.number)
        # It has no epochs. As a DataLoader does, it takes its workers' seed from the global generator.
        seed = int(torch.randint(2**62, (), device="cpu")) if self.options.workers else 0
        stats = self._dataset._stats = Stats()
        steps = range(first, schedule.steps)

        def counted() -> Generator[tuple[Any, int], None, None]:
            with contextlib.closing(self._pipeline.batches(schedule, steps, stats, seed, watched)) as batches:
                for step in steps:
                    asked = time.perf_counter()
                    ready = [_next(batches, self._pipeline.view)]
                    stats.count_batch(schedule.size(step), time.perf_counter() - asked)
                    yield ready.pop(), schedule.size(step)

        return counted()
