"""Lightning in this process, with the callback that it finds through the installed entry points."""

import importlib
import pickle
from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstore import ShardDataset
from tests.stores import ids_of, numbered

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def store(tmp_path):
    return numbered(tmp_path / "store", 20)


@pytest.fixture
def fit(tmp_path):
    """Return the batches of two epochs. A run from the start saves a checkpoint at every step and epoch."""

    def run(
        loaders, checkpoint=None, *, validation=None, estimate=False, fail=None, package="lightning.pytorch", **options
    ):
        lightning, seen = importlib.import_module(package), []

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                if len(seen) == fail:
                    self.trainer.save_checkpoint(tmp_path / "failed.ckpt")
                    raise ZeroDivisionError
                parts = batch if isinstance(batch, list) else [batch]
                seen.append([part and part["id"].tolist() for part in parts])
                return self.weight.square()

            def validation_step(self, batch):
                pass

            def configure_optimizers(self):
                assert not estimate or self.trainer.estimated_stepping_batches
                return torch.optim.SGD(self.parameters(), lr=0.1)

        model, saver = Model(), lightning.callbacks.ModelCheckpoint
        model.weight = torch.nn.Parameter(torch.ones(()))
        savers = [
            saver(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
            saver(tmp_path, "{epoch}", save_top_k=-1),
        ]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"enable_checkpointing": False} if checkpoint else {"callbacks": savers}
        trainer = lightning.Trainer(accelerator="cpu", **{"max_epochs": 2} | quiet | saving | options)
        trainer.fit(model, loaders, validation, ckpt_path=checkpoint and tmp_path / f"{checkpoint}.ckpt")
        trainer.save_checkpoint(tmp_path / "after.ckpt")
        return seen

    return run


def shuffled(store, batch_size=4):
    return ShardDataset(store, batch_size=batch_size, shuffle=True)


WRAPPERS = {
    "bare": lambda data: data,
    "loader": lambda data: DataLoader(data, batch_size=None),
    "workers": lambda data: DataLoader(data, batch_size=None, num_workers=2),
    "persistent": lambda data: DataLoader(data, batch_size=None, num_workers=2, persistent_workers=True),
    "stateful": lambda data: StatefulDataLoader(data, batch_size=None),
    "stateful workers": lambda data: StatefulDataLoader(data, batch_size=None, num_workers=2),
}


@pytest.mark.parametrize(
    ("wrapper", "estimate"), [("bare", True), ("loader", True), ("persistent", False), ("stateful", True)]
)
def test_a_resume_goes_on_with_the_next_batch(store, fit, wrapper, estimate):
    reference = shuffled(store)
    whole = [[ids] for _ in range(2) for ids in ids_of(reference)]
    assert fit(WRAPPERS[wrapper](shuffled(store)), estimate=estimate) == whole
    for checkpoint, done in {"step=5": 5, "epoch=0": 5, "step=7": 7}.items():
        assert fit(WRAPPERS[wrapper](shuffled(store)), checkpoint, estimate=estimate) == whole[done:], checkpoint


@pytest.mark.parametrize(
    ("wrapper", "mode"),
    [("bare", "max_size"), *((name, "max_size_cycle") for name in ("bare", "workers", "stateful workers"))],
)
def test_a_shorter_second_dataset_resumes_in_its_own_cycle(store, fit, wrapper, mode):
    def loaders():
        return CombinedLoader([shuffled(store), WRAPPERS[wrapper](shuffled(store[:8]))], mode)

    whole, reference = fit(loaders()), shuffled(store[:8])
    if mode == "max_size_cycle":  # three passes in each epoch, the last of them begun
        passes = [ids_of(reference) for _ in range(6)]
        assert [ids for _, ids in whole] == [ids for at in (0, 3) for ids in list(chain(*passes[at:]))[:5]]
    for done in (1, 2, 4, 5, 7, 9) if wrapper == "bare" else (7, 8):
        assert fit(loaders(), f"step={done}") == whole[done:], done
    assert wrapper != "bare" or fit(loaders(), "epoch=0") == whole[5:]


@pytest.mark.parametrize("wrapper", ["bare", "loader"])
def test_limited_epochs_and_validation_on_one_of_several_ranks(store, fit, wrapper):
    def new():
        return ShardDataset(store, batch_size=2, shuffle=True, rank=0, world_size=2)

    def run(checkpoint=None):
        limits = {"limit_train_batches": 4, "limit_val_batches": 2, "val_check_interval": 1}
        return fit(WRAPPERS[wrapper](new()), checkpoint, validation=WRAPPERS[wrapper](new()), **limits)

    reference = new()
    whole = [[ids] for _ in range(2) for ids in ids_of(reference)[:4]]
    assert run() == whole
    assert run("step=3") == whole[3:]
    assert run("step=4") == whole[4:]


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_other_steps_are_refused_within_an_epoch_and_right_at_its_end(store, fit, package, validated):
    options = {"package": package, "validation": ShardDataset(store, batch_size=10) if validated else None}
    fit(shuffled(store), **options)
    with pytest.raises(ValueError, match=r"middle of an epoch.*world_size is 1 in the state and 2 here"):
        fit(ShardDataset(store, batch_size=4, shuffle=True, rank=0, world_size=2), "step=2", **options)
    for size in (2, 10):
        reference = shuffled(store, size)
        reference.set_epoch(1)
        second = [[ids] for ids in ids_of(reference)]
        for checkpoint in ("step=5", "epoch=0"):
            assert fit(shuffled(store, size), checkpoint, **options) == second, (size, checkpoint)


