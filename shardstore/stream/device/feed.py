"""Loads and batches on their way to a GPU. It is copied to on a side stream, and never waited for while it keeps up."""

import contextlib
from collections import deque
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch

from ...base.workspace import PLAIN, Workspace
from ...columns.gather import Gather, run_gathers
from ...distributed.rank import decode_threads
from ...record import map_movable
from ..batch.cut import Cut
from ..budget import MemoryBudget
from ..functions import Step
from .cuda import CudaLink
from .gathers import DeviceCut
from .pinned import ALIGNMENT, Arena, pinned_pool, with_spare

_STAGED_AHEAD = 3  # copies of staged bytes that may be under way


class _Transfer(NamedTuple):
    slot: int
    window: torch.Tensor
    copied: Any  # an event
    arena: Arena  # which must not be filled again before that


class _Ring:
    """Windows on the device that are used in turn, so its memory stays flat however far the host runs ahead."""

    def __init__(self, link: CudaLink, slots: int) -> None:
        self.slots, self._link, self._turn = slots, link, 0
        self.windows: list[torch.Tensor | None] = [None] * slots
        self._unused: list[Any] = [None] * slots  # for each, the event after its last use

    def send(self, arena: Arena) -> _Transfer:
        link, slot, self._turn = self._link, self._turn, (self._turn + 1) % self.slots
        pinned_pool().pin(arena, link)
        if (window := self.windows[slot]) is None or len(window) < arena.used:
            size = min(len(arena.whole), with_spare(arena.used))
            size += ALIGNMENT - size % ALIGNMENT
            with torch.inference_mode(False):  # a later batch may be asked for outside of it
                window = self.windows[slot] = torch.empty(size, dtype=torch.uint8, device=link.device)
            self._unused[slot] = link.stream().record_event()  # earlier work may still use that memory
        copied = link.copy(arena.whole[: arena.used], window[: arena.used], self._unused[slot])
        return _Transfer(slot, window, copied, arena)

    def done(self, transfer: _Transfer, stream: Any) -> None:
        self._unused[transfer.slot] = stream.record_event()


