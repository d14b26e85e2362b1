"""What taking joined graphs apart needs, whichever library joined them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...base.values import Array
from ...errors import SourceError
from ...libraries.torch.parts import unwrapped
from ...tree.objects import lighten


class Joined(NamedTuple):
    """A number of samples, and how to get each."""

    size: int
    get: Callable[[int], Any]


def misfit(
    name: Any, cause: str = "is not cut where their slices say, or is sparse", optional: bool = True
) -> SourceError:
    """Return the error for a part of joined graphs that does not fit the record of how they were joined."""
    without = " or leave it out with fields= (--fields)," * optional
    return SourceError(
        f"its graphs cannot be told apart: {name!r} {cause}. If it was changed after they were joined, save the "
        f"graphs as a list,{without} or leave out split= (--split) to keep them joined."
    )


def array_of(value: Any) -> Array | None:
    """Return the array of a dense tensor or array, and None for any other value."""
    array = unwrapped(lighten(value))
    return array if type(array) is np.ndarray else None


def strays(ids: Array, bounds: Array, lows: Array, highs: Array) -> bool:
    """Whether any graph's ids, which lie between its `bounds` along the last axis, are not in its own range."""
    used = np.flatnonzero(np.diff(bounds))
    if not ids.size:
        return False
    least, most = (extreme.reduceat(ids, bounds[used], axis=-1) for extreme in (np.minimum, np.maximum))
    return bool((least < lows[..., used]).any() or (most >= highs[..., used]).any())
