"""FullBatch trains what a hand-written closure trains."""

import contextlib
import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from shardstore import FullBatch, ShardDataset

from . import problems
from .problems import flat, mean_closure, mean_error, network


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return problems.write_rows(tmp_path_factory.mktemp("rows") / "store")


def scalar(value=0.5):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


# Each case changes a model, and returns what predicts from x and the leaves that it uses beside the model's.


def tied(model):
    model.insert(1, first := nn.Linear(6, 6).double())
    model.insert(1, second := nn.Linear(6, 6).double())
    second.weight = first.weight
    return model, []


def parametrized(model):
    parametrizations.weight_norm(model[0])
    parametrizations.orthogonal(model[2])
    return model, []


def hooks(model):
    model[0].weight.register_hook(lambda grad: 2 * grad)
    return model, []


def post_accumulate_hooks(model):
    def mask(parameter):
        parameter.grad[0] = 0

    model[0].weight.register_post_accumulate_grad_hook(mask)
    return hooks(model)


def compiled(model):
    return torch.compile(model, backend="aot_eager", dynamic=True), []


def outside(model):
    head, plain = nn.Linear(1, 1).double(), scalar()
    return lambda x: head(model(x)) * plain, [*head.parameters(), plain]


def outside_in_one_batch(model):
    rare = scalar()
    return lambda x: model(x) + rare if len(x) < 40 else model(x), [rare]


def outside_of_a_frozen_model(model):
    shift = scalar()
    model.requires_grad_(False)
    return lambda x: model(x + shift), [shift]


def reentrant_checkpoints(model):
    hidden = scalar()

    def inner(x):
        return checkpoint(lambda x: model[:2](x) * hidden, x * 1, use_reentrant=True)

    return lambda x: model[2](checkpoint(inner, x.requires_grad_(), use_reentrant=True)), [hidden]


def other_checkpoints(model):
    return lambda x: checkpoint(model, x, use_reentrant=False), []


def view_made_earlier(model):
    row = model[0].weight[0]
    return lambda x: model(x * row), []


def kept_leaves_of_its_own(model):
    kept = []

    def predict(x):
        kept.append(x.clone().requires_grad_())
        return torch.autograd.grad(model(kept[-1]).sum(), kept[-1], create_graph=True)[0][:, :1]

    return predict, []


CASES = [
    tied,
    parametrized,
    hooks,
    post_accumulate_hooks,
    compiled,
    outside,
    outside_in_one_batch,
    outside_of_a_frozen_model,
    reentrant_checkpoints,
    other_checkpoints,
    view_made_earlier,
    kept_leaves_of_its_own,
]


def build(case, store):
    predict, others = case(model := network())
    data = ShardDataset(store, batch_size=40)
    return model, others, data, lambda batch: (predict(batch["x"]) - batch["y"]).square().mean()


def plain_closure(parameters, loss_fn, data):
    def closure():
        for parameter in parameters:
            parameter.grad = None
        total = 0.0
        for batch in data:
            loss = loss_fn(batch) * len(batch["x"]) / data.num_samples
            loss.backward()
            total += loss.item()
        return total

    return closure


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("case", CASES)
def test_lbfgs_takes_the_steps_of_a_plain_closure(store, case):
    ends = []
    for ours in (True, False):
        model, others, data, loss_fn = build(case, store)
        parameters = [*model.parameters(), *others]
        full = FullBatch(model, loss_fn, data, reduction="mean")
        closure = full if ours else plain_closure(parameters, loss_fn, data)
        torch.optim.LBFGS(parameters, max_iter=3).step(closure)
        assert full.evaluate()["loss"] == pytest.approx(float(closure()), rel=1e-12)
        ends.append(flat(parameters))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("case", CASES)
def test_minimize_lowers_the_loss_or_asks_about_leaves_outside_the_model(store, case):
    model, others, data, loss_fn = build(case, store)
    closure, start = FullBatch(model, loss_fn, data, reduction="mean"), flat([*model.parameters(), *others])
    if others:
        with pytest.raises(ValueError, match="make it a Parameter of the model"):
            closure.minimize()
        assert torch.equal(flat([*model.parameters(), *others]), start)
    else:
        assert closure.evaluate()["loss"] > closure.minimize(3).fun == closure.evaluate()["loss"]
        assert all(parameter.grad is None for parameter in model.parameters())


