"""transformers' Trainer, on real ranks."""

import os
import subprocess
import sys
from unittest import mock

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


def trainer_for(path, output="out", metrics=None, data=None, model=None, **arguments):
    import transformers

    class Trainer(shardstore.TrainerMixin, transformers.Trainer):
        pass

    settings = {"use_cpu": True, "num_train_epochs": 2, "save_steps": 2, "disable_tqdm": True, "learning_rate": 0.01}
    given = transformers.TrainingArguments(str(path / output), report_to=[], **settings | arguments)
    data = ShardDataset(path / "store", **{"shuffle": True} | (data or {"batch_size": 8}))
    return Trainer(model or Model(), given, train_dataset=data, compute_metrics=metrics)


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
        trainer_for(path, data={"batch_size": 8, "seed": 0}, data_seed=3).train()
    idle = {"auto_find_batch_size": True, "dataloader_drop_last": True, "train_sampling_strategy": "group_by_length"}
    for name, value in [*idle.items(), ("train_sampling_strategy", "sequential")]:
        with pytest.raises(ValueError, match=f"{name}.* cannot work"):
            trainer_for(path, **{name: value}).train()
    trainer_for(path, data={"batch_size": 8, "tail": "drop"}, dataloader_drop_last=True).get_train_dataloader()
    (split := trainer_for(path)).get_sp_size = lambda: 2
    with pytest.raises(ValueError, match="sp_size=2"):
        split.train()
    import transformers

    with mock.patch.object(transformers, "__version__", "4.57.6"):
        with pytest.warns(UserWarning, match=r"needs transformers 5\.25 or later, and this is 4\.57\.6"):
            trainer_for(path, max_steps=1).train()
        with pytest.raises(ImportError, match=r"transformers>=5\.25"):
            trainer_for(path).train(True)
    with pytest.raises(ValueError, match="mixin first"):
        transformers.Trainer(Model(), trainer.args, train_dataset=trainer.train_dataset).train()


def seeds(path):
    def order(checkpoint=None, data=None, **arguments):
        trainer = trainer_for(path, "seeds", data=data, num_train_epochs=1, **arguments)
        trainer.train(checkpoint and str(path / "seeds" / checkpoint))
        return trainer.model.seen

    def own(seed, **options):
        return [batch["ids"].tolist() for batch in ShardDataset(path / "store", shuffle=True, seed=seed, **options)]

    assert order(seed=1) == order(seed=2, data_seed=1) == own(1, batch_size=8) != own(2, batch_size=8)
    assert order(seed=1, data={"batch_size": 8, "seed": 0}) == own(0, batch_size=8)
    assert order("checkpoint-2", seed=5) == own(0, batch_size=8)[2:]
    with pytest.raises(ValueError, match="seed is 0 in the state and 7 here"):
        order("checkpoint-2", data={"batch_size": 8, "seed": 7})
    limited = {"batch_limit": {"bytes": 200}}
    assert order(seed=3, data=limited)[2:] == order("checkpoint-2", data_seed=4, data=limited) == own(3, **limited)[2:]


def speeds(path):
    def per_step(metrics, name):
        return metrics[f"{name}_samples_per_second"] / metrics[f"{name}_steps_per_second"]

    for data in {"batch_size": 20}, {"global_batch_size": 20}, {"batch_limit": {"bytes": 10**6}, "batch_size": 20}:
        trainer = trainer_for(path, "speeds", data=data, max_steps=2, gradient_accumulation_steps=2)
        size = 101 / 6 if "batch_limit" in data else 20
        assert per_step(trainer.train().metrics, "train") == pytest.approx(2 * size, rel=0.02)
        assert per_step(trainer.evaluate({"a": trainer.train_dataset}), "eval_a") == pytest.approx(101 / 6, rel=0.02)
        assert per_step(trainer.predict(trainer.train_dataset).metrics, "test") == pytest.approx(101 / 6, rel=0.02)
        assert trainer.args.per_device_eval_batch_size == 8


class Anything(torch.nn.Linear):
    def forward(self, x, labels):
        raise NotImplementedError


NUMBERS = [1, True, 0.5, np.int32(1), np.uint8(1), np.float64(0.5), np.float16(0.5), np.True_]
ROWS = [[1, 0], [0.5, 1.0], np.array([1, 0], "i4"), np.array([0.5, 1]), torch.tensor([1], dtype=torch.int16)]


