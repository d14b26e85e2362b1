"""keep_in_memory changes what is read, and no result."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from shardstore import FullBatch, ShardDataset
from tests.stores import assert_same, numbered, write


def run(store, keep, loss=lambda batch: batch["x"], transform=lambda outside: None, **options):
    """Return the results of some steps, and how many batches each evaluation streamed."""
    torch.manual_seed(0), random.seed(0)
    model, outside = torch.nn.Linear(8, 1), torch.ones(8, requires_grad=True)
    data = ShardDataset(store, batch_size=1000, transform=transform(outside), **options)
    closure = FullBatch(model, lambda batch: model(loss(batch)).sin().sum(), data, reduction="sum", keep_in_memory=keep)
    results, streamed = [], []
    for _ in range(3):
        results.append((closure(), model.weight.grad, outside.grad, torch.rand(1)))
        streamed.append(data.stats["batches"])
        with torch.no_grad():
            model.weight += 0.1
            outside += 0.1
    return results, streamed


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("kept"), 10_000)


@pytest.mark.parametrize(("keep", "left"), [(None, 10), (0, 10), ("1kB", 10), ("220kB", 5), ("1GB", 0)])
def test_what_fits_is_not_read_again(store, keep, left):
    results, streamed = run(store, keep)
    assert streamed == [10, left, left]
    assert_same(results, run(store, None)[0])


def through_numpy(batch):
    batch["x"].numpy()[:] += 1
    return batch["x"]


@pytest.mark.parametrize("loss", [lambda batch: batch["x"].mul_(2), lambda batch: batch.pop("x"), through_numpy])
def test_the_loss_may_change_its_batch(store, loss):
    assert_same(run(store, "1GB", loss)[0], run(store, None, loss)[0])


def own_generator(_):
    rng = np.random.default_rng(0)
    return lambda batch: {"x": batch["x"] + rng.random()}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "transform",
    [own_generator, lambda _: lambda batch: {"x": batch["x"] + (batch["id"][0] > 8000 and random.random())}],
)
def test_random_batches_are_not_kept(store, transform, workers):
    with pytest.warns(UserWarning, match="keeps 0 batches.*random"):
        results, _ = run(store, "220kB", transform=transform, num_workers=workers)
    assert_same(results, run(store, None, transform=transform, num_workers=workers)[0])


@pytest.mark.parametrize(
    ("transform", "left"),
    [
        (lambda outside: lambda batch: {"x": batch["x"] * outside, "w": 1}, 10),
        (lambda outside: lambda batch: {"x": batch["x"], "w": outside}, 0),
        (lambda outside: lambda batch: {"x": batch["x"], "w": outside if batch["id"][0] == 7000 else 1}, 3),
        (lambda outside: lambda batch: {"x": batch["x"].requires_grad_(), "w": 1}, 0),
    ],
)
def test_tensors_from_outside_the_batch_stay_live(store, transform, left):
    with warnings.catch_warnings(action="ignore"):
        kept, plain = (run(store, keep, lambda batch: batch["x"] * batch["w"], transform) for keep in ("1GB", None))
    assert_same(kept[0], plain[0])
    assert kept[1][-1] == left


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, lambda one: torch.tensor(one).to_sparse(), str, list, bytes])
def test_all_that_a_batch_holds_is_counted(store, wrap):
    def transform(_):
        return lambda batch: {"x": batch["x"][:1].clone(), "more": wrap([100] * 100_000)}

    assert run(store, "550kB", transform=transform)[1][-1] >= 5


def test_graphs_are_kept(tmp_path):
    store = write(tmp_path, [Data(x=torch.randn(n, 8)) for n in range(1, 9)])
    kept, plain = (run(store, keep, lambda batch: batch[2].x + batch.x.add_(1).sum()) for keep in ("1MB", None))
    assert_same(kept[0], plain[0])
    assert kept[1] == [1, 0, 0]


def changed_through_an_alias(batch):
    batch["alias"] += 1
    return batch["x"]


@pytest.mark.parametrize(
    ("rows", "loss", "transform"),
    [
        (1000, lambda batch: batch["x"] * batch["w"], lambda w: lambda batch: batch | {"w": w.detach()}),
        (3000, lambda batch: batch["x"] * batch["w"], lambda w: lambda batch: batch | {"w": w.detach()[None]}),
        (3000, changed_through_an_alias, lambda _: lambda batch: batch | {"alias": batch["x"].numpy()}),
    ],
)
def test_batches_whose_memory_is_shared_are_not_kept(store, rows, loss, transform):
    with pytest.warns(UserWarning, match="keeps 0 batches"):
        results, _ = run(store[:rows], "1GB", loss, transform)
    assert_same(results, run(store[:rows], None, loss, transform)[0])
