"""What transformers' Trainer needs to train on, evaluate and resume a ShardDataset."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..distributed.rank import Rank, Share
from ..plan.state import differences
from ..stream.accelerate import accelerate_state
from ..stream.control import options_of, rank_of, state_after, step_settings, steps_vary
from ..stream.dataset import ShardDataset, offer_seed
from ..stream.full_pass import FullPass
from .trainer_inputs import Inputs
from .versions import check_version

_KEY = "ShardDataset"  # among the callbacks' states in a checkpoint


class TrainerMixin:
    """Put it before the Trainer: `class Trainer(shardstore.TrainerMixin, transformers.Trainer)`.

    A ShardDataset's own batches are then used, in place of the Trainer's batch size, sampler and collator. Any other
    dataset is handled as before.
    """

    def _inner_training_loop(self: Any, *arguments: Any, **options: Any) -> Any:
        # Not in `train`, which has yet to find the last checkpoint, and the seed of a hyperparameter search.
        if isinstance(data := self.train_dataset, ShardDataset):
            from accelerate.utils import broadcast_object_list
            from transformers import __version__

            checkpoint = options["resume_from_checkpoint"]
            check_version("transformers", __version__, resuming=checkpoint is not None)
            # Ranks may be seeded differently, but they divide one order.
            _tell_seed(data, *broadcast_object_list([self.args.seed, self.args.data_seed]))
            if (seed := _saved_steps(checkpoint).get("seed")) is not None:
                offer_seed(data, seed)
        return super()._inner_training_loop(*arguments, **options)  # type: ignore[misc]

    def get_total_train_batch_size(self: Any, args: Any) -> int:
        if not isinstance(data := self.train_dataset, ShardDataset):
            return super().get_total_train_batch_size(args)  # type: ignore[misc]
        return round(_samples_in_a_step(data) * args.gradient_accumulation_steps)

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
        if not isinstance(data := _to_evaluate(self, eval_dataset), ShardDataset):
            return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]
        return _Evaluation(self, data)

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, ShardDataset):
            return super().get_test_dataloader(test_dataset)  # type: ignore[misc]
        return _Evaluation(self, test_dataset)

    def evaluation_loop(self: Any, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        with dataloader.running() if isinstance(dataloader, _Evaluation) else contextlib.nullcontext():
            return super().evaluation_loop(dataloader, *arguments, **options)  # type: ignore[misc]

    def evaluate(self: Any, eval_dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        with _own_batch_size(self, _to_evaluate(self, eval_dataset)):
            return super().evaluate(eval_dataset, *arguments, **options)  # type: ignore[misc]

    def predict(self: Any, test_dataset: Any, *arguments: Any, **options: Any) -> Any:
        with _own_batch_size(self, test_dataset):
            return super().predict(test_dataset, *arguments, **options)  # type: ignore[misc]


def _sharing_a_model(trainer: Any) -> int:
    """Return how many neighbouring ranks hold parts of one model, or of one sequence, and need the same batches."""
    tensor, context, sequence = (getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
    if sequence > 1:
        raise ValueError(
            f"sp_size={sequence} does not go with a ShardDataset: DeepSpeed's sequence parallelism deals a "
            "DataLoader's batches out anew. Use context parallelism, cp_size."
        )
    return int(tensor * context)


def _tell_ranks(trainer: Any, data: ShardDataset) -> None:
    args, size = trainer.args, _sharing_a_model(trainer)
    share = Share(Rank(args.process_index // size, args.world_size // size)) if size > 1 else None
    options_of(data).sharing.by_framework = share


def _tell_seed(data: ShardDataset, seed: int, data_seed: int | None) -> None:
    offer_seed(data, seed if data_seed is None else data_seed)
    if options_of(data).shuffle and data_seed not in (None, options_of(data).seed):
        raise ValueError(
            f"data_seed is {data_seed}, but this ShardDataset was given seed={options_of(data).seed}. Leave one of "
            f"them out, or give it seed={data_seed} too."
        )


def _saved_steps(checkpoint: str | None) -> dict[str, Any]:
    """Return what a checkpoint says of the dataset. The Trainer reads it only after it has counted the steps."""
    from transformers.trainer import TRAINER_STATE_NAME, TrainerState

    if checkpoint is None or not (path := Path(checkpoint, TRAINER_STATE_NAME)).is_file():
        return {}
    return dict(TrainerState.load_from_json(path).stateful_callbacks.get(_KEY, {}))


def _refuse_idle_options(args: Any, data: ShardDataset) -> None:
    """Raise for an option that asks for other batches than the dataset makes."""
    options, strategy = options_of(data), getattr(args, "train_sampling_strategy", "random")
    conflicts = [
        (args.auto_find_batch_size, "auto_find_batch_size", "give the dataset a batch_size or batch_limit that fits"),
        (args.dataloader_drop_last and options.tail != "drop", "dataloader_drop_last", 'give the dataset tail="drop"'),
        (
            strategy != "random" and (strategy != "sequential" or options.shuffle),
            f"train_sampling_strategy={strategy!r}",
            "choose the order with the dataset's shuffle=, batch_limit= and collate=Pad(bucket=)",
        ),
    ]
    for is_set, name, advice in conflicts:
        if is_set:
            raise ValueError(
                f"{name} cannot work, as a ShardDataset makes its own batches. Leave it out, and {advice}."
            )


def _samples_in_a_step(data: ShardDataset) -> float:
    """Return those of all ranks: in a full step, or on average where limits decide."""
    options = options_of(data)
    if options.limits:
        return data.num_samples / max(1, len(data))
    return options.global_size or (options.batch_size or 1) * rank_of(data).world


def _own_batch_size(trainer: Any, data: Any) -> contextlib.AbstractContextManager[None]:
    """The Trainer works out an evaluation's steps per second from the batch size in its arguments."""
    if not isinstance(data, ShardDataset):
        return contextlib.nullcontext()
    _tell_ranks(trainer, data)
    size = _samples_in_a_step(data) / rank_of(data).world / max(1, trainer.args.n_gpu)
    return _replaced(trainer.args, per_device_eval_batch_size=max(1, round(size)))


