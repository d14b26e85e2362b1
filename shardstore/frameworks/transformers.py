"""What transformers' Trainer needs to train on, evaluate and resume a ShardDataset."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..plan.state import differences
from ..stream.dataset import ShardDataset
from ..stream.epochs.accelerate import accelerate_state
from ..stream.epochs.steering import options_of, rank_of, state_after, step_settings, steps_vary
from ..stream.full_pass import FullPass

_KEY = "ShardDataset"  # among the callbacks' states in a checkpoint


class TrainerMixin:
    """Put it before the Trainer: `class Trainer(shardstore.TrainerMixin, transformers.Trainer)`.

    A ShardDataset's own batches are then used, in place of the Trainer's batch size, sampler and collator. Any other
    dataset is handled as before.
    """

    def get_train_dataloader(self: Any) -> Any:
        if not isinstance(self.train_dataset, ShardDataset):
            return super().get_train_dataloader()  # type: ignore[misc]
        return _Training(self, self.train_dataset)

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Training):
            return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]
        dataloader.skipped = num_batches
        return dataloader

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not isinstance(data, ShardDataset):
            return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]
        return _Evaluation(self, data)

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, ShardDataset):
            return super().get_test_dataloader(test_dataset)  # type: ignore[misc]
        return _Evaluation(self, test_dataset)

    def evaluation_loop(self: Any, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        before = self.gather_function
        self.gather_function = dataloader.gather if isinstance(dataloader, _Evaluation) else before
        try:
            with dataloader.watching() if isinstance(dataloader, _Evaluation) else contextlib.nullcontext():
                return super().evaluation_loop(dataloader, *arguments, **options)  # type: ignore[misc]
        finally:
            self.gather_function = before


def _stacked(value: Any) -> Any:
    """Samples' lists are batched item by item, as torch does it. The Trainer's collator makes one tensor of them."""
    if not isinstance(value, list | tuple) or not value:
        return value
    items = list(map(_stacked, value))
    if not all(isinstance(item, torch.Tensor) and item.shape == items[0].shape for item in items):
        return value
    whole = torch.stack(items, 1)
    return whole.float() if whole.ndim == 2 and whole.dtype == torch.float64 else whole


def _as_inputs(trainer: Any, data: ShardDataset) -> Callable[[Any], Any]:
    """Return what does to a batch what the Trainer's own loader would: name the labels, and drop unused fields."""
    import transformers

    collator, options = trainer.data_collator, options_of(data)
    if options.single:
        raise ValueError(
            "this ShardDataset yields single samples, and the Trainer's own batch size is not used with it. "
            "Give the dataset batch_size=, batch_limit= or global_batch_size=."
        )
    if (
        collator is not transformers.default_data_collator
        and type(collator) is not transformers.DataCollatorWithPadding
    ):
        raise ValueError(
            "a ShardDataset yields whole batches, so the Trainer's data_collator would not be used. Pass it to the "
            "dataset as collate=, and leave it out here."
        )
    trim = trainer._get_collator_with_removed_columns(lambda batches: batches[0])

    def inputs(batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise TypeError(f"the Trainer needs batches that are dicts, not a {type(batch).__name__}: use transform=")
        batch = trim([dict(batch)])
        if options.collate is None and options.transform is None:
            batch = {name: _stacked(value) for name, value in batch.items()}
        return {"labels" if name in ("label", "label_ids") else name: value for name, value in batch.items()}

    return inputs


class _Training:
    """The Trainer counts epochs and steps itself, and this puts the dataset there."""

    def __init__(self, trainer: Any, data: ShardDataset) -> None:
        if steps_vary(data):
            raise ValueError(
                "the Trainer takes the same number of steps in every epoch and on every rank, but this may not. "
                'Leave out tail="exact", and with weights or epoch_size use batch_size in place of batch_limit.'
            )
        if options_of(data).shuffle and trainer.args.data_seed not in (None, options_of(data).seed):
            raise ValueError(
                f"data_seed is {trainer.args.data_seed}, but a ShardDataset's order follows its own seed. "
                f"Give it seed={trainer.args.data_seed} too."
            )
        self._trainer, self._data, self._inputs = trainer, data, _as_inputs(trainer, data)
        self.dataset, self.skipped = range(data.num_samples), 0  # the Trainer wants only its length

    def __len__(self) -> int:
        return len(self._data)

    def set_epoch(self, epoch: int) -> None:
        trainer, steps, self.skipped = self._trainer, self.skipped, 0
        now = step_settings(self._data) | {"gradient_accumulation_steps": trainer.args.gradient_accumulation_steps}
        saved, trainer.state.stateful_callbacks[_KEY] = trainer.state.stateful_callbacks.get(_KEY, now), now
        if (changed := differences(saved, now)) and not trainer.args.ignore_data_skip:
            raise ValueError(
                f"the checkpoint was taken with other steps: {changed}. The Trainer finds its place by counting steps, "
                "so it would skip or repeat samples. Resume as it was, or pass ignore_data_skip=True to start an epoch "
                "afresh. With global_batch_size, the number of ranks may change."
            )
        self._data.load_state_dict(state_after(self._data, epoch, steps))

    def __iter__(self) -> Iterator[Any]:
        return map(self._inputs, self._data)


class _Evaluation:
    """Every sample once. The Trainer gathers at each step, so a rank that has run out takes an uncounted batch.

    Results stay with their rank until the last step, and then all are joined in the store's order.
    """

    def __init__(self, trainer: Any, data: ShardDataset) -> None:
        self._pass, self._rank, self._inputs = FullPass(data), rank_of(data), _as_inputs(trainer, data)
        self._trainer, self.dataset = trainer, range(data.num_samples)
        self._held: dict[int, list[Any]] = {}  # by the number of the call within a step
        self._calls = self._samples = 0
        self._is_last = self._has_loss = False

    def __len__(self) -> int:
        return self._pass.steps(self._rank._replace(number=0))

    def __iter__(self) -> Iterator[Any]:
        with contextlib.closing(self._pass.share(self._rank)) as batches, accelerate_state() as state:
            for step in range(len(self)):
                batch, self._samples = next(batches, None) or (
                    next(self._pass.share(self._rank._replace(number=0)))[0],
                    0,
                )
                self._calls, self._is_last = 0, step + 1 == len(self)
                state.is_last = self._is_last
                yield self._inputs(batch)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note whether steps give a loss, which is then the first thing gathered. A subclass may have its own step."""
        trainer, predict, before = (
            self._trainer,
            self._trainer.prediction_step,
            vars(self._trainer).get("prediction_step"),
        )

        def watched(*arguments: Any, **options: Any) -> Any:
            results = predict(*arguments, **options)
            self._has_loss = results[0] is not None
            return results

        trainer.prediction_step = watched
        try:
            yield
        finally:
            del trainer.prediction_step
            vars(trainer).update({"prediction_step": before} if before else {})

    def gather(self, values: Any) -> Any:
        from accelerate.utils import gather_object, recursively_apply, send_to_device
        from transformers.trainer_pt_utils import nested_concat

        own = self._held.setdefault(self._calls, [])
        if self._calls == 0 and self._has_loss:  # repeated by the Trainer's own batch size
            values = values[:1].repeat(self._samples)
        self._calls += 1
        values = recursively_apply(torch.atleast_1d, values)
        own += [send_to_device(values, "cpu")] if self._samples else []
        if not (self._is_last or self._rank.world == 1 or self._trainer.args.batch_eval_metrics):
            return recursively_apply(lambda tensor: tensor[:0], values)
        by_rank = dict(gather_object([(self._rank.number, own[:])]))  # processes that share a model have the same
        own.clear()
        parts = [part for _, found in sorted(by_rank.items()) for part in found]
        while len(parts) > 1:  # in pairs, as each join copies
            parts = [functools.reduce(nested_concat, parts[at : at + 2]) for at in range(0, len(parts), 2)]
        return send_to_device(parts[0], self._trainer.args.device)
