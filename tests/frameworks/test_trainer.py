"""transformers' Trainer, on real ranks."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import shardstore
from shardstore import ShardDataset
from tests import launch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, ids, labels):
        self.seen += [ids.tolist()] * self.training
        return {"loss": (self.weight * ids - labels).square().mean() / 1e4, "logits": ids[:, None] * 1.0}


def fill(path):
    with shardstore.Writer(path / "store") as writer:
        writer.add_rows({"ids": np.arange(101), "label": np.arange(101, dtype="f4") / 2, "unused": ["a"] * 101})


def trainer_for(path, output="out", metrics=None, data=None, **arguments):
    import transformers

    class Trainer(shardstore.TrainerMixin, transformers.Trainer):
        pass

    settings = {"use_cpu": True, "num_train_epochs": 2, "save_steps": 2, "disable_tqdm": True, "learning_rate": 0.01}
    given = transformers.TrainingArguments(str(path / output), report_to=[], **settings | arguments)
    data = ShardDataset(path / "store", **{"shuffle": True} | (data or {"batch_size": 8}))
    return Trainer(Model(), given, train_dataset=data, compute_metrics=metrics)


def job(path, accumulation):
    whole = trainer_for(path, gradient_accumulation_steps=accumulation)
    whole.train()
    resumed = []
    for step in (2, 4):
        trainer = trainer_for(path, "again", gradient_accumulation_steps=accumulation)
        trainer.train(str(path / f"out/checkpoint-{step}"))
        resumed.append((trainer.model.seen, trainer.model.weight.item()))
    judge, store = (
        trainer_for(path, metrics=lambda found: {"count": len(found.label_ids)}),
        shardstore.open(path / "store"),
    )
    cases = [
        (store, {"batch_size": 16, "shuffle": True}),
        (store[:7], {"batch_size": 1}),
        (store[:1], {"batch_size": 4}),
    ]
    judged = [judge.predict(ShardDataset(part, **options)) for part, options in cases]
    return whole.model.seen, whole.model.weight.item(), resumed, [(one.predictions, one.metrics) for one in judged]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_two_ranks_train_resume_and_evaluate(tmp_path, accumulation):
    fill(tmp_path)
    results = launch.torchrun(2, job, tmp_path, accumulation, backend=None)
    epochs = [[n for seen, *_ in results for batch in seen[at : at + 7] for n in batch] for at in (0, 7)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(101))
    assert epochs[0] != epochs[1]
    for seen, weight, resumed, judged in results:
        assert resumed == [(seen[done:], weight) for done in ((2, 4) if accumulation == 1 else (6, 10))]
        for count, (predictions, metrics) in zip((101, 7, 1), judged):
            assert (predictions[:, 0].tolist(), metrics["test_count"]) == (list(range(count)), count)
            assert metrics["test_loss"] == pytest.approx((np.arange(count) ** 2).mean() / 4e4, rel=1e-5)


def refusals(path):
    trainer_for(path).train()
    with pytest.raises(ValueError, match="other steps: batch_size is 8"):
        trainer_for(path, data={"batch_size": 4}).train(str(path / "out/checkpoint-2"))
    with pytest.raises(ValueError, match="same number of steps"):
        trainer_for(path, data={"batch_limit": {"bytes": 99}, "epoch_size": 50}).train()
    (trainer := trainer_for(path)).data_collator = list
    with pytest.raises(ValueError, match="collate="):
        trainer.train()
    with pytest.raises(ValueError, match="single samples"):
        trainer_for(path, data={"seed": 0}).train()
    with pytest.raises(ValueError, match="seed=3"):
        trainer_for(path, data_seed=3).train()
    import transformers

    with pytest.raises(ValueError, match="mixin first"):
        transformers.Trainer(Model(), trainer.args, train_dataset=trainer.train_dataset).train()
    return True


def test_what_the_trainer_would_get_wrong_is_refused(tmp_path):
    fill(tmp_path)
    assert launch.torchrun(1, refusals, tmp_path, backend=None) == [True]


class Echo(torch.nn.Linear):
    def forward(self, ids, grid, labels):
        return {"loss": labels.mean(), "ids": ids, "grid": grid, "scalar": labels.max()}


def listed(number):
    return {"ids": [number, 2, 3], "grid": [[0.5, number], [1.5, 2.5]], "label": [0.5, number / 2]}


def predicted(path):
    ours = trainer_for(path, per_device_eval_batch_size=4)
    datasets = ShardDataset(path / "store", batch_size=4), list(map(listed, range(16)))
    return [type(ours)(Echo(1, 1), ours.args).predict(data)[:2] for data in datasets]


@pytest.mark.parametrize("ranks", [1, 2])
def test_lists_and_scalar_outputs_come_as_from_the_trainers_own_loader(tmp_path, ranks):
    with shardstore.Writer(tmp_path / "store") as writer:
        for number in range(16):
            writer.add(listed(number))
    for (outputs, labels), (expected, wanted) in launch.torchrun(ranks, predicted, tmp_path, backend=None):
        for got, right in zip((*outputs, labels), (*expected, wanted), strict=True):
            np.testing.assert_array_equal(got, right, strict=True)


def test_the_mixin_does_not_import_transformers():
    script = "import sys, shardstore; shardstore.TrainerMixin; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
