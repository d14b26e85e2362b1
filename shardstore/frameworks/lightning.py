"""The callback that Lightning adds to every Trainer, through an entry point. Without a ShardDataset it does nothing.

Lightning alone would resume on the wrong batches: it loads no loader's state once `estimated_stepping_batches` has been
read, sets a cycled dataset back to its own epoch, and sees neither epoch nor state of a dataset inside a DataLoader.
Nor does it tell an iterable which ranks share a model.
"""

import functools
import importlib
import math
import sys
from collections.abc import Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any

from .versions import check_version

_KEY = "shardstore"  # in a checkpoint: for each dataset, its state where Lightning saves none or a wrong one
_WRAPPED = "shardstore.wrapped"  # and the coming epoch of each that is inside another dataset
_UNKNOWN_STEPS = 2**20  # stands for those of an epoch, where another loader has no length


def for_lightning() -> Any:
    """The entry point for `lightning.pytorch`."""
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    """The entry point for `pytorch_lightning`."""
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type:
    return type("ShardDatasetResume", (_Hooks, importlib.import_module(package).Callback), {"_package": package})


def _flattened(loaders: Any, depth: int = 8) -> Iterator[Any]:
    if depth and isinstance(loaders, Mapping | list | tuple):
        for each in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _flattened(each, depth - 1)
    else:
        yield loaders


def _datasets(loaders: Any) -> list[tuple[Any, Any]]:
    """Return each loader that is a ShardDataset or holds one, with that dataset."""
    module = sys.modules.get("shardstore.stream.dataset")  # other programs need not wait for its import
    if module is None:
        return []
    pairs = (
        (loader, each)
        for loader in _flattened(loaders)
        for each in (loader, getattr(loader, "__dict__", {}).get("dataset"))
    )
    return [(loader, data) for loader, data in pairs if isinstance(data, module.ShardDataset)]


def _wrapped(loaders: Any) -> list[Any]:
    """Return the ShardDatasets inside other datasets, as in DataLoader(a + b), whose loaders save no state."""
    module = sys.modules.get("shardstore.stream.dataset")
    if module is None:
        return []
    plain = [loader for loader, _ in _datasets(loaders)]
    queue = [loader for loader in _flattened(loaders) if not _stateful(loader) and loader not in plain]
    found: list[Any] = []
    seen: set[int] = set()
    for value in queue:
        if isinstance(value, module.ShardDataset):
            found.append(value)
            continue
        parts = [each for part in getattr(value, "__dict__", {}).values() for each in islice(_flattened(part), 1000)]
        inner = {id(part): part for part in parts if isinstance(part, module.IterableDataset) and id(part) not in seen}
        seen |= inner.keys()
        queue += inner.values()
    return found


def _stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _has_workers(loader: Any, data: Any) -> bool:
    return loader is not data and getattr(loader, "num_workers", 0) > 0