def _to_evaluate(trainer: Any, given: Any) -> Any:
    data = trainer.eval_dataset if given is None else given
    return trainer.eval_dataset[data] if isinstance(data, str) else data


class _Training:
    """The Trainer counts epochs and steps itself, and this puts the dataset there."""

    def __init__(self, trainer: Any, data: ShardDataset) -> None:
        _refuse_idle_options(trainer.args, data)
        _tell_ranks(trainer, data)
        if not trainer.is_in_train:
            _tell_seed(data, trainer.args.seed, trainer.args.data_seed)
        if steps_vary(data):
            raise ValueError(
                "the Trainer takes the same number of steps in every epoch and on every rank, but this may not. "
                'Leave out tail="exact", and with weights or epoch_size use batch_size in place of batch_limit.'
            )
        self._trainer, self._data, self._inputs = trainer, data, Inputs(trainer, data)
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
        _tell_ranks(trainer, data)
        self._pass, self._rank, self._inputs = FullPass(data), rank_of(data), Inputs(trainer, data)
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
    def running(self) -> Iterator[None]:
        """Stand in for three of the trainer's methods. This is done on the object, as a subclass may have its own."""
        trainer, args = self._trainer, self._trainer.args
        predict, count = trainer.prediction_step, getattr(trainer, "_get_num_items_in_batch", None)

        def prediction_step(*arguments: Any, **options: Any) -> Any:
            results = predict(*arguments, **options)
            self._has_loss = results[0] is not None  # it is then the first thing gathered
            return results

        def count_tokens(*arguments: Any, **options: Any) -> Any:
            # The Trainer divides by all ranks' tokens. Counting this batch's for each makes the loss its own mean.
            with _replaced(args, average_tokens_across_devices=False):
                own = count and count(*arguments, **options)
            return own * args.world_size if own is not None and args.average_tokens_across_devices else own

        methods = {"_get_num_items_in_batch": count_tokens} if args.world_size > 1 else {}
        with _replaced(trainer, gather_function=self.gather, prediction_step=prediction_step, **methods):
            yield

    def _over_the_model(self, loss: torch.Tensor) -> torch.Tensor:
        """Return the mean among the ranks that share this batch: each may have had a part of its sequences."""
        if (size := _sharing_a_model(self._trainer)) == 1:
            return loss
        losses: torch.Tensor = self._trainer.accelerator.gather(loss).view(-1, size)
        return losses[self._trainer.args.process_index // size].mean(0, keepdim=True)

    def gather(self, values: Any) -> Any:
        from accelerate.utils import gather_object, recursively_apply, send_to_device
        from transformers.trainer_pt_utils import nested_concat

        own = self._held.setdefault(self._calls, [])
        if self._calls == 0 and self._has_loss:  # repeated by the Trainer's own batch size
            values = self._over_the_model(values[:1]).repeat(self._samples)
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


@contextlib.contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes.keys() & vars(owner).keys()}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