@pytest.mark.parametrize("done", [0, 2, 5, 7])
def test_a_batch_whose_step_failed_comes_again(store, fit, done):
    whole = fit(shuffled(store))
    with pytest.raises(ZeroDivisionError):
        fit(shuffled(store), fail=done)
    assert fit(shuffled(store), "failed") == whole[done:]


@pytest.mark.parametrize("wrapper", ["bare", "workers"])
def test_a_run_that_max_steps_stopped_finishes_its_epoch_and_goes_on_with_whole_ones(store, fit, wrapper):
    def run(steps, checkpoint=None):
        return [ids for (ids,) in fit(WRAPPERS[wrapper](shuffled(store)), checkpoint, max_steps=steps, max_epochs=-1)]

    reference = shuffled(store)
    epochs = [ids_of(reference) for _ in range(5)]
    assert run(2) + run(3, "after") + run(5, "after") == epochs[0]
    assert run(10, "after") in epochs[1:]
    assert run(10, "epoch=0")[:3] == epochs[0][2:]


def test_a_batch_that_lightning_fetched_ahead_comes_again(store, fit):
    class Endless:
        def __iter__(self):
            return repeat(None)

    def loaders():
        return CombinedLoader([shuffled(store), Endless()], "min_size")

    whole = fit(loaders())
    assert fit(loaders(), "step=2") == whole[2:]


def test_a_position_that_workers_hide_is_refused(store, fit):
    def loader():
        return DataLoader(ShardDataset(store, shuffle=True), batch_size=5, num_workers=2)

    whole = fit(loader())
    assert fit(loader(), "epoch=0") == whole[4:] != whole[:4]
    with pytest.raises(ValueError, match="pass the ShardDataset itself"):
        fit(loader(), "step=2")


def test_other_programs_get_nothing_in_their_checkpoints_and_can_pickle_the_callback(fit, tmp_path):
    from lightning import Trainer

    fit(DataLoader([{"id": 0}, {"id": 1}]))
    assert "shardstore" not in str(torch.load(tmp_path / "step=1.ckpt", weights_only=False)).replace(str(tmp_path), "")
    (ours,) = (
        each
        for each in Trainer(accelerator="cpu", logger=False).callbacks
        if type(each).__name__ == "ShardDatasetResume"
    )
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)


def test_an_older_lightning_is_named_and_may_not_resume(store, fit, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.__version__", "2.4.0")
    with pytest.warns(UserWarning, match=r"needs lightning 2\.5 or later, and this is 2\.4\.0"):
        assert len(fit(shuffled(store))) == 10
    with pytest.raises(ImportError, match=r"lightning>=2\.5"):
        fit(shuffled(store), "epoch=0")


def test_deepspeed_finds_the_batch_size(store):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy

    module = LightningModule()
    module.trainer = Trainer(accelerator="cpu", logger=False)
    for data, size in (shuffled(store), 4), (ShardDataset(store, batch_limit={"bytes": 400}), 1):
        module.trainer.fit_loop._data_source.instance = data
        # The strategy itself needs a GPU.
        assert DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=module)) == size
        assert data.batch_sampler.sampler is None  # Lightning 2.5.0 reads it


def test_a_loader_that_joins_samples_loses_none(store, fit):
    def loader(workers=0):
        return DataLoader(ShardDataset(store, shuffle=True), batch_size=4, num_workers=workers)

    whole = fit(loader())
    with pytest.raises(ZeroDivisionError):
        fit(loader(), fail=2)
    assert fit(loader(), "failed") == whole[2:]
    with pytest.raises(ValueError, match=r"make 6 batches.*stop after 5"):
        fit(loader(workers=2))


def test_datasets_inside_another_resume_at_an_epochs_end_and_are_refused_within_one(store, fit):
    def loader():
        return DataLoader(shuffled(store) + shuffled(store[:8]), batch_size=None)

    whole = fit(loader())
    assert fit(loader(), "epoch=0") == fit(loader(), "step=7") == whole[7:] != whole[:7]
    with pytest.raises(ValueError, match="inside another dataset"):
        fit(loader(), "step=3")