def types(path):
    import transformers

    trainer = trainer_for(path, model=Anything(1, 1))
    samples = [{"x": one, "label": one} for one in [*NUMBERS, *ROWS, torch.tensor(0.5).double()]]
    for number, sample in enumerate(samples + [{"x": [[0.5]], "label_ids": one} for one in ROWS]):
        with shardstore.Writer(path / f"types-{number}") as writer:
            writer.add(sample), writer.add(sample)
        [found] = trainer.get_test_dataloader(ShardDataset(path / f"types-{number}", batch_size=2))
        wanted = transformers.default_data_collator([sample] * 2)
        torch.testing.assert_close(found, wanted, msg=lambda text: f"{sample}: {text}")  # noqa: B023

    with shardstore.Writer(path / "ragged") as writer:
        for length in (1, 2):
            writer.add({"x": np.ones(length, "u1"), "label": np.ones(length, "i4")})
    [found] = trainer.get_test_dataloader(ShardDataset(path / "ragged", batch_size=2, collate=shardstore.Pad()))
    assert (found["x"].dtype, found["labels"].dtype) == (torch.uint8, torch.int64)
    trainer.data_collator = transformers.DataCollatorWithPadding(None)
    [found] = trainer.get_test_dataloader(ShardDataset(path / "ragged", batch_size=2, collate=shardstore.Pad()))
    assert found["x"].dtype == found["labels"].dtype == torch.int64

    trainer.data_collator = transformers.default_data_collator
    with shardstore.Writer(path / "tokens") as writer:
        writer.add_rows({"x": [0, 0.5], "labels": [np.ones(1, "i2"), np.ones(2, "i2")]})
    with pytest.raises(ValueError, match="as class 0"):
        trainer.get_test_dataloader(ShardDataset(path / "tokens", batch_size=2, collate=shardstore.Pad()))
    pad = shardstore.Pad(values={"labels": -100})
    [found] = trainer.get_test_dataloader(ShardDataset(path / "tokens", batch_size=2, collate=pad))
    torch.testing.assert_close(found, {"x": torch.tensor([0, 0.5]), "labels": torch.tensor([[1, -100], [1, 1]])})


def on_one_rank(path):
    for check in refusals, seeds, speeds, types:
        check(path)
    return True


def test_refusals_seeds_speeds_and_types(tmp_path):
    fill(tmp_path)
    assert launch.torchrun(1, on_one_rank, tmp_path, backend=None) == [True]


def sharing_a_model(path):
    import transformers

    rank, model = int(os.environ["RANK"]), Model()
    model._tp_size = 2  # the mark of a tensor-parallel model, of which a real one needs GPUs under the Trainer
    trainer = trainer_for(path, model=model, num_train_epochs=1, save_strategy="no", seed=5 + rank)
    trainer.train()
    predicted = trainer.predict(ShardDataset(path / "store", batch_size=16)).predictions[:, 0].tolist()

    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).eval()
    store, judge = shardstore.open(path / "tokens"), trainer_for(path, model=llama)
    for shared, samples in (None, 3), (None, 11), (2, 11):
        llama._tp_size, ids = shared, torch.stack([sample["labels"] for sample in store[:samples]])
        found = judge.evaluate(ShardDataset(store[:samples], batch_size=2))["eval_loss"]
        assert found == pytest.approx(llama(input_ids=ids, labels=ids).loss.item(), rel=1e-5), (shared, samples)
    return model.seen, predicted


def test_ranks_that_share_a_model_and_a_language_models_loss(tmp_path):
    fill(tmp_path)
    ids = torch.randint(9, (11, 6), generator=torch.Generator().manual_seed(0))
    with shardstore.Writer(tmp_path / "tokens") as writer:
        writer.add_rows({"input_ids": ids, "labels": ids.clone()})
    for rank, (seen, predicted) in enumerate(launch.torchrun(4, sharing_a_model, tmp_path, backend=None)):
        data = ShardDataset(tmp_path / "store", batch_size=8, shuffle=True, seed=5, rank=rank // 2, world_size=2)
        assert seen == [batch["ids"].tolist() for batch in data]
        assert predicted == list(range(101))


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
