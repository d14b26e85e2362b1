"""Which samples a result of `map` was made from, so that it is never joined to others."""

import hashlib
from collections.abc import Iterator

import numpy as np

from ..base.values import Array
from .view import View

_STEP = 1 << 20


def fingerprint(view: View) -> str:
    """Return a hash of which rows of which shards a view has, in order. Appends, lists and added fields keep it."""
    catalog, digest = view.catalog, hashlib.sha256(str(len(view)).encode())
    digest.update(catalog.identity.partition("+")[0].encode() * catalog.is_cut)
    checksums = np.array([entry.index.header_crc for entry in catalog.entries], np.int64)
    for positions in _run_starts(view):
        numbers = view.selection.at(positions)
        shards = catalog.bounds.searchsorted(numbers, "right") - 1
        digest.update(np.stack([positions, checksums[shards], numbers - catalog.bounds[shards]], 1).astype("<i8").data)
    return digest.hexdigest()[:16]


def _run_starts(view: View) -> Iterator[Array]:
    """Yield the positions of the samples that do not follow the one before in its shard."""
    bounds = view.catalog.bounds
    if not view.scattered:
        yield np.unique(view.selection.count_below(bounds))[:-1]
        return
    before = -2
    for start in range(0, len(view), _STEP):
        numbers = view.selection.numbers(start, start + _STEP)
        yield start + np.flatnonzero((np.diff(numbers, prepend=before) != 1) | np.isin(numbers, bounds))
        before = numbers[-1]
