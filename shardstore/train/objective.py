"""One evaluation of a loss over all samples of all ranks."""

import contextlib
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .backward import Backward
from .extra_leaves import PENALTY, ExtraLeaves
from .loss_terms import Part, global_terms, scalar
from .model_checks import refuse_batch_statistics, refuse_distributed
from .optimizer_step import Step
from .row_count import RowCounter
from .shares import Shares
from .snapshots import Buffers, Draws
from .vector import Vector

_evaluating = ContextVar("evaluating", default=False)


class Evaluation(NamedTuple):
    """The same bits on every rank."""

    metrics: dict[str, float]
    gradient: Vector  # of no parameters, if none was asked for
    fault: str  # what is not finite, if anything
    unused: list[torch.Tensor]  # the gradient's parameters that no loss depended on


@dataclass
class Search:
    """A line search needs the same loss at the same point, so all its evaluations repeat the draws of the first."""

    epoch: int = 0  # decides those of the dataset's functions
    draws: Draws | None = None  # for dropout, and whatever else the loss draws


@dataclass(eq=False)
class Objective:
    """Evaluates a loss at rank 0's parameters. Every method is collective. See `FullBatch` for the fields."""

    model: torch.nn.Module
    loss_fn: Callable[[Any], Any]
    shares: Shares
    mean: bool
    count: Callable[[Any], Any] | None
    penalty: Callable[[], Any] | None

    def __post_init__(self) -> None:
        self.ranks, self.extra, self._rows = self.shares.ranks, ExtraLeaves(self.shares.ranks), RowCounter()

    def parameters(self) -> list[torch.Tensor]:
        """Return the model's parameters, frozen ones too, and then the extra leaves."""
        return list({id(tensor): tensor for tensor in (*self.model.parameters(), *self.extra.trained)}.values())

    def __call__(self, *, differentiate: bool, search: Search | None = None, step: Step | None = None) -> Evaluation:
        """`step` is that of the optimizer that asks, if one does."""
        if differentiate and _evaluating.get():
            raise ValueError(
                "a FullBatch was called inside another's penalty or loss_fn. It returns a value without a graph, so "
                "its gradient would be lost. Compute that term from tensors inside penalty, or give one FullBatch "
                'a list of both stores, with reduction="sum".'
            )
        with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as after:
            after.callback(_evaluating.reset, _evaluating.set(True))
            self._agree(differentiate, step)
            search, now = search or Search(), Draws(self.parameters())
            if search.draws is None:
                search.epoch, search.draws = self.shares.data.next_epoch(), now
            else:
                after.callback(now.restore)
                search.draws.restore()
            buffers = Buffers(self.model)
            if not differentiate:
                after.callback(buffers.restore)
            return self._evaluate(differentiate, search.epoch, search.draws, buffers)

    def _agree(self, differentiate: bool, step: Step | None) -> None:
        """Check that the ranks do the same, and give all of them rank 0's parameters and buffers."""

        def intention() -> Any:
            optimized = None if step is None else step.parameters
            refuse_distributed(self.model, optimized or ())
            self._refuse_batch_statistics()
            self.extra.begin(optimized, differentiate)
            forms = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in self.parameters()]
            return differentiate, step and step.calls, forms

        for rank, theirs in enumerate(everyone := self.ranks.together(intention)):
            if theirs != everyone[0]:
                frozen = " It has no parameter that requires a gradient." * (not any(one for *_, one in theirs[-1]))
                raise ValueError(
                    f"ranks 0 and {rank} differ in which parameters require a gradient, in their shapes, or in which "
                    f"method they called or how often their optimizer did. Do on rank {rank} what rank 0 does.{frozen}"
                )
        self.ranks.broadcast(*self.parameters())
        self._share_buffers()

    def _refuse_batch_statistics(self) -> None:
        refuse_batch_statistics(self.model, self.shares.data.options.single, self.ranks.rank.world)

    def _share_buffers(self) -> None:
        buffers = dict(self.model.named_buffers())
        forms = self.ranks.exchange({name: (each.shape, each.dtype, each.layout) for name, each in buffers.items()})
        # One that a rank has grown to fit its batches is a cache.
        alike = [name for name, form in forms[0].items() if all(other.get(name) == form for other in forms)]
        self.ranks.broadcast(*(buffers[name] for name in alike))
        self._has_buffers = any(forms)

    def _evaluate(self, differentiate: bool, epoch: int, draws: Draws, buffers: Buffers) -> Evaluation:
        parts, gradient = self._add_up(differentiate, epoch)
        for _ in range(2):  # once to see whether a leaf comes again, and once for its gradient
            if any(part.unsettled for part in parts):
                buffers.restore()
                draws.restore()
                self.extra.settle()
                parts, gradient = self._add_up(differentiate, epoch)
        metrics = global_terms(parts, self.mean)
        if differentiate:
            self._check_reached(parts)
            self.ranks.add_up(gradient.flat)
        fault = "" if gradient.is_finite() else "the gradient is not finite"
        fault = fault if math.isfinite(metrics["loss"]) else f"the loss is {metrics['loss']}"
        if fault:
            buffers.restore()  # BatchNorm would keep a NaN for good
        if differentiate and self._has_buffers:
            self._share_buffers()
        unused = [gradient.parameters[n] for n in set.intersection(*(part.unused for part in parts))]
        self.extra.end([part.checksums for part in parts], unused, differentiate)
        return Evaluation(metrics, gradient, fault, unused)

    def _add_up(self, differentiate: bool, epoch: int) -> tuple[list[Part], Vector]:
        """Return every rank's terms, and this rank's part of the gradient."""
        trained = self._trained()
        backward, part, gradient = Backward(trained, differentiate), Part(), Vector([])
        own = sum(parameter.requires_grad for parameter in self.model.parameters()) or len(trained)

        def add_batch(batch: Any, samples: int, step: int) -> None:
            if weight := self._weight(batch, samples):
                slopes, others = backward(part.add(self.loss_fn(batch), weight), "loss_fn")
                gradient.add(slopes, weight)
                part.reached = part.reached or any(slope is not None for slope in slopes[:own])
                self.extra.note(others, step, batch)
            torch.clear_autocast_cache()

        def add_batches() -> None:
            nonlocal gradient
            if differentiate:  # in here, so that a rank that cannot make it does not leave the others waiting
                gradient = Vector(trained)
            torch.clear_autocast_cache()  # under autocast, it holds casts of the parameters as they were
            self.shares.visit(add_batch, epoch)
            self._refuse_batch_statistics()  # loss_fn may have called train()
            if differentiate and self.penalty is not None:
                self._renew_held_results(epoch)

        def add_penalty(penalty: Callable[[], Any]) -> None:
            part.penalty = float(scalar(value := penalty(), "penalty()"))
            # Rank 0's counts. The others take part, as its forward and its backward may both communicate.
            slopes, others = backward(value, "penalty", float(self.ranks.rank.number == 0))
            gradient.add(slopes)
            self.extra.note(others, PENALTY, None)
            torch.clear_autocast_cache()

        def after(add: Callable[..., None], *arguments: Any) -> Part:
            add(*arguments)  # its graphs must be gone before leaves are counted
            part.sums, part.unused = {name: float(value) for name, value in part.sums.items()}, gradient.untouched
            part.unsettled, part.checksums = self.extra.unsettled(), self.extra.checksums()
            return part

        parts = self.ranks.together(lambda: after(add_batches))
        if self.mean:
            gradient.flat /= sum(one.weights.get("loss", 0.0) for one in parts)
        if self.penalty is not None:  # only now that no rank has failed: that one would not answer
            parts = self.ranks.together(lambda: after(add_penalty, self.penalty))
        return parts, gradient

    def _renew_held_results(self, epoch: int) -> None:
        """A penalty may use a weight that the last forward computed, as pruning leaves it. Give that a graph again."""
        held = (value for module in self.model.modules() for value in vars(module).values())
        if any(torch.is_tensor(one) and one.grad_fn for one in held):
            buffers = Buffers(self.model)
            self.loss_fn(self.shares.spare_batch(epoch))
            buffers.restore()

    def _trained(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.parameters() if tensor.requires_grad]

    def _check_reached(self, parts: list[Part]) -> None:
        if not self._trained():
            raise ValueError("the model has no parameter that requires a gradient")
        if not any(part.reached for part in parts):
            raise ValueError(
                "the loss depends on none of the model's parameters. Check that loss_fn uses the model that FullBatch "
                "was given, and that it does not detach the loss. To train other tensors alone, freeze the model."
            )

    def _weight(self, batch: Any, samples: int) -> float:
        if not self.mean:
            return 1.0
        weight = float(self._rows(batch, samples) if self.count is None else self.count(batch))
        if not 0 <= weight < math.inf:
            raise ValueError(f"count(batch) must return a number that is not negative, not {weight}")
        return weight
