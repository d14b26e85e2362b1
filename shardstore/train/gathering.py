"""A function's results over every sample, on every rank."""

from collections.abc import Callable
from typing import Any

import torch

from ..stream.dataset import ShardDataset
from ..stream.full_pass import FullPass
from .results import Texts, join_results, map_results
from .shares import Shares


def gather(fn: Callable[[Any], Any], dataset: ShardDataset, *, group: Any = None) -> Any:
    """Apply `fn` to each batch, with every sample in exactly one, and join the results in the store's order.

    Every rank gets all the results, detached and on the CPU.

    Args:
        fn: Returns for a batch a tensor or a list of strings, of any length, or a tuple or dict of those.
        dataset: Its tail, shuffle and epoch make no difference.
        group: The ranks that share the work; by default all.
    """
    data = FullPass(dataset)
    if not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {fn!r}")
    shares = Shares(data, group, data.options.device)

    def work() -> list[Any]:
        results: list[Any] = []
        shares.visit(lambda batch, *_: results.append(map_results("gather", _kept, fn(batch))))
        return [join_results("gather", _join, results)] if results else []

    parts = [result for results in shares.ranks.together(work) for result in results]
    return join_results("gather", lambda own: list(_join(own)) if isinstance(own[0], Texts) else _join(own), parts)


def _kept(result: Any) -> Any:
    """Copy a result, which may be a view that would keep its whole batch alive."""
    return result if isinstance(result, Texts) else result.to("cpu", copy=True)


def _join(results: list[Any]) -> Any:
    if isinstance(results[0], Texts):
        return Texts(text for result in results for text in result)
    # An empty result must not decide the dtype: torch.zeros(0, 3) would round int64 ids to float32.
    return torch.cat([result for result in results if len(result)] or results)
