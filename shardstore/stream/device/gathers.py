"""A cut as torch's own operations on a device, from a copy of its load and of some staged numbers."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from ...base.values import Array
from ...base.workspace import Workspace
from ...columns.gather import Gather, run_gathers
from ..batch.cut import Cut, Output
from .pinned import ALIGNMENT, Arena

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_split_copy: Callable[..., tuple[torch.Tensor, ...]] = torch.split_with_sizes_copy  # type: ignore[assignment]
_INDEX_BYTES, _PLACE_BYTES = 12, 8  # that an item of a run takes on the device while it is found, and placed in padding

_Place = tuple[bool, int]  # whether it is among the staged bytes or else in the load, and at which byte
_Window = tuple[bool, torch.dtype]  # all of the one or the other, as a flat tensor
_Slice = tuple[tuple[int, ...], tuple[int, ...], int]  # a shape, strides and an offset, as `as_strided` takes them
_View = tuple[_Window, _Slice]


class _Windows(dict[_Window, torch.Tensor]):
    """The load's copy and the staged bytes on the device. Their sizes are multiples of any dtype's."""

    def __missing__(self, key: _Window) -> torch.Tensor:
        return self.setdefault(key, self[key[0], torch.uint8].view(key[1]))

    def at(self, view: _View) -> torch.Tensor:
        return self[view[0]].as_strided(*view[1])


class _Rows(NamedTuple):
    """A gather of single items. Here and in `_Runs`, an item is a row of integers that are as wide as it allows."""

    source: _View
    rows: _View

    def gather(self, windows: _Windows) -> torch.Tensor:
        return windows.at(self.source).index_select(0, windows.at(self.rows))


class _Runs(NamedTuple):
    source: _View | None
    numbers: _View  # rows of int32s: each run's count, and what to add to an item's number to find it and to place it
    items: int
    shifts: _View | None
    fill: _View | None
    places: int  # the items of the result, with those that are filled in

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
        return values


class _Job(NamedTuple):
    """One output. Its values lie in a window, unless they have to be gathered first."""

    window: _Window
    gathered: _Rows | _Runs | None
    slices: list[_Slice]  # each step's
    lengths: list[int] | None  # with these, there is one slice, which they split along its first axis
    made: list[Any]

    def run(self, windows: _Windows) -> None:
        """Each step's tensor gets memory of its own. Each call of torch counts: it lets go of the lock."""
        window, gathered, slices, lengths, made = self
        values = windows[window] if gathered is None else gathered.gather(windows).view(-1).view(window[1])
        if lengths:
            made += _split_copy(values.as_strided(*slices[0]), lengths)[::-1]
        elif gathered is None or slices[1:]:
            made += [torch.as_strided_copy(values, *one) for one in slices[::-1]]
        else:
            made.append(values.as_strided(*slices[0]).detach())


