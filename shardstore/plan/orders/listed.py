"""Orders that list an epoch's samples block by block, and then arrange that list window by window.

The list decides which samples an epoch holds, whatever the ranks. docs/order.md specifies it, and both arrangements.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...base.permutations import derive_key, hashes, permutation, permutations
from ...base.values import Array
from ...columns.gather import running_total
from ..blocks import Runs
from ..partition import Interval
from ..riffle import RIFFLED_FROM, Riffle
from .order import EpochOrder, Order, Span, Swept, look_up, room_for

PLACE_BYTES = 48  # of a listed sample in a window: its place in the list, in the arrangement and in what was read
SINGLE_WINDOW = 1024  # samples, where each fills a block. They are not read together, so this costs no memory.
_WINDOWS_AT_ONCE = 256  # each takes some numbers for each store of a mix


class Stretch(NamedTuple):
    """A part of a list: what to read, the rows of that in the list's order (None for all), and which copy each is.

    As in a `Span`, the functions may be called on any thread.
    """

    runs: Runs
    rows: Callable[[], Array] | None
    copies: Callable[[], Array]

    def at(self, length: int, places: Callable[[Array | None], Array]) -> Span:
        """Return the span of some of its places, which a function puts in the room that it is given."""

        def rows(room: Array | None, _: bool) -> Array:
            return places(room) if self.rows is None else look_up(self.rows(), places(room))

        return Span(self.runs, length, rows, copies=lambda: look_up(self.copies(), places(None)))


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
    def _labels(self) -> Callable[[tuple[int, ...]], Array]:
        """Those of a stretch. The latest are kept, since without windows each step asks again."""
        stretch = self._list.stretch

        @lru_cache(1)
        def labels(cuts: tuple[int, ...]) -> Array:
            return stretch(cuts).at(cuts[-1] - cuts[0], lambda _: np.arange(cuts[-1] - cuts[0])).labels()

        return labels

    def _window_key(self, offset: int) -> int:
        return derive_key(self._key, "window", offset)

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
                yield span
                start += span.length

    def sweep(self) -> Iterator[Swept]:
        bounds = [0]
        while bounds[-1] < self.order.length:
            low, high = self.window(bounds[-1])
            if len(bounds) > 1 and (high - bounds[0] >= RIFFLED_FROM or len(bounds) > _WINDOWS_AT_ONCE):
                yield self._windows(bounds)
                bounds = [low]
            bounds.append(high)
        if len(bounds) > 1:
            yield self._windows(bounds)

    def _windows(self, bounds: list[int]) -> Swept:
        """Do at once for small windows what `_span` does for one."""
        offsets = np.array(bounds)
        if len(bounds) == 2:
            return Swept(offsets, self._span(bounds[0], bounds[1], slice(0, bounds[1] - bounds[0])).samples())
        places = permutations(np.diff(offsets), [self._window_key(low) for low in bounds[:-1]])
        places += (offsets[:-1] - offsets[0]).repeat(np.diff(offsets))
        return Swept(offsets, self._list.stretch(tuple(bounds)).at(len(places), lambda _: places).samples())

    def _span(self, low: int, high: int, part: slice) -> Span:
        count, key = high - low, self._window_key(low)
        riffle = Riffle(count, key) if count >= RIFFLED_FROM else None

        def places(room: Array | None, shuffled_piles: bool = False) -> Array:
            room = room_for(count, room)
            return (riffle.order(room, shuffled_piles) if riffle else permutation(count, key, room))[part]

        def arranged(listed: Array, room: Array | None) -> Array:
            if riffle:
                riffle.shuffle_piles(listed)
            return look_up(listed, places(room, True))

        if not self.order.windowed:
            return Span.of(self._labels((low, high))[:, places(None)])
        runs, rows, copies = self._list.stretch((low, high))
        span = Span(runs, part.stop - part.start, places, riffle, lambda: arranged(copies(), None))
        return (span._replace(rows=lambda room, _: arranged(rows(), room), riffle=None) if rows else span).picked()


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
            yield self._span(low, high, range(step - low // size, last - low // size), evened, part)
            step = last

    def _span(self, low: int, high: int, steps: range, evened: bool, part: Callable[[int], slice]) -> Span:
        """Return the span of some of a window's steps, which are counted from its first."""
        grid, columns = _Grid(high - low, self._size, self._window_key(low)), part(self._size)
        full, rest = divmod(high - low, self._size)
        even = max(0, full - 1) if rest and evened else full
        rows, ends = slice(steps.start, min(steps.stop, even)), [np.empty(0, np.int64)]
        if steps.stop > even:
            ends += [end[part(len(end))] for end in grid.last_steps()[max(0, steps.start - even) : steps.stop - even]]
        late, early = np.concatenate(ends), len(steps[: max(0, even - steps.start)]) * (columns.stop - columns.start)
        extent = np.append(late, [grid.start(columns.start), grid.start(columns.stop) - 1]) if early else late
        first, last = int(extent.min()), int(extent.max()) + 1
        cuts = self._cuts_around(high - low, first, last)

        def places(room: Array | None) -> Array:
            found = room_for(early + len(late), room)
            grid.fill(found[:early], grid.rows()[rows], columns, cuts[0])
            found[early:] = late - cuts[0]
            return found

        if not self.order.windowed:
            return Span.of(self._labels(tuple(low + cut for cut in cuts))[:, places(None)])
        span = self._list.stretch(tuple(low + cut for cut in cuts)).at(early + len(late), places)
        return _pruned(span) if 1.1 * span.length < last - first else span

    def _cuts_around(self, count: int, first: int, last: int) -> Sequence[int]:
        """Return the cuts of a stretch that holds these of a window's places."""
        first, last = (first, last) if self.order.windowed else (0, count)
        if not (slabs := self._list.slabs):
            return first, last
        cuts = [count * number // slabs for number in range(slabs + 1)]
        return cuts[bisect_right(cuts, first) - 1 : bisect_right(cuts, last - 1) + 1]


class _Grid(NamedTuple):
    """A window's places, as columns."""

    places: int
    columns: int
    key: int

    def start(self, column: int) -> int:
        return column * self.places // self.columns

    def rows(self) -> Array:
        """Return the rows that every column has, in the order of the steps."""
        return permutation(self.places // self.columns, self.key)

    def fill(self, out: Array, rows: Array, columns: slice, origin: int = 0) -> None:
        """Write the places of these rows and columns, counted from `origin`."""
        bounds = np.arange(columns.start, columns.stop + 1) * self.places // self.columns
        heights = np.maximum(bounds[1:] - bounds[:-1], 1).view(np.uint64)
        turns = hashes(np.arange(columns.start, columns.stop, dtype=np.uint64), derive_key(self.key, "turns")) % heights
        narrow = np.min_scalar_type(2 * (self.places // self.columns + 1))
        depths = rows.astype(narrow)[:, None] + turns.astype(narrow)
        np.minimum(
            depths, depths - heights.astype(narrow), out=depths
        )  # the remainder: what is below zero wraps around
        np.add(depths, bounds[:-1] - origin, out=out.reshape(depths.shape), dtype=np.int64)

    def last_steps(self) -> list[Array]:
        """Return the steps that share the last row, and the places that are in no row."""
        full = self.places // self.columns
        rows = np.append(self.rows()[-1:], full)
        found = np.empty((len(rows), self.columns), np.int64)
        self.fill(found, rows, slice(0, self.columns))
        taller = np.diff(np.arange(self.columns + 1) * self.places // self.columns) > full
        left = np.sort(np.append(found[:-1], found[-1, taller]), kind="stable")  # it merges the two
        return [left[::2], left[1::2]] if full else [left]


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
