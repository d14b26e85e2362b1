"""The terms of a loss, added up over a rank's batches and then over the ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .vector import Vector


class Part(NamedTuple):
    """What one rank tells the others. Each term has a weight of its own, as a batch may lack one."""

    sums: dict[str, float]
    weights: dict[str, float]
    penalty: float
    trained: list[bool] | None  # which parameters the gradient is for, if one was asked for
    reached: bool  # whether any batch's loss depended on a parameter


class Totals:
    """One rank's running sums, in float64. The batches' gradients go into `gradient`, if there is one."""

    def __init__(self) -> None:
        self.gradient: Vector | None = None
        self._sums: dict[str, Any] = {}
        self._weights: dict[str, float] = {}
        self._penalty, self._reached = 0.0, False
        self.penalty_gradient: Sequence[torch.Tensor | None] = ()

    def add_batch(self, result: Any, weight: float) -> None:
        """Add what `loss_fn` returned."""
        terms = result if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in terms:
            raise ValueError(f'loss_fn must return the loss, or a dict with the key "loss", not one with {list(terms)}')
        for name, term in terms.items():
            value = _scalar(term, f"loss_fn's {name!r}")
            self._sums[name] = self._sums.get(name, 0.0) + value * weight
            self._weights[name] = self._weights.get(name, 0.0) + weight
        if self.gradient is not None:
            slopes = self._differentiate(terms["loss"], "loss_fn")
            self._reached = self._reached or any(slope is not None for slope in slopes)
            self.gradient.add(slopes, weight)

    def add_penalty(self, penalty: Any) -> None:
        """Take what `penalty()` returned. Its gradient is kept apart, as a mean does not divide it."""
        self._penalty = float(_scalar(penalty, "penalty()"))
        self.penalty_gradient = self._differentiate(penalty, "penalty")

    def part(self, trained: list[bool] | None) -> Part:
        sums = {name: float(value) for name, value in self._sums.items()}
        return Part(sums, self._weights, self._penalty, trained, self._reached)

    def _differentiate(self, value: Any, source: str) -> Sequence[torch.Tensor | None]:
        """Into the parameters only: a batch's own tensors may require a gradient too, and nobody needs that one."""
        if self.gradient is None:
            return ()
        if not isinstance(value, torch.Tensor):
            if value:  # sum() of no tensors gives a plain 0
                raise TypeError(f"{source} must return a tensor: a plain number has no gradient. Leave out .item().")
            return ()
        return torch.autograd.grad(value, self.gradient.parameters, allow_unused=True) if value.requires_grad else ()


def _scalar(value: Any, what: str) -> Any:
    """Return a float, or for CUDA a tensor: reading that would make each batch wait for the device."""
    if not isinstance(value, torch.Tensor):
        try:
            return float(value)
        except (TypeError, ValueError):
            raise TypeError(f"{what} must be a number or a tensor, not a {type(value).__name__}") from None
    if value.numel() != 1:
        raise ValueError(f"{what} must be one number, but has the shape {list(value.shape)}: sum or average it")
    return value.detach().reshape(()).double() if value.is_cuda else float(value.detach())


def global_terms(parts: list[Part], mean: bool) -> tuple[dict[str, float], float]:
    """Return the terms over all ranks, and the number by which the loss was divided.

    A line search branches on the loss, so every rank adds the same numbers in the same order. Ranks that differed
    by one bit could call the closure a different number of times, and hang.
    """
    if any(part.trained != parts[0].trained for part in parts):
        raise ValueError("the ranks differ in which parameters require a gradient, or in which method they called")
    names = dict.fromkeys(name for part in parts for name in part.sums)
    if "loss" not in names:
        raise ValueError("count(batch) was 0 for every batch, so there is no mean")
    if parts[0].trained is not None and not any(part.reached for part in parts):
        raise ValueError(
            "the loss depends on none of the model's parameters. Check that loss_fn uses the model that FullBatch "
            "was given, and that it does not detach the loss."
        )
    divisors = {name: sum(part.weights.get(name, 0.0) for part in parts) if mean else 1.0 for name in names}
    terms = {name: sum(part.sums.get(name, 0.0) for part in parts) / divisors[name] for name in names}
    terms["loss"] += parts[0].penalty
    return terms, divisors["loss"]
