"""A closure learns its optimizer from torch's pre-step hook, and what counts as an epoch follows from that."""

import pytest
import torch

from shardstore import FullBatch, ShardDataset, gather
from shardstore.stream.full_pass import FullPass

from . import problems
from .problems import logarithm, mean_closure, mean_error, network


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return problems.write_rows(tmp_path_factory.mktemp("rows") / "store")


class Subclass(torch.optim.LBFGS):
    def step(self, closure):
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, Subclass])
@pytest.mark.parametrize(
    "step",
    [lambda o, c: o.step(closure=c), lambda o, c: o.step(c.closure), lambda o, c: o.step(lambda: c() + 0)],
    ids=["by name", "method", "wrapped"],
)
def test_a_line_search_is_known_however_it_gets_the_closure(store, kind, step):
    model, closure = logarithm(store)
    step(kind(model.parameters(), line_search_fn="strong_wolfe"), closure)
    assert closure.evaluate()["loss"] < 1e-6


def test_a_step_that_failed_is_over(store):
    model = network()
    model.spare = torch.nn.Parameter(torch.ones(()))
    closure = mean_closure(model, store, 64)
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(model.parameters()).step(lambda: float(closure()) / 0)
    assert model.spare.grad is None
    closure()
    assert model.spare.grad == 0


def test_a_gradient_that_the_users_function_computed_is_kept(store):
    model, own = network(), torch.ones((), requires_grad=True)
    closure = mean_closure(model, store, 64)
    torch.optim.SGD([*model.parameters(), own], 0.25).step(lambda: own.square().backward() or closure())
    assert own == 0.5


def test_an_optimizer_still_sees_its_closures_attributes(store):
    class Reading(torch.optim.SGD):
        def step(self, closure):
            closure()
            return closure.metrics

    closure = mean_closure(model := network(), store, 64)
    assert Reading(model.parameters()).step(closure) == closure.evaluate()


def test_each_call_is_an_epoch_but_a_search_is_one(store, monkeypatch):
    epochs, share = [], FullPass.share
    monkeypatch.setattr(FullPass, "share", lambda *given, epoch: epochs.append(epoch) or share(*given, epoch=epoch))
    model, data = network(), ShardDataset(store, batch_size=200)
    closure = FullBatch(model, lambda batch: mean_error(model, batch), data, reduction="mean")
    searching = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for call, expected in [
        (lambda: gather(len, data), {0}),
        (closure, {1}),
        (lambda: searching.step(closure), {2}),
        (lambda: searching.step(closure), {3}),
        (lambda: closure.minimize(3), {4}),
        (lambda: torch.optim.LBFGS(model.parameters(), max_iter=2, max_eval=9).step(closure), {5, 6}),
        (closure.evaluate, {7}),
        (lambda: gather(len, data), {8}),
    ]:
        epochs.clear()
        call()
        assert set(epochs) == expected
