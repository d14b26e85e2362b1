"""A dataset's arguments, checked."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..base.sizes import parse_size, whole_number
from ..distributed.rank import Rank, checked_rank, resolve_device
from ..plan.orders.order import OrderOptions
from ..plan.position import TAILS, Batching, Limits


@dataclass(frozen=True)
class Options:
    """See `ShardDataset` for each."""

    batch_size: int | None
    limits: Limits
    shuffle: bool
    seed: int
    window: int
    tail: str
    memory: int | None
    transform: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    workers: int
    device: torch.device | None
    rank: Rank | None
    _devices: dict[int, torch.device] = field(default_factory=dict)  # by process; `replace` shares it

    def __post_init__(self) -> None:
        if self.tail not in TAILS:
            raise ValueError(f"tail must be one of {list(TAILS)}, not {self.tail!r}")
        if self.limits and self.tail == "drop":
            raise ValueError('tail="drop" needs a fixed batch_size: with batch_limit, use "even" or "exact"')
        for name in ("transform", "collate"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r}")
        if self.collate is not None and self.single:
            raise ValueError("collate needs batch_size or batch_limit. To change single samples, use transform.")

    @property
    def single(self) -> bool:
        """Whether samples are handed out one by one."""
        return self.batch_size is None and not self.limits

    @property
    def order(self) -> OrderOptions:
        return OrderOptions(self.shuffle, self.seed, self.window)

    def fixed_device(self) -> torch.device | None:
        """Return where batches go. A bare "cuda" stays the GPU that it meant when this process first asked."""
        return self.device and self._devices.setdefault(os.getpid(), resolve_device(self.device))

    def batching(self, world: int, tail: str | None = None) -> Batching:
        return Batching(world, 1 if self.limits else self.batch_size or 1, self.limits, tail or self.tail)


SAMPLES = ""  # the name of the limit that batch_size sets beside a batch_limit


def parse_limits(batch_limit: Mapping[str, Any] | None, batch_size: int | None) -> Limits:
    if batch_limit is None:
        return ()
    if not isinstance(batch_limit, Mapping) or not all(isinstance(name, str) and name for name in batch_limit):
        raise TypeError(f'batch_limit must be a mapping such as {{"nodes": 50_000}}, not {batch_limit!r}')
    if not batch_limit:
        raise ValueError("batch_limit must name at least one limit, or be None")
    limits = {
        name: parse_size(limit, "batch_limit['bytes']")
        if name == "bytes"
        else whole_number(limit, f"batch_limit[{name!r}]", 1)
        for name, limit in batch_limit.items()
    }
    return tuple(
        sorted(
            (name, min(limit, 2**60))
            for name, limit in (limits | ({SAMPLES: batch_size} if batch_size else {})).items()
        )
    )


def parse_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise ValueError("rank and world_size go together: pass both or neither")
    return checked_rank(rank or 0, world_size)


def parse_device(device: Any) -> torch.device | None:
    try:
        found = None if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a torch device: {error}") from None
    if found is not None and found.type == "cuda" and not torch.cuda.device_count():
        raise ValueError(f"device={device!r} needs a GPU, and torch sees none. Leave it out to stay on the CPU.")
    return None if found is None or found.type == "cpu" else found
