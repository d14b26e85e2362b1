"""A cache that is bounded in bytes."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Lru:
    """Keeps the most recently used values. It has no lock, which a fork could leave held: a race only wastes work."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._weight = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lru, (self.limit,)

    def peek(self, key: Hashable) -> Any:
        """Return the cached value, or None."""
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def get(self, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """Return the cached value, or call `make` for the value and its weight."""
        if (value := self.peek(key)) is not None:
            return value
        entry = make()
        if self._entries.setdefault(key, entry) is entry:
            self._weight += entry[1]
        with contextlib.suppress(KeyError):
            while self._weight > self.limit and len(self._entries) > 1:
                _, (_, weight) = self._entries.popitem(last=False)
                self._weight -= weight
        return entry[0]