class DeviceFeed:
    """`arena`, `staging` and `plan` are for threads. All else is for the caller's."""

    def __init__(self, link: CudaLink, budget: MemoryBudget, classes: Container[type]) -> None:
        self._link, self._budget, self._classes, self._pool = link, budget, classes, pinned_pool()
        self._loads, self._staging = _Ring(link, min(2, budget.loads_ahead)), _Ring(link, 1)
        # For indices. Of what the loads leave on the device, a cut takes a quarter, and its staged bytes as much.
        self._room = max(0, budget.memory - self._loads.slots * budget.load_bytes) // 3
        self._most_staged = budget.memory // 8  # under way
        self._arrived: dict[int, Arena] = {}
        self._sent = 0
        self._open: deque[_Transfer] = deque()  # loads that are still to be cut from
        self._ended: deque[tuple[_Transfer, Callable[[], None]]] = deque()  # and those whose copy may be under way
        self._staged: deque[_Transfer] = deque()
        self._stream: Any = None
        self._made: list[list[torch.Tensor]] = []  # tensors that are still to be handed out
        self._lent_to: list[Any] = []
        self._cores = decode_threads()
        self._pool.set_budget(self, budget.memory)

    @contextlib.contextmanager
    def arena(self, number: int, scratch: Workspace) -> Iterator[Arena]:
        """Give the buffer to read a load into."""
        yield (arena := self._pool.take(self._budget.load_bytes, scratch))
        self._arrived[number] = arena

    def staging(self, size: int, scratch: Workspace = PLAIN) -> Arena:
        """Return a buffer for what the host puts together."""
        return self._pool.take(size, scratch, is_staging=True)

    def plan(self, cut: Cut, load: Workspace) -> DeviceCut:
        return DeviceCut(cut, load, self._room, self.staging)

    def catch_up(self, is_idle: bool = False) -> None:
        """Start the copies that can start, and free the buffers of those that have ended.

        A copy waits only for the window before the last. So it is waited for if reading cannot go on without it.
        """
        while self._sent in self._arrived and len(self._open) < self._loads.slots:
            self._current()
            self._open.append(self._loads.send(self._arrived.pop(self._sent)))
            self._sent += 1
        while self._ended:
            if is_idle or len(self._ended) == self._budget.loads_ahead:
                self._ended[0][0].copied.synchronize()
            elif not self._ended[0][0].copied.query():
                break
            release = self._ended.popleft()[1]  # which lets go of its buffer first
            release()

    def cut(self, plan: DeviceCut | None, values: Iterator[Any]) -> Iterator[Any]:
        """Cut on the device, and return the values that then follow."""
        if plan is None:
            return values
        self.catch_up()
        stream, load = self._current(), self._open[0]
        stream.wait_event(load.copied)
        self._make_room(size := plan.staged.used if plan.staged else 0)
        with self._on_device(plan.staged) as staged, torch.inference_mode(False):
            self._made = [*filter(None, self._made), *plan.run(load.window, staged)]
        plan.staged, self._lent_to = None, [stream]
        if size > self._most_staged:  # there is no memory for a second such buffer
            self._make_room(0)
        return map(partial(self._hand_out, plan.leaves_tensors), repeat(values))

    def _hand_out(self, leaves_tensors: bool, values: Iterator[Any]) -> Any:
        if self._ended or (self._arrived and len(self._open) < self._loads.slots):
            self.catch_up()
        self._current()  # first, since building a batch may run operations of its own
        value = next(values)
        if not leaves_tensors:
            return value
        return value._replace(value=self.send(value.value)) if type(value) is Step else self.send(value)

    def _current(self) -> Any:
        """Return the caller's stream. A new one first catches up with the one before, and is lent all that is held."""
        stream, before = self._link.stream(), self._stream
        if before is not None and stream != before:
            stream.wait_event(before.record_event())
            held: list[list[Any]] = [self._loads.windows, self._staging.windows]
            if stream not in self._lent_to:  # once, as a loop may go back and forth at each step
                held += self._made
                self._lent_to.append(stream)
            for tensor in chain.from_iterable(held):
                self._link.lend(tensor, stream)
        self._stream = stream
        return stream

    def end_load(self, release: Callable[[], None]) -> None:
        """Say that nothing more is cut from the oldest load. `release` is called when its buffer is free."""
        self.catch_up()
        (stream := self._current()).wait_event(self._open[0].copied)  # if nothing was cut from it, nothing has waited
        self._loads.done(self._open[0], stream)
        self._ended.append((self._open.popleft(), release))
        self.catch_up()

    @contextlib.contextmanager
    def _on_device(self, arena: Arena | None) -> Iterator[torch.Tensor | None]:
        if arena is None:
            yield None
            return
        self._staged.append(transfer := self._staging.send(arena))
        self._stream.wait_event(transfer.copied)
        yield transfer.window
        self._staging.done(transfer, self._stream)

    def _make_room(self, size: int) -> None:
        """Free the staged bytes whose copies have ended, and wait if too many are under way."""
        staged = self._staged
        while staged and (
            len(staged) >= _STAGED_AHEAD
            or size + sum(one.arena.used for one in staged) > self._most_staged
            or staged[0].copied.query()
        ):
            staged[0].copied.synchronize()
            staged.popleft()  # only now, since another thread may take its buffer at once

    def send(self, batch: Any) -> Any:
        """Return a batch with all its tensors on the device, by one copy."""
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._current()
        batch = map_movable(batch, partial(self._place, pairs), self._classes)
        if pairs:
            size = sum(len(source) + ALIGNMENT for source, _ in pairs)
            self._make_room(size)
            arena = self.staging(size)
            places = [(arena.allocate(len(source)), arena.used) for source, _ in pairs]
            run_gathers(
                [Gather.whole(source.numpy()) for source, _ in pairs], [[out] for out, _ in places], self._cores
            )
            with self._on_device(arena) as staged:
                for (_, target), (_, stop) in zip(pairs, places):
                    target.copy_(staged[stop - len(target) : stop])  # type: ignore[index]
        return batch

    def _place(self, pairs: list[tuple[torch.Tensor, torch.Tensor]], value: Any) -> Any:
        """Return what a value will be on the device, and note the bytes that are to fill it."""
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized
        if not is_plain or not value.is_cpu or value.is_nested or value.grad_fn:
            return value.to(self._link.device)
        dense = value.detach().resolve_conj().resolve_neg()
        if not dense.permute(sorted(range(dense.ndim), key=dense.stride, reverse=True)).is_contiguous():
            dense = dense.clone()  # as `to` does, this keeps the order of the axes in memory
        moved = torch.empty_strided(dense.shape, dense.stride(), dtype=dense.dtype, device=self._link.device)
        if dense.numel():
            source, target = (each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in (dense, moved.data))
            pairs.append((source, target))
        return moved.requires_grad_() if value.requires_grad else moved

    def close(self) -> None:
        """Wait for the copies that are under way: their buffers are about to be used again."""
        self._pool.set_budget(self, 0)
        for transfer in (*self._open, *(transfer for transfer, _ in self._ended), *self._staged):
            transfer.copied.synchronize()
        for held in (self._arrived, self._open, self._ended, self._staged):
            held.clear()
