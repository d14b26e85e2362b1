"""A random permutation of which every stretch is spread evenly over all the numbers.

A window holds only some hundred blocks. Drawn independently, they would give each label of a sorted table a share
that is a fifth off, and a model would learn that. Drawn evenly, each label gets its share to within a block or two.
"""

import numpy as np

from ..base.permutations import derive_key, mix
from ..base.values import Array


def spread_at(indices: Array, count: int, key: int) -> Array:
    """Return the numbers at some indices of such a permutation of the numbers below `count`.

    Each pair of indices takes a number from either half, in an order that a coin decides, and so on within the halves.

    >>> order = spread_at(np.arange(1000), 1000, derive_key("example"))
    >>> np.bincount(order[:100] // 250).tolist()
    [26, 25, 25, 24]
    """
    low, size = np.zeros(len(indices), np.int64), np.full(len(indices), count)
    for level in range((count - 1).bit_length()):
        pairs, lower = indices >> 1, (size + 1) >> 1
        coins = mix((low + pairs).view(np.uint64) + np.uint64(derive_key(key, level))).view(np.int64) >> 63
        upper = ((indices ^ coins) & 1) * (pairs < size - lower)  # an unpaired index goes to the larger half
        low += upper * lower
        indices, size = pairs, lower - upper * (size & 1)
    return (low + key % count) % count  # turned, so that each number is as likely at each index
