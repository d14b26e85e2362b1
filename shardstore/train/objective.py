"""One evaluation of a loss over all samples of all ranks."""

import math
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from .backward import Backward
from .outside import PENALTY, WAY_OUT, Outside
from .rows import RowCounter
from .shares import Shares
from .snapshots import Draws, Values
from .totals import Part, Totals, global_terms, scalar
from .vector import Vector


@dataclass(frozen=True)
class Problem:
    """See `FullBatch` for each."""

    model: torch.nn.Module
    loss_fn: Callable[[Any], Any]
    shares: Shares
    mean: bool
    count: Callable[[Any], Any] | None
    penalty: Callable[[], Any] | None


class Evaluation(NamedTuple):
    """The same bits on every rank."""

    metrics: dict[str, float]
    gradient: Vector  # of no parameters, if none was asked for
    fault: str  # what is not finite, if anything
    unused: list[torch.Tensor]  # the gradient's parameters that no loss depended on


class Objective:
    """Evaluates a problem at rank 0's parameters. Every method is collective."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._model, self._ranks = problem, problem.model, problem.shares.ranks
        self.outside = Outside(self._ranks)
        self._rows = RowCounter()
        self._draws: Draws | None = None

    def parameters(self) -> list[torch.Tensor]:
        """Return the model's parameters and then the leaves outside it, frozen ones too."""
        return list({id(tensor): tensor for tensor in (*self._model.parameters(), *self.outside.leaves)}.values())

    def __call__(
        self, *, differentiate: bool, replay: bool = False, optimized: list[torch.Tensor] | None = None
    ) -> Evaluation:
        """With `replay`, dropout and transforms draw what they drew for the last gradient without it."""
        with torch.inference_mode(False), torch.enable_grad():
            self.outside.expect(optimized, differentiate)
            self._agree((differentiate, replay))
            draws = Draws(self.parameters())
            if not replay or self._draws is None:
                self._draws = draws if differentiate else self._draws
                return self._evaluate(differentiate, draws)
            try:
                self._draws.restore()
                return self._evaluate(differentiate, self._draws)
            finally:
                draws.restore()

    def _agree(self, call: Any) -> None:
        """Check that the ranks do the same, and give all of them rank 0's parameters and buffers."""
        if self._ranks.rank.world == 1:
            return
        parameters = self.parameters()
        mine = (call, [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in parameters])
        for rank, theirs in enumerate(everyone := self._ranks.exchange(mine)):
            if theirs != everyone[0]:
                frozen = (
                    ""
                    if any(trained for *_, trained in theirs[1])
                    else " It has no parameter that requires a gradient."
                )
                raise ValueError(
                    f"ranks 0 and {rank} differ in which parameters require a gradient, in their shapes, or in which "
                    f"method they called. Do on rank {rank} what rank 0 does.{frozen}"
                )
        if doubtful := [leaf for leaf in self.outside.leaves if not self.outside.is_parameter(leaf)]:
            values = [leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() for leaf in doubtful]
            if len(set(self._ranks.exchange(tuple(zlib.crc32(value.data) for value in values)))) > 1:
                self.outside.drop(doubtful)
                raise ValueError(
                    "the loss uses tensors that require a gradient and are not the model's, and they differ between "
                    f"the ranks, so they may be unknowns or each rank's own data. {WAY_OUT}"
                )
        self._ranks.broadcast(*parameters)
        self._share_buffers()

    def _share_buffers(self) -> None:
        if self._ranks.rank.world > 1:
            buffers = dict(self._model.named_buffers())
            forms = self._ranks.exchange(
                {name: (each.shape, each.dtype, each.layout) for name, each in buffers.items()}
            )
            # One that a rank has grown to fit its batches is a cache.
            alike = [name for name, form in forms[0].items() if all(other.get(name) == form for other in forms)]
            self._ranks.broadcast(*(buffers[name] for name in alike))

    def _evaluate(self, differentiate: bool, draws: Draws) -> Evaluation:
        self.outside.forget(self.parameters())
        buffers = Values(self._model.buffers())
        parts, gradient = self._add_up(differentiate)
        if any(part.unsettled for part in parts):
            after = Values(self._model.buffers()), Draws(self.parameters())
            found = self.outside.settle(partial(self._rerun, differentiate))
            for snapshot in (buffers, draws) if found else after:
                snapshot.restore()
            if found:
                self._agree(None)
                parts, gradient = self._add_up(differentiate)
        metrics = global_terms(parts, self._problem.mean)
        if differentiate:
            self._check_reached(parts)
            self._ranks.add_up(gradient.flat)
        fault = "" if gradient.is_finite() else "the gradient is not finite"
        fault = fault if math.isfinite(metrics["loss"]) else f"the loss is {metrics['loss']}"
        if fault:
            buffers.restore()  # BatchNorm would keep a NaN for good
        if any(part.buffers for part in parts):
            self._share_buffers()
        unused = [gradient.parameters[n] for n in frozenset.intersection(*(part.unused for part in parts))]
        self.outside.drop(unused)
        return Evaluation(metrics, gradient, fault, unused)

    def _add_up(self, differentiate: bool) -> tuple[list[Part], Vector]:
        """Return every rank's terms, and this rank's part of the gradient."""
        problem, ranks, trained = self._problem, self._ranks, self._trained()
        backward, totals = Backward(trained, differentiate, self._holds_results()), Totals()
        own = sum(parameter.requires_grad for parameter in self._model.parameters()) or len(trained)
        gradient, reached, penalty = Vector([]), False, 0.0

        def add_batch(batch: Any, samples: int, step: int) -> None:
            nonlocal reached
            if weight := self._weight(batch, samples):
                slopes, others = backward(totals.add(problem.loss_fn(batch), weight), "loss_fn")
                gradient.add(slopes, weight)
                reached = reached or any(slope is not None for slope in slopes[:own])
                self.outside.note(others, step, batch)
            torch.clear_autocast_cache()

        def batches() -> Part:
            nonlocal gradient
            if differentiate:  # in here, so that a rank that cannot make it does not leave the others waiting
                gradient = Vector(trained)
            torch.clear_autocast_cache()  # under autocast, it holds casts of the parameters as they were
            problem.shares.visit(add_batch)
            return part()

        def add_penalty() -> None:
            nonlocal penalty
            assert problem.penalty is not None
            penalty = float(scalar(value := problem.penalty(), "penalty()"))
            # Rank 0's counts. The others take part, as its forward and its backward may both communicate.
            slopes, others = backward(value, "penalty", float(ranks.rank.number == 0))
            gradient.add(slopes)
            self.outside.note(others, PENALTY, None)
            torch.clear_autocast_cache()

        def with_penalty() -> Part:
            add_penalty()  # its graph must be gone before leaves are counted
            return part()

        def part() -> Part:
            buffers = next(self._model.buffers(), None) is not None
            return Part(
                totals.sums(),
                totals.weights,
                penalty,
                reached,
                frozenset(gradient.untouched),
                self.outside.unsettled(),
                buffers,
            )

        parts = ranks.together(batches)
        if problem.mean:
            gradient.flat /= sum(part.weights.get("loss", 0.0) for part in parts)
        if problem.penalty is not None:  # only now that no rank has failed: that one would not answer
            parts = ranks.together(with_penalty)
        return parts, gradient

    def _rerun(self, differentiate: bool, rank: int, steps: Collection[int]) -> list[torch.Tensor]:
        problem, backward = self._problem, Backward(self._trained(), differentiate, self._holds_results())
        others: list[torch.Tensor] = []

        def run(batch: Any, samples: int, step: int) -> None:
            if step in steps and self._weight(batch, samples):
                others[:] = backward(Totals().add(problem.loss_fn(batch), 1.0), "loss_fn")[1]
                self.outside.note(others, step, batch)

        if PENALTY in steps and problem.penalty is not None:
            others = backward(problem.penalty(), "penalty")[1]
            self.outside.note(others, PENALTY, None)
        elif steps:
            problem.shares.visit(run, rank, max(steps) + 1)
        torch.clear_autocast_cache()
        return others

    def _holds_results(self) -> bool:
        """Whether a penalty may use a weight that the last batch computed, as pruning and weight_norm leave it."""
        held = (value for module in self._model.modules() for value in vars(module).values())
        return self._problem.penalty is not None and any(torch.is_tensor(one) and one.grad_fn for one in held)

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
        if not self._problem.mean:
            return 1.0
        weight = float(self._rows(batch, samples) if self._problem.count is None else self._problem.count(batch))
        if not 0 <= weight < math.inf:
            raise ValueError(f"count(batch) must return a number that is not negative, not {weight}")
        return weight