def test_a_batchs_own_leaves_stay_out_even_if_the_batch_comes_again(store):
    model, cache, calls = network(), {}, []

    def cached(batch):
        return cache.setdefault(int(batch["id"][0]), batch | {"x": batch["x"].requires_grad_()})

    data = ShardDataset(store, batch_size=40, transform=cached)
    closure = FullBatch(model, lambda batch: calls.append(1) or mean_error(model, batch), data, reduction="mean")
    closure()
    calls.clear()
    closure()
    assert len(calls) == 3
    assert closure.minimize(2).nit == 2
    assert all(batch["x"].grad is None for batch in cache.values())


def test_a_leaf_that_only_the_penalty_uses_is_trained(store):
    model, unknown = network(), scalar()
    model.extra = nn.Parameter(scalar())
    mean_closure(model, store, penalty=lambda: unknown**2 + 3 * model.extra)()
    assert (unknown.grad, model.extra.grad) == (1, 3)


def test_what_is_frozen_or_unused_does_not_follow_an_old_gradient(store):
    model, frozen, unused = network(), scalar(), scalar()
    (mean_error(model, problems.rows())["loss"] * frozen * unused).backward()
    still = [*model[0].requires_grad_(False).parameters(), frozen.requires_grad_(False), unused]
    before, closure = flat(still), mean_closure(model, store, 64)
    torch.optim.LBFGS([*model.parameters(), frozen, unused], max_iter=2).step(closure)
    assert torch.equal(flat(still), before)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    closure()
    assert model[0].weight.grad is None


def test_a_tensor_computed_before_the_call_is_used_while_it_is_fresh(store):
    model, rows = network(), problems.rows()
    scale = model[0].weight.sum().exp()
    data = ShardDataset(store, batch_size=40)
    closure = FullBatch(model, lambda batch: scale * mean_error(model, batch)["loss"], data, reduction="mean")
    closure()
    fresh = model[0].weight.sum().exp() * mean_error(model, rows)["loss"]
    problems.assert_close(problems.outcome(closure, model), problems.in_memory(fresh, model))
    with pytest.raises(ValueError, match="Compute it inside loss_fn"):
        torch.optim.LBFGS(model.parameters()).step(closure)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_makes_no_difference(store, mode):
    ends = []
    for around in (mode, contextlib.nullcontext):
        model = network()
        with around():
            closure = mean_closure(model, store, 64)
            closure.minimize(2)
            ends.append((closure.evaluate(), float(closure()), flat(p.grad for p in model.parameters()).tolist()))
        assert not model[0].weight.grad.is_inference()
    assert ends[0] == ends[1]


@pytest.mark.parametrize("method", ["step", "minimize"])
def test_autocast_around_an_optimizer_equals_autocast_inside_the_loss(store, method):
    data, ends = ShardDataset(store, batch_size=40, transform=lambda b: {k: v.float() for k, v in b.items()}), []
    for around in (True, False):
        model = network().float()

        def loss_fn(batch, model=model):
            with torch.autocast("cpu"):
                return mean_error(model, batch)

        closure = FullBatch(model, loss_fn, data, reduction="mean")
        start = closure.evaluate()["loss"]
        with torch.autocast("cpu") if around else contextlib.nullcontext():
            with torch.no_grad():
                model(torch.ones(3))  # leaves casts without a graph in autocast's cache
            closure.minimize(4) if method == "minimize" else torch.optim.LBFGS(model.parameters(), max_iter=4).step(
                closure
            )
            ends.append(closure.evaluate()["loss"])
    assert ends[0] == ends[1] < 0.8 * start


def test_lbfgs_steps_on_a_channels_last_model(store):
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 2, 2).double()
    models = [plain, copy.deepcopy(plain).to(memory_format=torch.channels_last)]
    data = ShardDataset(store, batch_size=64, transform=lambda b: b["x"][:, :, None, None] * torch.arange(4).view(2, 2))
    for model in models:
        closure = FullBatch(model, lambda x, model=model: (model(x) - 1).square().mean(), data, reduction="mean")
        torch.optim.LBFGS(model.parameters(), max_iter=2).step(closure)
        torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step(closure)
        closure()
        assert model.weight.grad.stride() == model.weight.stride()
    torch.testing.assert_close(*(flat(model.parameters()) for model in models))


