"""Arrays are C-contiguous, and those of numbers are int64. Arguments that do not fit are a ValueError."""

from typing import Any

from .values import Array

def plan_rows(ranges: Array, cuts: Array, tables: tuple[Array, ...], files: Array, /) -> bytearray | None:
    """Return the rows of a read plan, or None if a table of chunks leaves a gap in a range.

    `ranges` has the starts, lengths, targets and places. Those between two `cuts` share a table and a file's number.
    """

def read_rows(
    rows: Array,
    files: tuple[tuple[bytes | Array, int, int, bool], ...],
    targets: tuple[Array, ...],
    done: Array,
    room: Array,
    stored_bytes: int,
    decoded_bytes: int,
    stop: bytearray,
    /,
) -> int:
    """Run the rows of a read plan, set the byte in `done` of each that succeeds, and return the bytes read from paths.

    The width of `rows` says how many axes their boxes have. Along each, the parts of a box must not overlap.
    A file is its path or some of its bytes, where those start, its size, and whether its chunks are deflated. A thread
    takes `stored_bytes + decoded_bytes` of `room`, and as many run as fit. They give up once `stop[0]` is set.
    """

def gather(gathers: tuple[tuple[Any, ...], ...], outs: tuple[tuple[Array, ...], ...], threads: int, /) -> None:
    """Carry out the gathers that columns/gather.py describes, each into its arrays."""

def shuffle_piles(rows: Array, width: int, order: Array, cuts: Array, room: Array, /) -> None:
    """Cut each pile of rows, and put it in this order. As many threads run as `room` holds piles."""

def deal(orders: Array, picks: Array, masks: Array, depths: Array, cuts: Array, out: Array, threads: int, /) -> None:
    """In each round, take from the piles `orders[pick] ^ mask` the row that lies `depth` below each one's cut."""
