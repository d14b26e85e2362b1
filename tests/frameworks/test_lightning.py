"""Lightning on real ranks."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from shardstore import ShardDataset, gather
from tests import launch
from tests.stores import ids_of, numbered
from tests.stream.jobs import flat, ranks
from tools.servers import free_port

STEPS_DONE = {"step=2": 2, "step=4": 4, "step=6": 6, "epoch=0": 4, "epoch=1": 8}  # an epoch has 4


def test_fit_validate_and_resume(tmp_path):
    store = numbered(tmp_path / "store", 101)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = Path(__file__).with_name("lightning_job.py")
    launch.python(job, tmp_path, cwd=tmp_path, env=address, timeout=280, warm=launch.FRAMEWORKS)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for result, data in zip(results, ranks(store, 2, batch_size=16, shuffle=True)):
        steps = [[epoch, ids] for epoch in range(3) for ids in ids_of(data)]
        assert result["whole"]["train"] == steps
        assert result["limited"]["train"] == [step for number, step in enumerate(steps) if number % 4 < 2]
        for checkpoint, done in STEPS_DONE.items():
            assert result[checkpoint]["train"] == steps[done:], checkpoint
            assert result[checkpoint]["weights"] == result["whole"]["weights"], checkpoint
    assert [n for result in results for n in result["validate"]["validation"]] == list(range(101))
    assert flat(result["predict"] for result in results) == list(range(101))


def model_parallel(path):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 2)), []

        def configure_model(self):
            halves = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], halves)
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def train_dataloader(self):
            return ShardDataset(path, batch_size=4, shuffle=True)

        def training_step(self, batch):
            self.seen.append(batch["id"].tolist())
            return self.net(batch["x"] / 100).square().mean()

        def validation_step(self, batch):
            self.seen.append(batch["id"].tolist())

        def on_train_end(self):
            ids, owners = gather(lambda batch: (batch["id"], torch.full((4,), self.global_rank)), outside)
            assert ids.tolist() == list(range(32))
            assert set(owners.tolist()) == {self.global_rank % 2, self.global_rank % 2 + 2}

        def predict_step(self, batch):
            raise ZeroDivisionError

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, foreach=False)

    def trainer():
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        return lightning.Trainer(accelerator="cpu", devices=4, strategy=strategy, max_epochs=1, barebones=True)

    model, outside = Model(), ShardDataset(path, batch_size=4)
    trainer().fit(model, val_dataloaders=DataLoader(outside, batch_size=None, num_workers=1))
    after = [len(outside)]
    with pytest.raises(ZeroDivisionError):
        trainer().predict(Model(), outside)
    return model.seen, [*after, len(outside)]


def test_the_ranks_of_one_model_get_the_same_batches_while_lightning_runs(tmp_path):
    store = numbered(tmp_path, 32)
    pairs = zip(ranks(store, 2, batch_size=4, shuffle=True), ranks(store, 2, batch_size=4))
    shares = [ids_of(train) + ids_of(validation) for train, validation in pairs]
    results = launch.torchrun(4, model_parallel, tmp_path, backend=None, warm=launch.FRAMEWORKS)
    assert results == [(shares[rank // 2], [2, 2]) for rank in range(4)]
