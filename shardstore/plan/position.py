"""How far an epoch has come, in a form that does not depend on the rank."""

from typing import NamedTuple

Limits = tuple[tuple[str, int], ...]


class Batching(NamedTuple):
    """All that decides how samples are dealt. `size` is 1 for single samples, and unused with `limits`."""

    world: int
    size: int
    limits: Limits
    tail: str


class Leg(NamedTuple):
    """Steps that were taken with one batching. Each leg deals out what the legs before it left."""

    batching: Batching
    steps: int


class Position(NamedTuple):
    """An epoch's start, a place within it, or its end."""

    epoch: int
    legs: tuple[Leg, ...] = ()
    ended: bool = False
