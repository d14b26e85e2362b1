"""Whether a transform still makes of a source's first object what a store holds of it."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np

from ..base.generators import Generators, Seeds, derived_seeds
from ..base.sizes import MIB
from ..columns.slab import Slab, count_of, without_choices
from ..errors import SourceError
from ..sources.find.search import Source
from ..store.view import View
from ..tree.flatten import Flat
from ..tree.leaves import LeafType, carrier
from ..tree.nodes import find_paths, leaf_numbers
from .extract import Extraction, Notes, TransformError
from .store_source import items_in

_MAX_BYTES = 16 * MIB  # of an object's samples, the first are compared
# A transform may take its chances from where no seed reaches, and seldom. Only a refusal waits for all the tries.
_TRIES, _SECONDS = 100, 10

# By the path and type of a leaf, its shapes and its bytes. Under other keys, what is known of all samples.
Values = dict[Any, Any]


def gives_the_same(extraction: Extraction, source: Source, seeds: Seeds, stored: View) -> bool:
    """Compare with a source's `stored` samples, but for the fields that differ from one run to the next."""
    generators, deadline = Generators(extraction.code), time.monotonic() + _SECONDS
    differing: Values | None = None
    with generators.kept():
        for attempt in range(_TRIES):
            fresh = derived_seeds(generators.peek(), os.urandom(8).hex())
            with generators.seeded(tuple(b if a is None else a for a, b in zip_longest(seeds, fresh)), []):
                try:
                    ours, count = _first_object(extraction, source, len(stored))
                except TransformError:
                    return False
                except SourceError:  # it needs trust=True, say: there is nothing to compare
                    return True
            if generators.adopt_late():
                continue
            theirs = _values(items_in(stored.subset(range(count))))
            theirs["count"] = len(stored)
            if differing is None:
                differing = {key: ours.get(key) for key in ours.keys() | theirs.keys()}
            differing = {
                key: first
                for key, first in differing.items()
                if _close(key, first, ours.get(key)) and not _close(key, first, theirs.get(key))
            }
            if not differing or (attempt > 1 and time.monotonic() > deadline):
                break
    return not differing


def _first_object(extraction: Extraction, source: Source, expected: int) -> tuple[Values, int]:
    """Return the values of the first object's first samples, and their number."""
    kept, size, count, compared = _Collector(), 0, 0, 0
    with contextlib.closing(extraction.by_object(source, Notes(fits={}))) as objects:
        for item in next(objects, ()):
            count += count_of(item)
            if size < _MAX_BYTES:
                kept.add(item)
                size, compared = size + item.nbytes + 200 * len(item.nodes), count
        is_last = next(objects, None) is None
    return kept.values() | {"count": count if is_last else max(count, expected)}, compared


class _Collector:
    def __init__(self) -> None:
        self._leaves: dict[Any, tuple[bytearray, bytearray]] = defaultdict(lambda: (bytearray(), bytearray()))
        self._keys: dict[Any, list[Any]] = {}

    def add(self, item: Flat | Slab) -> None:
        for run in without_choices(item):
            self._add(run)

    def _add(self, item: Flat | Slab) -> None:
        if item.nodes not in self._keys:
            paths = find_paths(item.nodes)
            self._keys[item.nodes] = [(paths.get(n), item.nodes[n].meta) for n in leaf_numbers(item.nodes)]
        parts: list[tuple[Any, Any]]
        if isinstance(item, Slab):
            parts = [(column.all_shapes(), column.data.data) for column in item.columns]
        else:
            parts = [(leaf.shape, leaf.raw()) for leaf in item.leaves]
        for key, (shapes, data) in zip(self._keys[item.nodes], parts):
            self._leaves[key][0].extend(np.asarray(shapes, np.int64).tobytes())
            self._leaves[key][1].extend(data)

    def values(self) -> Values:
        return {**self._leaves, "structures": set(self._keys)}


def _values(items: Iterable[Flat | Slab]) -> Values:
    collector = _Collector()
    for item in items:
        collector.add(item)
    return collector.values()


def _close(key: Any, ours: Any, theirs: Any) -> bool:
    """Floats may differ in their last bits: they depend on the machine, and on the threads of a matrix product."""
    if ours == theirs:
        return True
    if isinstance(key, str) or ours is None or theirs is None or ours[0] != theirs[0]:
        return False
    dtype = carrier(LeafType(*key[1]))
    if dtype.kind not in "fc":
        return False
    a, b = np.frombuffer(ours[1], dtype), np.frombuffer(theirs[1], dtype)
    sizes, step = np.abs(b[np.isfinite(b)]), float(np.finfo(dtype).eps)
    tolerance = min(step**0.7, max(step, 1e-4))  # half precision has only one bit to spare
    with np.errstate(all="ignore"):
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
        return bool(np.allclose(a, b, rtol=tolerance, atol=tolerance * typical, equal_nan=True))
