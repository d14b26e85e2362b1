"""All that the stream asks of CUDA. Only the caller's thread calls it, so a loop may capture CUDA graphs."""

from functools import cache
from typing import Any

import torch

from ...base.values import Array

_PORTABLE = 1  # pinned for every device


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class CudaLink:
    """Every call names its device, so that no context appears on another rank's."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._side = device, _side_stream(device)

    def pin(self, memory: Array) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), _PORTABLE))

    def unpin(self, memory: Array) -> None:
        """This waits until the GPU is idle."""
        with torch.cuda.device(self.device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data))

    def stream(self) -> Any:
        """Return the caller's stream. It has `record_event` and `wait_event`; an event, `query` and `synchronize`."""
        return torch.cuda.current_stream(self.device)

    def copy(self, pinned: Array, target: torch.Tensor, after: Any) -> Any:
        """Start a copy beside the caller's work, once an event has passed. Return the event that follows it."""
        self._side.wait_event(after)
        with torch.cuda.stream(self._side):
            target.copy_(torch.from_numpy(pinned), non_blocking=True)
        return self._side.record_event()

    def lend(self, tensor: Any, stream: Any) -> Any:
        """Keep a tensor's memory until another stream than its own has done with it."""
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            tensor.record_stream(stream)
        return tensor
