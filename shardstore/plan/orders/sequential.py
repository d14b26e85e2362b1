"""The dataset's own order, in every epoch."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..blocks import Runs
from ..partition import Interval
from .order import EpochOrder, Order, OrderOptions, Span


class Sequential(Order):
    name = "sequential"

    @staticmethod
    def serves(options: OrderOptions) -> bool:
        return not options.shuffle

    def draw(self, epoch: int, key: int) -> EpochOrder:
        return _Epoch(self)


class _Epoch(EpochOrder):
    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        for start, stop in intervals:
            yield Span(Runs(np.array([start]), np.array([stop])), stop - start)
