"""What a function of a batch returns: tensors, alone or in tuples and dicts."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

# While fn runs: the job's ranks that are known to have other batches than this one.
strangers: ContextVar[frozenset[int]] = ContextVar("strangers", default=frozenset())


def checked(asker: str, fn: Any) -> Callable[[Any], Any]:
    """Return `fn`, with results that hold only plain detached tensors and `Texts`."""
    check_function(fn)
    return lambda batch: _plain(asker, fn(batch))


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {fn!r}")


def _plain(asker: str, result: Any) -> Any:
    if isinstance(result, Mapping):
        return {key: _plain(asker, value) for key, value in result.items()}
    if isinstance(result, np.ndarray) and result.dtype.kind in "OUS":
        result = np.atleast_1d(result).tolist()
    if isinstance(result, str | bytes):
        result = [result]
    if isinstance(result, list) and (any(isinstance(v, str | bytes) for v in result) or all(v is None for v in result)):
        return Texts(result)
    if isinstance(result, list) and any(isinstance(value, int | float) for value in result):
        raise TypeError(f"{asker}'s fn must return tensors, not a list of numbers: leave out .tolist()")
    if isinstance(result, tuple | list):
        return _rebuild(result, [_plain(asker, value) for value in result])
    if not isinstance(result, torch.Tensor | np.ndarray | np.generic | int | float):
        raise TypeError(f"{asker}'s fn must return tensors, alone or in a tuple or dict, not a {type(result).__name__}")
    return plain_tensor(result if isinstance(result, torch.Tensor) else torch.from_numpy(np.array(result)))


def plain_tensor(result: torch.Tensor) -> Any:
    """Return all of a tensor, detached and of no subclass."""
    tensor: Any = result.detach()
    if hasattr(tensor, "full_tensor"):  # a DTensor has only this rank's part
        if others := strangers.get().intersection(tensor.device_mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"fn returned a DTensor of which rank {min(others)} has a part, but that rank got another batch. If "
                "they hold parts of one model, build the dataset with group=, the data-parallel ranks. If each part "
                "is its own rank's result, return to_local()."
            )
        tensor = tensor.full_tensor()
    # A subclass may be a collective's result that is yet to come, or do work for each row, as MONAI's does.
    return tensor if type(tensor) is torch.Tensor else tensor.clone().as_subclass(torch.Tensor)


def map_results(leaf: Callable[[Any], Any], result: Any) -> Any:
    """Apply `leaf` to each tensor and `Texts` of a checked result."""
    if isinstance(result, dict):
        return {key: map_results(leaf, value) for key, value in result.items()}
    if isinstance(result, tuple) or type(result) is list:
        return _rebuild(result, [map_results(leaf, value) for value in result])
    return leaf(result)


class Texts(list[Any]):
    """Strings, some perhaps missing: a batch's values of one field, and not its fields."""


def join_results(asker: str, join: Callable[[list[Any]], Any], results: list[Any]) -> Any:
    """Return their common structure, with `join` of what they have at each place."""
    if not any(isinstance(result, dict | tuple) or type(result) is list for result in results):
        results = [result for result in results if getattr(result, "shape", None) != (0,)] or results  # it fits any
    first = results[0]
    for result in results:
        if _outline(result) != _outline(first):
            raise ValueError(
                f"{asker}'s fn returned {_outline(first)} for one batch and {_outline(result)} for another"
            )
    if isinstance(first, dict):
        return {key: join_results(asker, join, [result[key] for result in results]) for key in first}
    if isinstance(first, tuple) or type(first) is list:
        return _rebuild(first, [join_results(asker, join, list(column)) for column in zip(*results)])
    return join(results)


def _rebuild(like: Any, items: list[Any]) -> Any:
    return type(like)(*items) if hasattr(like, "_fields") else list(items) if isinstance(like, list) else tuple(items)


def _outline(result: Any) -> str:
    if hasattr(result, "shape"):
        return f"a tensor of shape {['any', *result.shape[1:]]}"
    if isinstance(result, Texts):
        return "text"
    return f"the keys {sorted(result, key=str)}" if isinstance(result, dict) else f"{len(result)} values"
