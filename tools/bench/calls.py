"""Counting the calls that a pass makes. Unlike its time, that does not depend on the machine's speed."""

import itertools
import sys
import threading
from collections.abc import Iterable
from typing import Any


def calls_per_batch(batches: Iterable[Any]) -> float:
    """Return the calls of Python and C functions for each batch of one pass, here and on the threads that it starts.

    A generator that is resumed counts as a call. A first pass also imports and fills caches, so make one before.
    """
    calls, count = itertools.count(), 0  # `next` is one step, so threads lose no count

    def profile(_frame: object, event: str, _argument: object) -> None:
        if event in ("call", "c_call"):
            next(calls)

    on_threads, here = threading.getprofile(), sys.getprofile()
    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        for _ in batches:
            count += 1
    finally:
        sys.setprofile(here)
        threading.setprofile(on_threads)
    return next(calls) / count
