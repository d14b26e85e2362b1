"""The ranks that work out one result together, and fail together."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from .errors import ShardstoreError
from .ranks import Place, group_place, resolve_device, variable

T = TypeVar("T")


class Team:
    """A process group, or this process alone where there is none. `device` is the one that NCCL should use."""

    def __init__(self, group: Any, device: torch.device | None) -> None:
        self._group = group
        self.place, self._device = Place(0, 1), None
        if group_place() is not None:
            if dist.get_rank(group) < 0:
                raise ValueError("this process is not a member of the group that it passed")
            self.place = Place(dist.get_rank(group), dist.get_world_size(group))
            backend = str(dist.get_backend(group))
            if "nccl" in backend and (backend == "nccl" or (device is not None and device.type == "cuda")):
                self._device = resolve_device(
                    device if device is not None and device.type == "cuda" else torch.device("cuda")
                )
        elif (variable("WORLD_SIZE") or 1) > 1:
            raise ValueError(
                f"WORLD_SIZE is {variable('WORLD_SIZE')}, but the ranks cannot reach one another yet. "
                'Call torch.distributed.init_process_group("gloo") first, or "nccl" on GPUs.'
            )

    def exchange(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        if self.place.world == 1:
            return [value]
        values: list[Any] = [None] * self.place.world
        with contextlib.nullcontext() if self._device is None else torch.cuda.device(self._device):
            dist.all_gather_object(values, value, group=self._group)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result of `work`. If it raises on any rank, all raise, and the group stays usable."""
        if self.place.world == 1:
            return [work()]
        try:
            result = work()
            packed = cloudpickle.dumps(result)  # here, so that a result that cannot be sent fails on all ranks too
        except Exception as error:
            ours = isinstance(error, ShardstoreError)
            summary = str(error) if ours else f"{type(error).__name__}: {error}"
            self.exchange((None, (type(error) if ours else RuntimeError, summary, traceback.format_exc())))
            raise
        outcomes: list[tuple[bytes, Any]] = self.exchange((packed, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                kind, summary, trace = failure
                relayed = kind(f"rank {rank} failed: {summary}")
                relayed.add_note(f"On rank {rank}:\n{trace}")
                raise relayed
        return [result if rank == self.place.rank else pickle.loads(data) for rank, (data, _) in enumerate(outcomes)]

    def check_same(self, what: str, value: Any, advice: str) -> None:
        """Raise on all ranks unless they agree."""
        values = self.exchange(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise ValueError(f"ranks 0 and {rank} have different {what}. {advice}")

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace a tensor with its sum over the ranks."""
        self._in_place(tensor, lambda sent: dist.all_reduce(sent, group=self._group))

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Replace a tensor with rank 0's."""

        def send(sent: torch.Tensor) -> None:
            first = 0 if self._group is None else dist.get_global_rank(self._group, 0)
            dist.broadcast(sent.view(-1).view(torch.uint8), first, group=self._group)  # every backend has bytes

        if tensor.layout == torch.strided:
            self._in_place(tensor, send)
        elif self.place.world > 1:  # a sparse tensor's size in bytes may differ between the ranks
            mine: Any = None if self.place.rank else tensor.detach().cpu()
            with torch.no_grad():
                tensor.copy_(self.exchange(mine)[0])

    def _in_place(self, tensor: torch.Tensor, operation: Callable[[torch.Tensor], object]) -> None:
        if self.place.world > 1 and tensor.numel():
            sent = tensor.detach().to(self._device or "cpu").contiguous()
            operation(sent)
            if sent.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(sent)
