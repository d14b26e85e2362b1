"""A dataset's arguments, checked."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..base.sizes import parse_size, whole_number
from ..base.values import Array
from ..distributed.rank import Rank, Sharing, resolve_device
from ..plan.orders.order import OrderOptions, Part
from ..plan.position import SAMPLES, TAILS, Batching, Limits
from ..store.view import View
from .batch.pad import Pad, padding_of
from .batch.padding import Padding


@dataclass(frozen=True, eq=False)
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
    sharing: Sharing
    with_index: bool
    weights: Array | None  # for each sample or each store, with 1 as the largest
    epoch_size: int | None
    global_size: int | None
    sample_transform: Callable[[Any], Any] | None
    _devices: dict[int, torch.device] = field(default_factory=dict)  # by process; `replace` shares it

    def __post_init__(self) -> None:
        if self.tail not in TAILS:
            raise ValueError(f"tail must be one of {list(TAILS)}, not {self.tail!r}")
        if self.limits and self.tail == "drop":
            raise ValueError('tail="drop" needs a fixed batch_size: with batch_limit, use "even" or "exact"')
        for name in ("transform", "collate", "sample_transform"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r}")
        if isinstance(self.collate, type) and issubclass(self.collate, Pad):
            raise TypeError(f"collate is the class itself: pass {self.collate.__name__}(), with the parentheses")
        if self.collate is not None and self.single:
            raise ValueError("collate needs batch_size or batch_limit. To change single samples, use transform.")
        bucket = self.padding and self.padding.bucket
        for name, given in {"batch_size": self.batch_size, "batch_limit": self.limits, "Pad(bucket=)": bucket}.items():
            if given and self.global_size:
                raise ValueError(f"global_batch_size does not go with {name}: it fixes every step's samples by itself")
        for name in ("weights", "epoch_size"):
            if getattr(self, name) is not None and not self.shuffle:
                raise ValueError(f"{name} needs shuffle=True: an epoch is then a random draw")
        if self.padding and any(name == "bytes" for name, _ in self.limits):
            raise ValueError(
                'with collate=Pad, batch_limit counts padded lengths, and not "bytes". Name the field, as in '
                'batch_limit={"tokens": 4096}.'
            )

    @property
    def rank(self) -> Rank | None:
        """The rank that `rank=`, `group=` or a framework chose, if any did."""
        return self.sharing.chosen

    @property
    def group(self) -> Any:
        """The process group that `rank` is within, or None. A copy of a dataset has the rank alone."""
        return self.sharing.group

    @property
    def single(self) -> bool:
        """Whether samples are handed out one by one."""
        return not (self.batch_size or self.limits or self.global_size)

    @property
    def padding(self) -> Padding | None:
        return padding_of(self.collate)

    @property
    def labelled(self) -> bool:
        """Whether a batch needs to know which samples it holds."""
        return self.with_index or self.sample_transform is not None

    def order(self, view: View, given: Array | None) -> OrderOptions:
        """Return what chooses the order of a view, whose samples were `given` at these positions."""
        weights, mix, padding = self.weights, tuple[Part, ...](), self.padding
        if weights is not None and len(weights) == len(view.parts):
            pairs = zip(view.parts, weights.tolist())
            weights, mix = None, tuple(Part(part.catalog.entries, part.selection, weight) for part, weight in pairs)
        weights = weights if weights is None or given is None else weights[given]
        pads = (padding.multiple, padding.bucket if self.shuffle else None) if padding else (0, None)
        return OrderOptions(
            self.shuffle, self.seed, self.window, weights, mix, self.epoch_size, self.global_size, *pads
        )

    def rank_size(self, world: int) -> int | None:
        """Return the most samples that a rank's batch has by count."""
        return -(-self.global_size // world) if self.global_size else self.batch_size

    def fixed_device(self) -> torch.device | None:
        """Return where batches go. A bare "cuda" stays the GPU that it meant when this process first asked."""
        return self.device and self._devices.setdefault(os.getpid(), resolve_device(self.device))

    def batching(self, world: int, tail: str | None = None) -> Batching:
        return Batching(
            world, 1 if self.limits else self.global_size or self.batch_size or 1, self.limits, tail or self.tail
        )


class _Default(int):
    """A number that the caller did not choose."""


DEFAULT_SEED = _Default(0)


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


def parse_weights(weights: Any, view: View) -> Array | None:
    if weights is None:
        return None
    try:
        numbers = np.array(weights.detach().cpu().double().numpy() if torch.is_tensor(weights) else weights, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"weights must be a sequence of numbers, not a {type(weights).__name__} of others") from None
    by_store = numbers.shape == (len(view.parts),) and bool(view.parts)
    if not by_store and numbers.shape != (len(view),):
        stores = f", or for each of the {len(view.parts)} stores" * bool(view.parts)
        raise ValueError(
            f"weights must have a number for each of the {len(view):,} samples{stores}, "
            f"not the shape {list(numbers.shape)}"
        )
    if len(wrong := np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))):
        raise ValueError(f"weights must be finite and not negative, but weights[{wrong[0]}] is {numbers[wrong[0]]}")
    if not numbers.any():
        raise ValueError("weights are all zero, so an epoch would have nothing to draw from")
    if by_store and (empty := [n for n, part in enumerate(view.parts) if numbers[n] and not len(part)]):
        raise ValueError(f"weights[{empty[0]}] is above 0, but that store has no samples")
    numbers = numbers / numbers.max() + 0.0  # without -0.0
    return np.array([float(f"{one:.14g}") for one in numbers]) if by_store else numbers  # [7, 3] is [0.7, 0.3]


def parse_device(device: Any) -> torch.device | None:
    try:
        found = None if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a torch device: {error}") from None
    if found is not None and found.type == "cuda" and not torch.cuda.device_count():
        raise ValueError(f"device={device!r} needs a GPU, and torch sees none. Leave it out to stay on the CPU.")
    return None if found is None or found.type == "cpu" else found
