"""How far an epoch has come, in a form that does not depend on the rank."""

from typing import NamedTuple

TAILS = ("even", "exact", "drop")
Limits = tuple[tuple[str, int], ...]
SAMPLES = ""  # the name of the limit that batch_size sets beside a batch_limit


class Batching(NamedTuple):
    """All that decides a partition. `size` is 1 for single samples, and unused with `limits`."""

    world: int
    size: int
    limits: Limits
    tail: str


class Segment(NamedTuple):
    """Steps that were taken with one batching. Each segment partitions what those before it left."""

    batching: Batching
    steps: int


class Position(NamedTuple):
    """An epoch's start, a point within it, or its end."""

    epoch: int
    segments: tuple[Segment, ...] = ()
    ended: bool = False
