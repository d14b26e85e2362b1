"""A mapping of sources, which are read side by side."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .pairing import partners
from .search import Source

Sides = Mapping[Any, Sequence[Source]]


def joined(sides: Sides, in_step: bool) -> list[Source]:
    """Return one source for each file with its partners, if the sides have equally many, or else one for all files.

    The former can be converted in parallel, skipped and appended. They hold if the files are cut alike.
    """
    paired: dict[Any, Sequence[Source]] = {}
    for key, side in sides.items():
        first = next((earlier for earlier in paired if len(paired[earlier]) == len(side)), key)
        paired[key] = side if first is key else partners(paired[first], side, (first, key))
    if in_step and len(set(map(len, sides.values()))) == 1:
        return [_as_one({key: [one] for key, one in zip(sides, row)}) for row in zip(*paired.values())]
    return [_as_one(paired)]


def _as_one(sides: Sides) -> Source:
    parts, firsts = [part for side in sides.values() for part in side], [side[0] for side in sides.values()]

    def listed(names: list[str]) -> str:
        return " + ".join(name + " and others" * (len(side) > 1) for name, side in zip(names, sides.values()))

    def digest(values: list[str]) -> str:
        return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]

    return replace(
        firsts[0],
        name=listed([one.name for one in firsts]),
        relative=listed([one.relative.rpartition("/")[2] for one in firsts]),
        key=" + ".join(one.key for one in firsts),
        size=sum(one.size for one in parts),
        stamp=digest([one.key + one.stamp for one in parts]),
        inode=digest([one.inode for one in parts]) if all(one.inode for one in parts) else "",
        kind="sides" if len(parts) == len(firsts) else "long sides",
        sides=tuple((key, tuple(side)) for key, side in sides.items()),
    )
