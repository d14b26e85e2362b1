"""Copying chosen rows, or runs of them, described as plain data. A kernel, numpy or a GPU can carry that out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import engines
from ..base.values import Array

_ZERO = np.zeros(1, np.int64)
_SLICE_WORTHY = 100  # below this many items a run, an index for every item beats a slice for every run
_RUNS_AT_ONCE = 1024  # which keeps such an index under a megabyte


class Gather(NamedTuple):
    """Runs of a source's items, which fill some arrays as if those lay end to end. Numbers are contiguous int64s."""

    source: Array | None  # bytes. None has zeros without end.
    width: int  # the bytes of an item
    starts: Array
    counts: Array | None = None  # None: each run is one item, and they go side by side
    places: Array | None = None  # where each run goes. They ascend.
    shifts: Array | None = None  # added to a run's items, which are then integers of 1, 4 or 8 bytes
    fill: bytes = b""  # repeated between the runs

    @classmethod
    def whole(cls, source: Array) -> "Gather":
        """Return the gather that copies all of some bytes."""
        return cls(source, 1, _ZERO, np.array([len(source)]), _ZERO)

    @property
    def is_whole(self) -> bool:
        return self.starts is _ZERO


def running_total(sizes: Array) -> Array:
    """Return the n + 1 bounds of n consecutive segments."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def expand_runs(starts: Array, counts: Array) -> Array:
    """Return every number of these runs.

    >>> expand_runs(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    numbers = (starts + counts - counts.cumsum()).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def runs_of(numbers: Array) -> tuple[Array, Array]:
    """Return where the runs of consecutive numbers start and stop. There must be one."""
    breaks = np.flatnonzero(np.diff(numbers) != 1)
    return numbers[np.append(0, breaks + 1)], numbers[np.append(breaks, -1)] + 1


def run_gathers(gathers: Sequence[Gather], outs: Sequence[Sequence[Array]], cores: int = 1) -> None:
    """Carry out each gather, into its contiguous arrays.

    >>> outs = [np.empty(3, np.uint8), np.empty(2, np.uint8)]
    >>> starts, counts, places = np.array([[4, 0], [2, 1], [0, 3]])
    >>> run_gathers([Gather(np.arange(9, dtype=np.uint8), 1, starts, counts, places, fill=b"\\x09")], [outs])
    >>> [out.tolist() for out in outs]
    [[4, 5, 9], [0, 9]]
    """
    if engines.native:
        engines.kernels.gather(tuple(gathers), tuple(map(tuple, outs)), cores)
        return
    for gather, arrays in zip(gathers, outs):
        if flat := [array.reshape(-1).view(np.uint8) for array in arrays if array.size]:
            whole = np.empty(sum(map(len, flat)), np.uint8) if flat[1:] else flat[0]
            _gather(gather, whole.reshape(-1, gather.width))
            for out, start in zip(flat if flat[1:] else (), running_total(np.array(list(map(len, flat)))).tolist()):
                out[:] = whole[start : start + len(out)]


def _gather(gather: Gather, out: Array) -> None:
    source, width, starts, counts, places, shifts, fill = gather
    items = None if source is None else source[: len(source) - len(source) % width].reshape(-1, width)
    if counts is None or places is None:
        assert items is not None
        items.take(starts, 0, out, "clip")  # "clip" spares numpy a buffered copy
        return
    if fill:
        out.reshape(-1, len(fill))[:] = np.frombuffer(fill, np.uint8)
    for part in (slice(first, first + _RUNS_AT_ONCE) for first in range(0, len(starts), _RUNS_AT_ONCE)):
        sizes, added = counts[part], np.zeros_like(counts[part]) if shifts is None else shifts[part]
        if sizes.sum() < _SLICE_WORTHY * len(sizes):
            copies = [
                (expand_runs(starts[part], sizes), expand_runs(places[part], sizes), added.repeat(sizes)[:, None])
            ]
        else:
            runs = zip(starts[part].tolist(), places[part].tolist(), sizes.tolist(), added)
            copies = [(slice(a, a + size), slice(b, b + size), shift) for a, b, size, shift in runs]  # type: ignore[misc]
        for origin, target, shift in copies:
            out[target] = 0 if items is None else items[origin]
            if shifts is not None:
                out.view(f"u{width}")[target] += shift.astype(f"u{width}")
