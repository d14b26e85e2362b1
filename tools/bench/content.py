"""What is done with a batch: a touch of each page while the clock runs, and a full digest when it does not."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from .samples import Flat, flatten

_PAGE = 4096
_ODD = np.uint64(0x9E3779B97F4A7C15)


def touch(workload: str, batch: Any) -> int:
    """Read a value from each page, so that nothing can stay lazy or merely mapped. Return the samples in the batch."""
    flat = flatten(batch)
    for array in flat.values():
        array.ravel("K")[:: _PAGE // array.itemsize].sum()
    if "ptr" in flat:
        return len(flat["ptr"]) - 1
    return 1 if workload == "fingerprints" else len(array)


def sample_bytes(batch: Any) -> int:
    """Return the bytes of a batch's samples, without what batching adds."""
    return sum(array.nbytes for name, array in flatten(batch).items() if name not in ("batch", "ptr"))


def digest(workload: str, batches: Iterable[Any]) -> list[int]:
    """Return the samples' number, their bytes and the sum of their hashes: the same in any order and any batches."""
    count = size = total = 0
    for flat in map(flatten, batches):
        hashes = _row_hashes(flat) if workload == "table" else _hashes(_samples(workload, flat))
        count, size, total = count + len(hashes), size + sample_bytes(flat), total + int(hashes.sum())
    return [count, size, total % 2**64]


def _samples(workload: str, flat: Flat) -> Iterator[Flat]:
    if workload == "graphs":
        ptr, links = flat["ptr"], flat["edge_index"]
        ends = np.searchsorted(flat["batch"][links[0]], np.arange(len(ptr)))
        for n in range(len(ptr) - 1):
            own = links[:, ends[n] : ends[n + 1]] - ptr[n]
            yield {"x": flat["x"][ptr[n] : ptr[n + 1]], "edge_index": own, "y": flat["y"][n]}
    elif workload == "molecules":
        for energy, (start, stop) in zip(flat["energy"], pairwise(flat["ptr"].tolist()), strict=True):
            yield {name: flat[name][start:stop] for name in ("pos", "z", "forces")} | {"energy": energy}
    elif workload == "fingerprints":
        yield flat
    else:
        yield from (dict(zip(flat, row)) for row in zip(*flat.values(), strict=True))


def _hashes(samples: Iterable[Flat]) -> np.ndarray:
    def hashed(sample: Flat) -> bytes:
        parts = [(name, a.dtype.str, a.shape, zlib.crc32(np.ascontiguousarray(a))) for name, a in sample.items()]
        return hashlib.blake2b(repr(sorted(parts)).encode(), digest_size=8).digest()

    return np.frombuffer(b"".join(map(hashed, samples)), np.uint64)


def _row_hashes(flat: Flat) -> np.ndarray:
    columns = [column for name in sorted(flat) for column in flat[name].view(np.uint32).T]
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = (hashes ^ column) * _ODD
        hashes ^= hashes >> np.uint64(29)  # not linear, so a value that moves to another row changes the sum
    return hashes
