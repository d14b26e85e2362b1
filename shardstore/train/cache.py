"""A rank's first batches, kept between evaluations. They are the first, since every pass needs them all in turn."""

import contextlib
import io
import pickle
import zlib
from collections.abc import Callable, Generator
from functools import partial
from types import FunctionType
from typing import Any

import torch

from ..distributed.rank import Rank
from ..read.buffers import process_pool
from ..stream.full_pass import Batches, FullPass

_TENSOR_BYTES = 400  # besides its values
_LARGE_BYTES = 30_000


class BatchCache:
    """Holds up to `limit` bytes. Nothing in it has been through a function of the user's, so nothing can go stale.

    But `with_fields` borrows the user's arrays, and a change to one of those empties it.
    """

    def __init__(self, data: FullPass, rank: Rank, limit: int) -> None:
        self._data, self._rank, self._limit, self._room = data, rank, limit, limit
        self._kept: list[_Copy] = []
        self._borrowed, self._checksums = data.view.catalog.borrowed(), list[int]()

    def share(self, epoch: int) -> Batches:
        """Yield what `FullPass.share` does."""
        if (checksums := [zlib.crc32(array.data) for array in self._borrowed]) != self._checksums:
            self._kept, self._room, self._checksums = [], self._limit, checksums
        data, first = self._data, len(self._kept)
        rest = data.raw(self._rank, first) if data.has_functions else data.share(self._rank, first, epoch)
        with contextlib.closing(rest):
            items = self._kept_and(rest)
            yield from data.finish(items, self._rank, epoch) if data.has_functions else items

    def _kept_and(self, rest: Generator[Any, None, None]) -> Generator[Any, None, None]:
        yield from map(_Copy.new, self._kept)
        yield from map(self._keep, rest)

    def _keep(self, item: Any) -> Any:
        if self._room > 0:
            copy = _Copy(item)
            self._room -= copy.nbytes
            if self._room >= 0:
                self._kept.append(copy)
        return item


class _Copy:
    """A batch that can be handed out many times, as a loss may change it. Its tensors stay on their device."""

    def __init__(self, batch: Any) -> None:
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(batch)
        self._structure = file.getvalue()
        apart = [one for _, one in pickler.apart.values()]
        self._makers = list(map(_maker, apart))
        self.nbytes = len(self._structure) + sum(_TENSOR_BYTES + one.nbytes for one in filter(_is_plain, apart))

    def new(self) -> Any:
        unpickler: Any = pickle.Unpickler(io.BytesIO(self._structure))
        unpickler.persistent_load = [make() for make in self._makers].__getitem__
        return unpickler.load()


class _Pickler(pickle.Pickler):
    """Sets apart plain tensors, and classes and functions, which need not be importable."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.apart: dict[int, tuple[int, Any]] = {}  # each with its number, by its id

    def persistent_id(self, value: Any) -> int | None:
        if _is_plain(value) or isinstance(value, type | FunctionType):
            return self.apart.setdefault(id(value), (len(self.apart), value))[0]
        return None


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor:
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized or vars(value))


def _maker(value: Any) -> Callable[[], Any]:
    """Return what gives a new copy of a tensor as it is now, and any other value itself."""
    if not torch.is_tensor(value):
        return lambda: value
    kept = value.detach().clone()
    clone = partial(_pooled, kept) if kept.is_cpu and kept.nbytes >= _LARGE_BYTES else kept.clone
    return (lambda: clone().requires_grad_()) if value.requires_grad else clone


def _pooled(tensor: torch.Tensor) -> torch.Tensor:
    """Clone into a buffer that is used again. malloc would give it back each time, and its page faults cost most."""
    memory = torch.from_numpy(process_pool().allocate(tensor.nbytes)).untyped_storage()
    clone = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory, 0, tensor.shape, tensor.stride())
    return clone.copy_(tensor)
