"""Orders that list an epoch's samples block by block, and then arrange that list window by window.

The list decides which samples an epoch holds, whatever the ranks. docs/order.md specifies it, and both arrangements.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...base.permutations import derive_key, hashes, permutation
from ...base.values import Array
from ...columns.gather import running_total
from ..blocks import Runs
from ..partition import Interval
from ..riffle import RIFFLED_FROM, Riffle
from .order import EpochOrder, Order, Span

PLACE_BYTES = 48  # of a listed sample in a window: its place in the list, in the arrangement and in what was read
SINGLE_WINDOW = 1024  # samples, where each fills a block. They are not read together, so this costs no memory.


class Stretch(NamedTuple):
    """A part of a list: what to read, the rows of that in the list's order (None for all), and which copy each is."""

    runs: Runs
    rows: Array | None
    copies: Callable[[], Array]

    def at(self, places: Array) -> Span:
        """Return the span of some of its places."""
        rows = places if self.rows is None else self.rows[places]
        return Span(self.runs, len(places), lambda *_: rows.copy(), copies=lambda: self.copies()[places])


class EpochList(ABC):
    """One epoch's samples, with those of a block together."""

    slabs = 0  # the equal parts of a window in which stores take turns, if there are several

    @abstractmethod
    def windows(self, low: int, high: int) -> int:
        """Return into how many windows a part of the list is cut."""

    @abstractmethod
    def edge(self, low: int, high: int, number: int, windows: int) -> int:
        """Return where one of those starts."""

    @abstractmethod
    def stretch(self, cuts: tuple[int, ...]) -> Stretch:
        """Return the list from the first cut to the last. The stores take turns between each two."""


class Listed(Order):
    place_bytes = PLACE_BYTES

    @abstractmethod
    def list(self, epoch: int, key: int) -> EpochList: ...

    def draw(self, epoch: int, key: int) -> EpochOrder:
        return (Columns if self.options.global_size else _Shuffled)(self, epoch, key)


class _Arranged(EpochOrder):
    def __init__(self, order: Listed, epoch: int, key: int) -> None:
        super().__init__(order)
        self._listed, self._epoch, self._key = order, epoch, key
        self._cuts = [0, order.length]

    @cached_property
    def _list(self) -> EpochList:
        return self._listed.list(self._epoch, self._key)

    @cached_property
    def _stretch(self) -> Callable[[tuple[int, ...]], Stretch]:
        # Without windows, each step asks again.
        return self._list.stretch if self.order.windowed else lru_cache(1)(self._list.stretch)

    def _snapped(self, edge: int) -> int:
        return edge

    def window(self, offset: int) -> Interval:
        share = bisect_right(self._cuts, offset)
        low, high = self._cuts[share - 1], self._cuts[share]
        count = self._list.windows(low, high)

        def edge(number: int) -> int:
            return high if number == count else self._snapped(self._list.edge(low, high, number, count))

        number = bisect_right(range(count), offset, key=edge)
        return edge(number - 1), edge(number)


class _Shuffled(_Arranged):
    """Each rank has a part of the list, and each window of that is shuffled."""

    def separate(self, cuts: Sequence[int]) -> None:
        self._cuts = [0, *cuts, self.order.length]

    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        for start, stop in intervals:
            while start < stop:
                low, high = self.window(start)
                span = self._span(low, high, slice(start - low, min(stop, high) - low))
                yield span.picked() if self.order.windowed else Span.of(span.labels())
                start += span.length

    def _span(self, low: int, high: int, part: slice) -> Span:
        stretch, key = self._stretch((low, high)), derive_key(self._key, "window", low)
        riffle = Riffle(high - low, key) if high - low >= RIFFLED_FROM else None

        def places(room: Array | None = None, shuffled_piles: bool = False) -> Array:
            return (riffle.order(room, shuffled_piles) if riffle else permutation(high - low, key, room))[part]

        if stretch.rows is not None:
            return stretch.at(places())
        return Span(stretch.runs, part.stop - part.start, places, riffle, lambda: stretch.copies()[places()])


