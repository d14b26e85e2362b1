"""Which samples a result of `map` was made from, so that it is never joined to others."""

import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from ..base.values import Array
from ..errors import printable
from ..files import Folder
from .manifest import Lineage, Manifest
from .stored import StoredCatalog
from .versions import BETWEEN_STORES, Version, versions_of
from .view import View

_STEP = 1 << 20


def fingerprint(view: View) -> str:
    """Return a hash of which rows of which shards a view has, in order. Appends, lists and added fields keep it."""
    catalog, digest = view.catalog, hashlib.sha256(str(len(view)).encode())
    digest.update(re.sub(r"\+\w+", "", catalog.identity).encode() * catalog.is_cut)  # without those of added fields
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


def check_lineage(base: View, added: View) -> None:
    """Raise if any of the added samples are a result of `map` for other samples than those that they would join."""
    stores = added.catalog.stores if isinstance(added.catalog, StoredCatalog) else []
    if not any(manifest.made_from for _, manifest in stores):
        return
    if len(base.catalog) == len(added.catalog) and base.selection.label() == added.selection.label():
        whole = View.of(base.catalog), View.of(added.catalog)  # the same subset was taken of both
        if _misfit(*whole) is None:
            return
    if (misfit := _misfit(base, added)) is not None:
        url, names = misfit[0].url, (misfit[1].made_from or Lineage("", "")).version.split(BETWEEN_STORES)
        advice = grown_since(base, lambda version: version.name in names) or (
            "Add all of it to the store or subset that map was given, and take any subset afterwards. To pair them by "
            "position all the same, pass its column()s."
        )
        raise ValueError(printable(f"{url} was not made from these samples of {base.catalog.name}. {advice}"))


def _misfit(base: View, added: View) -> tuple[Folder, Manifest] | None:
    stores, ordered = added.catalog.stores, added.ascending
    bounds = np.cumsum([0, *(manifest.samples for _, manifest in stores)])
    starts = added.sorted().selection.count_below(bounds).tolist()
    for (folder, manifest), (start, stop) in zip(stores, pairwise(starts)):
        if manifest.made_from and start < stop:
            is_all = stop - start == manifest.samples and not added.sorted().selection.repeats
            if not is_all or (stop if ordered else len(added)) > len(base):
                return folder, manifest
            positions = range(start, stop) if ordered else added.selection.sorting()[start:stop]
            if fingerprint(base.subset(positions)) != manifest.made_from.samples:
                return folder, manifest
    return None


def grown_since(view: View, is_wanted: Callable[[Version], bool]) -> str:
    """Return the advice to open an earlier version of a view's store, if one is wanted."""
    for folder, manifest in view.catalog.stores:
        if earlier := [version.name for version in versions_of(manifest)[:-1] if is_wanted(version)]:
            return f'{folder.url} has grown since. Open it as it was, with open(..., version="{earlier[-1]}").'
    return ""
