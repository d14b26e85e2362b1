"""A loss or gradient that is not finite never ruins the model."""

import math

import pytest
import torch

from shardstore import FullBatch, ShardDataset
from tests.stores import write

from . import problems
from .problems import logarithm

BEST = math.exp(-3)
LOSSES = {
    "nan": lambda w: (w.log() + 3).square(),
    "inf": lambda w: (w.clamp(min=0).log() + 3).square(),
    "minus inf": lambda w: torch.where(w > 0, (w.abs().log() + 3).square(), -math.inf),
    "gradient alone": lambda w: torch.where(w > 0, (w.sqrt().log() * 2 + 3).square(), 0.0),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return problems.write_rows(tmp_path_factory.mktemp("rows") / "store")


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_line_searches_back_off_and_find_the_minimum(store, loss):
    model, closure = logarithm(store, loss)
    torch.optim.LBFGS(model.parameters(), max_iter=50, line_search_fn="strong_wolfe").step(closure)
    assert model[0].item() == pytest.approx(BEST, rel=1e-3)
    model, closure = logarithm(store, loss)
    assert closure.minimize().success
    assert model[0].item() == pytest.approx(BEST, rel=1e-3)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_other_optimizers_get_an_error_and_the_best_point(store, loss):
    model, closure = logarithm(store, loss)
    for weight in (0.3, 0.9, 0.5):
        model[0].data.fill_(weight)
        closure()
    with pytest.raises(FloatingPointError, match="put back to the best point"):
        torch.optim.LBFGS(model.parameters()).step(closure)
    assert (model[0].item(), model[0].grad) == (0.3, None)


@pytest.mark.parametrize("loss", [lambda w: (-w).log(), lambda w: (w - 0.5).sqrt()], ids=["loss", "gradient"])
def test_a_start_that_is_not_finite_is_an_error(store, loss):
    model, closure = logarithm(store, loss)
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    for run in (lambda: optimizer.step(closure), closure.minimize, lambda: closure.minimize(until=lambda _: True)):
        with pytest.raises(FloatingPointError, match="starting point"):
            run()
        assert model[0].item() == 0.5
    assert closure.evaluate()["loss"] == pytest.approx(loss(model[0]).item(), nan_ok=True)


@pytest.mark.parametrize("wall", [0.2, 0.5])
def test_minimize_reports_no_success_at_a_wall(store, wall):
    model, closure = logarithm(store, lambda w: w + torch.where(w < wall, math.nan, 0.0))
    result = closure.minimize()
    assert not result.success
    assert wall <= model[0].item() < wall + 0.01
    assert result.fun == closure.metrics["loss"] == closure.evaluate()["loss"]


def test_a_gradient_that_overflows_half_precision_is_not_finite(store):
    model = torch.nn.ParameterList([torch.ones((), dtype=torch.float16)])
    closure = FullBatch(model, lambda _: model[0] * 6e4, ShardDataset(store, batch_size=64), reduction="sum")
    with pytest.raises(FloatingPointError, match="gradient is not finite"):
        closure()


def test_batch_norm_keeps_no_nan(tmp_path):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1)).double()
    data = ShardDataset(write(tmp_path, [problems.rows()]))
    with pytest.raises(FloatingPointError):
        FullBatch(model, lambda batch: model(batch["x"].log()).sum(), data, reduction="sum")()
    assert model[0].running_mean.tolist() == [0, 0, 0]


def test_a_direction_that_is_not_finite_does_not_reach_the_model(store):
    model = torch.nn.ParameterList([torch.ones(2, dtype=torch.float64)])
    closure = FullBatch(model, lambda _: model[0].pow(4).sum(), ShardDataset(store, batch_size=64), reduction="sum")
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    optimizer.step(closure)
    before = closure.evaluate()["loss"]
    optimizer.state[model[0]]["ro"][0] = math.nan  # as after an overflow
    with pytest.raises(FloatingPointError, match="put back"):
        optimizer.step(closure)
    assert closure.evaluate()["loss"] <= before