class DeviceCut:
    """Planned on a thread, and run by the caller. What the device cannot cut is cut here, into the staged bytes."""

    def __init__(self, cut: Cut, load: Workspace, room: int, take: Callable[[int], Arena]) -> None:
        """`room` is the device's memory for what a gather needs besides its result. `take` gives a pinned buffer."""
        self.leaves_tensors, self._room = cut.leaves_tensors, room
        self._load = load if isinstance(load, Arena) else None
        # A step that was joined from two loads is the first of the staged bytes.
        joined = self._load if self._load and self._load.buffer.is_staging else None
        self._size = joined.used if joined else 0
        self._copies: list[tuple[Gather, slice]] = []
        self._jobs = [self._plan(output) for output in cut.outputs if output.on_device]
        if joined and self._size > len(joined.whole):
            self._copies.append((Gather.whole(joined.whole[: joined.used]), slice(joined.used)))
            joined = None
        self.staged = joined or take(self._size) if self._size else None
        if self.staged and self._copies:
            gathers, places = zip(*self._copies)
            self.staged.used = self._size
            run_gathers(gathers, [[self.staged.whole[place]] for place in places], load.cores)
        self._load, self._copies = None, []

    def run(self, load: torch.Tensor, staged: torch.Tensor | None) -> list[list[torch.Tensor]]:
        """Make the outputs, and return the lists from which they are handed out."""
        windows = _Windows({(False, torch.uint8): load, (True, torch.uint8): staged})  # type: ignore[dict-item]
        for job in self._jobs:
            job.run(windows)
        return [job.made for job in self._jobs]

    def _stage(self, gather: Gather, size: int) -> _Place:
        start = self._size + -self._size % ALIGNMENT
        self._copies.append((gather, slice(start, start + size)))
        self._size = start + size
        return True, start

    def _find(self, array: Array | None) -> _Place | None:
        if self._load is None or array is None or (start := self._load.find(array)) is None:
            return None
        return self._load.buffer.is_staging, start

    def _numbers(self, array: Array) -> _View:
        place = self._find(array) or self._stage(Gather.whole(array.reshape(-1).view(np.uint8)), array.nbytes)
        return _view(place, array.itemsize, array.shape)

    def _plan(self, output: Output) -> _Job:
        gather, _, shapes, name, sizes, made = output
        dtype, size, first = getattr(torch, name or ""), sum(sizes), shapes[0]
        place, gathered = self._find(gather.source) if size else (False, 0), None
        if size and not (place and gather.is_whole):
            if place and _has_a_run_for_each(gather, sizes):
                starts = (place[1] + gather.width * gather.starts).tolist()
                return _Job(
                    (place[0], dtype), None, list(map(_slice, starts, repeat(dtype.itemsize), shapes)), None, made
                )
            gathered = self._on_device(gather, place, size)
            place = (False, 0) if gathered else self._stage(gather, size)
        assert place is not None
        lengths = None
        if first and shapes[1:] and all(shape[1:] == first[1:] for shape in shapes):
            lengths = [shape[0] for shape in shapes]
            shapes = [(sum(lengths), *first[1:])]
        slices = list(map(_slice, accumulate(sizes, initial=place[1]), repeat(dtype.itemsize), shapes))
        return _Job((place[0], dtype), gathered, slices, lengths, made)

    def _on_device(self, gather: Gather, place: _Place | None, size: int) -> _Rows | _Runs | None:
        """Return how the device carries out a gather, or None where the host has to."""
        array, width, starts, counts, places, shifts, fill = gather
        word, source = math.gcd(width, 8), None
        if array is not None:
            if place is None or place[1] % word:
                return None
            source = _view(place, word, (array.nbytes // width, width // word))
        if counts is None or places is None:
            return source and _Rows(source, self._numbers(starts))
        items, packed = int(counts.sum()), counts.cumsum() - counts
        each = _INDEX_BYTES + (_PLACE_BYTES + width) * bool(fill) + width * (shifts is not None)
        if not 0 < items * each <= self._room or max(size, 0 if array is None else array.nbytes) // width >= 2**31:
            return None
        return _Runs(
            source,
            self._numbers(np.array([counts, starts - packed, places - packed], np.int32)),
            items,
            None if shifts is None else self._numbers(shifts.astype(f"i{word}")[:, None]),
            self._numbers(np.frombuffer(fill * (width // len(fill)), f"i{word}")) if fill else None,
            size // width,
        )


def _has_a_run_for_each(gather: Gather, sizes: list[int]) -> bool:
    """Whether each step's values lie together in the source as they are, so that no index is needed."""
    if gather.counts is None or len(gather.counts) != len(sizes) or gather.shifts is not None:
        return False
    return not gather.fill and (gather.counts * gather.width).tolist() == sizes


def _view(place: _Place, word: int, shape: tuple[int, ...]) -> _View:
    return (place[0], _WORDS[word]), _slice(place[1], word, shape)


def _slice(start: int, itemsize: int, shape: tuple[int, ...]) -> _Slice:
    return shape, _strides(shape[1:]) if shape else (), start // itemsize


@lru_cache(maxsize=256)
def _strides(row: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(row[axis:]) for axis in range(len(row) + 1))
