"""Accelerate, Fabric, torch's checkpoints, and code that expects a DataLoader."""

import json

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardstore
from shardstore import ShardDataset
from tests import launch
from tests.stores import ids_of, numbered

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def accelerated(path):
    import accelerate

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=3, cpu=True)
    data, stepped = accelerator.prepare(ShardDataset(path, batch_size=16, shuffle=True)), []
    for _ in range(2):
        for _ in data:
            for _ in ShardDataset(path, batch_size=64):  # a validation inside the loop
                pass
            with accelerator.accumulate():
                stepped.append(accelerator.sync_gradients)
    ids = [n for batch in data for n in accelerator.gather_for_metrics(batch["id"].tolist(), use_gather_object=True)]
    with pytest.raises(ValueError, match="load_state_dict"):
        accelerator.skip_first_batches(data, 2)
    optimizer = accelerator.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(()))]))
    with pytest.warns(UserWarning, match="steps a prepared scheduler 2 times"):
        accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=len(data)))
    return stepped, sorted(ids), accelerator.gradient_state.in_dataloader


def test_accelerate_steps_at_the_last_batch_and_gathers_each_sample_once(tmp_path):
    numbered(tmp_path, 101)
    expected = [False, False, True, True] * 2, list(range(101)), False
    assert launch.torchrun(2, accelerated, tmp_path, backend=None) == [expected] * 2


def beside_other_loaders(path):
    import accelerate

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=4, cpu=True)

    def steps_of(batches):
        stepped = []
        for number, _ in enumerate(batches):
            with accelerator.accumulate():
                stepped += [number] * accelerator.sync_gradients
        return stepped

    def data(size):
        return ShardDataset(path, batch_size=size)

    zipped, side = steps_of(zip(data(5), data(1))), iter(data(1))
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(21), batch_size=4))
    gathered = sum(len(accelerator.gather_for_metrics(batch)) for batch in loader if next(side))
    nested = []
    for _ in loader:  # also at its last batch, which is padded
        nested.append(sum(len(accelerator.gather_for_metrics(one["id"].tolist(), True)) for one in data(64)))
    next(kept := iter(data(64)))
    later = steps_of(range(9))
    kept.close()
    return zipped, gathered, nested, later


def test_a_second_stream_or_a_kept_iterator_does_not_steer_accelerate(tmp_path):
    numbered(tmp_path, 101)
    expected = [3, 7, 10], 21, [101] * 3, [0, 4, 8]  # the kept pass has ended, which is told once
    assert launch.torchrun(2, beside_other_loaders, tmp_path, backend=None) == [expected] * 2


def on_fabric(path):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model = fabric.setup_module(torch.nn.Linear(8, 1))
    data, resumed = (ShardDataset(path / "store", batch_size=16, shuffle=True, device=fabric.device) for _ in range(2))
    seen = []
    for step, batch in enumerate(data):
        fabric.backward(model(batch["x"]).sum())
        seen += ids_of([batch])
        if step == 1:
            fabric.save(path / "checkpoint", {"model": model, "data": data})
    fabric.load(path / "checkpoint", {"model": model, "data": resumed})
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(data, batch_size=None))
    return seen, ids_of(resumed), ids_of(loader)


def test_fabric_trains_and_resumes(tmp_path):
    numbered(tmp_path / "store", 101)
    results = launch.torchrun(2, on_fabric, tmp_path, backend=None, warm=launch.FRAMEWORKS)
    assert all(resumed == seen[2:] and wrapped != seen for seen, resumed, wrapped in results)
    for epoch in (0, 2):
        assert sorted(n for result in results for batch in result[epoch] for n in batch) == list(range(101))


@pytest.mark.parametrize("options", [{"batch_size": 10}, {"batch_limit": {"bytes": 400}}, {"global_batch_size": 10}])
@pytest.mark.parametrize("steps", [0, 4])
def test_torchs_checkpoints_resume(tmp_path, options, steps):
    first, second = (ShardDataset(numbered(tmp_path / name, 100), shuffle=True, **options) for name in "ab")
    batches = iter(first)
    for _ in range(steps):
        next(batches)
    dcp.save({"data": first}, checkpoint_id=tmp_path / "checkpoint")
    dcp.load({"data": second}, checkpoint_id=tmp_path / "checkpoint")
    assert second.state_dict() == json.loads(json.dumps(first.state_dict()))
    assert ids_of(second) == ids_of(batches)


def test_torchs_checkpoints_do_not_hide_other_options(tmp_path):
    store = numbered(tmp_path / "store", 100)
    dcp.save({"data": ShardDataset(store, shuffle=True, epoch_size=9)}, checkpoint_id=tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="another order"):
        dcp.load({"data": ShardDataset(store, shuffle=True)}, checkpoint_id=tmp_path / "checkpoint")


@pytest.mark.parametrize("weighted", [False, True])
def test_only_a_state_from_between_epochs_loads_after_an_append(tmp_path, weighted):
    def data_of(store):
        return ShardDataset(store, batch_size=10, shuffle=True, weights=np.ones(len(store)) if weighted else None)

    before = data_of(numbered(tmp_path, 100))
    within, *_, ended = (before.state_dict() for _ in before)
    after, fresh = data_of(numbered(tmp_path, 50, append=True)), data_of(shardstore.open(tmp_path))
    with pytest.raises(ValueError, match="samples is 100"):
        after.load_state_dict(within)
    after.load_state_dict(ended)
    fresh.set_epoch(1)
    assert ids_of(after) == (expected := ids_of(fresh))
    before.set_epoch(1)
    after.load_state_dict(before.state_dict())
    assert ids_of(after) == expected
    with pytest.raises(ValueError, match="samples is 100"):
        data_of(shardstore.open(tmp_path)[:20]).load_state_dict(ended)


def test_a_dataloaders_habits(tmp_path):
    data = ShardDataset(numbered(tmp_path, 10), batch_size=4, shuffle=True)
    assert (len(data.dataset), data.dataset[3]["id"], data.batch_size) == (10, 3, 4)
    assert repr(data) == f"ShardDataset(<Store {tmp_path}: 10 samples>, batch_size=4, shuffle=True)"
    for name, ours in {
        "collate_fn": "collate=",
        "drop_last": "tail=",
        "pin_memory": "device=",
        "sampler": "weights=",
    }.items():
        with pytest.raises(TypeError, match=f"{name}=.*{ours}"):
            ShardDataset(tmp_path, **{name: None})
    with pytest.raises(TypeError, match="batch_size=32"):
        ShardDataset(tmp_path, 4)
