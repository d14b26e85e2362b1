"""SciPy's L-BFGS-B over several ranks. Only rank 0 runs it and the others follow, so they cannot drift apart."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.extras import require
from ..base.values import Array
from ..distributed.group import Group
from .objective import Evaluation
from .vector import Vector

Metrics = dict[str, float]
OPTIONS = ("ftol", "gtol", "maxcor", "maxfun", "maxiter", "maxls")
_FLAT = 1e-5  # SciPy's own gtol


def minimize(
    ranks: Group,
    point: Vector,
    evaluate: Callable[[], Evaluation],
    max_iter: int,
    until: Callable[[Metrics], Any] | None,
    options: dict[str, Any],
) -> Any:
    """`evaluate()` does so on all ranks, at the values that the parameters of `point` have on rank 0."""
    # One host may lack SciPy, and the others must not wait for it.
    optimize = ranks.together(partial(require, "scipy.optimize", "scipy", "FullBatch.minimize"))[0]
    point.add(point.parameters)
    metrics: Metrics = {}
    started = False

    def visit() -> Evaluation:
        nonlocal metrics, started
        evaluation = evaluate()
        if evaluation.fault and not started:
            raise not_finite_at_start(evaluation.fault)
        metrics, started = evaluation.metrics, True
        return evaluation

    def is_done() -> bool:
        return any(ranks.together(lambda: until is not None and bool(until(dict(metrics)))))

    actions: dict[str, Callable[[], Any]] = {"evaluate": visit, "check": is_done}
    if ranks.rank.number:
        while command := ranks.exchange("")[0]:
            actions[command]()
        return ranks.together(lambda: None)[0]
    waiting = True  # whether the others are: an action that fails does so on all ranks

    def order(command: str) -> Any:
        nonlocal waiting
        ranks.exchange(command)
        waiting = False
        outcome = actions[command]()
        waiting = True
        return outcome

    def finish(outcome: Callable[[], Any]) -> Any:
        ranks.exchange("")
        return ranks.together(outcome)[0]

    try:
        result = _Driver(point, order).run(optimize, max_iter, until is not None, options)
    except Exception as error:
        if waiting:  # SciPy itself failed, for want of memory say
            finish(partial(_raise, error))
        raise
    return finish(lambda: result)


def _raise(error: Exception) -> None:
    raise error


def not_finite_at_start(fault: str) -> FloatingPointError:
    return FloatingPointError(
        f"{fault} at the starting point, so there is nothing to follow, and the parameters are unchanged. Look for "
        "NaN in the data and the parameters, and for a log, root or division at 0: "
        "torch.autograd.set_detect_anomaly(True) names the operation."
    )


class _Trial(NamedTuple):
    x: Array
    loss: float  # infinite where it or the slope is not finite
    slope: Array


class _Driver:
    """Rank 0's side."""

    def __init__(self, point: Vector, order: Callable[[str], Any]) -> None:
        self._point, self._order = point, order
        self._last = self._accepted = self._best = self._evaluate(point.flat.cpu().numpy())
        self._reached = False
        self._blocked = self._was_blocked = False  # whether this line search, and the last, met a point not finite

    def _evaluate(self, x: Array) -> _Trial:
        x = x.copy()
        self._point.flat.copy_(torch.from_numpy(x))
        self._point.store_as_values()
        metrics, gradient, fault, _ = self._order("evaluate")
        return _Trial(x, np.inf if fault else metrics["loss"], gradient.flat.cpu().numpy())

    def _at(self, x: Array) -> _Trial:
        if not np.array_equal(x, self._last.x):
            self._last = self._evaluate(x)
            self._best = min(self._best, self._last, key=lambda trial: trial.loss)
        return self._last

    def _for_scipy(self, x: Array) -> tuple[float, Array]:
        if (trial := self._at(x)).loss < np.inf:
            return trial.loss, trial.slope.copy()
        # SciPy takes what is not finite for convergence. Show it a parabola whose minimum is at a quarter of the step.
        self._blocked, start = True, self._accepted
        return np.nextafter(start.loss + abs(start.slope @ (x - start.x)), np.inf), -3 * start.slope

    def _after_iteration(self, intermediate_result: Any) -> None:
        if (trial := self._at(intermediate_result.x)).loss == np.inf:
            raise StopIteration
        self._accepted, self._was_blocked, self._blocked = trial, self._blocked, False
        self._reached = self._order("check")
        if self._reached:
            raise StopIteration

    def run(self, optimize: Any, max_iter: int, has_goal: bool, given: dict[str, Any]) -> Any:
        self._reached = self._order("check")
        end = self._accepted
        if self._reached:
            result = optimize.OptimizeResult(nit=0, nfev=1)
        else:
            # With a goal, SciPy's own tolerances must not end the run before it.
            options = {"maxiter": max_iter, "maxfun": 25 * max_iter} | ({"ftol": 0, "gtol": 0} if has_goal else {})
            result = optimize.minimize(
                self._for_scipy,
                end.x.copy(),
                jac=True,
                method="L-BFGS-B",
                callback=self._after_iteration,
                options=options | given,
            )
            result.pop("hess_inv", None)  # many copies of the parameters
            end = self._accepted
            # Steps that were cut short gain little, which SciPy takes for convergence too.
            if (self._blocked or self._was_blocked) and not self._reached and np.abs(end.slope).max() > _FLAT:
                end = self._best
                result.update(success=False, status=2, message="the loss or its gradient is not finite a step further")
            end = self._at(end.x)  # a failed line search ends on a rejected point
        result.update(x=end.x, fun=end.loss, jac=end.slope)
        if has_goal:
            result.success = self._reached
        if self._reached:
            result.update(status=0, message="until(metrics) is true")
        return result
