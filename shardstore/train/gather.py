"""A function's results over every sample, on every rank."""

from collections.abc import Callable
from typing import Any

import torch

from ..base.sizes import MIB
from ..stream.dataset import ShardDataset
from ..stream.full_pass import FullPass
from .results import Texts, checked, join_results, map_results
from .shares import Shares

_GROUP_BYTES = 64 * MIB
_LEAST_BYTES = 512  # that a GPU's allocator gives a tensor


def gather(fn: Callable[[Any], Any], dataset: ShardDataset, *, group: Any = None, lockstep: bool = False) -> Any:
    """Apply `fn` to each batch, with every sample in exactly one, and join the results in the store's order.

    Every rank gets all the results, detached and on the CPU.

    Args:
        fn: Returns for a batch a tensor or a list of strings, of any length, or a tuple or dict of those.
        dataset: Its tail, shuffle and epoch make no difference.
        group: The ranks that share the work; by default the dataset's group, or all.
        lockstep: All ranks call `fn` equally often, as an FSDP model needs. The extra calls' results are dropped.
    """
    data, fn, own = FullPass(dataset), checked("gather", fn), _Results()
    shares = Shares(data, group, data.options.device).apply(fn, own.add, own.joined, bool(lockstep))
    parts = [part for share in shares for part in share]
    return join_results("gather", lambda own: list(_join(own)) if isinstance(own[0], Texts) else _join(own), parts)


class _Results:
    """One rank's. They leave their device in groups, since each move waits for all that the device has to do."""

    def __init__(self) -> None:
        self._moved: list[Any] = []
        self._waiting: list[Any] = []
        self._waiting_bytes = 0

    def add(self, result: Any) -> None:
        self._waiting.append(map_results(self._copied, result))
        if self._waiting_bytes >= _GROUP_BYTES:
            self._move()

    def joined(self) -> list[Any]:
        """Return all as one result, or none."""
        self._move()
        moved, self._moved = self._moved, []
        return [join_results("gather", _join, moved)] if len(moved) > 1 else moved

    def _copied(self, value: Any) -> Any:
        """A result may be a view that would keep its whole batch alive, or a buffer that `fn` uses again."""
        if isinstance(value, Texts):
            return value
        self._waiting_bytes += _LEAST_BYTES + value.numel() * value.element_size()
        return torch.atleast_1d(value).clone()

    def _move(self) -> None:
        if self._waiting:
            self._moved.append(join_results("gather", _join, self._waiting))
        self._waiting, self._waiting_bytes = [], 0


def _join(results: list[Any]) -> Any:
    """Join one place's values, on the CPU."""
    if isinstance(results[0], Texts):
        return Texts(text for result in results for text in result)
    # An empty result must not decide the dtype: torch.zeros(0, 3) would round int64 ids to float32.
    results = [result for result in results if len(result)] or results
    is_mixed = len({result.device for result in results}) > 1
    return torch.cat([result.cpu() for result in results] if is_mixed else results).cpu()
