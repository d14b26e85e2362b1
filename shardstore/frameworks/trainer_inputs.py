"""A ShardDataset's batch, as the collator of transformers' Trainer would have made it from the samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..columns.schema import Field
from ..stream.batch.padding import Padding
from ..stream.control import options_of
from ..stream.dataset import ShardDataset

_LABELS = ("label", "label_ids")  # the Trainer calls either "labels"


class Inputs:
    """Drops a batch's unused fields, names its labels, and gives the fields the Trainer's types."""

    def __init__(self, trainer: Any, data: ShardDataset) -> None:
        import transformers

        collator, options = trainer.data_collator, options_of(data)
        self._is_tokenized = type(collator) is transformers.DataCollatorWithPadding
        if options.single:
            raise ValueError(
                "this ShardDataset yields single samples, and the Trainer's own batch size is not used with it. "
                "Give the dataset batch_size=, batch_limit= or global_batch_size=."
            )
        if collator is not transformers.default_data_collator and not self._is_tokenized:
            raise ValueError(
                "a ShardDataset yields whole batches, so the Trainer's data_collator would not be used. Pass it to "
                "the dataset as collate=, and leave it out here."
            )
        self._is_padded = options.padding is not None
        self._trim = trainer._get_collator_with_removed_columns(lambda batches: batches[0])
        self._has_collator = options.collate is not None and not options.padding
        self._is_stacked = options.collate is None and options.transform is None
        self._is_as_stored = self._is_stacked and options.sample_transform is None
        # The Trainer's types follow a sample's Python types, which a batch no longer shows.
        sample = data.dataset[0] if data.num_samples and not self._has_collator else None
        self._sample = sample if isinstance(sample, Mapping) else {}
        if options.padding and options.transform is None and options.sample_transform is None:
            # A list that a sample has twice, as input_ids and as labels, is a field under its first name alone.
            names = [name for name, value in self._sample.items() if value is self._sample.get("labels")]
            _refuse_zeros_as_labels(options.padding, data.dataset.schema.get(names[0]) if names else None)

    def __call__(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise TypeError(f"the Trainer needs batches that are dicts, not a {type(batch).__name__}: use transform=")
        fields = self._trim([dict(batch)]).items()
        return {"labels" if name in _LABELS else name: self._typed(name, value) for name, value in fields}

    def _typed(self, name: str, values: Any) -> Any:
        values, one = _stacked(values) if self._is_stacked else values, self._sample.get(name)
        if self._has_collator or not isinstance(values, torch.Tensor) or values.is_complex():
            return values
        if name in _LABELS and self._is_as_stored and not self._is_tokenized:
            return _as_labels(name, values, one)
        is_cast = name in _LABELS or self._is_tokenized or (name == "labels" and self._is_padded)
        if values.is_floating_point() and (is_cast or _is_python_number(one)):
            return values.float() if values.dtype == torch.float64 else values
        return values.long() if values.dtype != torch.bool and is_cast else values


def _refuse_zeros_as_labels(padding: Padding, labels: Field | None) -> None:
    is_ragged = labels is not None and None in labels.shape and "int" in labels.dtype
    if is_ragged and padding.fill == 0 and "labels" not in padding.fills:
        raise ValueError(
            'Pad would fill "labels" with 0, and the loss would count that padding as class 0. The Trainer\'s own '
            'collators fill with -100, which losses ignore: use Pad(values={"labels": -100}), or name 0 there.'
        )


def _as_labels(name: str, values: torch.Tensor, one: Any) -> torch.Tensor:
    """The default collator makes class numbers int64, and all else, such as a row of 0 and 1 in `label`, float32."""
    if isinstance(one, torch.Tensor):
        if name == "label_ids" or values.numel() != len(values):
            return values
        values, one = values.flatten(), one.item()
    elif name == "label_ids":
        return values.float() if values.is_floating_point() else values.long()
    return values.long() if isinstance(one, int | np.integer) and not values.is_floating_point() else values.float()


def _is_python_number(value: Any) -> bool:
    return any(map(_is_python_number, value)) if isinstance(value, list | tuple) else type(value) in (int, float)


def _stacked(value: Any) -> Any:
    """Samples' lists are batched item by item, as torch does it. The Trainer's collator makes one tensor of them."""
    if not isinstance(value, list | tuple) or not value:
        return value
    items = list(map(_stacked, value))
    if not all(isinstance(item, torch.Tensor) and item.shape == items[0].shape for item in items):
        return value
    whole = torch.stack(items, 1)
    return whole.float() if whole.ndim == 2 and whole.dtype == torch.float64 else whole