class _Hooks:
    _package: str

    def __init__(self) -> None:
        self._theirs: list[Any] = []  # from the checkpoint: the states that Lightning saved, and those saved here
        self._ours: list[Any] = []
        self._wrapped: list[int] = []
        # Lightning counts an epoch that max_steps has stopped as done, and then finishes it under the next number.
        self._counted = self._streamed = 0
        self._passes: list[int] = []
        self._has_told_ranks = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self._package,), vars(self)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # No hook lies between a loader's making and the counting of its steps, so all datasets are told at once.
        sampler = trainer.distributed_sampler_kwargs
        if sampler and sampler["num_replicas"] != trainer.world_size:
            from ..distributed.rank import Rank, Share, Sharing

            share = Share(Rank(sampler["rank"], sampler["num_replicas"]))
            if "data_parallel" in (getattr(getattr(module, "device_mesh", None), "mesh_dim_names", None) or ()):
                share = Share.within(module.device_mesh["data_parallel"])
            Sharing.by_running_framework, self._has_told_ranks = share, True

    def teardown(self, trainer: Any, module: Any, stage: str | None) -> None:
        if self._has_told_ranks:
            from ..distributed.rank import Sharing

            Sharing.by_running_framework, self._has_told_ranks = None, False

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, None)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        pairs = zip(_datasets(trainer.train_dataloader), chain(self._passes, repeat(1)))
        states = [_true_state(trainer, self._streamed * passes, *pair) for pair, passes in pairs]
        if any(states) and "loops" in checkpoint:
            checkpoint[_KEY] = states
        if (wrapped := _wrapped(trainer.train_dataloader)) and "loops" in checkpoint:
            from ..stream.control import coming_epoch

            checkpoint[_WRAPPED] = list(map(coming_epoch, wrapped))

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._theirs = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
        self._ours, self._wrapped = checkpoint.get(_KEY, []), checkpoint.get(_WRAPPED, [])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        theirs, ours, self._theirs, self._ours = self._theirs, self._ours, [], []
        loop, pairs = trainer.fit_loop, _datasets(trainer.train_dataloader)
        wrapped, self._wrapped = list(zip(_wrapped(trainer.train_dataloader), self._wrapped)), []
        if not pairs and not wrapped:
            return
        version = sys.modules[self._package].__version__
        check_version("lightning", version, resuming=trainer.ckpt_path is not None)
        for loader, data in pairs:
            _refuse_surplus_batches(loader, data)
        # A DataLoader's iterator exists by now, and its workers have read ahead from the wrong place.
        again = wrapped or any(_has_workers(loader, data) or (theirs and loader is not data) for loader, data in pairs)
        if again:
            loop._data_fetcher.teardown()
        try:
            _place_wrapped(trainer, wrapped)
            self._counted, self._passes = _epoch(trainer), _count_passes(trainer, pairs)
            self._streamed = _place_datasets(trainer, pairs, self._passes, theirs, ours)
        finally:
            if again:
                iter(loop._data_fetcher)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        pairs = _datasets(trainer.train_dataloader)
        if is_next := _epoch(trainer) != self._counted:
            self._counted = self._streamed = _epoch(trainer)
            self._passes = _count_passes(trainer, pairs)
        for (loader, data), passes in zip(pairs, self._passes):
            is_new = _forward_epochs(loader, data)  # the loader was built anew for this epoch
            if is_new or (is_next and passes > 1):
                data.set_epoch(_epoch(trainer) * passes)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        for _, data in _datasets(trainer.train_dataloader):
            from ..stream.control import forget_loaded

            forget_loaded(data)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        for loader, data in _datasets(trainer.val_dataloaders):
            _refuse_surplus_batches(loader, data)
            _forward_epochs(loader, data)

    def on_test_start(self, trainer: Any, module: Any) -> None:
        for pair in _datasets(trainer.test_dataloaders):
            _refuse_surplus_batches(*pair)

    def on_predict_start(self, trainer: Any, module: Any) -> None:
        for pair in _datasets(trainer.predict_dataloaders):
            _refuse_surplus_batches(*pair)


def _refuse_surplus_batches(loader: Any, data: Any) -> None:
    """Each worker of a DataLoader has a last, short batch of its own. Lightning stops at len(loader) all the same."""
    if _has_workers(loader, data) and loader.batch_size:
        from ..stream.epochs.loader import loader_batches

        batches = loader_batches(loader.num_workers, loader.batch_size, loader.drop_last, len(data))
        if batches > len(loader):
            raise ValueError(
                f"this DataLoader's workers make {batches} batches of the ShardDataset, and Lightning would stop after "
                f"{len(loader)}. Pass the ShardDataset itself to Lightning, with its own batch_size= and num_workers=."
            )


def _place_wrapped(trainer: Any, wrapped: list[tuple[Any, int]]) -> None:
    batches = trainer.fit_loop.epoch_loop.batch_progress
    if wrapped and trainer.fit_loop.restarting and batches.current.processed and not batches.is_last_batch:
        raise ValueError(
            "this checkpoint is from the middle of an epoch, and the ShardDataset is inside another dataset, whose "
            "position it does not hold. Resume from an epoch's end. To resume anywhere, pass the ShardDataset itself "
            "to Lightning (it takes a list of stores, and a transform), or use torchdata's StatefulDataLoader."
        )
    for data, epoch in wrapped:
        data.set_epoch(epoch)


def _epoch(trainer: Any) -> int:
    """Return what Lightning passes to `set_epoch`. After a resume, `current_epoch` can be one behind."""
    return trainer.fit_loop.epoch_progress.current.processed


def _cycles(trainer: Any) -> bool:
    """Whether Lightning starts a loader over when it ends before the others."""
    return bool(trainer.fit_loop._combined_loader._mode == "max_size_cycle")


def _count_passes(trainer: Any, pairs: list[tuple[Any, Any]]) -> list[int]:
    """Return how many of each dataset's epochs belong to one of Lightning's: each cycle is to have its own order."""
    combined = trainer.fit_loop._combined_loader
    if not pairs or len(combined.flattened) == 1 or not _cycles(trainer):
        return [1] * len(pairs)
    lengths = dict(zip(map(id, combined.flattened), combined.limits))
    steps = _UNKNOWN_STEPS if math.inf in combined.limits else max(combined.limits)
    passes = [math.ceil(steps / (lengths.get(id(loader)) or steps or 1)) or 1 for loader, _ in pairs]
    return list(trainer.strategy.broadcast(passes))  # with tail="exact", the ranks' lengths differ


