"""A sample's small or rare leaves, packed into one run of bytes: each one's shape, then its bytes."""

import math
import struct
from collections.abc import Iterable

from ..base.values import Array
from ..tree.leaves import LeafType, carrier

_ALIGNMENT = 8


def pack_leaf(pool: bytearray, shape: tuple[int, ...], data: Array) -> None:
    """Add a leaf to a pool."""
    pool += struct.pack(f"<{len(shape)}q", *shape)
    pool += data.data
    pool += bytes(-len(data) % _ALIGNMENT)


def unpack_leaves(pool: Array, types: Iterable[LeafType]) -> list[tuple[tuple[int, ...], Array]]:
    """Return the shape of each leaf in a pool, and a view of its bytes."""
    leaves, position = [], 0
    for leaf_type in types:
        shape = struct.unpack_from(f"<{leaf_type.ndim}q", pool.data, position)
        position += 8 * leaf_type.ndim
        size = math.prod(shape) * carrier(leaf_type).itemsize
        if not 0 <= size <= len(pool) - position:
            raise ValueError("a pooled value runs past the end of its pool")
        leaves.append((shape, pool[position : position + size]))
        position += size + -size % _ALIGNMENT
    return leaves
