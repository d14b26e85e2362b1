"""The mean and spread of a function's results over every sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from ..stream.dataset import ShardDataset
from ..stream.full_pass import FullPass
from .results import Texts, join_results, map_results
from .shares import Shares

_AT_ONCE = 1 << 18  # values: a batch in float64 could be eight times its size


@dataclass(frozen=True)
class Moments:
    """Of `count` rows, as float64 tensors of one row's shape. `std` is that of the population."""

    count: int
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor


@dataclass(frozen=True)
class _Sums:
    """Means are kept apart from an `origin` among the values, so that a large offset costs no digits."""

    count: int
    origin: torch.Tensor
    mean: torch.Tensor
    squares: torch.Tensor  # of the distances from the mean
    min: torch.Tensor
    max: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self.mean.shape)

    def __add__(self, other: "_Sums") -> "_Sums":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, (other.origin - self.origin) + other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * (self.count * other.count / count)
        mean = torch.where(gap.isfinite(), self.mean + gap * (other.count / count), self.mean + other.mean)
        return _Sums(count, self.origin, mean, squares, self.min.minimum(other.min), self.max.maximum(other.max))

    def finished(self) -> Moments:
        return Moments(self.count, self.origin + self.mean, (self.squares / self.count).sqrt(), self.min, self.max)


def _sums(rows: torch.Tensor) -> _Sums:
    if isinstance(rows, Texts) or rows.is_complex():
        raise TypeError("moments's fn must return tensors of real numbers, not text or complex ones")
    if not len(rows):
        return _Sums(0, *[torch.full(rows.shape[1:], math.nan, dtype=torch.float64)] * 5)
    parts: list[_Sums] = []
    for part in rows.split(max(1, _AT_ONCE // max(1, rows[0].numel()))):
        values = (part.cpu() if part.is_mps else part).double()
        origin = values[0].nan_to_num(0, 0, 0)
        mean = (apart := values - origin).mean(0)
        found = origin, mean, apart.sub_(mean).square_().sum(0), values.amin(0), values.amax(0)
        parts = [reduce(_Sums.__add__, [*parts, _Sums(len(part), *(one.cpu() for one in found))])]
    return parts[0]


def moments(fn: Callable[[Any], Any], dataset: ShardDataset, *, group: Any = None) -> Any:
    """Like `gather`, but reduces the results along their first axis, in bounded memory.

    In place of each tensor, every rank gets an object with the same bits: its `count`, `mean`, `std`, `min` and `max`.

    Args:
        fn: Returns a tensor for a batch, or a tuple or dict of them, of any length along the first axis.
        dataset: Its tail, shuffle and epoch make no difference.
        group: The ranks that share the work; by default all.
    """
    data = FullPass(dataset, any_order=True)
    if not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {fn!r}")
    shares, own = Shares(data, group, data.options.device), list[Any]()

    def add(batch: Any, *_: int) -> None:
        own[:] = [join_results("moments", _added, [*own, map_results("moments", _sums, fn(batch))])]

    def work() -> list[Any]:
        shares.visit(add)
        return own

    parts = [part for found in shares.ranks.together(work) for part in found]
    # Hosts may round otherwise, so rank 0's result is everyone's.
    return shares.ranks.together(
        lambda: (
            None if shares.ranks.rank.number else join_results("moments", lambda sums: _added(sums).finished(), parts)
        )
    )[0]


def _added(sums: list[_Sums]) -> _Sums:
    return reduce(_Sums.__add__, sums)
