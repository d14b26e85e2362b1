"""Groups of one job that make the same call, as the data-parallel groups of a model in several parts do."""

import pickle
from collections import Counter
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..base.permutations import derive_key
from .group import Group, described, relayed
from .rank import group_rank, job_store, key_prefix

_PATIENCE = timedelta(days=7)
_calls: Counter[int] = Counter()  # this process's, by name


class Twins:
    """The first group to come with a `name` does what must be done once, and tells any others how it goes.

    They meet in the job's key-value store. A collective would wait for ranks that may never make this call.
    Each method is collective within `ranks`.
    """

    def __init__(self, ranks: Group, name: str) -> None:
        self._ranks, self._prefix, self._told, self.is_first = ranks, "", 0, True
        if (job := group_rank()) is not None and ranks.rank.world < job.world:
            _calls[key := derive_key(name, ranks.rank.world)] += 1
            if not ranks.rank.number:
                self._prefix = f"{key_prefix()}/{key}/{_calls[key]}/"
            self.is_first = ranks.together(lambda: not ranks.rank.number and job_store().add(self._prefix, 1) == 1)[0]

    def tell(self, value: Any, failure: Any = None) -> None:
        """Give the other groups what their next `hear` returns."""
        self._told += 1
        if self._prefix:
            job_store().set(f"{self._prefix}{self._told}", pickle.dumps((value, failure, dist.get_rank())))

    def hear(self) -> Any:
        """Wait for the first group's next word, and raise what it raised."""

        def read() -> Any:
            if not self._prefix:
                return None
            job_store().wait([key := f"{self._prefix}{self._told}"], _PATIENCE)
            return pickle.loads(job_store().get(key))

        self._told += 1
        value, failure, rank = self._ranks.together(read)[0]
        if failure is not None:
            raise relayed(failure, rank)
        return value

    def __enter__(self) -> "Twins":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """The first group's last word is None, or its error."""
        if self.is_first:
            self.tell(None, error and described(error))
