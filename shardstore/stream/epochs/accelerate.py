"""Telling Accelerate of a pass's last batch, at which it then steps the optimizer, as for a loader of its own."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from .misuse import callers


@contextlib.contextmanager
def accelerate_state() -> Iterator[Any]:
    """Yield an object on which to set `end_of_dataloader`. Without an Accelerator, nobody looks at it."""
    loaders = sys.modules.get("accelerate.data_loader")
    is_used = loaders is not None and sys.modules["accelerate.state"].is_initialized()
    if loaders is None or not is_used or get_worker_info() or any(callers("accelerate.data_loader")):
        yield SimpleNamespace()
        return
    state = loaders.DataLoaderStateMixin()
    state.gradient_state = loaders.GradientState()
    state.begin()
    state.remainder = 0  # no batch is padded, so nothing is to be cut from what is gathered
    try:
        yield state
    finally:
        state.end()
