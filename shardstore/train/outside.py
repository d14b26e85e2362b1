"""Leaves that a loss uses and its model does not hold, such as the unknown of an inverse problem.

A batch's own tensors, and those that `loss_fn` makes, are leaves too. But each of those serves one call of `loss_fn`,
so the ones to train are those that come twice. Where an optimizer calls, the unknowns are those that optimizers hold:
the others are data, such as a rank's own collocation points.
"""

import gc
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.group import Group
from .rows import Contents
from .snapshots import seed_generators

PENALTY = -1  # in place of a step
WAY_OUT = (
    "Make them attributes of the model, or detach() those that are not to be trained. If the loss needs derivatives "
    "by one, use tensor.detach().requires_grad_() inside the loss."
)
_ATTEMPTS = 32  # with other random draws each, as a layer may be skipped at random

Rerun = Callable[[int, Collection[int]], list[torch.Tensor]]


def _held_by_optimizers() -> list[torch.Tensor]:
    """Another optimizer may step on the gradients that the calling one asks for. torch keeps no list of them."""
    optimizers = [one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer)]
    return [leaf for one in optimizers for group in vars(one).get("param_groups", ()) for leaf in group["params"]]


@dataclass
class _Sighting:
    step: int
    shapes: tuple[torch.Size, ...]  # the shapes of all such leaves of the step
    twice: bool = False


class Outside:
    """`leaves` lists the same ones in the same order on every rank."""

    def __init__(self, ranks: Group) -> None:
        self.leaves: list[torch.Tensor] = []
        self._ranks = ranks
        self._seen: Any = WeakIdKeyDictionary()
        self._checked: set[tuple[int, tuple[torch.Size, ...]]] = set()
        self._optimized: Any = WeakIdKeyDictionary()
        self._takes_any = False

    def expect(self, optimized: list[torch.Tensor] | None, differentiate: bool) -> None:
        """Learn who asks for the next evaluation."""
        if not all(leaf in self._optimized for leaf in optimized or ()):
            self._optimized.update(dict.fromkeys([*(optimized or ()), *_held_by_optimizers()]))
        self._takes_any = differentiate and optimized is None

    def is_parameter(self, leaf: torch.Tensor) -> bool:
        """Whether a leaf is known to be an unknown, and so the same on every rank."""
        return isinstance(leaf, torch.nn.Parameter) or leaf in self._optimized

    def drop(self, unused: list[torch.Tensor]) -> None:
        """Let go of leaves that the loss no longer uses."""
        gone = set(map(id, unused))
        self.leaves = [leaf for leaf in self.leaves if id(leaf) not in gone]

    def note(self, leaves: list[torch.Tensor], step: int, batch: Any) -> None:
        """Take the leaves of one step's loss that are not trained."""
        leaves = [leaf for leaf in leaves if self._takes_any or self.is_parameter(leaf)]
        shapes = tuple(leaf.shape for leaf in leaves)
        for leaf in leaves:
            seen = self._seen.get(leaf)
            if leaf in self._optimized or (seen and (seen.twice or seen.step != step or self.is_parameter(leaf))):
                twice = True
            else:  # a Parameter may be used only now and then, so one process does not wait for it to come again
                is_likely = bool(seen) or (self._ranks.rank.world == 1 and self.is_parameter(leaf))
                twice = is_likely and not any(leaf is own for own in Contents(batch).arrays)
            self._seen[leaf] = _Sighting(step, shapes, twice)

    def forget(self, parameters: list[torch.Tensor]) -> None:
        """Drop sightings of leaves that have since joined the model or been frozen."""
        known = set(map(id, parameters))
        for leaf in [
            leaf
            for leaf in self._seen
            if id(leaf) in known or not leaf.requires_grad or not (self._takes_any or self.is_parameter(leaf))
        ]:
            del self._seen[leaf]

    def unsettled(self) -> bool:
        """Return whether a leaf has outlived its batch. A loss that the caller keeps does that to its leaves too."""
        return any(seen.twice or (seen.step, seen.shapes) not in self._checked for seen in self._seen.values())

    def settle(self, rerun: Rerun) -> bool:
        """Add the leaves that come twice, on all ranks together, and return whether there were any.

        `rerun(rank, steps)` computes those steps of that rank again, notes their leaves and returns the last one's.
        """
        ranks, before = self._ranks, len(self.leaves)
        once = {(seen.step, seen.shapes) for seen in self._seen.values() if not seen.twice} - self._checked
        steps = {step for step, _ in once}
        ranks.together(lambda: len(rerun(ranks.rank.number, steps - {PENALTY})))  # the leaves are not to be sent
        if any(ranks.exchange(PENALTY in steps)):  # it may communicate
            ranks.together(lambda: len(rerun(ranks.rank.number, {PENALTY})))
        self._checked |= once
        if ranks.rank.world == 1:
            self._adopt(list(self._seen))
        else:
            self._match(rerun)
        return len(self.leaves) > before

    def _match(self, rerun: Rerun) -> None:
        """All ranks compute a batch that uses a leaf. Their graphs are alike, which shows each rank its own copy."""
        ranks, failures = self._ranks, 0
        for seed in itertools.count():
            steps = ranks.exchange(next((seen.step for seen in self._seen.values() if seen.twice), None))
            claim = next(((rank, step) for rank, step in enumerate(steps) if step is not None), None)
            if claim is None:
                return
            leaves: list[torch.Tensor] = []
            for _ in range(2):
                forms = ranks.together(partial(self._probe, partial(rerun, claim[0], {claim[1]}), seed, leaves))
            failures = 0 if forms[0] else failures + 1
            if failures == _ATTEMPTS or any(form != forms[0] for form in forms):
                raise ValueError(
                    "the loss uses parameters that are not the model's, and the ranks do not have the same ones. "
                    + WAY_OUT
                )
            self._adopt(leaves)

    def _probe(self, run: Callable[[], list[torch.Tensor]], seed: int, leaves: list[torch.Tensor]) -> list[Any]:
        seed_generators(seed)
        leaves[:] = filter(self._came_twice, run())
        return [(leaf.shape, leaf.dtype) for leaf in leaves]

    def _came_twice(self, leaf: torch.Tensor) -> bool:
        return leaf in self._seen and bool(self._seen[leaf].twice)

    def _adopt(self, leaves: list[torch.Tensor]) -> None:
        for leaf in filter(self._came_twice, leaves):
            self.leaves.append(leaf)
            del self._seen[leaf]
