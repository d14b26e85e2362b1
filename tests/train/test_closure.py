"""FullBatch in one process."""

import sys
import weakref

import pytest
import torch

from shardstore import FullBatch, ShardDataset
from tests.stores import write
from tools.workloads import force_field, force_field_loss

from . import problems
from .problems import assert_close, decay, flat, in_memory, mean_closure, mean_error, network, outcome


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return problems.write_rows(tmp_path_factory.mktemp("rows") / "store")


def summed(model, loss_fn, store, **options):
    return FullBatch(model, loss_fn, ShardDataset(store, batch_size=16), reduction="sum", **options)


def test_second_derivatives_equal_those_in_memory(tmp_path, format):
    batches, model = problems.force_field_batches(7), force_field()
    data = ShardDataset(write(tmp_path / "s", batches, format=format))
    closure = FullBatch(model, lambda batch: force_field_loss(model, batch), data, reduction="sum")
    terms = [force_field_loss(model, batch) for batch in batches]
    assert_close(outcome(closure, model), in_memory(sum(term["loss"] for term in terms), model))
    assert closure.metrics == pytest.approx({name: sum(t[name].item() for t in terms) for name in terms[0]}, rel=1e-12)
    assert {type(value) for value in closure.metrics.values()} == {float}


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8},
        {"batch_size": 1000},
        {"batch_size": 30, "shuffle": True, "tail": "drop"},
        {"batch_size": 8, "rank": 1, "world_size": 4},
        {"batch_limit": {"bytes": 700}, "shuffle": True},
    ],
    ids=str,
)
def test_a_mean_and_a_penalty_do_not_depend_on_the_datasets_options(store, options):
    model, data = network(), ShardDataset(store, **options)
    closure = FullBatch(model, lambda b: mean_error(model, b), data, reduction="mean", penalty=lambda: decay(model))
    whole = mean_error(model, problems.rows())
    first = outcome(closure, model)
    assert_close(first, in_memory(whole["loss"] + decay(model), model))
    assert closure.metrics["absolute"] == pytest.approx(whole["absolute"].item(), rel=1e-12)
    data.set_epoch(5)
    state = data.state_dict()
    assert_close(outcome(closure, model), first, tolerance=0)
    assert data.state_dict() == state


def test_count_weights_each_batch_and_zero_skips_it(store):
    model = network()

    def wanted(batch):
        return (batch["id"] % 3 == 0) & (batch["id"] > 40)

    def loss(batch):
        return (model(batch["x"]) - batch["y"])[wanted(batch)].square().mean()  # NaN where none is wanted

    data = ShardDataset(store, batch_size=8)
    closure = FullBatch(model, loss, data, reduction="mean", count=lambda batch: wanted(batch).sum())
    assert_close(outcome(closure, model), in_memory(loss(problems.rows()), model))


