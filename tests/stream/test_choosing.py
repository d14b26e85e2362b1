"""Weights, mixes, global batches, indices and per-sample transforms, through real stores."""

import json
import pickle
import random
import re
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardstore
from shardstore import ShardDataset
from tests import launch
from tests.plan.synthetic import calls_of, peak_of
from tests.stores import assert_same, numbered, write
from tests.stream.jobs import ranks
from tools.bench.plan import counting_reads, index_only

WEIGHTS = np.arange(3000) % 3
ORDERS = [{}, {"weights": WEIGHTS}, {"epoch_size": 4000}]


@pytest.fixture(scope="module", params=[2, 1000])
def store(request, tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("choosing"), 3000, request.param)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("cut", [{"batch_size": 7}, {"global_batch_size": 500}, {"batch_limit": {"bytes": "1MB"}}, {}])
def test_indices_and_weights_follow_the_store_as_given(store, order, cut):
    given = store.subset(np.random.default_rng(0).permutation(3000))
    shares = ranks(given, 2, shuffle=True, with_index=True, shuffle_window="3MB", **order, **cut)
    counts, ids = np.zeros(3000, int), given.indices
    for data in shares:
        steps, batches = len(data), list(data)
        assert len(batches) == steps
        for indices, batch in batches:
            assert ids[np.asarray(indices)].tolist() == batch["id"].tolist() == batch["x"][..., -1].tolist()
            np.add.at(counts, np.asarray(indices), 1)
    assert counts.sum() == shares[0].num_samples
    assert np.array_equal(counts, WEIGHTS) if "weights" in order else np.ptp(counts) == bool(order)


def noisy(sample):
    return {"id": sample["id"], "noise": (torch.rand(()), np.random.rand(), random.random())}


def noise_of(shares):
    return sorted(
        tuple(map(float, row)) for data in shares for batch in data for row in zip(batch["id"], *batch["noise"])
    )


@pytest.mark.parametrize("order", ORDERS)
def test_augmentation_is_the_same_on_any_ranks_and_workers(tmp_path, order):
    order = {"weights": WEIGHTS[:90]} if "weights" in order else {"epoch_size": 200} if order else {}
    store, options = numbered(tmp_path, 90), {"shuffle": True, "sample_transform": noisy, "tail": "exact", **order}
    alone = ShardDataset(store, batch_size=8, **options)
    before = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    first, second = noise_of([alone]), noise_of([alone])
    assert_same((torch.get_rng_state(), np.random.get_state()[1], random.getstate()), before)
    assert all(len({row[n] for row in first + second}) == 2 * len(first) for n in (1, 2, 3))
    assert noise_of(ranks(store, 3, batch_size=5, num_workers=1, **options)) == first
    alone.set_epoch(0)
    head, resumed = next(iter(alone)), ranks(store, 2, batch_size=3, **options)
    for data in resumed:
        data.load_state_dict(json.loads(json.dumps(alone.state_dict())))
    assert noise_of([[head], *resumed]) == first


def test_transformed_samples_batch_by_the_usual_rules(tmp_path):
    @dataclass
    class Item:
        x: torch.Tensor
        name: str | None

    data = ShardDataset(
        numbered(tmp_path, 2, 1), batch_size=2, sample_transform=lambda s: Item(s["x"] + 1, "a" if s["id"] else None)
    )
    assert_same(list(data), [Item(torch.tensor([[1.0], [2.0]]), [None, "a"])])
    scale = torch.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="gradient"):
        list(ShardDataset(tmp_path, batch_size=2, sample_transform=lambda sample: sample["x"] * scale))


