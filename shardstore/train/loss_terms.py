"""The terms of a loss, added up over a rank's batches and then over the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Part:
    """What one rank adds up, in float64, and tells the others. Each term has its own weight: a batch may lack one."""

    sums: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    penalty: float = 0.0
    reached: bool = False  # whether any batch's loss depended on a parameter
    unused: set[int] = field(default_factory=set)  # the places of the parameters that no loss depended on
    unsettled: bool = False  # this and the next are those of `ExtraLeaves`
    checksums: set[int] = field(default_factory=set)

    def add(self, result: Any, weight: float) -> Any:
        """Add what `loss_fn` returned, and return the loss in it."""
        terms = result if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in terms:
            raise ValueError(f'loss_fn must return the loss, or a dict with the key "loss", not one with {list(terms)}')
        for name, term in terms.items():
            value = scalar(term, f"loss_fn's {name!r}")
            if isinstance(total := self.sums.get(name, 0.0), torch.Tensor):
                total.add_(value, alpha=weight)
            else:
                self.sums[name] = total + (value.double() if isinstance(value, torch.Tensor) else value) * weight
            self.weights[name] = self.weights.get(name, 0.0) + weight
        return terms["loss"]


def scalar(value: Any, what: str) -> Any:
    """Return a float, or for CUDA a tensor: reading that would make each batch wait for the device."""
    if not isinstance(value, torch.Tensor):
        try:
            return float(value)
        except (TypeError, ValueError):
            raise TypeError(f"{what} must be a number or a tensor, not a {type(value).__name__}") from None
    if value.numel() != 1:
        raise ValueError(f"{what} must be one number, but has the shape {list(value.shape)}: sum or average it")
    value = value.detach()
    return (value.reshape(()) if value.ndim else value) if value.is_cuda else float(value)


def global_terms(parts: list[Part], mean: bool) -> dict[str, float]:
    """Return the terms over all ranks.

    A line search branches on the loss, so every rank adds the same numbers in the same order. Ranks that differed
    by one bit could call the closure a different number of times, and hang.
    """
    names = dict.fromkeys(name for part in parts for name in part.sums)
    if "loss" not in names:
        raise ValueError("the count, of rows or from count(batch), was 0 for every batch, so there is no mean")
    divisors = {name: sum(part.weights.get(name, 0.0) for part in parts) if mean else 1.0 for name in names}
    terms = {name: sum(part.sums.get(name, 0.0) for part in parts) / divisors[name] for name in names}
    terms["loss"] += parts[0].penalty
    return terms
