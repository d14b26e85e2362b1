"""The optimizer's step that a closure is called in. torch's pre-step hook wraps each step's closure to say so."""

import functools
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.group import Group
from ..record import map_movable

current_step: ContextVar["Step | None"] = ContextVar("current_step", default=None)
left_out: Any = WeakIdKeyDictionary()  # leaves that a closure's loss used, and that it gave no gradient


@dataclass(eq=False)
class Step:
    """One call of an optimizer's `step`, and the closure that it was given."""

    optimizer: torch.optim.Optimizer
    closure: Any
    calls: int = 0  # of that closure, with the present one
    searches: dict[Any, Any] = field(default_factory=dict)  # what each FullBatch repeats throughout a line search

    @property
    def parameters(self) -> list[torch.Tensor]:
        return _parameters(self.optimizer)

    @property
    def has_line_search(self) -> bool:
        return any(group.get("line_search_fn") == "strong_wolfe" for group in self.optimizer.param_groups)

    @property
    def is_fused(self) -> bool:
        return any(group.get("fused") for group in self.optimizer.param_groups)

    def share_lbfgs_state(self, ranks: Group) -> None:
        """Give every rank rank 0's history. Each rank's LBFGS decides from its own how often to call the closure."""
        if self.calls > 1 or not isinstance(self.optimizer, torch.optim.LBFGS):
            return
        settings = {name: value for name, value in self.optimizer.param_groups[0].items() if name != "params"}
        settings["lr"] = float(settings["lr"])
        ranks.check_same("settings of the LBFGS optimizer", settings, "Build it alike, or load its state, on each.")
        first = self.parameters[0]
        state = self.optimizer.state[first]  # the step has it in hand, so it must be changed in place
        if len(set(ranks.exchange(tuple(map(state.get, ("n_iter", "func_evals", "prev_loss")))))) > 1:
            sent = ranks.exchange(None if ranks.rank.number else map_movable(state, lambda one: one.cpu()))[0]
            state.clear()
            state.update(map_movable(sent, lambda one: one.to(first.device)))


class _Closure:
    """Acts as the step's own closure, and makes the step current while that runs."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._step.calls += 1
        before = current_step.set(self._step)
        try:
            return self._step.closure(*arguments, **options)
        finally:
            current_step.reset(before)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_step").closure, name)


@functools.cache
def watch_optimizers() -> None:
    """Have `current_step` set from now on."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    closure = arguments[1] if len(arguments) > 1 else options.get("closure")  # the first is the optimizer
    if not callable(closure) or isinstance(closure, torch.nn.Module):
        if not torch.compiler.is_compiling():
            _refuse_left_out(optimizer)
        return None
    # An optimizer may hand its closure on to another, or to its base class.
    wrapped = _Closure(Step(optimizer, closure._step.closure if isinstance(closure, _Closure) else closure))
    if len(arguments) > 1:
        return (optimizer, wrapped, *arguments[2:]), options
    return arguments, options | {"closure": wrapped}


def _refuse_left_out(optimizer: torch.optim.Optimizer) -> None:
    for leaf in _parameters(optimizer) if left_out else ():
        if left_out.pop(leaf, False) and leaf.grad is None:
            raise ValueError(
                f"this optimizer holds a tensor of shape {list(leaf.shape)} that a FullBatch's loss used, but it has "
                "no gradient: it belongs neither to that closure's model nor to the optimizer that called the closure. "
                "Make it a Parameter of the model."
            )


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
