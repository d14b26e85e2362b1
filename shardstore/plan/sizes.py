"""Each sample's size under `batch_limit` and `Pad(bucket=)`, and what follows from those for any batch."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..base.values import Array
from .orders.order import Order
from .position import SAMPLES, Limits
from .slicing import SLICE, narrowest

_BATCH_BYTES = 32  # its bounds, while an epoch is packed
_DROPPED_BITS = 16  # of a float32. What is left tells ratios apart that differ by a hundredth.


class Sizes:
    """The sizes of an order's samples. `measure` returns an int64 row for each of some names, and is asked late.

    >>> from .orders.order import OrderOptions
    >>> from ..base.selection import Run
    >>> from .orders.registry import make_order
    >>> rows = {"tokens": [3, 4, 9, 1, 2], "bytes": [30, 40, 90, 10, 20]}
    >>> order = make_order([], Run(0, 5), OrderOptions(False, 0, 1))
    >>> sizes = Sizes(lambda names: np.array([rows[name] for name in names]), order, (("tokens", 8),))
    >>> sizes.most_samples(), sizes.most_bytes(), sizes.oversized()
    (3, 90, (array([2]), {'tokens': 8}))
    """

    def __init__(self, measure: Callable[[Sequence[str]], Array], order: Order, limits: Limits) -> None:
        self._measure, self._order, self._limits = measure, order, dict(limits)
        self._rows: dict[str, Array] = {}
        wanted = [*self._limits, "bytes" if limits else None, order.options.bucket]
        self._own = list(dict.fromkeys(name for name in wanted if name))

    def table(self, names: Sequence[str]) -> list[Array]:
        """Return a row of narrow integers for each name. Lengths are rounded up to the multiple of any padding."""
        # One scan serves all of its own names. A saved state may bring others.
        if missing := [name for name in dict.fromkeys([*self._own, *names]) if name not in (SAMPLES, *self._rows)]:
            for name, row in zip(missing, self._measure(missing)):
                if name != "bytes" and (multiple := self._order.options.padding) > 1:
                    row += multiple - 1
                    row //= multiple
                    row *= multiple
                self._rows[name] = row.astype(narrowest(int(row.max(initial=0))))
        return [
            np.broadcast_to(np.int8(1), self._order.count) if name == SAMPLES else self._rows[name] for name in names
        ]

    def _limited(self) -> list[tuple[Array, int]]:
        return list(zip(self.table(list(self._limits)), self._limits.values()))

    def most_samples(self) -> int:
        """Return a bound on the samples of a batch."""
        return self._most(SAMPLES)

    def most_bytes(self) -> int:
        """Return a bound on the bytes of a batch's samples."""
        return self._most("bytes")

    def _most(self, name: str) -> int:
        (values,), copies = self.table([name]), self._order.most_copies
        bound = min(_most_within(values, row, limit, copies) for row, limit in self._limited())
        return max(bound, int(values.max(initial=0)))  # an oversized sample goes alone

    def most_padded_bytes(self) -> int:
        """Return a bound on the bytes of a batch in which each sample is as large as the largest."""
        (nbytes,) = self.table(["bytes"])
        parts = [slice(first, first + SLICE) for first in range(0, len(nbytes), SLICE)]
        bounds = (
            limit * max(((nbytes[part] / np.maximum(row[part], 1)).max() for part in parts), default=0)
            for row, limit in self._limited()
        )
        return max(int(min(bounds)), int(nbytes.max(initial=0)))

    def oversized(self) -> tuple[Array, dict[str, int]]:
        """Return the samples that break a limit by themselves, and those limits."""
        rows = zip(self._limits, self._limited())
        broken = {name: limit for name, (row, limit) in rows if int(row.max(initial=0)) > limit}
        over = np.zeros(self._order.count * bool(broken), bool)
        for row, limit in zip(self.table(list(broken)), broken.values()):
            over |= row > limit
        return np.flatnonzero(over), broken

    @property
    def nbytes(self) -> int:
        """The most that it holds, together with what measuring or planning an epoch does."""
        order, kept = self._order, sum(row.nbytes for row in self.table(self._own))
        measuring = 8 * order.count * len(self._own)
        if not self._limits:
            return kept + measuring
        # The line has two numbers for each offset. A later leg copies one of them at a time, and takes two masks.
        line = order.length * (3 * narrowest(max(order.length, order.count)).itemsize + 2) + order.line_bytes
        separating = order.count * (8 + max(row.itemsize for row, _ in self._limited())) + order.line_bytes
        return kept + max(measuring, separating, line + _BATCH_BYTES * self._most_batches())

    def _most_batches(self) -> int:
        """A batch and the sample after it break a limit, and a sample is in two such sets at most."""
        order, padded = self._order, bool(self._order.options.padding)  # where an empty sample counts 1
        totals = (
            (min(int(row.sum()) * order.most_copies, int(row.max(initial=0)) * order.length) + padded * order.length)
            / limit
            for row, limit in self._limited()
        )
        batches = 2 * sum(totals)
        if padded:  # that sum then bounds the sum of 1 / (a batch's samples + 1)
            batches += math.sqrt(batches * order.length)
        return min(order.length, int(batches) + 1)


def _most_within(values: Array, sizes: Array, limit: int, copies: int) -> int:
    """Bound the sum of `values` over samples whose `sizes` fit a limit: take those with the most value for their size.

    They are not sorted, but counted in bins by that ratio.
    """
    bins = 1 << (31 - _DROPPED_BITS)
    value_in, size_in, best_in = np.zeros((3, bins))
    for first in range(0, len(values), SLICE):
        value, size = (row[first : first + SLICE].astype(np.float64) for row in (values, sizes))
        ratios = value / np.maximum(size, 1e-9)
        own = (ratios.astype(np.float32).view(np.int32) >> _DROPPED_BITS).astype(np.intp)
        value_in += np.bincount(own, value, bins)
        size_in += np.bincount(own, size, bins)
        np.maximum.at(best_in, own, ratios)
    value_in, size_in = copies * value_in[::-1], copies * size_in[::-1]
    room = np.maximum(limit - (size_in.cumsum() - size_in), 0)
    return int(np.where(size_in <= room, value_in, np.minimum(value_in, room * best_in[::-1])).sum() * (1 + 1e-9))
