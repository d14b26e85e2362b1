"""A cut as torch's own operations on a device, from a copy of its load and of some staged numbers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ...base.values import Array
from ...base.workspace import Workspace
from ...columns.gather import Gather, run_gathers
from ..batch.cut import Cut, Output
from .pinned import ALIGNMENT, Arena

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_split_copy: Callable[..., tuple[torch.Tensor, ...]] = torch.split_with_sizes_copy  # type: ignore[assignment]
_INDEX_BYTES = 12  # that an item of a run takes on the device while it is gathered


class _Place(NamedTuple):
    """Some bytes of the load's copy, or of the staged ones."""

    is_staged: bool
    start: int
    stop: int


class _Runs(NamedTuple):
    """Staged rows of int32s: each run's count, what to add to an item's number to find it, and to place it."""

    numbers: _Place
    items: int
    shifts: _Place | None
    fill: _Place | None


class _Job(NamedTuple):
    """Without `rows` or `runs`, the source is the result."""

    output: Output
    source: _Place | None
    width: int = 1
    rows: _Place | None = None
    runs: _Runs | None = None


class DeviceCut:
    """Planned on a thread, and run by the caller. What the device cannot cut is cut here, into the staged bytes."""

    def __init__(self, cut: Cut, load: Workspace, room: int, take: Callable[[int], Arena]) -> None:
        """`room` is the device's memory for indices. `take` gives a pinned buffer."""
        self.leaves_tensors, self._room, self._size = cut.leaves_tensors, room, 0
        self._load = load if isinstance(load, Arena) else None
        self._copies: list[tuple[Gather, _Place]] = []
        self._jobs = [self._plan(output) for output in cut.outputs if output.on_device]
        self.staged = take(self._size) if self._size else None
        if self.staged is not None:
            whole = self.staged.allocate(self._size)
            outs = [[whole[place.start : place.stop]] for _, place in self._copies]
            run_gathers([gather for gather, _ in self._copies], outs, load.cores)
        self._load, self._copies = None, []

    def _stage(self, gather: Gather, size: int) -> _Place:
        start = self._size + -self._size % ALIGNMENT
        self._copies.append((gather, place := _Place(True, start, start + size)))
        self._size = place.stop
        return place

    def _find(self, array: Array) -> _Place | None:
        start = self._load.find(array) if self._load else None
        return None if start is None else _Place(False, start, start + array.nbytes)

    def _numbers(self, array: Array) -> _Place:
        return self._find(array) or self._stage(Gather.whole(array.reshape(-1).view(np.uint8)), array.nbytes)

    def _plan(self, output: Output) -> _Job:
        gather, size = output.gather, sum(output.sizes)
        output = output._replace(gather=None)  # type: ignore[arg-type]
        if not size:
            return _Job(output, None)
        source = None if gather.source is None else self._find(gather.source)
        if source and gather.is_whole:
            return _Job(output, source)
        if source and gather.counts is None:
            return _Job(output, source, gather.width, self._numbers(gather.starts))
        counts, places = gather.counts, gather.places
        if source and source.start % math.gcd(gather.width, 8):  # the device reads it as words
            source = None
        if (source or gather.source is None) and counts is not None and places is not None:
            items, packed = int(counts.sum()), counts.cumsum() - counts
            reach = max(size, source.stop - source.start if source else 0) // gather.width
            if 0 < items * _INDEX_BYTES <= self._room and reach < 2**31:
                numbers = self._numbers(np.array([counts, gather.starts - packed, places - packed], np.int32))
                word = f"i{math.gcd(gather.width, 8)}"
                shifts = None if gather.shifts is None else self._numbers(gather.shifts.astype(word))
                pattern = np.frombuffer(gather.fill * (gather.width // max(1, len(gather.fill))), np.uint8)
                runs = _Runs(numbers, items, shifts, self._numbers(pattern) if gather.fill else None)
                return _Job(output, source, gather.width, None, runs)
        return _Job(output, self._stage(gather, size))

    def run(self, load: torch.Tensor, staged: torch.Tensor | None) -> None:
        """Make the outputs, each step's in memory of its own. Each call of torch counts: it lets go of the lock."""
        windows = _Windows(load, staged)
        for output, source, width, rows, runs in self._jobs:
            dtype, (first, *others) = getattr(torch, output.on_device or ""), output.shapes
            is_even = bool(first) and all(shape[1:] == first[1:] for shape in others)
            lengths = [shape[0] for shape in output.shapes] if is_even else list(map(math.prod, output.shapes))
            shape = first if not others else (sum(lengths), *first[1:]) if is_even else (sum(lengths),)
            if runs:
                values = _gather_runs(windows, runs, source, width, math.prod(shape) * dtype.itemsize)
                values = values.view(dtype).view(shape)
            elif source and rows:
                table = windows.at(source, dtype, (-1, width // dtype.itemsize))
                values = table.index_select(0, windows.at(rows, torch.int64, (-1,))).view(shape)
            else:
                values = windows.at(source or _Place(False, 0, 0), dtype, shape)
            if not others:
                output.made.append(values.detach() if runs or rows else values.clone())
            elif is_even:
                output.made.extend(_split_copy(values, lengths)[::-1])
            else:  # views, but each of its own memory
                output.made.extend(map(torch.Tensor.view, _split_copy(values, lengths)[::-1], output.shapes[::-1]))


class _Windows:
    """The load's copy and the staged bytes on the device. Their sizes are multiples of any dtype's."""

    def __init__(self, load: torch.Tensor, staged: torch.Tensor | None) -> None:
        self._bytes, self._typed = (load, staged), dict[tuple[bool, torch.dtype], torch.Tensor]()

    def at(self, place: _Place, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """Return a view. A first length of -1 takes as many as fit."""
        if (typed := self._typed.get((place.is_staged, dtype))) is None:
            typed = self._typed[place.is_staged, dtype] = self._bytes[place.is_staged].view(dtype)  # type: ignore[union-attr]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if shape[:1] == (-1,):
            shape = ((place.stop - place.start) // dtype.itemsize // strides[0], *shape[1:])
        return typed.as_strided(shape, strides, place.start // dtype.itemsize)


def _gather_runs(windows: _Windows, runs: _Runs, source: _Place | None, width: int, size: int) -> torch.Tensor:
    """Return `size` bytes, as flat integers that are as wide as an item allows."""
    word = _WORDS[math.gcd(width, 8)]
    row = width // word.itemsize
    counts, to_source, to_place = windows.at(
        runs.numbers, torch.int32, (3, (runs.numbers.stop - runs.numbers.start) // 12)
    )
    owners = torch.repeat_interleave(counts, output_size=runs.items)  # which does not wait, as it knows the size
    shifts = None if runs.shifts is None else windows.at(runs.shifts, word, (-1, 1)).index_select(0, owners)
    numbers = torch.arange(runs.items, dtype=torch.int32, device=owners.device) if source or runs.fill else owners
    if source is None:
        assert shifts is not None
        values = shifts
    else:
        values = windows.at(source, word, (-1, row)).index_select(0, to_source.index_select(0, owners).add_(numbers))
        values = values if shifts is None else values.add_(shifts)
    if runs.fill is not None:
        padded = windows.at(runs.fill, word, (row,)).repeat(size // width, 1)
        values = padded.index_copy_(0, to_place.index_select(0, owners).add_(numbers).long(), values)
    return values.view(-1)
