"""Sizes and counts as users write and read them."""

import operator
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\d{1,2})?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?\s*", re.IGNORECASE)


def parse_size(size: int | float | str, name: str = "size") -> int:
    """Return a size in bytes. "MB" and "M" are decimal; "MiB" and "Mi" are binary.

    >>> parse_size("1.5 GiB"), parse_size("2g"), parse_size(4096)
    (1610612736, 2000000000, 4096)
    """
    advice = f'{name} must be a positive number of bytes or text such as "512MB" or "1.5 GiB", not {size!r}'
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if not match:
            raise ValueError(advice)
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(size, float):
        count = int(size) if size.is_integer() else 0
    elif isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(advice)
    else:
        count = operator.index(size)
    if count <= 0:
        raise ValueError(advice)
    return count


def format_size(count: float) -> str:
    """Return a size for people, in decimal units.

    >>> format_size(815_000_000), format_size(12)
    ('815.0 MB', '12 B')
    """
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count:.0f} B"


def whole_number(value: Any, name: str, least: int | None = None) -> int:
    """Check an integer argument, and return it as a plain int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def parse_shape(lengths: object, name: str) -> tuple[int, ...]:
    """Check a length for each of some axes. A number stands for one axis.

    >>> parse_shape([64, 32], "size"), parse_shape(8, "size")
    ((64, 32), (8,))
    """
    every = list(lengths) if isinstance(lengths, Iterable) and not isinstance(lengths, str) else [lengths]
    if not every:
        raise ValueError(f"{name} must have a length for at least one axis")
    return tuple(whole_number(length, name, 1) for length in every)
