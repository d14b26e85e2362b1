"""Fields that are not the same in every sample, as the schema shows them before anything is streamed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...base.values import Array, Path
from ...columns.layout import Structure
from ...columns.schema import Tally
from ...columns.table import Samples
from ...store.measure import changes, first_structure, types_in
from ...store.view import View
from ...tree.leaves import MIXED, PLACE_DTYPES, LeafType, is_numeric, widest_of
from ...tree.nodes import find_paths

Types = Callable[[list[Path]], dict[Path, list[LeafType]]]

_MAX_LAYOUTS = 16
_LETTERS = {dtype: letter for letter, dtype in PLACE_DTYPES.items()}
_TRIAL_BYTES = 8 << 20
_GLANCE = 1024  # samples: most that cannot be batched show it early
# The column of a DataFrame's unnamed index, which a frame with the default one does not get.
_INDEX_NAME, _INDEX_TYPE = re.compile(r"index(\.\d+)?"), LeafType("scalar", "<i8", 0)


def _stack_alike(view: View, stack: Callable[[Samples], Any]) -> bool:
    """Whether all samples have the same keys, as one of each layout shows. Text is then only missing as None."""
    firsts = dict(zip((entry.layout for entry in view.catalog.entries), view.catalog.bounds.tolist()))
    if "" in firsts or len(firsts) > _MAX_LAYOUTS:
        return False
    try:
        stack(replace(view, selection=np.array(list(firsts.values()))).load_range(0, len(firsts)))
    except ValueError:
        return False
    return True


def _unlisted(view: View) -> Iterator[Tally]:
    """Yield a tally without counts for each type of field in the shards' forms that the schema had no room for."""
    catalog = view.catalog
    kinds = {entry.layout or number: number for number, entry in enumerate(catalog.entries)}
    known = {(tally.path, tally.type) for tally in catalog.schema.tallies}
    for number in kinds.values():
        layout = catalog.shard(number).header.layout
        found = [(spec.path, spec.type) for spec in layout.columns if spec.role == "field"]
        if layout.pool is not None and layout.form:
            nodes = Structure.parse(layout.form).nodes
            found += [(path, nodes[n].meta) for n, path in find_paths(nodes).items() if nodes[n].kind == "leaf"]
        for key in found:
            if key not in known:
                known.add(key)
                yield Tally(*key, (), len(catalog), 0, 0)


def _places(tallies: dict[Path, list[Tally]]) -> dict[Path, str]:
    """Return the widest number at each place of mixed lists, with the other lists at their paths."""
    found = {}
    for path, own in tallies.items():
        if places := widest_of(*(tally.places for tally in own)):
            whole = (_LETTERS.get(tally.type.dtype, "b") * len(places) for tally in own)
            apart = (  # as a list with other items is stored, and as 0.1.0 stored these
                "b" * at + _LETTERS.get(tally.type.dtype, "b")
                for at in range(len(places))
                for tally in tallies.get((*path, str(at)), ())
            )
            found[path] = widest_of(places, *whole, *apart)
    return found


class Variants:
    """By stored path: the `types` where there are several, and the `texts`, the `places` of mixed lists, the types of
    `sequences` of numbers, their `ragged` axes, and what is `dropped` from every batch."""

    def __init__(self, found: Iterable[Tally], samples: int = 0, types: Types | None = None) -> None:
        """A field that fewer than `samples` have is rare. `types` finds those of some samples alone."""
        tallies: dict[Path, list[Tally]] = defaultdict(list)
        for tally in found:
            tallies[tally.path].append(tally)
        rare = {path for path, own in tallies.items() if sum(tally.samples for tally in own) < samples}
        self.types = {path: [tally.type for tally in own] for path, own in tallies.items() if own[1:]}
        self.types = types(list(self.types)) if types and self.types else self.types
        self.places = _places(tallies)
        for path, places in self.places.items():
            for at, letter in enumerate(places):
                if apart := tallies.get(place := (*path, str(at))):
                    self.types[place] = [*(tally.type for tally in apart), LeafType("python", PLACE_DTYPES[letter], 0)]
        self.texts = {path for path, own in tallies.items() if any(tally.type.family == "text" for tally in own)}
        self.sequences: dict[Path, list[LeafType]] = {}
        self.ragged: dict[Path, set[int]] = {}
        for path, own in tallies.items():
            if numeric := [t for t in own if t.type == MIXED or (t.type.ndim and is_numeric(t.type))]:
                self.sequences[path] = [t.type for t in numeric if t.type in self.types.get(path, [t.type])]
                lengths = map(set, zip(*(tally.shape for tally in numeric)))
                self.ragged[path] = {axis for axis, own in enumerate(lengths) if None in own or len(own) > 1}
                self.ragged[path] |= {0} if path in rare else set()  # the others may be empty lists
        self.dropped = {
            path
            for path in rare
            if path and _INDEX_NAME.fullmatch(path[-1]) and [t.type for t in tallies[path]] == [_INDEX_TYPE]
        }
        self._texts_only = {p for p, own in tallies.items() if all(tally.type.family == "text" for tally in own)}
        ragged = {path for path, own in tallies.items() for t in own if None in t.shape and t.type.family != "text"}
        self._uneven = [path for path in tallies if path in rare or path in ragged or path in self.types]

    @classmethod
    def of_view(cls, view: View) -> "Variants":
        schema, fields = view.catalog.schema, view.assembler.fields
        schema = schema if schema.complete else replace(schema, tallies=(*schema.tallies, *_unlisted(view)))
        layouts = {"" if "choices" in entry.requires else entry.layout for entry in view.catalog.entries}
        every = len(view.catalog) if len(layouts) > 1 or "" in layouts else 0
        # A sample that was left out has no say.
        found = cls(schema.selected(fields), every, partial(types_in, view) if len(view) < len(view.catalog) else None)
        found.dropped = {path for path in found.dropped if path[-1] not in (fields or ())}
        return found

    def check(self, view: View, stack: Callable[[Samples], Any], share_a_batch: Callable[[Array], Array]) -> None:
        """Raise now what `stack` would raise in mid-epoch. `share_a_batch` says which samples meet the one before."""
        if not self._uneven or len(view) < 2:
            return
        uneven = self._uneven
        if not self._texts_only.isdisjoint(uneven) and _stack_alike(view, stack):
            uneven = [path for path in uneven if path not in self._texts_only]
        nodes = first_structure(view)
        opaque = {path for number, path in find_paths(nodes).items() if nodes[number].kind == "foreign"}
        paths = [path for path in uneven if not any(path[:end] in opaque for end in range(len(path) + 1))]
        step = max(1, _TRIAL_BYTES // max(1, *(2 * max(entry.sizes)[0] for entry in view.catalog.entries)))
        for part in (view.subset(range(min(len(view), _GLANCE))), view):
            found = changes(part, paths) if paths else ()
            suspects = sorted({at for positions in found for at in positions[share_a_batch(positions)][:1].tolist()})
            for first in range(0, len(suspects), step):
                _try_pairs(view, stack, np.array(suspects[first : first + step]))


def _try_pairs(view: View, stack: Callable[[Samples], Any], positions: Array) -> None:
    """Stack each of these samples with the one before. A wide table has many, so first try all at once."""
    try:
        stack(view.load(positions - 1, positions + 1))
    except ValueError:
        for position in positions.tolist():
            stack(view.load_range(position - 1, position + 1))
