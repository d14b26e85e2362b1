"""Copying chosen rows, or runs of bytes, end to end."""

import math

import numpy as np

from ..base import engines
from ..base.values import Array

# Bytes, which parts of them, and the bytes to fill. The parts are rows of one width, or runs with starts and sizes.
Copy = tuple[Array, Array, Array | int, Array]

_SLICE_WORTHY = 100  # below this many units a run, an index for every unit beats a slice for every run
_RUNS_AT_ONCE = 1024  # an index takes up to 16 times what it picks, and this keeps it under 2 MB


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
    bounds = running_total(counts)
    numbers = np.repeat(starts - bounds[:-1], counts)
    numbers += np.arange(bounds[-1])
    return numbers


def gather(copies: list[Copy]) -> None:
    """Carry out copies. Their numbers must be contiguous int64s."""
    if engines.native:
        engines.kernels.gather(copies)
        return
    for source, starts, sizes, out in copies:
        if len(out) and isinstance(sizes, int):  # "clip" spares numpy a buffered copy
            source.reshape(-1, sizes).take(starts, 0, out.reshape(-1, sizes), "clip")
        elif len(out):
            _copy_runs(source, starts, np.asarray(sizes), out)


def _copy_runs(source: Array, starts: Array, sizes: Array, out: Array) -> None:
    unit = math.gcd(np.gcd.reduce(starts), np.gcd.reduce(sizes))  # a node's features, say
    units, done = source[: len(source) - len(source) % unit].reshape(-1, unit), 0
    for first in range(0, len(starts), _RUNS_AT_ONCE):
        these, lengths = starts[first : first + _RUNS_AT_ONCE], sizes[first : first + _RUNS_AT_ONCE]
        total = int(lengths.sum())
        if total < _SLICE_WORTHY * unit * len(these):
            index = expand_runs(these // unit, lengths // unit)
            units.take(index, 0, out[done : done + total].reshape(-1, unit), "clip")
            done += total
        else:
            origin, target = source.data, out.data
            for start, size in zip(these.tolist(), lengths.tolist()):
                target[done : done + size] = origin[start : start + size]
                done += size