def test_one_search_sees_one_dropout_mask_and_each_step_another(store):
    model, draws = network().insert(2, nn.Dropout(0.3)), []

    def noisy(batch):
        draws.append(torch.rand(()).item())
        return batch

    data = ShardDataset(store, batch_size=200, transform=noisy)
    closure = FullBatch(model, lambda batch: mean_error(model, batch), data, reduction="mean")
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    for number, run in enumerate([optimizer.step, optimizer.step, lambda _: closure.minimize(4), lambda _: closure()]):
        run(closure)
        assert len(set(draws)) == number + 1
    assert len(draws) > 12


def test_a_leaf_that_a_transform_puts_into_every_batch_is_trained(store):
    model, unknown = network(), scalar()
    data = ShardDataset(store, batch_size=40, transform=lambda batch: batch | {"k": unknown})
    FullBatch(model, lambda batch: mean_error(model, batch)["loss"] + 3 * batch["k"], data, reduction="mean")()
    assert float(unknown.grad) == pytest.approx(3)


def test_leaves_that_are_replaced_are_let_go(store):
    model, points = network(), []
    closure = mean_closure(model, store, penalty=lambda: points[0].square())
    for _ in range(3):
        points[:] = [scalar()]
        closure()
        first = weakref.ref(points[0])
    points[:] = [scalar()]
    closure()
    assert points[0].grad == 1
    closure()
    assert first() is None


def test_an_optimizer_does_not_decay_a_parameter_that_nothing_uses(store):
    model = network()
    model.spare = nn.Parameter(scalar())
    torch.optim.AdamW(model.parameters(), weight_decay=9).step(closure := mean_closure(model, store))
    assert model.spare == 0.5
    closure()
    assert model.spare.grad == 0


def test_samples_on_any_later_axis_are_not_counted_as_rows(store):
    model = network()
    data = ShardDataset(store, batch_size=40, transform=lambda batch: batch["x"].T.expand(2, 3, -1))
    with pytest.raises(ValueError, match=r"count=.*x\.shape\[2\]"):
        FullBatch(model, lambda x: model(x.mT).mean(), data, reduction="mean")()


def test_a_best_point_of_an_earlier_loss_does_not_undo_later_progress(store):
    goal = [0.5, 0]
    model, closure = problems.logarithm(store, lambda weight: (weight - goal[0]).square() + goal[1])
    closure()
    goal[:] = 9, 1
    for value in (8, math.nan):
        model[0].data.fill_(value)
        with pytest.raises(FloatingPointError, match="was 2") if value != 8 else contextlib.nullcontext():
            closure()
    assert model[0] == 8


def test_another_optimizer_does_not_step_on_a_plain_tensor_that_was_left_out(store):
    model, others, data, loss_fn = build(outside, store)
    closure, theirs = FullBatch(model, loss_fn, data, reduction="mean"), torch.optim.SGD(others[-1:], 0.1)
    torch.optim.SGD(model.parameters(), 0.0).step(closure)
    assert others[0].grad is not None  # a Parameter
    with pytest.raises(ValueError, match="Make it a Parameter of the model"):
        theirs.step()
    plain_closure(others, loss_fn, data)()
    expected = others[-1].item() - 0.1 * others[-1].grad.item()
    theirs.step(closure)
    assert others[-1].item() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_penalty_may_use_a_pruned_weight(store, compiled):
    model = network().insert(1, nn.LayerNorm(6).double())
    prune.l1_unstructured(model[0], "weight", 0.5)
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    data = ShardDataset(store[:80], batch_size=40)
    closure = FullBatch(
        model, lambda b: mean_error(forward, b), data, reduction="mean", penalty=lambda: model[0].weight.square().sum()
    )
    for _ in range(2):
        model[0].weight_orig.data += 0.1
        got = problems.outcome(closure, model)
        rows = {name: values[:80] for name, values in problems.rows().items()}
        loss = mean_error(model, rows)["loss"] + model[0].weight.square().sum()
        problems.assert_close(got, problems.in_memory(loss, model))


def test_leaves_that_the_caller_merely_keeps_cost_one_more_pass_once(store):
    model, _, data, loss_fn = build(kept_leaves_of_its_own, store)
    calls = []
    closure = FullBatch(model, lambda batch: calls.append(1) or loss_fn(batch), data, reduction="mean")
    assert [(closure(), len(calls))[1] for _ in range(3)] == [6, 9, 12]
