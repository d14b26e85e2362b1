"""SciPy's L-BFGS-B over several ranks. Only rank 0 runs it and the others follow, so they cannot drift apart."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ..extras import require
from ..team import Team
from ..values import Array
from .vector import Vector

Metrics = dict[str, float]


def minimize(
    team: Team,
    point: Vector,
    gradient: Callable[[], Vector],
    metrics: Callable[[], Metrics],
    max_iter: int,
    until: Callable[[Metrics], Any] | None,
) -> Any:
    """`gradient()` evaluates at the parameters of `point`, and `metrics()` then has the terms."""
    # One host may lack SciPy, and the others must not wait for it.
    optimize = team.together(partial(require, "scipy.optimize", "scipy", "FullBatch.minimize"))[0]
    point.add(point.parameters)

    def evaluate() -> Vector:
        team.broadcast(point.flat)
        point.store_as_values()
        return gradient()

    def is_done() -> bool:
        return any(team.together(lambda: until is not None and bool(until(dict(metrics())))))

    actions: dict[str, Callable[[], Any]] = {"evaluate": evaluate, "check": is_done}
    if team.place.rank:
        while command := team.exchange("")[0]:
            actions[command]()
        return team.together(lambda: None)[0]
    waiting = True  # whether the others are: an action that fails does so on all ranks

    def order(command: str) -> Any:
        nonlocal waiting
        team.exchange(command)
        waiting = False
        outcome = actions[command]()
        waiting = True
        return outcome

    def finish(outcome: Callable[[], Any]) -> Any:
        team.exchange("")
        return team.together(outcome)[0]

    try:
        result = _Driver(point, order, metrics).run(optimize, max_iter, until is not None)
    except Exception as error:
        if waiting:  # SciPy itself failed, for want of memory say
            finish(partial(_raise, error))
        raise
    return finish(lambda: result)


def _raise(error: Exception) -> None:
    raise error


class _Driver:
    """Rank 0's side."""

    def __init__(self, point: Vector, order: Callable[[str], Any], metrics: Callable[[], Metrics]) -> None:
        self._point, self._order, self._metrics = point, order, metrics
        self._last: tuple[Array, Array] | None = None
        self._reached = False

    def _at(self, x: Array) -> tuple[float, Array]:
        if self._last is None or not np.array_equal(x, self._last[0]):
            self._point.flat.copy_(torch.from_numpy(x))
            self._last = (x.copy(), self._order("evaluate").flat.cpu().numpy())
        return self._metrics()["loss"], self._last[1].copy()

    def _check(self, x: Array) -> bool:
        self._at(x)
        self._reached = self._order("check")
        return self._reached

    def _after_iteration(self, intermediate_result: Any) -> None:
        if self._check(intermediate_result.x):
            raise StopIteration

    def run(self, optimize: Any, max_iter: int, has_goal: bool) -> Any:
        start = self._point.flat.cpu().numpy().copy()
        if self._check(start):
            loss, slope = self._at(start)
            result = optimize.OptimizeResult(x=start, fun=loss, jac=slope, nit=0, nfev=1)
        else:
            # With a goal, SciPy's own tolerances must not end the run before it.
            options = {"maxiter": max_iter, "maxfun": 25 * max_iter} | ({"ftol": 0, "gtol": 0} if has_goal else {})
            result = optimize.minimize(
                self._at, start, jac=True, method="L-BFGS-B", callback=self._after_iteration, options=options
            )
            self._at(result.x)  # a failed line search ends on a rejected point
            result.pop("hess_inv", None)  # many copies of the parameters
        if has_goal:
            result.success = self._reached
        if self._reached:
            result.update(status=0, message="until(metrics) is true")
        return result