def test_samples_that_fill_a_block_are_mixed_and_weighted(tmp_path):
    large = write(tmp_path / "a", [{"id": n, "x": np.full(300_000, n, np.uint8)} for n in range(6)])
    small = write(tmp_path / "b", [{"id": 9, "x": np.full(300_000, 9, np.uint8)}])
    for stores, weights, expected in (
        (large, [0, 1, 0, 3, 0, 0], [1, 1, *[3] * 6]),
        ([large, small], [3, 1], [*range(6), 9, 9]),
    ):
        for cut in ({"batch_size": 2}, {"global_batch_size": 4}):
            batches = [b for data in ranks(stores, 2, shuffle=True, weights=weights, epoch_size=8, **cut) for b in data]
            assert sorted(int(x[-1]) for batch in batches for x in batch["x"]) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": [1, -1, 1]}, r"weights\[1\] is -1"),
        ({"weights": [1, np.nan, 1]}, "finite"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 2]}, "each of the 3 samples"),
        ({"weights": [1, 1, 1], "shuffle": False}, "weights needs shuffle"),
        ({"epoch_size": 9, "shuffle": False}, "epoch_size needs shuffle"),
        ({"global_batch_size": 2, "batch_size": 2}, "global_batch_size.*batch_size"),
        ({"global_batch_size": 2, "batch_limit": {"x": 9}}, "global_batch_size.*batch_limit"),
        ({"global_batch_size": 2, "collate": shardstore.Pad(bucket="x")}, "global_batch_size.*bucket"),
        ({"global_batch_size": 4, "tail": "drop"}, "Lower global_batch_size"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        ShardDataset(numbered(tmp_path, 3), **{"shuffle": True} | options)


def test_stores_that_cannot_batch_together_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="x cannot be stacked"):
        ShardDataset(
            [numbered(tmp_path / "a", 9, 2), numbered(tmp_path / "b", 9, 3)], batch_size=2, shuffle=True, weights=[1, 1]
        )


def test_a_state_knows_its_weights_and_a_closure_refuses_them(tmp_path):
    store = numbered(tmp_path, 3)
    data = ShardDataset(store, shuffle=True, weights=[1, 2, 3])
    ShardDataset(store, shuffle=True, weights=torch.tensor([2, 4, 6])).load_state_dict(data.state_dict())
    for other in ([3, 2, 1], None):
        with pytest.raises(ValueError, match="weights is"):
            ShardDataset(store, shuffle=True, weights=other).load_state_dict(data.state_dict())
    with pytest.raises(ValueError, match="neither weights"):
        shardstore.gather(len, data)


def trained(path):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = ShardDataset(
        path, global_batch_size=16, shuffle=True, sample_transform=lambda s: s["x"].sin() + torch.rand(8)
    )
    for batch in [*data, *data]:
        dist.all_reduce(total := torch.tensor(len(batch)))
        optimizer.zero_grad()
        ((model(batch.double()) - 1).square().sum() * dist.get_world_size() / total).backward()
        optimizer.step()
    found = shardstore.moments(lambda batch: batch, data)
    return model.module.weight.detach(), found.mean, found.std


def test_ddp_ends_at_the_same_weights_on_any_ranks(tmp_path):
    numbered(tmp_path, 101)
    alone, *others = (launch.torchrun(world, trained, tmp_path) for world in (1, 2, 3))
    for results in others:
        torch.testing.assert_close(results[0], alone[0], rtol=1e-12, atol=0)
        assert_same(results[-1], results[0])


def test_a_generator_that_is_made_on_first_use_is_seeded_too(tmp_path):
    class Lazy:
        def __call__(self, sample):
            self.rng = vars(self).get("rng") or np.random.default_rng(0)
            return sample["x"].add_(self.rng.random())

    store = numbered(tmp_path, 8, 1)
    alone = torch.cat(list(ShardDataset(store, batch_size=4, sample_transform=Lazy())))
    shares = [
        ShardDataset(store, batch_size=2, sample_transform=Lazy(), rank=n, world_size=2, num_workers=n) for n in (0, 1)
    ]
    assert torch.cat([batch for data in shares for batch in data]).equal(alone)
    assert alone.floor().flatten().tolist() == list(range(8))


def test_an_epoch_far_larger_than_its_store_fits_the_default_memory(tmp_path):
    data = ShardDataset(
        numbered(tmp_path, 200), batch_size=900, shuffle=True, weights=range(200), epoch_size=10**9, memory="256MiB"
    )
    assert 120 < next(iter(data))["id"].double().mean() < 146


