"""A rank's first batches, kept between evaluations. They are the first, since every pass needs them all in turn."""

import contextlib
import copy
import gc
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.rank import Rank
from ..read.buffers import process_pool
from ..stream.full_pass import FullPass

_TENSOR_BYTES = 400  # besides its values
_LARGE_BYTES = 30_000


class _Batch(NamedTuple):
    copy: Any  # never handed out: a loss may change its batch
    samples: int
    shared: dict[int, torch.Tensor]  # by the id of its copy, each tensor that is not the batch's own
    plain: list[torch.Tensor]  # those of its tensors that are a whole storage, and nothing more
    memories: dict[int, Callable[[], Any]]  # by the same, whether the memory of each original still lives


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
            yield (
                copy.deepcopy(batch.copy, {id(one): _cloned(one) for one in batch.plain} | batch.shared),
                batch.samples,
            )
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
                    kept = _Batch(copy.deepcopy(batch, memo), samples, {}, [], {})
                except Exception as error:  # a tensor that was computed from parameters, for one
                    room, obstacle = 0, f"a batch cannot be copied ({type(error).__name__}: {error})"
                    return batch, samples
                originals = memo.pop(id(memo), [])
                arrays = [one for one in originals if isinstance(one, np.ndarray) or _is_dense(one)]
                if _overlap(arrays):
                    room, obstacle = 0, "a batch has arrays that share memory, and their copies would not"
                elif (room := room - _size(memo)) >= 0:
                    for tensor in filter(torch.is_tensor, originals):
                        copies.setdefault(tensor, {})[len(batches)] = id(memo[id(tensor)])
                    kept.memories.update((id(memo[id(one)]), _watched(one)) for one in arrays)
                    kept.plain.extend(_plain([memo[id(one)] for one in arrays if torch.is_tensor(one)]))
                    batches.append(kept)
            return batch, samples

        with contextlib.closing(self._data.share(self._rank, watched=True)) as made:
            yield from map(note, made)
        self._batches = _with_outsiders(batches, copies)
        if len(self._batches) < max(len(batches) - 1, min(1, len(batches))):  # a model may hold on to the last
            obstacle = "memory of a batch is still in use elsewhere, where it may be changed"
        if obstacle:
            warnings.warn(f"keep_in_memory keeps {len(self._batches)} batches, since {obstacle}", stacklevel=2)


def _with_outsiders(batches: list[_Batch], copies: Any) -> list[_Batch]:
    """A tensor that several batches hold may be trained or changed between evaluations, so it stays the same object.

    Where other memory of a batch lives on, there is no telling, and keeping stops there.
    """
    for tensor, places in list(copies.items()):
        if len(places) > 1 or isinstance(tensor, torch.nn.Parameter):
            for number in (number for number in places if number < len(batches)):
                batches[number].shared[places[number]] = tensor

    def own() -> list[_Batch]:
        return list(
            takewhile(lambda one: not any(one.memories[key]() for key in one.memories.keys() - one.shared), batches)
        )

    if len(own()) < len(batches):
        gc.collect()
    return own()


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _plain(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors)
    for tensor in tensors:
        is_bare = type(tensor) is torch.Tensor and tensor.is_cpu and not (vars(tensor) or tensor.is_quantized)
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes() >= _LARGE_BYTES
        if is_bare and is_whole and users[tensor.data_ptr()] == 1 and not (tensor.is_conj() or tensor.is_neg()):
            yield tensor


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    """Copy into a buffer that is used again. malloc would give it back each time, and its page faults cost most."""
    memory = torch.from_numpy(process_pool().allocate(tensor.nbytes)).untyped_storage()
    clone = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory, 0, tensor.shape, tensor.stride())
    return clone.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _watched(array: Any) -> Callable[[], bool]:
    """Return what tells whether an array's memory is still in use."""
    if isinstance(array, torch.Tensor):
        storage = StorageWeakRef(array.untyped_storage())
        return lambda: not storage.expired()
    base = weakref.ref(array.base if isinstance(array.base, np.ndarray) else array)
    return lambda: base() is not None


def _overlap(arrays: list[Any]) -> bool:
    """Whether numpy arrays or storages share bytes. A deep copy keeps only tensors of one storage together."""
    storages = {one.untyped_storage()._cdata: one.untyped_storage() for one in arrays if torch.is_tensor(one)}
    spans = [(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages.values()]
    spans += [np.lib.array_utils.byte_bounds(one) for one in arrays if not torch.is_tensor(one) and one.size]
    return any(start < stop for (_, stop), (start, _) in pairwise(sorted(one for one in spans if one[0] < one[1])))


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
