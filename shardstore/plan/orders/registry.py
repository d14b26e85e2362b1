"""All orders."""

from collections.abc import Sequence

from ...base.selection import Selection
from ...formats.entry import ShardEntry
from .block_shuffle import BlockShuffle
from .order import Order, OrderOptions
from .passes import Passes
from .sequential import Sequential
from .weighted import Weighted

ORDERS: tuple[type[Order], ...] = (Weighted, Passes, BlockShuffle, Sequential)


def make_order(entries: Sequence[ShardEntry], selection: Selection, options: OrderOptions) -> Order:
    """Return the first order that serves these options, over the selected samples of some shards."""
    return next(kind for kind in ORDERS if kind.serves(options))(entries, selection, options)
