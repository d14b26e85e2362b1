"""The loss and gradient over all samples of all ranks, one batch in memory at a time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch

from ..base.sizes import parse_size, whole_number
from ..stream.dataset import ShardDataset
from ..stream.full_pass import FullPass
from .minimize import OPTIONS, minimize, not_finite_at_start
from .model_checks import refuse_distributed
from .objective import Evaluation, Objective, Search
from .optimizer_step import current_step, watch_optimizers
from .shares import Shares
from .snapshots import Values
from .vector import Vector


class FullBatch:
    """A closure for LBFGS. Calling it fills `.grad` and returns the global loss: the same bits on every rank.

    Args:
        model: Not a sharded one. Rank 0's parameters and buffers are copied to the other ranks at each evaluation.
        loss_fn: Returns a batch's loss, or a dict with "loss" and other terms.
        dataset: Its samples are each visited once, in a fixed order, whatever its tail, shuffle and epoch.
        reduction: "sum" adds the batches' losses. "mean" takes each as a mean, and weights it by `count(batch)`.
        count: By default the batch's rows. It is required for pre-made batches, and where a batch has no one length.
        penalty: Returns a term that is added once, such as a weight decay.
        group: The ranks that share the work; by default the dataset's group, or all.
        keep_in_memory: Keeps so much of this rank's data between evaluations, and streams the rest. The dataset's
            `transform`, `collate` and `sample_transform` still run at each one.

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
        keep_in_memory: int | str | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        refuse_distributed(model)
        for name, function in {"loss_fn": loss_fn, "count": count, "penalty": penalty}.items():
            if not callable(function) and (function is not None or name == "loss_fn"):
                raise TypeError(f"{name} must be a function, not {function!r}")
        data = FullPass(dataset, any_order=True)
        if reduction not in ("sum", "mean"):
            raise ValueError(f'reduction must be "sum" or "mean", not {reduction!r}')
        if reduction == "mean" and count is None and data.options.single:
            raise ValueError(
                'reduction="mean" over pre-made batches needs count=, a function that returns how many values a '
                "batch's mean is over. If each sample counts once, pass count=lambda batch: 1."
            )
        keep = 0 if keep_in_memory in (None, 0) else parse_size(keep_in_memory, "keep_in_memory")
        self.metrics: dict[str, float] = {}
        tensors = [*model.parameters(), *model.buffers()]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy parameters: run one batch through it first")
        shares = Shares(data, group, tensors[0].device if tensors else data.options.device, keep)
        if len(set(shares.places)) < len(shares.places):
            raise ValueError(
                f"the dataset's world_size is {shares.places[0].world}, but FullBatch's group has {len(shares.places)} "
                "ranks. If each holds a whole model, build the dataset without rank= and world_size=. If they hold "
                "parts of one, copying rank 0's parameters would destroy the others'."
            )
        shapes = [(tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors]
        shares.ranks.check_same(
            "models, reductions or penalties", (shapes, reduction, penalty is None), "Build the same on each."
        )
        shares.ranks.broadcast(*tensors)
        self._objective = Objective(model, loss_fn, shares, reduction == "mean", count, penalty)
        self._best: _Point | None = None
        self._latest: Values | None = None  # the last finite point, if that is another
        watch_optimizers()

    def __call__(self) -> torch.Tensor:
        """Fill `.grad`, and return the global loss.

        Where either is not finite, the line search of torch's LBFGS is made to take a shorter step. Any other caller
        gets a FloatingPointError, with the parameters put back to the best point so far.
        """
        step, search, searching, to_clear = current_step.get(), None, False, []
        if step is not None:
            if step.has_line_search:
                search, searching = step.searches.setdefault(self, Search()), step.calls > 1  # the first is no trial
            # A function of the user's in between may have computed gradients for what this loss does not use.
            is_direct = step.closure in (self, self.closure)
            to_clear = [parameter for parameter in step.parameters if is_direct or not parameter.requires_grad]
        self.metrics, gradient, fault, unused = self._objective(differentiate=True, search=search, step=step)
        if step is not None:
            step.share_lbfgs_state(self._objective.ranks)
        loss, trained = self.metrics["loss"], list(map(id, gradient.parameters))
        with torch.inference_mode(False):
            for parameter in (*self._objective.parameters(), *to_clear):
                parameter.grad = None  # an optimizer would follow a frozen parameter's old one
            if self._best is not None and self._best.trained != trained:
                self._best = None
            # No shorter step helps where the direction itself is not finite, as LBFGS's gets in half precision.
            if fault and not (searching and all(parameter.isfinite().all() for parameter in gradient.parameters)):
                self._give_up(fault)
            if fault:  # it rejects an infinite loss, and halves its step where it has no slope to interpolate with
                loss = math.inf
                gradient.flat.fill_(math.nan)
            elif self._best is None or loss < self._best.loss:
                self._best, self._latest = _Point(loss, trained, Values(gradient.parameters)), None
            else:
                self._latest = Values(gradient.parameters)
            # Zeros would let weight decay and momentum move what no loss uses. LBFGS takes flat views of gradients.
            skipped = set() if step is None else set(map(id, unused))
            gradient.store_as_gradients(skipped, contiguous=bool(step and not step.is_fused))
            return torch.tensor(loss, dtype=torch.float64, device=gradient.flat.device)

    closure = __call__

    def evaluate(self) -> dict[str, float]:
        """Return the global terms at the current parameters. No `.grad` or buffer changes, and autograd stays on."""
        self.metrics = self._objective(differentiate=False).metrics
        return dict(self.metrics)

    def minimize(
        self,
        max_iter: int = 1000,
        until: Callable[[dict[str, float]], Any] | None = None,
        *,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Run SciPy's L-BFGS-B until `until(metrics)` is true on any rank, and return SciPy's result on all.

        The model and `metrics` are left at the last accepted point. Without `until`, SciPy's own tolerances apply.
        Either way it stops after `max_iter` iterations. `options` are SciPy's, such as "maxcor", "ftol" and "gtol".
        """
        if unknown := sorted(set(options or {}) - set(OPTIONS)):
            raise ValueError(f"options may hold {list(OPTIONS)}, not {unknown[0]!r}")
        if until is not None and not callable(until):
            raise TypeError(f"until must be a function of the metrics, not {until!r}")
        ranks, parameters = self._objective.ranks, list(self._objective.model.parameters())
        ranks.check_same("frozen parameters", [p.requires_grad for p in parameters], "Set requires_grad alike on each.")
        objective, search = replace(self._objective), Search()  # without the extra leaves of earlier calls

        def evaluate() -> Evaluation:
            evaluation = objective(differentiate=True, search=search)
            if objective.extra.trained:  # there is no optimizer to say whether they are unknowns or constants
                raise ValueError(
                    "minimize trains the model's parameters, but the loss uses other tensors that require a gradient, "
                    f"of the shapes {[list(leaf.shape) for leaf in objective.extra.trained[:8]]}. To train one, make "
                    "it a Parameter of the model. To keep it fixed, call requires_grad_(False) on it; if the loss "
                    "needs derivatives by it, use tensor.detach().requires_grad_() inside the loss."
                )
            self.metrics = evaluation.metrics
            return evaluation

        point = Vector([parameter for parameter in parameters if parameter.requires_grad])
        return minimize(ranks, point, evaluate, whole_number(max_iter, "max_iter", 1), until, dict(options or {}))

    def _loss_at(self, point: Values) -> float:
        point.restore()
        loss = self._objective(differentiate=False).metrics["loss"]
        return loss if math.isfinite(loss) else math.inf

    def _give_up(self, fault: str) -> NoReturn:
        if self._best is None:
            raise not_finite_at_start(fault)
        # The loss itself may have changed since the best point, as when a term's weight is raised.
        points = [self._best.values, *filter(None, [self._latest])]
        losses = list(map(self._loss_at, points)) if self._latest else [self._best.loss]
        points[losses.index(min(losses))].restore()
        raise FloatingPointError(
            f"{fault} at these parameters, so they were put back to the best point so far, where the loss was "
            f"{min(losses):.6g}. Go on with a new optimizer that takes shorter steps. LBFGS finds them itself with "
            'line_search_fn="strong_wolfe", given parameters of float32 or float64.'
        )


class _Point(NamedTuple):
    loss: float
    trained: list[int]  # the parameters' ids
    values: Values
