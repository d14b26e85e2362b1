"""The CPU in a GPU's place. It takes the same buffers, transfers and operations, so the host's part can be measured."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardstore.stream import pipeline
from shardstore.stream.device import pinned


class PromptLink:
    """A `CudaLink` whose copies end at once. It is its own stream, and its own event."""

    def __init__(self, device: str = "cpu") -> None:
        self.device, self.transfers = torch.device(device), 0

    def __call__(self, device: torch.device) -> "PromptLink":
        return self

    def copy(self, source: Any, target: torch.Tensor, after: Any) -> "PromptLink":
        self.transfers += 1
        if target.is_cpu:
            target.numpy()[:] = source
        return self

    def _nothing(self, *_: Any) -> "PromptLink":
        return self

    pin = unpin = lend = stream = record_event = wait_event = query = synchronize = _nothing


@contextlib.contextmanager
def standing_in(link: Any) -> Iterator[Any]:
    """Have `device="cuda"` go over this link, with buffers of its own."""
    with (
        mock.patch.object(pipeline, "CudaLink", link),
        mock.patch.object(pinned, "_pools", {}),
        mock.patch.object(torch.cuda, "device_count", return_value=2),
    ):
        yield link


class Operations(TorchDispatchMode):
    """Counts torch's operations on this thread, but for those that only make a view."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not function.is_view
        return function(*args, **kwargs or {})
