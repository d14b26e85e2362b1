"""Batches to a device. For CUDA they go through pinned buffers and a side stream, on a thread, a step ahead."""

from collections.abc import Container, Iterator
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from ..base.sizes import MIB
from ..read.threads import ReadThreads
from ..record import map_movable

_SEGMENT_BYTES = 4 * MIB  # a power of two, to which pinned allocations are rounded up
_SEGMENTS = 4
PINNED_BYTES = _SEGMENTS * _SEGMENT_BYTES

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # bytes on the host, and their place on the device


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
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self.device)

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

    def _send(self, pairs: Pairs) -> Any:
        """Copy bytes to the device, and return the event that follows them. This runs on the thread."""
        with torch.inference_mode():  # which may write to any tensor, in whatever mode the caller made it
            for source, target in pairs:
                done = 0
                while done < len(source):
                    room = self._room(len(source) - done)
                    np.copyto(room.numpy(), source[done : done + len(room)].numpy())  # torch would start more threads
                    self._link.copy(room, target[done : done + len(room)])
                    done += len(room)
        return self._link.mark()

    def _place(self, value: Any, pairs: Pairs) -> Any:
        """Return what a value will be on the device, and note the copy that is to fill it."""
        plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized
        if not plain or value.device.type != "cpu" or value.is_nested or value.grad_fn or not value.numel():
            return value.to(self._link.device)
        dense = value.detach().resolve_conj().resolve_neg()
        if not dense.permute(sorted(range(dense.ndim), key=dense.stride, reverse=True)).is_contiguous():
            dense = dense.clone()  # as `to` does, this keeps the order of the axes in memory
        moved = self._link.empty(dense)
        source, target = (each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in (dense, moved.data))
        pairs.append((source, target))
        return moved.requires_grad_() if value.requires_grad else moved

    def run(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield each batch on the device, once the next one's copy has been started."""
        jobs: SimpleQueue[Pairs | None] = SimpleQueue()
        threads = ReadThreads(1, 0)
        events = threads.ahead(map(self._send, iter(jobs.get, None)), 2)

        def start() -> tuple[Any, list[torch.Tensor]]:
            pairs: Pairs = []
            batch = map_movable(next(batches), partial(self._place, pairs=pairs), self._classes)
            jobs.put(pairs)
            return batch, [target for _, target in pairs]

        def finish(batch: Any, targets: list[torch.Tensor], event: Any) -> Any:
            self._link.hand_over(event, targets)
            return batch

        pending: list[tuple[Any, list[torch.Tensor]]] = []
        try:
            while True:
                # Before the next is made: a transform may use the same buffer again.
                event = next(events) if pending else None
                try:
                    pending.append(start())
                except Exception as error:  # the end, or an error that waits for its turn
                    if pending:
                        yield finish(*pending.pop(), event)
                    if isinstance(error, StopIteration):
                        return
                    raise
                if len(pending) == 2:
                    yield finish(*pending.pop(0), event)
        finally:
            jobs.put(None)
            threads.close()
            self._link.wait(self._link.mark())  # the pinned memory is about to be given back


def to_device(batches: Iterator[Any], device: torch.device, classes: Container[type]) -> Iterator[Any]:
    """Yield each batch on a device."""
    if device.type == "cuda":
        yield from Stager(CudaLink(device), classes).run(batches)
    else:
        yield from map(partial(map_movable, move=lambda value: value.to(device), classes=classes), batches)
