"""A rank's first batches, kept between evaluations. They are the first, since every pass needs them all in turn."""

import contextlib
import copy
import gc
import sys
import warnings
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.rank import Rank
from ..stream.dataset import FullPass

_TENSOR_BYTES = 400  # besides its values


class _Batch(NamedTuple):
    copy: Any  # never handed out: a loss may change its batch
    samples: int
    shared: dict[int, torch.Tensor]  # by the id of its copy, each tensor that is not the batch's own


class KeptBatches:
    """Gives what `FullPass.share` does. The first pass that is run to its end fills it, with up to `limit` bytes."""

    def __init__(self, data: FullPass, rank: Rank, limit: int) -> None:
        self._data, self._rank, self._limit = data, rank, limit
        self._batches: list[_Batch] | None = None

    def share(self) -> Generator[tuple[Any, int], None, None]:
        if self._batches is None:
            yield from self._fill()
            return
        rest = self._data.share(self._rank, len(self._batches))
        for batch in self._batches:
            yield copy.deepcopy(batch.copy, dict(batch.shared)), batch.samples
        yield from rest

    def _fill(self) -> Iterator[tuple[Any, int]]:
        batches: list[_Batch] = []
        copies: Any = WeakIdKeyDictionary()  # for each tensor that still lives, its copy in each batch
        room, obstacle = self._limit, ""

        def note(made: tuple[tuple[Any, bool], int]) -> tuple[Any, int]:
            nonlocal room, obstacle
            (batch, is_random), samples = made
            if is_random:  # and which draws a step gets depends on the steps before it
                batches.clear()
                room, obstacle = 0, "the transform or collate function draws random numbers"
            elif room > 0:
                memo: dict[Any, Any] = {}
                try:
                    kept = _Batch(copy.deepcopy(batch, memo), samples, {})
                except Exception as error:  # a tensor that was computed from parameters, for one
                    room, obstacle = 0, f"a batch cannot be copied ({type(error).__name__}: {error})"
                    return batch, samples
                originals = memo.pop(id(memo), [])
                if (room := room - _size(memo)) >= 0:
                    for tensor in filter(torch.is_tensor, originals):
                        copies.setdefault(tensor, {})[len(batches)] = id(memo[id(tensor)])
                    batches.append(kept)
            return batch, samples

        with contextlib.closing(self._data.share(self._rank, watched=True)) as made:
            yield from map(note, made)
        self._batches = _with_outsiders(batches, copies)
        if obstacle:
            warnings.warn(f"keep_in_memory keeps {len(self._batches)} batches, since {obstacle}", stacklevel=2)


def _with_outsiders(batches: list[_Batch], copies: Any) -> list[_Batch]:
    """A tensor that several batches hold may be trained or changed between evaluations, so it stays the same object.

    Where only one holds a tensor that needs a gradient and lives on, there is no telling, and keeping stops there.
    """
    if any(tensor.requires_grad for tensor in copies):
        gc.collect()
    count = len(batches)
    for tensor, places in list(copies.items()):
        if len(places) > 1 or isinstance(tensor, torch.nn.Parameter):
            for number in (number for number in places if number < len(batches)):
                batches[number].shared[places[number]] = tensor
        elif tensor.requires_grad:
            count = min(count, *places)
    return batches[:count]


def _size(memo: dict[Any, Any]) -> int:
    """Return the bytes of all that a deep copy has made, with the strings and numbers that it holds."""
    total = sum(storage.nbytes() for storage in memo.pop("torch", {}).values())
    for value in {id(value): value for value in memo.values()}.values():
        if isinstance(value, torch.Tensor):
            total += _TENSOR_BYTES + sum(part.nbytes for part in _cloned_parts(value))
        elif not isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            atoms = (part for part in gc.get_referents(value) if isinstance(part, str | bytes | int | float))
            total += sys.getsizeof(value) + sum(map(sys.getsizeof, atoms))
    return total


def _cloned_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the values that torch copies without noting a storage in the memo."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    is_cloned = tensor.device.type in ("mps", "xla") or isinstance(tensor, torch.nn.Parameter)
    return [tensor.values()] if tensor.layout != torch.strided else [tensor] * is_cloned
