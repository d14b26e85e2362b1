"""A dataset divided among ranks, so that each sample is visited once."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..distributed.group import Group
from ..stream.full_pass import FullPass
from .kept import KeptBatches


class Shares:
    """Making one is a collective call: ranks that cut the data in different ways would skip or repeat samples."""

    def __init__(self, data: FullPass, group: Any, device: torch.device | None, keep: int = 0) -> None:
        self.ranks, self._data = Group(group, device), data
        cut = (data.identity, data.options.batching(self.ranks.rank.world, "exact"))
        self.ranks.check_same("datasets", cut, "Give each the same store, batch_size and batch_limit: they divide it.")
        if not data.samples:
            raise ValueError("the dataset has no samples")
        self._kept = KeptBatches(data, self.ranks.rank, keep) if keep else None

    def visit(self, work: Callable[[Any, int, int], None], rank: int | None = None, steps: int | None = None) -> None:
        """Call `work` with each batch of a rank, by default this one, its number of samples and its step."""
        place, step = self.ranks.rank if rank is None else self.ranks.rank._replace(number=rank), 0
        share = self._kept.share() if self._kept and rank is None else self._data.share(place)
        with contextlib.closing(share) as batches:
            for batch, samples in itertools.islice(batches, steps):
                work(batch, samples, step)
                step += 1  # enumerate would hold the batch
                del batch  # or it would live on while the next is made
