"""The loss and gradient over all samples of all ranks, one batch in memory at a time."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..sizes import whole_number
from ..stream.dataset import FullPass, ShardDataset
from ..team import Team
from .minimize import minimize
from .vector import Vector


@dataclass
class _Totals:
    """One rank's part. Each term has a weight of its own, as a batch may lack one."""

    sums: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    penalty: float = 0.0
    size: int = 0  # of the gradient


class FullBatch:
    """A closure for LBFGS. Calling it fills `.grad` and returns the global loss: the same bits on every rank.

    Args:
        model: A plain module. Rank 0's parameters and buffers are copied to the other ranks.
        loss_fn: Returns a batch's loss, or a dict with "loss" and other terms.
        dataset: Its samples are each visited once, in a fixed order, whatever its tail, shuffle and epoch.
        reduction: "sum" adds the batches' losses. "mean" takes each as a mean, and weights it by `count(batch)`.
        count: By default the samples in the batch. It is required for pre-made batches.
        penalty: Returns a term that is added once, such as a weight decay.
        group: The ranks that share the work; by default all.

    Attributes:
        metrics: The last evaluation's global terms. A line search may have rejected that point.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[[Any], Any],
        dataset: ShardDataset,
        *,
        reduction: str,
        count: Callable[[Any], Any] | None = None,
        penalty: Callable[[], Any] | None = None,
        group: Any = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
            raise TypeError("FullBatch adds up gradients itself, and DDP would hang or skew them: pass model.module")
        for name, function in {"loss_fn": loss_fn, "count": count, "penalty": penalty}.items():
            if not callable(function) and (function is not None or name == "loss_fn"):
                raise TypeError(f"{name} must be a function, not {function!r}")
        self._data = FullPass(dataset)
        if reduction not in ("sum", "mean"):
            raise ValueError(f'reduction must be "sum" or "mean", not {reduction!r}')
        if reduction == "mean" and count is None and self._data.options.single:
            raise ValueError(
                'reduction="mean" over pre-made batches needs count=, a function that returns how many values a '
                "batch's mean is over. If each sample counts once, pass count=lambda batch: 1."
            )
        if not self._data.samples:
            raise ValueError("the dataset has no samples")
        self._model, self._loss_fn, self._count, self._penalty = model, loss_fn, count, penalty
        self._mean = reduction == "mean"
        self._warned = False
        self.metrics: dict[str, float] = {}
        tensors = [*model.parameters(), *model.buffers()]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy parameters: run one batch through it first")
        self._team = Team(group, tensors[0].device if tensors else None)
        self._team.check_same("stores", self._data.identity, "Give all ranks the same one: FullBatch divides it.")
        self._team.check_same("models", [(t.shape, t.dtype) for t in tensors], "Build the same one on each.")
        for tensor in tensors:
            self._team.broadcast(tensor)

    def __call__(self) -> torch.Tensor:
        """Fill `.grad`, and return the global loss."""
        gradient = self._gradient()
        gradient.store_as_gradients()
        return torch.tensor(self.metrics["loss"], dtype=torch.float64, device=gradient.flat.device)

    closure = __call__

    def evaluate(self) -> dict[str, float]:
        """Return the global terms at the current parameters, without touching `.grad`. Autograd stays on."""
        self._run(None)
        return dict(self.metrics)

    def minimize(self, max_iter: int = 1000, until: Callable[[dict[str, float]], Any] | None = None) -> Any:
        """Run SciPy's L-BFGS-B until `until(metrics)` is true on any rank, and return SciPy's result on all.

        The model and `metrics` are left at the last accepted point. Without `until`, SciPy's own tolerances apply.
        """
        if until is not None and not callable(until):
            raise TypeError(f"until must be a function of the metrics, not {until!r}")
        point = Vector(self._parameters())
        return minimize(
            self._team, point, self._gradient, lambda: self.metrics, whole_number(max_iter, "max_iter", 1), until
        )

    def _parameters(self) -> list[torch.nn.Parameter]:
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError("the model has no parameter that requires a gradient")
        return parameters

    def _gradient(self) -> Vector:
        gradient = Vector(self._parameters())
        self._run(gradient)
        return gradient

    def _run(self, gradient: Vector | None) -> None:
        penalty_gradient: list[torch.Tensor | None] = []

        def work() -> _Totals:
            totals = _Totals(size=-1 if gradient is None else len(gradient.flat))
            with torch.enable_grad(), contextlib.closing(self._data.share(self._team.place)) as batches:
                for batch, samples in batches:
                    self._add_batch(batch, samples, totals, gradient)
                    del batch  # or it would live on while the next is made
                if self._penalty is not None:
                    penalty = _scalar(self._penalty(), "penalty()")
                    totals.penalty = float(penalty.detach())
                    if gradient is not None and self._team.place.rank == 0:
                        penalty_gradient.extend(_differentiate(penalty, gradient))
            totals.sums = {name: float(value) for name, value in totals.sums.items()}
            return totals

        # A line search branches on the loss, so every rank adds the same numbers in the same order. Ranks that
        # differed by one bit could call the closure a different number of times, and hang.
        parts = self._team.together(work)
        if len({part.size for part in parts}) > 1:
            raise ValueError("the ranks differ in which parameters require a gradient, or in which method they called")
        names = dict.fromkeys(name for part in parts for name in part.sums)
        weights = {name: sum(part.weights.get(name, 0) for part in parts) if self._mean else 1.0 for name in names}
        if "loss" not in names:
            raise ValueError("count(batch) was 0 for every batch, so there is no mean")
        self.metrics = {name: sum(part.sums.get(name, 0.0) for part in parts) / weights[name] for name in names}
        self.metrics["loss"] += parts[0].penalty
        if gradient is not None:
            gradient.flat /= weights["loss"]
            gradient.add(penalty_gradient)
            self._team.add_up(gradient.flat)
        if not math.isfinite(self.metrics["loss"]) and not self._warned:
            self._warned = True
            warnings.warn(
                f"the full-batch loss is {self.metrics['loss']}: LBFGS may ruin the parameters.", stacklevel=4
            )

    def _add_batch(self, batch: Any, samples: int, totals: _Totals, gradient: Vector | None) -> None:
        weight = 1.0
        if self._mean:
            weight = float(samples if self._count is None else self._count(batch))
            if not 0 <= weight < math.inf:
                raise ValueError(f"count(batch) must return a number that is not negative, not {weight}")
            if not weight:
                return
        result = self._loss_fn(batch)
        terms = result if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in terms:
            raise ValueError(f'loss_fn must return the loss, or a dict with the key "loss", not one with {list(terms)}')
        terms = {name: _scalar(value, f"loss_fn's {name!r}") for name, value in terms.items()}
        if gradient is not None:
            if (
                not isinstance(result["loss"] if isinstance(result, Mapping) else result, torch.Tensor)
                and terms["loss"]
            ):
                raise TypeError("loss_fn must return the loss as a tensor: a plain number has no gradient")
            gradient.add(_differentiate(terms["loss"], gradient), weight)
        for name, value in terms.items():
            value = value.detach() if value.is_cuda else value.detach().cpu()
            totals.sums[name] = totals.sums.get(name, 0.0) + value.double() * weight
            totals.weights[name] = totals.weights.get(name, 0.0) + weight


def _scalar(value: Any, what: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        try:
            return torch.tensor(float(value), dtype=torch.float64)
        except (TypeError, ValueError):
            raise TypeError(f"{what} must be a number or a tensor, not a {type(value).__name__}") from None
    if value.numel() != 1:
        raise ValueError(f"{what} must be one number, but has the shape {list(value.shape)}: sum or average it")
    return value.reshape(())


def _differentiate(value: torch.Tensor, gradient: Vector) -> tuple[torch.Tensor | None, ...]:
    """Into the parameters only: a batch's own tensors may require a gradient too, and nobody needs that one."""
    return torch.autograd.grad(value, gradient.parameters, allow_unused=True) if value.requires_grad else ()
