"""What an evaluation changes, kept so that it can be put back."""

import random
from collections.abc import Iterable

import numpy as np
import torch


class Values:
    """A copy of some tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._pairs = [(tensor, tensor.detach().clone()) for tensor in tensors if tensor.layout == torch.strided]

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in self._pairs:
            if not torch.equal(tensor, value := value.to(tensor)):  # autograd counts each write
                if tensor.shape != value.shape:
                    tensor.data = torch.empty_like(value)
                tensor.copy_(value)


class Buffers:
    """A copy of a model's buffers, which its forward may change in place, resize or replace."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [(module, *named) for module in model.modules() for named in module._buffers.items()]
        self._values = Values(model.buffers())

    def restore(self) -> None:
        for module, name, old in self._places:
            new = module._buffers[name]
            if old is None or new is old:
                continue
            # A cache that has grown stays, as its module may have noted the new length.
            if name not in module._non_persistent_buffers_set or (new is not None and new.shape == old.shape):
                module._buffers[name] = old
        self._values.restore()


class Draws:
    """The state of Python's, numpy's and torch's global generators, with those of the GPUs that hold `tensors`."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        devices = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self._devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore(self) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