def test_store_weights_are_ratios(tmp_path):
    store = numbered(tmp_path, 9)
    first, second = (ShardDataset([store, store], shuffle=True, weights=one) for one in ([7, 3], [0.7, 0.3]))
    assert first.state_dict() == second.state_dict()
    assert len(list(ShardDataset([store], shuffle=True, weights=[1.0]))) == 9


def test_a_mix_of_many_stores_needs_the_memory_of_one_window_and_a_refusal_names_few(tmp_path):
    with shardstore.Writer(tmp_path / "store") as writer:
        writer.add_rows({"x": np.zeros((2000, 32), np.int32)})
    stores, least = [shardstore.open(tmp_path / "store")] * 1000, []
    for weights in (None, [1] * 1000):
        with pytest.raises(ValueError, match=r"store \+ 997 more stores: the least that works is (\d+)MiB") as caught:
            ShardDataset(stores, batch_size=256, shuffle=True, weights=weights, memory=1)
        least.append(int(re.findall(r"is (\d+)MiB", str(caught.value))[0]))
    assert least[1] < 1.3 * least[0]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 100},
        {"shuffle": True, "epoch_size": 9},
        {"batch_size": 100, "shuffle": True, "rank": 1, "world_size": 3},
        {"batch_size": 100, "shuffle": True, "weights": WEIGHTS[::2]},
        {"global_batch_size": 333, "shuffle": True, "rank": 0, "world_size": 2},
        {"batch_limit": {"bytes": 40_000}, "shuffle": True, "rank": 1, "world_size": 2},
    ],
)
def test_the_indices_of_a_step_are_those_that_it_yields(tmp_path, options):
    data = ShardDataset(numbered(tmp_path, 3000, 100)[::-2], with_index=True, shuffle_window="300kB", **options)
    data.set_epoch(2)
    given = [indices for indices, _ in data]
    with counting_reads() as reads:
        asked = [data.indices(step, epoch=2) for step in range(len(given))]
    assert_same(asked, given)
    assert not reads
    with pytest.raises(IndexError, match=f"no step {len(given)}: this rank has {len(given)} in epoch 2"):
        data.indices(len(given), epoch=2)
    with pytest.raises(ValueError, match="step"):
        data.indices(-1)
    assert_same(pickle.loads(pickle.dumps(data)).indices(0, epoch=2), given[0])


def test_indices_are_of_the_current_or_coming_epoch_and_change_nothing(store):
    data, untouched = (ShardDataset(store, batch_size=700, shuffle=True, with_index=True) for _ in range(2))
    for _ in range(2):
        coming = [data.indices(step) for step in range(len(data))]
        for step, ((indices, _), (same, _)) in enumerate(zip(data, untouched, strict=True)):
            assert all(map(indices.equal, [coming[step], data.indices(step), same]))
            assert not indices.equal(data.indices(step, epoch=9))
            assert data.state_dict() == untouched.state_dict()
    *_, (left_at, _) = islice(data, 3)
    assert data.indices(2).equal(left_at)
    untouched.load_state_dict(data.state_dict())
    assert untouched.indices(2).equal(left_at)
    assert untouched.indices(3).equal(next(iter(untouched))[0])


@pytest.mark.parametrize("cut", ["batch_size", "global_batch_size"])
def test_the_indices_late_in_200_million_rows_cost_about_one_window(tmp_path, cut):
    numbered(tmp_path / "model", 200_000)
    huge = index_only(tmp_path / "huge", tmp_path / "model", 1000)
    data = ShardDataset(huge, shuffle=True, **{cut: 4096})
    assert data.num_samples == 200_000_000
    indices, nbytes = peak_of(data.indices, len(data) - 3)
    assert len(indices.unique()) == 4096
    assert nbytes < 20e6  # a window has over a million rows
    assert calls_of(partial(data.indices, epoch=1), len(data) - 3) < 2000
