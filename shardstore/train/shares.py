"""A dataset divided among ranks, so that each sample is visited once."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..distributed.group import Group
from ..distributed.rank import Rank
from ..stream.full_pass import FullPass
from .cache import BatchCache
from .results import strangers

T = TypeVar("T")


class Shares:
    """Making one is a collective call: ranks that cut the data in different ways would skip or repeat samples.

    Attributes:
        ranks: The given group, else the dataset's, else all.
        places: The share that each of them reads. Ranks whose datasets have one `rank=` may hold parts of one model,
            so they read the same.
        place: This rank's.
        is_sender: Whether it is the first rank with that share, and so the one whose results count.
    """

    def __init__(self, data: FullPass, group: Any, device: torch.device | None, keep: int = 0) -> None:
        self.data, options = data, data.options
        self.ranks = Group(options.group if group is None else group, device)
        is_free = options.rank is None or options.group is not None or self.ranks.rank.world == 1
        self.places: list[Rank] = self.ranks.exchange(self.ranks.rank if is_free else options.rank or self.ranks.rank)
        self.place = self.places[self.ranks.rank.number]
        self.is_sender = self.places.index(self.place) == self.ranks.rank.number
        if set(self.places) != {Rank(number, self.place.world) for number in range(self.place.world)}:
            raise ValueError(
                f"the datasets of this group's {len(self.places)} ranks have (rank, world_size) of "
                f"{sorted(set(map(tuple, self.places)))[:8]}, which do not make up the data. Build the dataset with "
                "group=, the ranks that are to get different batches, in place of rank= and world_size=."
            )
        cut = (data.identity, options.batching(self.place.world, "exact"))
        self.ranks.check_same("datasets", cut, "Give each the same store, batch_size and batch_limit: they divide it.")
        if not data.samples:
            raise ValueError("the dataset has no samples")
        self._cache = BatchCache(data, self.place, keep) if keep else None

    def visit(self, work: Callable[[Any, int, int], None], epoch: int) -> None:
        """Call `work` with each of this rank's batches, its number of samples and its step."""
        share = self._cache.share(epoch) if self._cache else self.data.share(self.place, epoch=epoch)
        step = 0
        with contextlib.closing(share) as batches:
            for batch, samples in batches:
                work(batch, samples, step)
                step += 1  # enumerate would hold the batch
                del batch  # or it would live on while the next is made

    def spare_batch(self, epoch: int) -> Any:
        """Return some batch. It is another rank's if any has one, as this rank's own may be the damaged ones."""
        places = sorted(set(self.places), key=lambda place: (place == self.place, place))
        with contextlib.closing(self.data.share(next(filter(self.data.steps, places)), epoch=epoch)) as batches:
            return next(batches)[0]

    def apply(
        self, fn: Callable[[Any], Any], add: Callable[[Any], None], total: Callable[[], T], lockstep: bool
    ) -> list[T]:
        """Pass `fn` of each batch to `add`, as one epoch, and return the `total()` of each share, in their order.

        In `lockstep`, all ranks call `fn` equally often.
        """

        def visit(call: Callable[[Any], Any], epoch: int) -> None:
            self.visit(lambda batch, *_: add(call(batch)), epoch)

        return self.run(fn, visit, self.data.steps(self.place), total, lockstep)

    def run(
        self,
        fn: Callable[[Any], Any],
        visit: Callable[[Callable[[Any], Any], int], None],
        steps: int,
        total: Callable[[], T],
        lockstep: bool,
    ) -> list[T]:
        """Like `apply`, for a `visit` that gets `fn` and the epoch, and calls it on `steps` batches of its choice."""
        self.ranks.check_same("values of lockstep", lockstep, "Pass the same on each.")
        epoch = self.data.next_epoch()
        owed = max(self.ranks.exchange(steps)) if lockstep else 0
        senders = [self.places.index(place) for place in sorted(set(self.places))]

        def call(batch: Any) -> Any:
            nonlocal owed
            owed -= 1
            return fn(batch)

        def idle(until: int) -> None:
            while owed > until:
                call(self.spare_batch(epoch))

        def work() -> Any:
            try:
                idle(steps)
                visit(call, epoch)
            except Exception:
                with contextlib.suppress(Exception):  # the others are waiting inside fn, and must hear of it too
                    idle(0)
                raise
            return total() if self.is_sender else None

        members = zip(self.ranks.members(), self.places)
        before = strangers.set(frozenset(rank for rank, place in members if place != self.place))
        try:
            totals = self.ranks.together(work)
        finally:
            strangers.reset(before)
        return [totals[sender] for sender in senders]
