"""The mean and spread of a function's results over every sample."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from ..stream.dataset import ShardDataset
from ..stream.full_pass import FullPass
from .results import Texts, checked, join_results, map_results
from .shares import Shares

_AT_ONCE = 1 << 18  # values: a batch in float64 could be eight times its size
_AT_ONCE_ON_GPU = 1 << 22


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
        other = other.to(self.mean.device)
        count, gap = self.count + other.count, (other.origin - self.origin) + other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * (self.count * other.count / count)
        mean = torch.where(gap.isfinite(), self.mean + gap * (other.count / count), self.mean + other.mean)
        return _Sums(count, self.origin, mean, squares, self.min.minimum(other.min), self.max.maximum(other.max))

    def to(self, device: torch.device | str) -> "_Sums":
        return _Sums(
            self.count, *(one.to(device) for one in (self.origin, self.mean, self.squares, self.min, self.max))
        )

    def finished(self) -> Moments:
        return Moments(self.count, self.origin + self.mean, (self.squares / self.count).sqrt(), self.min, self.max)


def _sums(rows: torch.Tensor, one_sample: bool) -> _Sums:
    """Reduce a result on its own device, without waiting for it."""
    if isinstance(rows, Texts) or rows.is_complex():
        raise TypeError("moments's fn must return tensors of real numbers, not text or complex ones")
    if not rows.ndim and not one_sample:
        raise ValueError(
            "moments reduces along the first axis, but fn returned one number for a whole batch, so the result would "
            "depend on the batching. Return a value for each sample: x.flatten(1).mean(1), say, in place of x.mean()."
        )
    if not len(rows := torch.atleast_1d(rows)):
        return _Sums(0, *[torch.full(rows.shape[1:], math.nan, dtype=torch.float64)] * 5)
    at_once = _AT_ONCE_ON_GPU if rows.is_cuda else _AT_ONCE
    return _added(map(_part_sums, rows.split(max(1, at_once // max(1, math.prod(rows.shape[1:]))))))


def _part_sums(rows: torch.Tensor) -> _Sums:
    values = (rows.cpu() if rows.is_mps else rows).double()  # MPS has no float64
    origin = values[0].nan_to_num(0, 0, 0)
    mean = (apart := values - origin).mean(0)
    return _Sums(len(rows), origin, mean, apart.sub_(mean).square_().sum(0), values.amin(0), values.amax(0))


def _added(sums: Iterable[_Sums]) -> _Sums:
    return reduce(_Sums.__add__, sums)


def moments(fn: Callable[[Any], Any], dataset: ShardDataset, *, group: Any = None, lockstep: bool = False) -> Any:
    """Like `gather`, but reduces the results along their first axis, in bounded memory.

    In place of each tensor, every rank gets an object with the same bits: its `count`, `mean`, `std`, `min` and `max`.

    Args:
        fn: Returns a tensor for a batch, or a tuple or dict of them, of any length along the first axis.
        dataset: Its tail, shuffle and epoch make no difference.
        group: The ranks that share the work; by default the dataset's group, or all.
        lockstep: All ranks call `fn` equally often, as an FSDP model needs. The extra calls' results are dropped.
    """
    data, fn, own = FullPass(dataset, any_order=True), checked("moments", fn), list[Any]()
    shares = Shares(data, group, data.options.device)
    sums = partial(_sums, one_sample=data.options.single or data.options.batch_size == 1)

    def add(result: Any) -> None:
        own[:] = [join_results("moments", _added, [*own, map_results(sums, result)])]

    totals = shares.apply(fn, add, lambda: map_results(lambda one: one.to("cpu"), own), bool(lockstep))

    def finished() -> Any:
        return join_results("moments", lambda sums: _added(sums).finished(), [one for own in totals for one in own])

    # Hosts may round otherwise, so rank 0's result is everyone's.
    return shares.ranks.together(lambda: None if shares.ranks.rank.number else finished())[0]
