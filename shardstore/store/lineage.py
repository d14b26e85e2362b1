"""Which samples a result of `map` was made from, so that it is never joined to others."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from ..base.values import Array
from ..errors import printable
from ..files import Folder
from .catalog import identity_of
from .cut.base import CutCatalog
from .joined import Joined
from .manifest import Manifest
from .stored import StoredCatalog
from .versions import BETWEEN_STORES, Version, versions_of
from .view import View

_STEP = 1 << 20


def fingerprint(view: View) -> str:
    """Return the names of the samples that `map` is given, and last a hash of what its function sees of them."""
    names = _names(view)
    values = names[0] if isinstance(view.catalog, StoredCatalog) else view.identity
    return "-".join([*names, identity_of(values, view.assembler.fields)])


def _names(view: View) -> list[str]:
    """All of a result also has the names of the samples that it was made from, so results join one another."""
    view = _without_added(view)
    for _, manifest, first in _results(view) if len(view) and not view.scattered else ():
        if (first, manifest.samples) == (view.selection.numbers(0, 1).item(), len(view)):
            return [_rows(view), *_made_from(manifest)]
    return [_rows(view)]


def _made_from(result: Manifest) -> list[str]:
    return result.made_from.samples.split("-")[:-1] if result.made_from else []


def _without_added(view: View) -> View:
    while isinstance(view.catalog, Joined):
        view = replace(view, catalog=view.catalog.base)
    return view


def _results(view: View) -> list[tuple[Folder, Manifest, int]]:
    """Return the results of `map` that a view's samples are taken from, with the catalog's number for their first."""
    stores = view.catalog.stores if isinstance(view.catalog, StoredCatalog) else []
    firsts = accumulate((manifest.samples for _, manifest in stores), initial=0)
    return [(folder, manifest, first) for (folder, manifest), first in zip(stores, firsts) if manifest.made_from]


def _rows(view: View) -> str:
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
    """Raise if a result of `map` would be joined to other samples than those that it was made from."""
    base, added = _without_added(base), _without_added(added)
    if isinstance(base.catalog, CutCatalog) and isinstance(added.catalog, CutCatalog):
        check_lineage(base.catalog.base, added.catalog.base)
    elif _results(added):
        _check(base, added)
    elif added.parts[1:] and len(base) == len(added):
        for part, own in zip(added.parts, pairwise(accumulate(map(len, added.parts), initial=0))):
            check_lineage(base.subset(range(*own)), part)
    elif any(_reads_a_source_of(added, manifest) for _, manifest, _ in _results(base)):
        _check(added, base)  # a result takes fields of the store that it was made from


def _sources(result: Manifest) -> list[str]:
    return result.made_from.version.split(BETWEEN_STORES) if result.made_from else []


def _reads_a_source_of(view: View, result: Manifest) -> bool:
    return any(one.name in _sources(result) for _, manifest in view.catalog.stores for one in versions_of(manifest))


def _check(base: View, added: View) -> None:
    if len(base.catalog) == len(added.catalog) and base.selection.label() == added.selection.label():
        whole = View.of(base.catalog), View.of(added.catalog)  # the same subset was taken of both
        if _misfit(*whole) is None:
            return
    if (misfit := _misfit(base, added)) is not None:
        folder, result = misfit
        advice = grown_since(base, lambda version: version.name in _sources(result)) or (
            "Add all of it to the store or subset that map was given, and take any subset afterwards. To pair them by "
            "position all the same, pass its column()s."
        )
        raise ValueError(printable(f"{folder.url} was not made from these samples of {base.catalog.name}. {advice}"))


def _misfit(base: View, added: View) -> tuple[Folder, Manifest] | None:
    ordered, selection = added.ascending, added.sorted().selection
    for folder, manifest, first in _results(added):
        start, stop = selection.count_below(np.array([first, first + manifest.samples])).tolist()
        if start < stop:
            if stop - start != manifest.samples or selection.repeats or (stop if ordered else len(added)) > len(base):
                return folder, manifest
            positions = range(start, stop) if ordered else added.selection.sorting()[start:stop]
            if set(_made_from(manifest)).isdisjoint(_names(base.subset(positions))):
                return folder, manifest
    return None


def grown_since(view: View, is_wanted: Callable[[Version], bool]) -> str:
    """Return the advice to open an earlier version of a view's store, if one is wanted."""
    for folder, manifest in view.catalog.stores:
        if earlier := [version.name for version in versions_of(manifest)[:-1] if is_wanted(version)]:
            return f'{folder.url} has grown since. Open it as it was, with open(..., version="{earlier[-1]}").'
    return ""
