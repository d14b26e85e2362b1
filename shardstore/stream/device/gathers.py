"""A cut as torch's own operations on a device, from a copy of its load and of some staged numbers."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ...base.values import Array
from ...base.workspace import Workspace
from ...columns.gather import Gather, run_gathers
from ..batch.cut import Cut, Output, Shapes
from .pinned import ALIGNMENT, Arena

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_split_copy: Callable[..., tuple[torch.Tensor, ...]] = torch.split_with_sizes_copy  # type: ignore[assignment]
_INDEX_BYTES = 12  # that an item of a run takes on the device while it is gathered

_Place = tuple[bool, int]  # whether it is among the staged bytes or else in the load, and at which byte


class _View(NamedTuple):
    """An array on the device. The last three are the arguments of `as_strided`."""

    window: tuple[bool, torch.dtype]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Windows(dict[tuple[bool, torch.dtype], torch.Tensor]):
    """The load's copy and the staged bytes on the device, by dtype. Their sizes are multiples of any dtype's."""

    def __missing__(self, key: tuple[bool, torch.dtype]) -> torch.Tensor:
        return self.setdefault(key, self[key[0], torch.uint8].view(key[1]))

    def at(self, view: _View) -> torch.Tensor:
        return self[view.window].as_strided(*view[1:])


class _Rows(NamedTuple):
    table: _View
    rows: _View

    def gather(self, windows: _Windows) -> torch.Tensor:
        return windows.at(self.table).index_select(0, windows.at(self.rows))


class _Runs(NamedTuple):
    """A gather of runs. An item is a row of integers that are as wide as it allows."""

    source: _View | None
    numbers: _View  # rows of int32s: each run's count, and what to add to an item's number to find it and to place it
    items: int
    shifts: _View | None
    fill: _View | None
    places: int  # the items of the result, with those that are filled in
    dtype: torch.dtype

    def gather(self, windows: _Windows) -> torch.Tensor:
        counts, to_source, to_place = windows.at(self.numbers).unbind()
        owners = torch.repeat_interleave(counts, output_size=self.items)  # which does not wait, as it knows the size
        values = None if self.shifts is None else windows.at(self.shifts).index_select(0, owners)
        if self.source or self.fill:
            numbers = torch.arange(self.items, dtype=torch.int32, device=owners.device)
        if self.source:
            found = windows.at(self.source).index_select(0, to_source.index_select(0, owners).add_(numbers))
            values = found if values is None else found.add_(values)
        assert values is not None
        if self.fill:
            padded = windows.at(self.fill).repeat(self.places, 1)
            values = padded.index_copy_(0, to_place.index_select(0, owners).add_(numbers).long(), values)
        return values.view(-1).view(self.dtype)


class _Job(NamedTuple):
    """The values of all steps of one output. They are split along the first axis of `shape`, into `lengths`."""

    values: _View | _Rows | _Runs
    shape: tuple[int, ...]
    lengths: list[int] | None  # None for one step
    shapes: Shapes | None  # of the steps, unless the split gives those
    made: list[Any]


class DeviceCut:
    """Planned on a thread, and run by the caller. What the device cannot cut is cut here, into the staged bytes."""

    def __init__(self, cut: Cut, load: Workspace, room: int, take: Callable[[int], Arena]) -> None:
        """`room` is the device's memory for indices. `take` gives a pinned buffer."""
        self.leaves_tensors, self._room, self._size = cut.leaves_tensors, room, 0
        self._load = load if isinstance(load, Arena) else None
        self._copies: list[tuple[Gather, slice]] = []
        self._jobs = [self._plan(output) for output in cut.outputs if output.on_device]
        self.staged = take(self._size) if self._size else None
        if self.staged is not None:
            whole = self.staged.allocate(self._size)
            gathers, places = zip(*self._copies)
            run_gathers(gathers, [[whole[place]] for place in places], load.cores)
        self._load, self._copies = None, []

    def _stage(self, gather: Gather, size: int) -> _Place:
        start = self._size + -self._size % ALIGNMENT
        self._copies.append((gather, slice(start, start + size)))
        self._size = start + size
        return True, start

    def _find(self, array: Array | None) -> _Place | None:
        start = None if self._load is None or array is None else self._load.find(array)
        return None if start is None else (False, start)

    def _numbers(self, array: Array) -> _View:
        place = self._find(array) or self._stage(Gather.whole(array.reshape(-1).view(np.uint8)), array.nbytes)
        return _view(place, _WORDS[array.itemsize], array.shape)

    def _plan(self, output: Output) -> _Job:
        gather, _, shapes, name, sizes, made = output
        dtype, shape, size = getattr(torch, name or ""), shapes[0], sum(sizes)
        lengths, is_even = None, True
        if shapes[1:]:
            is_even = bool(shape) and all(other[1:] == shape[1:] for other in shapes)
            lengths = [other[0] for other in shapes] if is_even else list(map(math.prod, shapes))
            shape = (sum(lengths), *shape[1:] * is_even)
        source = self._find(gather.source) if size else (False, 0)
        if source and (gather.is_whole or not size):
            values: Any = _view(source, dtype, shape)
        elif source and gather.counts is None:
            values = _Rows(_items(source, gather, dtype), self._numbers(gather.starts))
        else:
            values = self._runs(gather, source, size, dtype) or _view(self._stage(gather, size), dtype, shape)
        return _Job(values, shape, lengths, None if is_even else shapes, made)

    def _runs(self, gather: Gather, source: _Place | None, size: int, dtype: torch.dtype) -> _Runs | None:
        """Return None where the host has to gather them."""
        array, width, starts, counts, places, shifts, fill = gather
        word = math.gcd(width, 8)
        if counts is None or places is None or (array is not None and (not source or source[1] % word)):
            return None
        items, packed = int(counts.sum()), counts.cumsum() - counts
        reach = max(size, 0 if array is None else array.nbytes) // width
        if not 0 < items * _INDEX_BYTES <= self._room or reach >= 2**31:
            return None
        return _Runs(
            source and _items(source, gather, _WORDS[word]),
            self._numbers(np.array([counts, starts - packed, places - packed], np.int32)),
            items,
            None if shifts is None else self._numbers(shifts.astype(f"i{word}")[:, None]),
            self._numbers(np.frombuffer(fill * (width // len(fill)), f"i{word}")) if fill else None,
            size // width,
            dtype,
        )

    def run(self, load: torch.Tensor, staged: torch.Tensor | None) -> None:
        """Make the outputs, each step's in memory of its own. Each call of torch counts: it lets go of the lock."""
        windows = _Windows({(False, torch.uint8): load, (True, torch.uint8): staged})  # type: ignore[dict-item]
        for values, shape, lengths, shapes, made in self._jobs:
            if lengths:
                every = windows.at(values) if isinstance(values, _View) else values.gather(windows).view(shape)
                parts = _split_copy(every, lengths)[::-1]
                made += map(torch.Tensor.view, parts, shapes[::-1]) if shapes else parts
            elif isinstance(values, _View):
                made.append(torch.as_strided_copy(windows[values.window], *values[1:]))
            else:
                made.append(values.gather(windows).view(shape).detach())


def _view(place: _Place, dtype: torch.dtype, shape: tuple[int, ...]) -> _View:
    return _View((place[0], dtype), shape, _strides(shape[1:]) if shape else (), place[1] // dtype.itemsize)


def _items(place: _Place, gather: Gather, dtype: torch.dtype) -> _View:
    """Return a gather's source, with a row for each item."""
    assert gather.source is not None
    return _view(place, dtype, (gather.source.nbytes // gather.width, gather.width // dtype.itemsize))


@lru_cache(maxsize=256)
def _strides(row: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(row[axis:]) for axis in range(len(row) + 1))
