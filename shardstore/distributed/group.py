"""The ranks that work out one result together, and fail together."""

import contextlib
import pickle
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from ..base.sizes import MIB
from ..errors import ShardstoreError
from .rank import Rank, group_rank, process_group, resolve_device, variable

T = TypeVar("T")
_MESSAGE_BYTES = 16 * MIB


class Group:
    """A process group, or this process alone where there is none. `device` is the one that NCCL should use."""

    def __init__(self, group: Any, device: torch.device | None) -> None:
        group = None if group is None else process_group(group)
        # Weakly: a group that outlives destroy_process_group() can hang the exit.
        self._given = None if group is None else weakref.ref(group)
        self.rank, self._device = Rank(0, 1), None
        if group_rank() is not None:
            self.rank = Rank(dist.get_rank(group), dist.get_world_size(group))
            # Not get_backend, which is "undefined" where init_process_group was left to choose.
            backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
            on_gpu = device is not None and device.type == "cuda"
            if backends.get("cuda") == "nccl" and (on_gpu or "cpu" not in backends):
                self._device = resolve_device(device if device is not None and on_gpu else torch.device("cuda"))
        elif (variable("WORLD_SIZE") or 1) > 1:
            raise ValueError(
                f"WORLD_SIZE is {variable('WORLD_SIZE')}, but the ranks cannot reach one another yet. "
                'Call torch.distributed.init_process_group("gloo") first, or "nccl" on GPUs.'
            )

    @property
    def _group(self) -> Any:
        if self._given is not None and self._given() is None:
            raise ValueError("the process group that this was made for has been destroyed")
        return self._given and self._given()

    def members(self) -> list[int]:
        """Return each rank's number in the whole job."""
        return [0] if group_rank() is None else dist.get_process_group_ranks(self._group or dist.group.WORLD)

    def exchange(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        if self.rank.world == 1:
            return [value]
        # NCCL sends through GPU memory, so a large value goes a piece at a time.
        data, size = pickle.dumps(value), max(1, _MESSAGE_BYTES // self.rank.world)
        lengths, pieces = zip(*self._all_gather((len(data), data[:size])))
        received = list(map(bytearray, pieces))
        for start in range(size, max(lengths), size):
            for whole, piece in zip(received, self._all_gather(data[start : start + size])):
                whole += piece
        return [pickle.loads(received.pop(0)) for _ in lengths]

    def _all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.rank.world
        with contextlib.nullcontext() if self._device is None else torch.cuda.device(self._device):
            dist.all_gather_object(values, value, group=self._group)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result of `work`. If it raises on any rank, all raise, and the group stays usable."""
        if self.rank.world == 1:
            return [work()]
        try:
            result = work()
            packed = cloudpickle.dumps(result)  # here, so that a result that cannot be sent fails on all ranks too
        except Exception as error:
            self.exchange((None, described(error)))
            raise
        outcomes: list[tuple[bytes, Any]] = self.exchange((packed, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise relayed(failure, rank)
        return [result if rank == self.rank.number else pickle.loads(data) for rank, (data, _) in enumerate(outcomes)]

    def check_same(self, what: str, value: Any, advice: str) -> None:
        """Raise on all ranks unless they agree."""
        values = self.exchange(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise ValueError(f"ranks 0 and {rank} have different {what}. {advice}")

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace a tensor with its sum over the ranks."""
        if self.rank.world > 1 and tensor.numel():
            sent = tensor.to(self._device or "cpu").contiguous()
            dist.all_reduce(sent, group=self._group)
            if sent.data_ptr() != tensor.data_ptr():
                tensor.copy_(sent)

    @torch.no_grad()
    def broadcast(self, *tensors: torch.Tensor) -> None:
        """Replace tensors with rank 0's. Small ones share a message."""
        if self.rank.world == 1:
            return
        bucket: list[torch.Tensor] = []
        size = 0
        for tensor in tensors:
            if tensor.layout != torch.strided:  # a sparse tensor's size in bytes may differ between the ranks
                first: Any = self.exchange(None if self.rank.number else tensor.detach().cpu())[0]
                if self.rank.number:
                    tensor.copy_(first)
            elif tensor.numel():
                bucket.append(tensor)
                size += tensor.nbytes
            if size >= _MESSAGE_BYTES:
                self._broadcast_bytes(bucket)
                bucket, size = [], 0
        if bucket:
            self._broadcast_bytes(bucket)

    def _broadcast_bytes(self, tensors: list[torch.Tensor]) -> None:
        """Every backend has bytes. Only a tensor that differs is written to, as autograd counts each write."""
        dense = [tensor.detach().to(self._device or "cpu").resolve_conj().contiguous() for tensor in tensors]
        mine = [each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in dense]
        sent = torch.cat(mine)
        dist.broadcast(sent, 0 if self._group is None else dist.get_global_rank(self._group, 0), group=self._group)
        if self.rank.number:
            for tensor, old, new in zip(tensors, mine, sent.split([len(each) for each in mine])):
                if not torch.equal(old, new):
                    tensor.copy_(new.clone().view(tensor.dtype).view(tensor.shape))


def described(error: BaseException) -> tuple[Any, str]:
    """Return an error as plain values. One that could not be sent would leave the other ranks waiting."""
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, ShardstoreError):
        return (type(error), (error.cause, *error.details), error.place, error.advice), trace
    return f"{type(error).__name__}: {error}", trace


def relayed(failure: tuple[Any, str], rank: int) -> Exception:
    """Return what to raise for another rank's `described` error."""
    parts, trace = failure
    if isinstance(parts, str):
        error: Exception = RuntimeError(f"rank {rank} failed: {parts}")
    else:
        kind, lines, place, advice = parts
        error = kind(*lines, place=(f"rank {rank} failed", *place), advice=advice)
    error.add_note(f"On rank {rank}:\n{trace}")
    return error