def test_float32_gradients_are_added_in_float64(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    data = ShardDataset(write(tmp_path / "s", [torch.tensor([x]) for x in (1e8, 1.0, 1.0, -1e8)]))
    FullBatch(model, model, data, reduction="sum")()
    assert model.weight.grad.dtype == torch.float32
    assert model.weight.grad.item() == 2


def test_frozen_unused_sparse_and_complex_parameters(store):
    torch.manual_seed(0)
    model = torch.nn.ParameterDict(
        {
            "real": torch.randn(3, dtype=torch.float64),
            "complex": torch.randn(2, dtype=torch.complex128),
            "table": torch.randn(problems.ROWS, 1, dtype=torch.float64),
            "unused": torch.randn(1),
            "frozen": torch.nn.Parameter(torch.randn(1), requires_grad=False),
        }
    )

    def loss(batch, sparse=True):
        looked_up = torch.nn.functional.embedding(batch["id"], model["table"], sparse=sparse)
        return ((batch["x"] @ model["real"])[:, None] * looked_up * model["complex"] * model["frozen"]).abs().sum()

    summed(model, loss, store)()
    used = [model[name] for name in ("real", "complex", "table")]
    for parameter, expected in zip(used, torch.autograd.grad(loss(problems.rows(), sparse=False), used)):
        torch.testing.assert_close(parameter.grad, expected, rtol=1e-11, atol=1e-13)
    assert model["unused"].grad.item() == 0
    assert model["frozen"].grad is None


def test_evaluate_keeps_autograd_on_and_the_gradient_as_it_is(tmp_path):
    model, data = force_field(), ShardDataset(write(tmp_path / "s", problems.force_field_batches(2)))
    closure = FullBatch(model, lambda batch: force_field_loss(model, batch), data, reduction="sum")
    loss, gradient = outcome(closure, model)
    with torch.no_grad():
        model["Pd"][0].weight += 0.1
        terms = closure.evaluate()
    assert terms == closure.metrics
    assert torch.equal(flat(parameter.grad for parameter in model.parameters()), gradient)
    assert loss != terms["loss"] == float(closure())


def test_a_batch_is_gone_before_the_next_is_used(store):
    model, seen = network(), []

    def loss(batch):
        assert all(reference() is None for reference in seen)
        seen.append(weakref.ref(batch["x"]))
        return mean_error(model, batch)

    summed(model, loss, store)()
    assert len(seen) == 7


def test_lbfgs_takes_the_steps_that_it_takes_in_memory(store):
    ours, plain = network(), network()

    def plain_closure():
        plain.zero_grad()
        loss = mean_error(plain, problems.rows())["loss"]
        loss.backward()
        return loss

    for model, closure in ((ours, mean_closure(ours, store)), (plain, plain_closure)):
        torch.optim.LBFGS(model.parameters(), max_iter=10, line_search_fn="strong_wolfe").step(closure)
    torch.testing.assert_close(flat(ours.parameters()), flat(plain.parameters()), rtol=0, atol=1e-9)


def test_minimize_stops_at_the_first_point_that_meets_the_goal(store):
    model, losses = network(), []
    closure = mean_closure(model, store, 64)

    def until(metrics):
        losses.append(metrics["loss"])
        assert metrics["loss"] == pytest.approx(mean_error(model, problems.rows())["loss"].item(), rel=1e-12)
        return metrics["loss"] < 0.05

    result = closure.minimize(until=until)
    assert result.success
    assert losses[-1] < 0.05 <= min(losses[:-1])
    assert result.fun == losses[-1] == closure.metrics["loss"] == closure.evaluate()["loss"]
    assert closure.minimize(until=until).nit == 0


def test_minimize_says_when_the_goal_was_missed(store):
    model = network()
    closure = mean_closure(model, store, 64)
    result = closure.minimize(max_iter=3, until=lambda metrics: False)
    assert (result.success, result.nit) == (False, 3)
    assert flat(model.parameters()).tolist() == result.x.tolist()


def test_minimize_without_a_goal_finds_the_least_squares_fit(store):
    model, rows = torch.nn.Linear(3, 1, bias=False).double(), problems.rows()
    assert mean_closure(model, store, 64).minimize().success
    torch.testing.assert_close(model.weight.T, torch.linalg.lstsq(rows["x"], rows["y"]).solution, rtol=0, atol=1e-4)


def test_minimize_names_its_extra(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(ImportError, match=r"shardstore\[scipy\]"):
        mean_closure(network(), store).minimize()


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda out: out, ValueError, r"one number, but has the shape \[16, 1\]"),
        (lambda out: {"energy": out.sum()}, ValueError, 'the key "loss"'),
        (lambda out: {"loss": out.sum(), "each": out}, ValueError, "'each' must be one number"),
        (lambda out: None, TypeError, "not a NoneType"),
        (lambda out: out.sum().item(), TypeError, "no gradient"),
        (lambda out: out.sum().detach(), ValueError, "depends on none of the model's parameters"),
        (lambda out: network()(torch.ones(3).double()), ValueError, "depends on none of the model's parameters"),
    ],
)
def test_an_unusable_loss_is_refused(store, spoil, error, message):
    model = network()
    with pytest.raises(error, match=message):
        summed(model, lambda batch: spoil(model(batch["x"])), store)()


def test_a_penalty_does_not_hide_a_loss_that_misses_the_model(store):
    model, other = network(), network()
    with pytest.raises(ValueError, match="depends on none of the model's parameters"):
        summed(model, lambda batch: mean_error(other, batch), store, penalty=lambda: decay(model))()


def test_an_unusable_count_or_penalty_is_refused(store):
    model = network()
    with pytest.raises(TypeError, match="penalty must return a tensor"):
        mean_closure(model, store, penalty=lambda: decay(model).item())()
    with pytest.raises(ValueError, match="not negative"):
        mean_closure(model, store, count=lambda batch: -1)()
    with pytest.raises(ValueError, match="0 for every batch"):
        mean_closure(model, store, count=lambda batch: 0)()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": [1]}, TypeError, "torch.nn.Module"),
        ({"model": torch.nn.LazyLinear(1)}, ValueError, "lazy"),
        ({"loss_fn": None}, TypeError, "loss_fn must be a function"),
        ({"penalty": 0.1}, TypeError, "penalty must be a function"),
        ({"dataset": [1]}, TypeError, "must be a ShardDataset"),
        ({"reduction": "none"}, ValueError, '"sum" or "mean"'),
        ({"reduction": "mean"}, ValueError, "needs count="),
    ],
)
def test_wrong_arguments_are_refused(store, change, error, message):
    with pytest.raises(error, match=message):
        FullBatch(**{"model": network(), "loss_fn": sum, "dataset": ShardDataset(store), "reduction": "sum"} | change)


def test_an_empty_dataset_is_refused(store):
    with pytest.raises(ValueError, match="no samples"):
        mean_closure(network(), store.subset([]))


def test_ranks_that_have_no_group_are_refused(store, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match="init_process_group"):
        mean_closure(network(), store)


@pytest.mark.parametrize("wrap", [lambda closure: closure, lambda closure: lambda: 10 * closure()])
def test_a_closure_inside_another_is_refused(store, wrap):
    model = network()
    inner = mean_closure(model, store)
    with pytest.raises(ValueError, match="inside another's penalty"):
        mean_closure(model, store, penalty=wrap(inner))()
    assert float(inner()) == inner.evaluate()["loss"]
