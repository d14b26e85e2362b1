"""Ranks that share a model get the same batches."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader

import shardstore
from shardstore import ShardDataset
from shardstore.distributed.rank import Rank, Share, Sharing
from shardstore.stream.dataset import offer_seed
from shardstore.stream.full_pass import FullPass
from tests.launch import torchrun

OPTIONS = {"batch_size": 4, "shuffle": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("groups") / "store"
    x = np.random.default_rng(0).standard_normal((24, 4), dtype=np.float32)
    with shardstore.Writer(path) as writer:
        writer.add_rows({"id": np.arange(24), "x": x})
    return path


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for x in batches:
        optimizer.zero_grad()
        (model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def refusal(path, **options):
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        ShardDataset(path, **options)
    return str(caught.value)


def on_a_mesh(path):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group = mesh["dp"].get_group()

    def new(group=mesh["dp"]):
        return ShardDataset(path, group=group, **OPTIONS)

    assert FullPass(new()).options.group is group
    assert FullPass(copy.deepcopy(new())).options.group is None
    loaders = [new(), new(group), copy.deepcopy(new()), pickle.loads(pickle.dumps(new()))]
    for method in ["fork", "spawn"][: 1 + (dist.get_rank() == 2)]:
        loaders.append(DataLoader(new(), batch_size=None, num_workers=1, multiprocessing_context=method))

    model = parallelize_module(new_model(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    weights = trained(fully_shard(model, mesh=mesh["dp"]), (batch["x"] for batch in new()))

    assert "2 dimensions" in refusal(path, group=mesh)
    assert "group does not go with rank" in refusal(path, group=group, rank=0, world_size=2)
    for pair in dist.new_group([0, 1]), DeviceMesh("cpu", [0, 1]):
        assert dist.get_rank() < 2 or "not a member" in refusal(path, group=pair)

    extra = dist.new_group()
    data, alive = new(extra), weakref.ref(extra)
    dist.destroy_process_group(extra)
    del extra
    gc.collect()
    assert alive() is None
    assert len(data) == 2
    return list(map(ids, loaders)), [each.full_tensor().detach() for each in weights]


def test_a_model_on_a_mesh_trains_as_in_one_process(path):
    shares = [list(ShardDataset(path, rank=rank, world_size=2, **OPTIONS)) for rank in range(2)]
    wanted = trained(new_model(), (torch.cat([one["x"], other["x"]]) for one, other in zip(*shares)))
    for rank, (orders, weights) in enumerate(torchrun(4, on_a_mesh, path)):
        assert orders == [ids(shares[rank // 2])] * (5 + (rank == 2))
        torch.testing.assert_close(weights, wanted)


def test_a_group_must_be_one(path):
    with pytest.raises(TypeError, match="process group or a one-dimensional DeviceMesh, not 'dp'"):
        ShardDataset(path, group="dp")


def test_arguments_come_before_a_framework_and_that_before_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    given, plain = Sharing(0, 3), Sharing()
    assert plain.rank() == (3, 4)
    with monkeypatch.context() as running:
        running.setattr(Sharing, "by_running_framework", Share(Rank(1, 2)))
        assert (given.rank(), plain.rank()) == ((0, 3), (1, 2))
        copied = copy.deepcopy(plain)
    assert plain.rank() == copied.rank() == (3, 4)


def test_only_a_dataset_without_a_seed_takes_one(path):
    plain, given = ShardDataset(path, **OPTIONS), ShardDataset(path, seed=0, **OPTIONS)
    assert plain.state_dict() == given.state_dict()
    for data in plain, given:
        offer_seed(data, 1)
        offer_seed(data, 2)
    assert ids(plain) == ids(ShardDataset(path, seed=2, **OPTIONS))
    assert ids(given) == ids(ShardDataset(path, **OPTIONS)) != ids(ShardDataset(path, seed=2, **OPTIONS))
