"""Where reading gets its memory and its threads."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from .values import Array

T = TypeVar("T")
R = TypeVar("R")


class Workspace:
    """Plain allocation, on the calling thread. Streaming overrides both."""

    def allocate(self, size: int) -> Array:
        """Return `size` uninitialised bytes that nothing else refers to."""
        return np.empty(size, np.uint8)

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `work` to each item, perhaps to several at once."""
        return [work(item) for item in items]


PLAIN = Workspace()
