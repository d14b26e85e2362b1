"""Who is calling a closure. An optimizer tells it nothing, so only the stack can."""

import inspect
from typing import NamedTuple

import torch


class Caller(NamedTuple):
    searching: bool  # whether it is the line search of torch's LBFGS, which can reject a point
    flat: bool  # whether it may take flat views of gradients, as LBFGS does; a fused one needs the parameters' layout
    to_clear: list[torch.Tensor]  # the optimizer's parameters whose `.grad` can only be an old one
    optimized: list[torch.Tensor] | None  # all of the optimizer's, if it is one


def find_caller() -> Caller:
    frame, searching, direct = inspect.currentframe(), False, True
    while frame is not None:
        name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        searching = searching or (name == "_strong_wolfe" and module == "torch.optim.lbfgs")
        if name == "step" and isinstance(optimizer := frame.f_locals.get("self"), torch.optim.Optimizer):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            flat = not any(group.get("fused") for group in optimizer.param_groups)
            return Caller(
                searching, flat, [each for each in parameters if direct or not each.requires_grad], parameters
            )
        # A function of the user's in between may have computed gradients of its own.
        direct = direct and module.startswith(("torch.", "shardstore."))
        frame = frame.f_back
    return Caller(searching, False, [], None)
