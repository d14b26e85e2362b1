"""Batches to a device. For CUDA they go through reused pinned buffers and a side stream, one step ahead."""

from collections.abc import Container, Iterator
from functools import cache, partial
from typing import Any

import torch

from ..base.sizes import MIB
from ..record import map_movable

_SEGMENT_BYTES = 4 * MIB  # a power of two, to which pinned allocations are rounded up
_SEGMENTS = 4
PINNED_BYTES = _SEGMENTS * _SEGMENT_BYTES


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all passes: the allocator keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


class CudaLink:
    """All that staging asks of CUDA. Every call names its device, so no context appears on another rank's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _side_stream(device)

    def pinned(self, size: int) -> torch.Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, like: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return torch.empty(like.shape, dtype=like.dtype, device=self.device)

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Start a copy on the side stream."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def mark(self) -> Any:
        """Return an event that follows all copies started so far."""
        with torch.cuda.device(self.device):
            return self._stream.record_event()

    def wait(self, event: Any) -> None:
        event.synchronize()

    def hand_over(self, event: Any, tensors: list[torch.Tensor]) -> None:
        """Make the caller's stream wait for the copies, and keep their memory until that stream is done with it."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(stream)


class Stager:
    """Copies tensors of any size through a ring of pinned segments."""

    def __init__(self, link: CudaLink, classes: Container[type], segment_bytes: int = _SEGMENT_BYTES) -> None:
        self._link, self._classes = link, classes
        self._segments = [link.pinned(segment_bytes) for _ in range(_SEGMENTS)]
        self._events: list[Any] = [None] * _SEGMENTS
        self._current = self._used = 0

    def _room(self, size: int) -> torch.Tensor:
        """Return up to `size` pinned bytes that no copy is reading."""
        if self._used >= len(self._segments[0]):
            self._events[self._current] = self._link.mark()
            self._current, self._used = (self._current + 1) % _SEGMENTS, 0
            if self._events[self._current] is not None:
                self._link.wait(self._events[self._current])
        room = self._segments[self._current][self._used : self._used + size]
        self._used += len(room)
        return room

    def _send(self, tensor: torch.Tensor, sent: list[torch.Tensor]) -> torch.Tensor:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
        if not plain or tensor.device.type != "cpu" or tensor.is_nested or tensor.grad_fn or not tensor.numel():
            return tensor.to(self._link.device)
        moved = self._link.empty(tensor)
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
        source, target = (each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in (flat, moved))
        done = 0
        while done < len(source):
            room = self._room(len(source) - done)
            room.copy_(source[done : done + len(room)])
            self._link.copy(room, target[done : done + len(room)])
            done += len(room)
        sent.append(moved)
        return moved.requires_grad_() if tensor.requires_grad else moved

    def _start(self, batch: Any) -> tuple[Any, Any, list[torch.Tensor]]:
        sent: list[torch.Tensor] = []

        def move(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return self._send(value, sent)
            return value.to(self._link.device)

        return map_movable(batch, move, self._classes), self._link.mark(), sent

    def _finish(self, batch: Any, event: Any, sent: list[torch.Tensor]) -> Any:
        self._link.hand_over(event, sent)
        return batch

    def run(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield each batch on the device, once the next one's copy has been started."""
        started = map(self._start, batches)
        pending = []
        try:
            while True:
                try:
                    pending.append(next(started))
                except Exception as error:  # the end, or an error that waits for its turn
                    if pending:
                        yield self._finish(*pending.pop())
                    if isinstance(error, StopIteration):
                        return
                    raise
                if len(pending) == 2:
                    yield self._finish(*pending.pop(0))
        finally:
            self._link.wait(self._link.mark())  # the pinned memory is about to be given back


def to_device(batches: Iterator[Any], device: torch.device, classes: Container[type]) -> Iterator[Any]:
    """Yield each batch on a device."""
    if device.type == "cuda":
        yield from Stager(CudaLink(device), classes).run(batches)
    else:
        yield from map(partial(map_movable, move=lambda value: value.to(device), classes=classes), batches)