def _forward_epochs(loader: Any, data: Any) -> bool:
    """Let Lightning's `loader.sampler.set_epoch` reach the dataset. Return whether it did not before."""
    sampler = getattr(loader, "sampler", None)
    if sampler is None or hasattr(sampler, "set_epoch"):
        return False
    sampler.set_epoch = data.sampler.set_epoch
    return True


def _true_state(trainer: Any, epoch: int, loader: Any, data: Any) -> dict[str, Any] | None:
    """Where batches have been drawn that the model has not trained on, count the trainer's steps."""
    from ..stream.control import state_after

    loop, workers = trainer.fit_loop, _has_workers(loader, data)
    batches = loop.epoch_loop.batch_progress.current
    if loader is not data and _stateful(loader):
        return None
    ahead = workers or batches.ready > batches.processed or getattr(loop._data_fetcher, "batches", None)
    size = 1 if loader is data else loader.batch_size or 1
    countable = not workers or (size == 1 and getattr(loader, "in_order", True))
    if not (ahead and countable):
        return None if workers or loader is data else data.state_dict()
    steps, cycles = batches.processed, 0
    if _cycles(trainer) and steps > len(loader) > 0:
        cycles, steps = divmod(steps, len(loader))
    return state_after(data, epoch + cycles, steps * size)


def _place_datasets(
    trainer: Any, pairs: list[tuple[Any, Any]], counts: list[int], theirs: list[Any], ours: list[Any]
) -> int:
    """Put each dataset where this run begins, and return the epoch of Lightning's that they are in."""
    from ..stream.control import settle_epoch

    loop, epoch = trainer.fit_loop, _epoch(trainer)
    batches = loop.epoch_loop.batch_progress
    over = batches.is_last_batch and batches.current.ready == batches.current.processed
    if over and loop.epoch_loop.restarted_on_train_batch_end:
        # The next epoch starts. Were it longer than the last, Lightning would keep its count and cut it short.
        batches.current.completed = max(batches.current.completed, trainer.num_training_batches)
    elif over and loop.restarting and not loop.restarted_mid_epoch:
        batches.reset_on_run()  # or the next epoch would end after one batch
    resumed = []
    saved = dict(zip(map(id, filter(_stateful, loop._combined_loader.flattened)), theirs))
    for (loader, data), passes, own in zip(pairs, counts, chain(ours, repeat(None))):
        _forward_epochs(loader, data)
        data.set_epoch(epoch * passes)
        state = own or saved.get(id(loader))
        if loop.restarting and not over and (state or batches.current.processed):
            _resume(loader, data, state, _cycles(trainer))
            resumed += [own["epoch"] // passes for own in _dataset_states(state)]
        elif loop.restarting and loader is data and state and state["epoch"] == epoch * passes and state["ended"]:
            data.load_state_dict(state)  # Lightning may ask for one more batch of the epoch that is over
        settle_epoch(data, epoch)
    return min(epoch, max(resumed, default=epoch))


def _resume(loader: Any, data: Any, state: Mapping[str, Any] | None, cycled: bool) -> None:
    if state is None:
        raise ValueError(
            "this checkpoint is from the middle of an epoch, and does not say how far the ShardDataset had come. "
            "Resume from an epoch's end. A DataLoader that batches in its workers hides the position: pass the "
            "ShardDataset itself to Lightning, with its own batch_size= and num_workers=."
        )
    for own in _dataset_states(state):
        _refuse_other_steps(data, own)
        data.set_epoch(own["epoch"] + cycled)  # a state from an epoch's end stays there only if that epoch is chosen
    (loader if _stateful(loader) else data).load_state_dict(state)


def _dataset_states(state: Any) -> Iterator[Mapping[str, Any]]:
    """Yield a dataset's state, or those within a StatefulDataLoader's."""
    if isinstance(state, Mapping):
        if "legs" in state:
            yield state
        else:
            for part in state.values():
                yield from _dataset_states(part)


def _refuse_other_steps(data: Any, state: Mapping[str, Any]) -> None:
    from ..plan.state import batching_to_json, differences, legs_of
    from ..stream.control import batching_of

    if state["legs"] and (changed := differences(legs_of(state)[-1], batching_to_json(batching_of(data)))):
        raise ValueError(
            f"this checkpoint is from the middle of an epoch, and {changed}. Lightning counts an epoch's steps itself, "
            "so it would end this one at the wrong batch. Finish the epoch as it began, or resume from a checkpoint "
            "at an epoch's end."
        )
