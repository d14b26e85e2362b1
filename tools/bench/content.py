"""What is done with a batch: a touch of each page while the clock runs, and a full digest when it does not."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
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
    return 1 if workload == "fingerprints" else len(flat["label" if workload == "volumes" else "y"])


def digest(workload: str, batches: Iterable[Any]) -> list[int]:
    """Return the number of samples and the sum of their hashes: the same in any order and for any batch size."""
    count = total = 0
    for flat in map(flatten, batches):
        hashes = _row_hashes(flat) if workload == "table" else _hashes(_samples(workload, flat))
        count, total = count + len(hashes), total + int(hashes.sum())
    return [count, total % 2**64]


def _samples(workload: str, flat: Flat) -> Iterator[Flat]:
    if workload == "graphs":
        ptr, links = flat["ptr"], flat["edge_index"]
        ends = np.searchsorted(flat["batch"][links[0]], np.arange(len(ptr)))
        for n in range(len(ptr) - 1):
            own = links[:, ends[n] : ends[n + 1]] - ptr[n]
            yield {"x": flat["x"][ptr[n] : ptr[n + 1]], "edge_index": own, "y": flat["y"][n]}
    elif workload == "volumes":
        yield from ({"image": image, "label": label} for image, label in zip(flat["image"], flat["label"], strict=True))
    else:
        yield flat


def _hashes(samples: Iterable[Flat]) -> np.ndarray:
    def hashed(sample: Flat) -> bytes:
        parts = [(name, a.dtype.str, a.shape, zlib.crc32(np.ascontiguousarray(a))) for name, a in sample.items()]
        return hashlib.blake2b(repr(sorted(parts)).encode(), digest_size=8).digest()

    return np.frombuffer(b"".join(map(hashed, samples)), np.uint64)


def _row_hashes(flat: Flat) -> np.ndarray:
    hashes = np.zeros(len(flat["x"]), np.uint64)
    for column in (*flat["x"].view(np.uint32).T, *flat["y"].view(np.uint32).T):
        hashes = (hashes ^ column) * _ODD
        hashes ^= hashes >> np.uint64(29)  # not linear, so a value that moves to another row changes the sum
    return hashes
