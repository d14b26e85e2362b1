"""A function's results over every sample, on every rank."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..stream.dataset import FullPass, ShardDataset
from .shares import Shares


def gather(fn: Callable[[Any], Any], dataset: ShardDataset, *, group: Any = None) -> Any:
    """Apply `fn` to each batch, with every sample in exactly one, and join the results in the store's order.

    Every rank gets all the results, detached and on the CPU.

    Args:
        fn: Returns a tensor for a batch, or a tuple or dict of them, of any length along the first axis.
        dataset: Its tail, shuffle and epoch make no difference.
        group: The ranks that share the work; by default all.
    """
    data = FullPass(dataset)
    if not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {fn!r}")
    shares = Shares(data, group, data.options.device)

    def work() -> list[Any]:
        results: list[Any] = []
        shares.visit(lambda batch, *_: results.append(_keep(fn(batch))))
        return [_join(results)] if results else []

    return _join([result for results in shares.ranks.together(work) for result in results])


def _rebuild(like: Any, items: list[Any]) -> Any:
    return type(like)(*items) if hasattr(like, "_fields") else list(items) if isinstance(like, list) else tuple(items)


def _keep(result: Any) -> Any:
    """Copy a result, which may be a view that would keep its whole batch alive."""
    if isinstance(result, Mapping):
        return {key: _keep(value) for key, value in result.items()}
    if isinstance(result, list) and any(isinstance(value, int | float) for value in result):
        raise TypeError("gather's fn must return tensors, not a list of numbers: leave out .tolist()")
    if isinstance(result, tuple | list):
        return _rebuild(result, [_keep(value) for value in result])
    if not isinstance(result, torch.Tensor | np.ndarray | np.generic | int | float):
        raise TypeError(f"gather's fn must return tensors, alone or in a tuple or dict, not a {type(result).__name__}")
    tensor = result if isinstance(result, torch.Tensor) else torch.from_numpy(np.array(result))
    return torch.atleast_1d(tensor.detach().to("cpu", copy=True))


def _outline(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return f"a tensor of shape {['any', *result.shape[1:]]}"
    return f"the keys {sorted(result, key=str)}" if isinstance(result, dict) else f"{len(result)} values"


def _join(results: list[Any]) -> Any:
    if all(isinstance(result, torch.Tensor) for result in results):
        results = [result for result in results if result.shape != (0,)] or results  # torch.tensor([]) fits any
    first = results[0]
    for result in results:
        if _outline(result) != _outline(first):
            raise ValueError(f"gather's fn returned {_outline(first)} for one batch and {_outline(result)} for another")
    if isinstance(first, dict):
        return {key: _join([result[key] for result in results]) for key in first}
    if isinstance(first, torch.Tensor):
        # An empty result must not decide the dtype: torch.zeros(0, 3) would round int64 ids to float32.
        return torch.cat([result for result in results if len(result)] or results)
    return _rebuild(first, [_join(list(column)) for column in zip(*results)])
