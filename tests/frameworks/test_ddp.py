"""Plain DistributedDataParallel, Accelerate and torchdata, on two real ranks."""

import copy
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from shardstore import ShardDataset
from tests import launch
from tests.stores import ids_of, numbered
from tests.stream.jobs import flat, ranks, take

OPTIONS = {"batch_size": 8, "shuffle": True}


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 1).double()


def loss_of(model, batch):
    return (model(batch["x"].double() / 100).squeeze(1) - batch["id"].double().sin()).square().mean()


def train(model, batches, weigh=lambda count: 1, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        backward(loss_of(model, batch) * weigh(len(batch["id"])))
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def in_one_process(store, **options):
    """Train for two epochs on what two ranks get together."""
    datasets = ranks(store, 2, **OPTIONS, **options)
    steps = [step for _ in range(2) for step in zip(*datasets)]
    return train(new_model(), ({key: torch.cat([part[key] for part in step]) for key in step[0]} for step in steps))


def share_of_step(count):
    total = torch.tensor(count)
    dist.all_reduce(total)
    return count * dist.get_world_size() / total.item()


def ddp_rank(path):
    early = ShardDataset(path, **OPTIONS)  # before the group exists
    dist.init_process_group("gloo")
    full, results = ShardDataset(path, tail="drop", **OPTIONS), {}
    results["equal"] = train(torch.nn.parallel.DistributedDataParallel(new_model()), [*full, *full])
    results["weighted"] = train(torch.nn.parallel.DistributedDataParallel(new_model()), [*early, *early], share_of_step)
    results["one model"] = ids_of(ShardDataset(path, rank=1, world_size=3, **OPTIONS))
    early.set_epoch(0)
    results["first"], results["state"] = ids_of(islice(early, 3)), early.state_dict()
    with pytest.MonkeyPatch.context() as patch:  # as under torch.multiprocessing, where only the group knows
        patch.delenv("RANK"), patch.delenv("WORLD_SIZE")
        results["spawned"] = ids_of(DataLoader(early, batch_size=None, num_workers=1, multiprocessing_context="spawn"))
    return results


def test_ddp_equals_one_process_and_resumes_on_other_ranks(tmp_path):
    store = numbered(tmp_path / "store", 101)
    results = launch.torchrun(2, ddp_rank, tmp_path / "store", backend=None)
    for result in results:
        torch.testing.assert_close(result["equal"], in_one_process(store, tail="drop"), rtol=1e-12, atol=1e-14)
        torch.testing.assert_close(result["weighted"], in_one_process(store), rtol=1e-12, atol=1e-14)
    assert results[0]["state"] == results[1]["state"]
    assert results[0]["one model"] == results[1]["one model"] == take(ranks(store, 3, **OPTIONS))[1]
    rest = take(ranks(store, 3, results[0]["state"], **OPTIONS))
    assert flat([*(result["first"] for result in results), *rest]) == list(range(101))
    assert [result["spawned"] for result in results] == take(ranks(store, 2, **OPTIONS))


def accelerate_rank(path, checkpoint):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator, results = Accelerator(cpu=True), {}
    model, data = accelerator.prepare(new_model(), ShardDataset(path, tail="drop", **OPTIONS))
    results["parameters"] = train(model, [*data, *data], backward=accelerator.backward)

    data = accelerator.prepare(ShardDataset(path, **OPTIONS))
    accelerator.register_for_checkpointing(data)
    results["ids"] = ids_of(islice(data, 2))
    accelerator.save_state(checkpoint)
    accelerator.wait_for_everyone()
    list(data)
    accelerator.load_state(checkpoint)
    results["ids"] += ids_of(data)

    sharding = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    for workers in (0, 1):
        with pytest.raises(ValueError, match="Do not pass its DataLoader"):
            next(iter(sharding.prepare(DataLoader(ShardDataset(path), batch_size=4, num_workers=workers))))
    whole = ShardDataset(path, rank=0, world_size=1)
    results["dispatched"] = ids_of(accelerator.prepare(DataLoader(whole, batch_size=4)))
    if accelerator.is_main_process:  # it alone reads, and deals out its batches
        with pytest.raises(ValueError, match="Do not pass its DataLoader"):
            next(iter(accelerator.prepare(DataLoader(ShardDataset(path), batch_size=4))))
    return results


def test_accelerate_loses_no_data(tmp_path):
    store = numbered(tmp_path / "store", 101)
    results = launch.torchrun(2, accelerate_rank, tmp_path / "store", tmp_path / "checkpoint", backend=None)
    assert [result["ids"] for result in results] == take(ranks(store, 2, **OPTIONS))
    assert set(flat(result["dispatched"] for result in results)) == set(range(101))
    for result in results:
        torch.testing.assert_close(result["parameters"], in_one_process(store, tail="drop"), rtol=1e-12, atol=1e-14)


def torchdata_rank(path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def run(options, state=None, first=0, batch_size=12):
        data = ShardDataset(path, batch_size=batch_size, shuffle=True)
        loader = StatefulDataLoader(data, batch_size=None, **options)
        if state:
            loader.load_state_dict(state)
        for epoch in range(first, 2):
            data.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch["id"].tolist(), copy.deepcopy(loader.state_dict())

    results = []
    for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
        whole = list(run(options))
        results.append([ids for _, ids, _ in whole])
        for done in (1, 4, 5, 6, 7):
            epoch, _, state = whole[done - 1]
            assert [ids for _, ids, _ in run(options, state, epoch)] == results[-1][done:], (options, done)
    with pytest.raises(ValueError, match="batch_size is 12 in the state and 5 here"):
        list(run(options, state, epoch, batch_size=5))
    return results


def test_stateful_dataloader_iterates_and_resumes(tmp_path):
    datasets = ranks(numbered(tmp_path / "store", 101), 2, batch_size=12, shuffle=True)
    expected = [[[*ids_of(data), *ids_of(data)]] * 3 for data in datasets]
    assert launch.torchrun(2, torchdata_rank, tmp_path / "store") == expected
