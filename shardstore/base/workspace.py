"""Where reading gets its memory and its threads."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from .values import Array

T = TypeVar("T")
R = TypeVar("R")


class Workspace:
    """Plain allocation, on the calling thread. Streaming overrides all of it."""

    requests = 0  # to a server, that may be under way
    stop = bytearray(1)  # set when nobody wants the results any more
    readers = 1  # loads that may be read side by side

    @property
    def cores(self) -> int:
        """The threads that a compiled kernel may use now."""
        return 1

    @property
    def scratch(self) -> "Workspace":
        """The workspace for what is dropped before a load is whole."""
        return self

    def count_read(self, size: int) -> None:
        """Note bytes that were read from a store."""

    def allocate(self, size: int) -> Array:
        """Return `size` uninitialised bytes that nothing else refers to."""
        return np.empty(size, np.uint8)

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `work` to each item, perhaps to several at once."""
        return [work(item) for item in items]


PLAIN = Workspace()
