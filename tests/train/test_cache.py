"""keep_in_memory changes what is read, and no result."""

import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import shardstore
from shardstore import FullBatch, Pad, ShardDataset
from shardstore.train.cache import _Copy
from tests.stores import assert_same, numbered, write


def run(store, keep, loss=lambda batch: batch["x"], options=lambda outside: {}):
    """Return the results of some steps, and how many batches each evaluation read."""
    torch.manual_seed(0), random.seed(0)
    model, outside = torch.nn.Linear(8, 1), torch.ones(8, requires_grad=True)
    data = ShardDataset(store, **{"batch_size": 1000} | options(outside))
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


@pytest.mark.parametrize("options", [lambda _: {}, lambda _: {"transform": dict}], ids=["finished", "raw"])
@pytest.mark.parametrize(("keep", "left"), [(None, 10), (0, 10), ("1kB", 10), ("220kB", 5), ("1GB", 0)])
def test_what_fits_is_not_read_again(store, keep, left, options):
    results, streamed = run(store, keep, options=options)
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
    return {"transform": lambda batch: {"x": batch["x"] + rng.random()}}


FUNCTIONS = {
    "a scale that changes": lambda w: {"transform": lambda batch: {"x": batch["x"] * w.detach()}},
    "a trained tensor": lambda w: {"transform": lambda batch: {"x": batch["x"] * w}},
    "in place": lambda w: {"transform": lambda batch: {"x": batch["x"].add_(w.sum().item())}},
    "collate": lambda w: {"collate": lambda samples: {"x": torch.stack([s["x"].mul_(w.detach()) for s in samples])}},
    "sample_transform": lambda w: {"sample_transform": lambda sample: {"x": sample["x"] * w.detach() + torch.rand(8)}},
    "single samples": lambda w: {"batch_size": None, "transform": lambda sample: {"x": sample["x"].add_(w.detach())}},
    "random": lambda _: {"transform": lambda batch: {"x": batch["x"] + random.random()}},
    "own generator": own_generator,
    "workers": lambda w: {"num_workers": 1, "transform": lambda b: {"x": b["x"] * w.detach() + random.random()}},
}


@pytest.mark.parametrize("functions", FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_users_functions_run_at_each_evaluation(store, functions):
    part, whole, plain = (
        run(store[:40], keep, options=lambda w: {"batch_size": 4} | functions(w)) for keep in ("6kB", "1GB", None)
    )
    assert_same(part[0], plain[0])
    assert_same(whole[0], plain[0])
    assert 0 == whole[1][-1] < part[1][-1] < plain[1][-1]


def test_graphs_are_kept(tmp_path):
    store = write(tmp_path, [Data(x=torch.randn(n, 8)) for n in range(1, 9)])
    kept, plain = (run(store, keep, lambda batch: batch[2].x + batch.x.add_(1).sum()) for keep in ("1MB", None))
    assert_same(kept[0], plain[0])
    assert kept[1] == [1, 0, 0]


def test_padded_batches_are_kept_with_their_indices(tmp_path):
    store, options = write(tmp_path, [{"x": torch.randn(n, 8)} for n in (1, 5, 2)]), {"with_index": True}
    kept, plain = (
        run(store, keep, lambda pair: pair[1]["x"] * pair[0].add_(1).sum(), lambda _: options | {"collate": Pad()})
        for keep in ("1MB", None)
    )
    assert_same(kept[0], plain[0])
    assert kept[1] == [1, 0, 0]


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, lambda one: torch.tensor(one).to_sparse(), str, list, bytes])
def test_all_that_a_batch_holds_is_counted(wrap):
    assert _Copy({"more": wrap([100] * 100_000)}).nbytes >= 100_000


def test_a_copy_keeps_local_classes_cycles_and_attributes():
    class Local(SimpleNamespace):
        pass

    tagged = torch.ones(2)
    tagged.unit = "m"
    batch = Local(tagged=tagged, counts=defaultdict(lambda: 7), twice=[torch.ones(10_000)] * 2)
    batch.itself = batch
    copy = _Copy(batch)
    copy.new().twice[0].zero_()
    new = copy.new()
    assert (type(new), new.tagged.unit, new.counts[0], new.twice[0].sum()) == (Local, "m", 7, 10_000)
    assert new.itself is new
    assert new.twice[0] is new.twice[1]


@pytest.mark.parametrize("size", [0, 3, 10_000])
def test_a_tensor_that_requires_a_gradient_is_a_leaf_when_kept(size):
    moved = torch.ones(size, requires_grad=True).to(torch.float64)  # no leaf, as after a move to a GPU
    kept = _Copy([moved]).new()[0]
    assert (kept.is_leaf, kept.requires_grad, kept.shape) == (True, True, (size,))


@pytest.mark.parametrize("options", [{}, {"transform": dict}], ids=["finished", "raw"])
@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: shardstore.open([one[:10], one[10:]]).windows(1)])
def test_a_field_in_memory_may_change_between_evaluations(store, wrap, options):
    weights, model = torch.ones(30), torch.nn.Linear(1, 1)
    data = ShardDataset(wrap(store[:30].with_fields({"weight": weights})), batch_size=10, **options)
    closure = FullBatch(model, lambda batch: batch["weight"].sum(), data, reduction="sum", keep_in_memory="1MB")
    for total in (30, 31, 32):
        assert [(closure.evaluate()["loss"], data.stats["batches"]) for _ in range(2)] == [(total, 3), (total, 0)]
        weights[17] += 1
