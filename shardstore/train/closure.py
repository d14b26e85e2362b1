"""The loss and gradient over all samples of all ranks, one batch in memory at a time."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..sizes import whole_number
from ..stream.dataset import FullPass, ShardDataset
from .minimize import minimize
from .shares import Shares
from .totals import Part, Totals, global_terms
from .vector import Vector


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
        data = FullPass(dataset)
        if reduction not in ("sum", "mean"):
            raise ValueError(f'reduction must be "sum" or "mean", not {reduction!r}')
        if reduction == "mean" and count is None and data.options.single:
            raise ValueError(
                'reduction="mean" over pre-made batches needs count=, a function that returns how many values a '
                "batch's mean is over. If each sample counts once, pass count=lambda batch: 1."
            )
        self._model, self._loss_fn, self._count, self._penalty = model, loss_fn, count, penalty
        self._mean = reduction == "mean"
        self._warned = False
        self.metrics: dict[str, float] = {}
        tensors = [*model.parameters(), *model.buffers()]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy parameters: run one batch through it first")
        self._shares = Shares(data, group, tensors[0].device if tensors else data.options.device)
        self._team = self._shares.team
        shapes = [(tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors]
        self._team.check_same("models or reductions", (shapes, reduction), "Build the same on each.")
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
        self._run(differentiate=False)
        return dict(self.metrics)

    def minimize(self, max_iter: int = 1000, until: Callable[[dict[str, float]], Any] | None = None) -> Any:
        """Run SciPy's L-BFGS-B until `until(metrics)` is true on any rank, and return SciPy's result on all.

        The model and `metrics` are left at the last accepted point. Without `until`, SciPy's own tolerances apply.
        Either way it stops after `max_iter` iterations.
        """
        if until is not None and not callable(until):
            raise TypeError(f"until must be a function of the metrics, not {until!r}")
        self._team.check_same("frozen parameters", self._trained(), "Set requires_grad alike on each.")
        point = Vector(self._parameters())
        return minimize(
            self._team, point, self._gradient, lambda: self.metrics, whole_number(max_iter, "max_iter", 1), until
        )

    def _trained(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._model.parameters()]

    def _parameters(self) -> list[torch.nn.Parameter]:
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError("the model has no parameter that requires a gradient")
        return parameters

    def _gradient(self) -> Vector:
        gradient = self._run(differentiate=True)
        assert gradient is not None
        return gradient

    def _run(self, *, differentiate: bool) -> Vector | None:
        totals = Totals()

        def add_batch(batch: Any, samples: int) -> None:
            if weight := self._weight(batch, samples):
                totals.add_batch(self._loss_fn(batch), weight)

        def work() -> Part:
            if differentiate:  # in here, so that a rank that cannot make it does not leave the others waiting
                totals.gradient = Vector(self._parameters())
            with torch.enable_grad():
                self._shares.visit(add_batch)
                if self._penalty is not None:
                    penalty = self._penalty()  # on every rank, in case it communicates or draws random numbers
                    if self._team.place.rank == 0:
                        totals.add_penalty(penalty)
            return totals.part(self._trained() if differentiate else None)

        self.metrics, divisor = global_terms(self._team.together(work), self._mean)
        if (gradient := totals.gradient) is not None:
            gradient.flat /= divisor
            gradient.add(totals.penalty_gradient)
            self._team.add_up(gradient.flat)
        if not math.isfinite(self.metrics["loss"]) and not self._warned:
            self._warned = True
            warnings.warn(
                f"the full-batch loss is {self.metrics['loss']}: LBFGS may ruin the parameters.", stacklevel=4
            )
        return gradient

    def _weight(self, batch: Any, samples: int) -> float:
        if not self._mean:
            return 1.0
        weight = float(samples if self._count is None else self._count(batch))
        if not 0 <= weight < math.inf:
            raise ValueError(f"count(batch) must return a number that is not negative, not {weight}")
        return weight
