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
        gather, size = output.gather, sum(output.sizes())
        output = output._replace(gather=None)  # type: ignore[arg-type]
        if not size:
            return _Job(output, None)
        source = None if gather.source is None else self._find(gather.source)
        if source and gather.is_whole:
            return _Job(output, source)
        if source and gather.counts is None:
            return _Job(output, source, gather.width, self._numbers(gather.starts))
        counts, places = gather.counts, gather.places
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

    def run(self, load: torch.Tensor | None, staged: torch.Tensor | None, device: torch.device) -> None:
        """Make the outputs, each step's in memory of its own."""

        def at(place: _Place, dtype: torch.dtype, width: int = 0) -> torch.Tensor:
            window = staged if place.is_staged else load
            assert window is not None
            if not width:
                return window[place.start : place.stop].view(dtype)
            stop = place.stop - (place.stop - place.start) % width
            return window[place.start : stop].view(dtype).view(-1, width // dtype.itemsize)

        for output, source, width, rows, runs in self._jobs:
            dtype, word = getattr(torch, output.on_device or ""), _WORDS[math.gcd(width, 8)]
            if runs:
                values = _gather_runs(at, runs, source and at(source, word, width), word, width, output)
            elif source and rows:
                values = at(source, word, width).index_select(0, at(rows, torch.int64))
            elif source:
                values = at(source, torch.uint8)
            else:
                output.made.extend(torch.empty(shape, dtype=dtype, device=device) for shape in output.shapes[::-1])
                continue
            output.made.extend(
                _divided(values.view(-1).view(torch.uint8).view(dtype), output, bool(runs or rows))[::-1]
            )


def _gather_runs(
    at: Callable[..., torch.Tensor],
    runs: _Runs,
    source: torch.Tensor | None,
    word: torch.dtype,
    width: int,
    output: Output,
) -> torch.Tensor:
    counts, to_source, to_place = at(runs.numbers, torch.int32).view(3, -1)
    owners = torch.repeat_interleave(counts, output_size=runs.items)  # which does not wait, as it knows the size
    shifts = None if runs.shifts is None else at(runs.shifts, word).index_select(0, owners).view(-1, 1)
    numbers = torch.arange(runs.items, dtype=torch.int32, device=owners.device)
    if source is None:
        assert shifts is not None
        values = shifts
    else:
        values = source.index_select(0, to_source.index_select(0, owners).add_(numbers))
        values = values if shifts is None else values.add_(shifts)
    if runs.fill is None:
        return values
    padded = at(runs.fill, word).repeat(sum(output.sizes()) // width, 1)
    return padded.index_copy_(0, to_place.index_select(0, owners).add_(numbers).long(), values)


def _divided(values: torch.Tensor, output: Output, is_own: bool) -> list[torch.Tensor]:
    """Return each step's part of some flat values, as a tensor that is no view of another."""
    shapes = output.shapes
    if not shapes[1:]:
        return [values.view(shapes[0]).detach() if is_own else values.view(shapes[0]).clone()]
    if shapes[0] and len({shape[1:] for shape in shapes}) == 1:
        lengths = [shape[0] for shape in shapes]
        return list(_split_copy(values.view(sum(lengths), *shapes[0][1:]), lengths))
    parts = values.split_with_sizes(list(map(math.prod, shapes)))
    return [part.view(shape).clone() for part, shape in zip(parts, shapes)]
