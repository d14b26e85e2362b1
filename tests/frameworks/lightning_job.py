"""A Lightning script: `lightning_job.py FOLDER`. Lightning starts the second rank itself, after the datasets exist."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardstore import ShardDataset

OPTIONS = {"batch_size": 16, "shuffle": True}
EPOCHS = 3


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 1)
        self.seen = {"train": [], "validation": []}

    def training_step(self, batch):
        self.seen["train"].append([self.current_epoch, batch["id"].tolist()])
        return self.layer(batch["x"] / 100).square().mean()

    def validation_step(self, batch):
        self.seen["validation"] += batch["id"].tolist()

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def new_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options.setdefault("enable_checkpointing", "callbacks" in options)
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet, **options)


def main(folder):
    def fit(checkpoint=None, **options):
        model, train = Model(), ShardDataset(folder / "store", **OPTIONS)
        validation = ShardDataset(folder / "store", batch_size=16)
        new_trainer(**options).fit(model, train, validation, ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt")
        return model.seen | {"weights": model.layer.weight.tolist()}

    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    results = {"whole": fit(callbacks=savers), "limited": fit(limit_train_batches=2)}
    for checkpoint in ("step=2", "step=4", "step=6", "epoch=0", "epoch=1"):
        results[checkpoint] = fit(checkpoint)
    model, trainer = Model(), new_trainer()
    trainer.validate(model, ShardDataset(folder / "store", batch_size=16), verbose=False)
    results["validate"] = model.seen
    results["predict"] = trainer.predict(model, ShardDataset(folder / "store", batch_size=16, tail="exact"))
    (folder / f"{trainer.global_rank}.json").write_text(json.dumps(results))
    trainer.strategy.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
