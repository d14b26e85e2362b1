"""A shuffle of many rows that can be carried out within the processor's caches.

Taking small rows in a plain random order costs a cache miss for each, which is most of an epoch's time. Here the rows
are cut into piles, each pile is shuffled, and then round after round takes the next row of every pile, in a random
order of the piles. A pile fits in the cache, and so do the tops of all piles. It mixes no worse than a plain shuffle:
every round draws evenly from the whole.
"""

from functools import cached_property

import numpy as np

from ..base import engines
from ..base.permutations import derive_key, hashes, permutation
from ..base.values import Array
from ..base.workspace import PLAIN, Workspace

RIFFLED_FROM = 1 << 16  # rows: fewer are shuffled fast in any way

_PILES = 256
_ORDERS = 64  # of the piles. With a mask on top, each round picks one of 16,384.
_ROUNDS_AT_ONCE = 128
_DEALERS = 2  # threads. More would not be faster, as writing the order is all that they do.
_ROOM_BYTES = 8 << 20  # each thread holds a copy of a pile


class Riffle:
    """A permutation of the numbers below `count`.

    >>> riffle, numbers = Riffle(100_000, derive_key("example")), np.arange(100_000)
    >>> riffle.order()[:4].tolist()
    [8572, 90364, 26976, 29144]
    >>> riffle.shuffle_piles(numbers)
    >>> numbers[riffle.order(shuffled_piles=True)[:4]].tolist()
    [8572, 90364, 26976, 29144]
    """

    def __init__(self, count: int, key: int) -> None:
        self.count, self._key = count, key
        self.height = (count // _PILES - 1) | 1  # odd, or the piles' tops would compete for the same cache sets

    def _bits(self, purpose: str, count: int) -> Array:
        return hashes(np.arange(count, dtype=np.uint64), derive_key(self._key, purpose))

    def _draw(self, purpose: str, count: int, below: int) -> Array:
        return (self._bits(purpose, count) % np.uint64(below)).view(np.int64)

    @cached_property
    def _within(self) -> tuple[Array, Array]:
        """One order for all piles, and where each pile is cut first. An order for each would cost more than moving."""
        return permutation(self.height, derive_key(self._key, "pile")), self._draw("cuts", _PILES, self.height)

    def shuffle_piles(self, rows: Array, space: Workspace = PLAIN) -> None:
        """Do the first half of the work to a contiguous array of `count` rows, in place."""
        (order, cuts), height = self._within, self.height
        if engines.native:
            size = rows[:height].nbytes
            room = space.scratch.allocate(size * max(1, min(space.cores, _ROOM_BYTES // size)))
            engines.kernels.shuffle_piles(rows, size // height, order, cuts, room)
            return
        for number, cut in enumerate(cuts.tolist()):
            pile = rows[number * height : (number + 1) * height]
            np.roll(pile, -cut, axis=0).take(order, 0, pile, "clip")

    def order(self, room: Array | None = None, shuffled_piles: bool = False) -> Array:
        """Return the row for each place: as it was, or after `shuffle_piles`. `room` is 8 * count bytes to use."""
        height, piled = self.height, self.height * _PILES
        order = np.empty(self.count, np.int64) if room is None else room.view(np.int64)
        orders = self._bits("orders", _ORDERS * _PILES).reshape(_ORDERS, -1).argsort()  # no two hashes are equal
        picks, masks = self._draw("picks", height, _ORDERS), self._draw("masks", height, _PILES)
        depths, cuts = (np.arange(height), np.zeros(_PILES, np.int64)) if shuffled_piles else self._within
        (engines.kernels.deal if engines.native else _deal)(orders, picks, masks, depths, cuts, order, _DEALERS)
        # The rows that are in no pile are neighbours. Each takes a place of its own, whose row moves to the end.
        spare = np.arange(self.count - piled)
        if len(spare):
            gap = piled // len(spare)
            places = permutation(len(spare), derive_key(self._key, "spare")) * gap + self._draw("gaps", len(spare), gap)
            order[piled:] = order[places]
            order[places] = piled + spare
        return order


def _deal(orders: Array, picks: Array, masks: Array, depths: Array, cuts: Array, out: Array, _: int) -> None:
    for first in range(0, len(picks), _ROUNDS_AT_ONCE):
        rounds = slice(first, first + _ROUNDS_AT_ONCE)
        piles = orders[picks[rounds]] ^ masks[rounds, None]
        below = (depths[rounds, None] + cuts[piles]) % len(picks) if cuts.any() else depths[rounds, None]
        out[first * _PILES :][: piles.size] = (piles * len(picks) + below).ravel()
