"""What taking joined graphs apart needs, whichever library joined them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..base.values import Array, Fields, Items, unwrapped
from ..errors import SourceError
from ..tree.fields import select
from ..tree.objects import lighten


def misfit(
    name: Any, cause: str = "is not cut where their slices say, or is sparse", optional: bool = True
) -> SourceError:
    """Return the error for a part of joined graphs that does not fit the record of how they were joined."""
    without = " or leave it out with fields= (--fields)," * optional
    return SourceError(
        f"its graphs cannot be told apart: {name!r} {cause}",
        advice=f"If it was changed after they were joined, save the graphs as a list,{without} or leave out split= "
        "(--split) to keep them joined.",
    )


@contextmanager
def separating() -> Iterator[None]:
    """The record of how graphs were joined is the file's, and may be any value."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise misfit("an attribute") from error


def with_fields(graphs: Items | None, fields: Fields | None, choose: Callable[..., Any] = select) -> Items | None:
    """Return the same graphs, each with only these fields."""
    if graphs is None or fields is None:
        return graphs
    return Items(graphs.size, lambda i: choose(graphs.get(i), fields, f"graph {i}"))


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
