"""A shuffle of many rows that can be carried out within the processor's caches.

Taking small rows in a plain random order costs a cache miss for each, which is most of an epoch's time. Here the rows
are cut into piles, each pile is shuffled, and then round after round takes the next row of every pile, in a random
order of the piles. A pile fits in the cache, and so do the tops of all piles. It mixes no worse than a plain shuffle:
every round draws evenly from the whole.
"""

from functools import cached_property

import numpy as np

from ..base.permutations import derive_key, hashes, permutation
from ..base.values import Array

RIFFLED_FROM = 1 << 16  # rows: fewer are shuffled fast in any way

_PILES = 256
_ORDERS = 64  # of the piles. With a mask on top, each round picks one of 16,384.
_ROUNDS_AT_ONCE = 128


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

    def shuffle_piles(self, rows: Array) -> None:
        """Do the first half of the work to an array of `count` rows, in place."""
        (order, cuts), height = self._within, self.height
        hand = np.empty_like(rows[:height])
        for number, cut in enumerate(cuts.tolist()):
            pile = rows[number * height : (number + 1) * height]
            np.concatenate([pile[cut:], pile[:cut]], out=hand)
            hand.take(order, 0, pile, "clip")

    def order(self, room: Array | None = None, shuffled_piles: bool = False) -> Array:
        """Return the row for each place: as it was, or after `shuffle_piles`. `room` is 8 * count bytes to use."""
        height, piled = self.height, self.height * _PILES
        order = np.empty(self.count, np.int64) if room is None else room.view(np.int64)
        orders = self._bits("orders", _ORDERS * _PILES).reshape(_ORDERS, -1).argsort(stable=True)
        picks, masks = self._draw("picks", height, _ORDERS), self._draw("masks", height, _PILES)
        for first in range(0, height, _ROUNDS_AT_ONCE):
            rounds = np.arange(first, min(first + _ROUNDS_AT_ONCE, height))
            piles = orders[picks[rounds]] ^ masks[rounds, None]
            if shuffled_piles:
                depths = rounds[:, None]
            else:
                depths = (self._within[0][rounds, None] + self._within[1][piles]) % height
            piles *= height
            np.add(piles, depths, out=order[first * _PILES :][: piles.size].reshape(piles.shape))
        # The rows that are in no pile are neighbours. Each takes a place of its own, whose row moves to the end.
        spare = np.arange(self.count - piled)
        if len(spare):
            gap = piled // len(spare)
            places = permutation(len(spare), derive_key(self._key, "spare")) * gap + self._draw("gaps", len(spare), gap)
            order[piled:] = order[places]
            order[places] = piled + spare
        return order
