"""Proof that a store holds every value of its sources, bit for bit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import SourceError
from ..files import PathLike
from ..sources.failures import without_skip_advice
from ..sources.find import Source, find_sources
from ..store.reader import Store, view_of
from ..store.records import Conversion, Skipped, Taken
from ..store.view import View
from ..tree.assemble import unpack_samples
from ..tree.flatten import Flat
from ..tree.layout import leaf_numbers
from ..tree.leaves import Leaf
from ..tree.nodes import find_paths, path_text
from ..tree.rows import Slab, count_of
from .choose import without_own_stores
from .extract import Extraction, Notes
from .fingerprint import Known


class Comparison:
    """Compares sources with a store, under the `split` and `fields` that each was converted with."""

    def __init__(
        self,
        store: Store,
        transform: Callable[[Any], Any] | None,
        trust: bool,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._view = view_of(store)
        self._transform, self._trust, self._storage_options = transform, trust, storage_options
        self._places: dict[Taken, tuple[Conversion, int]] = {}
        for conversion in self._view.catalog.conversions():
            first = conversion.first
            for taken in conversion.sources:
                self._places[taken] = (conversion, first)
                first += taken.samples
        self.sources = self.samples = 0  # that were found equal
        self.caveats: dict[str, None] = {}
        self.left_out: list[Skipped] = []  # files among the sources that hold no data

    def problems(self, sources: PathLike | Iterable[PathLike]) -> Iterator[str]:
        """Yield a line for each source that the store does not hold exactly."""
        known = Known(list(self._places))
        found, clutter = find_sources(sources, self._storage_options, exclude=self._view.catalog.name)
        found, self.left_out = without_own_stores(found, clutter, set(), self._storage_options)
        for source in found:
            taken = known.find_original(source)
            if taken is None:
                yield f"{source.name}: it is not one of the sources that the store was made from."
            elif taken.error:
                yield f"{source.name}: it is not in the store. It was skipped: {taken.error}"
            elif problem := self._compare(source, taken):
                yield problem
            else:
                self.sources, self.samples = self.sources + 1, self.samples + taken.samples

    def _compare(self, source: Source, taken: Taken) -> str | None:
        conversion, first = self._places[taken]
        options = conversion.options
        if (options["transform"] is None) != (self._transform is None):
            advice = "Pass the same one with --transform" if options["transform"] else "Leave --transform out"
            made = "with" if options["transform"] else "without"
            return f"{source.name}: it was converted {made} a transform. {advice}."
        if options["fields"]:
            self.caveats[f"That is of the fields {options['fields']}: the conversion left any others out."] = None
        if options["transform"]:
            self.caveats["That is after the transform: what it leaves out is not in the store."] = None
        extraction = Extraction(
            options["split"], options["fields"], self._transform, self._trust, self._storage_options
        )
        expected = extraction.samples(source, Notes(self.left_out, fits={}))
        try:
            difference = _first_difference(expected, self._view.subset(range(first, first + taken.samples)), first)
        except SourceError as error:
            return without_skip_advice(str(error))
        return difference and f"{source.name}: {difference}."


def _first_difference(expected: Iterator[Flat | Slab], view: View, number: int) -> str | None:
    stored = (item for samples in view.scan() for item in unpack_samples(samples, view.catalog.name))
    theirs, used = None, 0
    for ours in expected:
        done = 0
        while done < count_of(ours):
            if theirs is None or used == count_of(theirs):
                theirs, used = next(stored, None), 0
                if theirs is None:
                    return f"it has more samples than the {len(view):,} that the store holds of it"
            count = min(count_of(ours) - done, count_of(theirs) - used)
            if count == 1 or not _same_rows(ours, done, theirs, used, count):
                for offset in range(count):
                    if field := _differing_field(_sample(ours, done + offset), _sample(theirs, used + offset)):
                        return f"sample {number + offset:,} of the store differs in {field}"
            done, used, number = done + count, used + count, number + count
    if (theirs is not None and used < count_of(theirs)) or next(stored, None) is not None:
        return f"it has fewer samples than the {len(view):,} that the store holds of it"
    return None


def _same_rows(ours: Any, start: int, theirs: Any, other_start: int, count: int) -> bool:
    pairs = (
        (a.part(start, start + count), b.part(other_start, other_start + count))
        for a, b in zip(ours.columns, theirs.columns)
    )
    return ours.nodes == theirs.nodes and all(
        np.array_equal(a.all_shapes(), b.all_shapes()) and np.array_equal(a.data, b.data) for a, b in pairs
    )


def _sample(item: Flat | Slab, row: int) -> Flat:
    if isinstance(item, Flat):
        return item
    types = [item.nodes[number].meta for number in leaf_numbers(item.nodes)]
    return Flat(item.nodes, [Leaf(leaf_type, *column.value(row)) for leaf_type, column in zip(types, item.columns)])


def _differing_field(ours: Flat, theirs: Flat) -> str | None:
    if ours.nodes != theirs.nodes:
        return "its structure, keys or dtypes"
    for number, a, b in zip(leaf_numbers(ours.nodes), ours.leaves, theirs.leaves):
        if a.shape != b.shape or not np.array_equal(np.frombuffer(a.raw(), np.uint8), np.frombuffer(b.raw(), np.uint8)):
            return f"the field {path_text(find_paths(ours.nodes).get(number, ()))}"
    return None