class Columns(_Arranged):
    """Each window is cut into a column for each place of a global batch, and a step takes one sample of every column.

    So a batch draws evenly on all blocks of the window, and a rank, which has some adjacent columns, reads only theirs.
    """

    def __init__(self, order: Listed, epoch: int, key: int) -> None:
        super().__init__(order, epoch, key)
        self._size = order.options.global_size or 1

    def _snapped(self, edge: int) -> int:
        """A window holds whole steps, and the last one both of the steps that are evened out."""
        return min(edge // self._size, max(0, self.order.length // self._size - 1)) * self._size

    def spans(self, intervals: Sequence[Interval]) -> Iterator[Span]:
        raise NotImplementedError("its ranks take parts of steps")

    def parts(self, steps: range, evened: bool, part: Callable[[int], slice]) -> Iterator[Span]:
        """Yield the spans of a part of each of these steps. `part` chooses it by the step's size."""
        size, step = self._size, steps.start
        while step < steps.stop:
            low, high = self.window(min(step * size, self.order.length - 1))
            last = min(steps.stop, -(-high // size))
            places = self._places(low, high, slice(step - low // size, last - low // size), evened, part)
            yield self._span(low, high, places)
            step = last

    def _places(self, low: int, high: int, steps: slice, evened: bool, part: Callable[[int], slice]) -> Array:
        size, key = self._size, derive_key(self._key, "window", low)
        full, rest = divmod(high - low, size)
        order = np.append(permutation(full, key), full)

        def places(columns: slice, rows: Array) -> tuple[Array, Array]:
            numbers = np.arange(columns.start, columns.stop + 1)
            bounds = numbers * (high - low) // size
            heights = np.diff(bounds)
            turns = hashes(numbers[:-1].view(np.uint64), derive_key(key, "turns")) % np.maximum(heights, 1).view(
                np.uint64
            )
            depths = rows[:, None] + turns.view(np.int64)
            depths -= heights * (depths >= heights)
            depths += bounds[:-1]
            return depths, heights

        even = full if not (rest and evened) else max(0, full - 1)
        found = [places(part(size), order[:even][steps])[0].reshape(-1)]
        if steps.stop > even:
            depths, heights = places(slice(0, size), order[even:])
            left = np.sort(np.append(depths[:-1], depths[-1, heights > full]))
            ends = [left[::2], left[1::2]] if full else [left]
            found += [end[part(len(end))] for end in ends[max(0, steps.start - even) : steps.stop - even]]
        return np.concatenate(found)

    def _span(self, low: int, high: int, places: Array) -> Span:
        first, last = (int(places.min()), int(places.max()) + 1) if self.order.windowed else (0, high - low)
        cuts = [first, last]
        if slabs := self._list.slabs:
            grid = [(high - low) * number // slabs for number in range(slabs + 1)]
            cuts = grid[bisect_right(grid, first) - 1 : bisect_right(grid, last - 1) + 1]
        stretch = self._stretch(tuple(low + cut for cut in cuts))
        span = stretch.at(places - cuts[0])
        if not self.order.windowed:
            return Span.of(span.labels())
        return _pruned(span) if 1.1 * len(places) < last - first else span


def _pruned(span: Span) -> Span:
    """Leave out the runs from which no row is taken."""
    assert span.rows is not None
    (starts, stops), rows = span.runs, span.rows(None, False)
    owners = running_total(stops - starts).searchsorted(rows, "right") - 1
    used = np.bincount(owners, minlength=len(starts)) > 0
    rows -= running_total((stops - starts) * ~used)[owners]
    return span._replace(runs=Runs(starts[used], stops[used]), rows=lambda *_: rows.copy())


def most_bytes(samples: Array, weights: Array, count: int, times: Array | int = 1) -> int:
    """Bound the weight of blocks that yield `count` samples in all, given each one's, if each comes so many `times`."""
    rates = weights / np.maximum(samples, 1)
    mean = float((weights * times).sum() / max(1, (samples * times).sum()))
    tried = (mean, 1.25 * mean, 2 * mean, float(rates.max(initial=0)))
    return int(min(rate * count + (np.maximum(weights - rate * samples, 0) * times).sum() for rate in tried)) + 1
