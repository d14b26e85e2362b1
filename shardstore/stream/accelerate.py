"""What Accelerate knows of a loader of its own: a pass's last batch, and that its length is one rank's."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from .guards import callers


class _Pass:
    """Accelerate asks only the newest of the running loaders. That may be a second stream, or an iterator that is kept.

    So this answers for an older one that has since come to its end, and tells of its own end only once.
    """

    def __init__(self, gradient_state: Any) -> None:
        self.gradient_state, self.is_last, self._is_told = gradient_state, False, False
        self._older = [one for one in gradient_state.dataloader_references if one is not None and not _is_last(one)]

    def reset(self) -> None:
        """The mixin's `begin` calls it."""
        self.is_last = self._is_told = False

    def _ended(self) -> list[Any]:
        running = self.gradient_state.dataloader_references
        return [one for one in self._older if one in running and _is_last(one)]

    @property
    def remainder(self) -> int:
        """What is to be cut from a gathered batch. Ours are never padded."""
        return next((one.remainder for one in self._ended() if not isinstance(one, _Pass)), 0)

    @property
    def end_of_dataloader(self) -> bool:
        if is_end := self.is_last and not self._is_told:
            self._is_told = any(one.f_code.co_name == "accumulate" for one in callers("accelerate.accelerator"))
        return any([is_end, *(one.end_of_dataloader for one in self._ended())])


def _is_last(loader: Any) -> bool:
    return bool(loader.is_last if isinstance(loader, _Pass) else loader.end_of_dataloader)


@contextlib.contextmanager
def accelerate_state() -> Iterator[Any]:
    """Yield an object on which to set `is_last`. Without an Accelerator, nobody looks at it."""
    loaders = sys.modules.get("accelerate.data_loader")
    is_used = loaders is not None and sys.modules["accelerate.state"].is_initialized()
    if loaders is None or not is_used or get_worker_info() or any(callers("accelerate.data_loader")):
        yield SimpleNamespace()
        return
    state = _Pass(loaders.GradientState())
    loaders.DataLoaderStateMixin.begin(state)
    try:
        yield state
    finally:
        loaders.DataLoaderStateMixin.end(state)


def watch_schedulers() -> None:
    """From now on, warn of a scheduler that Accelerate will step too often for a dataset's length."""
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _watch(accelerator)


@functools.cache
def _watch(accelerator: Any) -> None:
    prepare = accelerator.prepare_scheduler  # `prepare` tells a dataset nothing, so only this call can show it

    @functools.wraps(prepare)
    def prepare_scheduler(self: Any, scheduler: Any) -> Any:
        if self.num_processes > 1 and self.step_scheduler_with_optimizer and not self.split_batches:
            warnings.warn(
                f"Accelerate steps a prepared scheduler {self.num_processes} times for each step, but len() of a "
                "ShardDataset counts one rank's steps already, so a schedule of that length would end early. Leave "
                "the scheduler out of prepare(), and step it where accelerator.sync_gradients is true.",
                stacklevel=2,
            )
        return prepare(self, scheduler)

    accelerator.prepare_scheduler = prepare_scheduler
