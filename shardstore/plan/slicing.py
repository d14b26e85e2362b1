"""Working on a number for each sample in little memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.values import Array

SLICE = 1 << 16  # blocks or samples that are worked on at once


def narrowest(largest: int) -> np.dtype[Any]:
    """Return the smallest signed integers that reach this far."""
    return np.min_scalar_type(-1 - largest)


def groups(bounds: Array) -> Iterator[tuple[int, int]]:
    """Yield ranges of the parts between these bounds: as many as fit a slice, or one.

    >>> list(groups(np.array([0, 10, 30_000, 70_000, 200_000])))
    [(0, 2), (2, 3), (3, 4)]
    """
    first = 0
    while first < len(bounds) - 1:
        last = max(first + 1, int(bounds.searchsorted(bounds[first] + SLICE, "right")) - 1)
        yield first, last
        first = last
