"""Batching tensors that have a class or attributes of their own, such as MONAI's MetaTensor."""

import sys
from typing import Any

import torch

from ...stream.batch.objects import ObjectBatcher


class Batcher(ObjectBatcher):
    """Stacks them. Without their class, each attribute of the result is a list with every sample's value."""

    def from_objects(self, tensors: list[Any]) -> Any:
        monai = sys.modules.get("monai.data")
        if monai and isinstance(tensors[0], monai.MetaTensor):  # torch.stack would give all the first one's affine
            return self.call("MONAI cannot stack these tensors", monai.list_data_collate, tensors)
        stacked = self.call("torch cannot stack these tensors", torch.stack, tensors)
        if type(stacked) is torch.Tensor:
            names = dict.fromkeys(name for tensor in tensors for name in vars(tensor))
            vars(stacked).update({name: [vars(tensor).get(name) for tensor in tensors] for name in names})
        return stacked
