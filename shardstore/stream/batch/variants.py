"""Fields that are not the same in every sample, as the schema shows them before anything is streamed."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.values import Array, Path
from ...columns.schema import Tally
from ...columns.table import Samples
from ...store.measure import changes, first_structure, types_in
from ...store.view import View
from ...tree.leaves import LeafType
from ...tree.nodes import find_paths

_MAX_LAYOUTS = 16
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


class Variants:
    """By stored path: the `types` where there are several, the `texts`, and what is `dropped` from every batch."""

    def __init__(self, view: View) -> None:
        tallies: dict[Path, list[Tally]] = defaultdict(list)
        for tally in view.catalog.schema.selected(view.assembler.fields):
            tallies[tally.path].append(tally)
        layouts = {"" if "choices" in entry.requires else entry.layout for entry in view.catalog.entries}
        every = len(view.catalog) if len(layouts) > 1 or "" in layouts else 0
        rare = {path for path, own in tallies.items() if sum(tally.samples for tally in own) < every}
        ragged = {path for path, own in tallies.items() for t in own if None in t.shape and t.type.family != "text"}
        self.types: dict[Path, list[LeafType]] = {p: [t.type for t in own] for p, own in tallies.items() if own[1:]}
        if self.types and len(view) < len(view.catalog):  # a sample that was left out has no say
            self.types = types_in(view, list(self.types))
        self.texts = {path for path, own in tallies.items() if any(tally.type.family == "text" for tally in own)}
        self.dropped = {
            path
            for path in rare
            if path and _INDEX_NAME.fullmatch(path[-1]) and path[-1] not in (view.assembler.fields or ())
            if [tally.type for tally in tallies[path]] == [_INDEX_TYPE]
        }
        self._texts_only = {p for p, own in tallies.items() if all(tally.type.family == "text" for tally in own)}
        uneven = rare | ragged | self.types.keys()
        self._uneven = [path for path in tallies if path in uneven]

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
        for part in (view.subset(range(min(len(view), _GLANCE))), view):
            for positions in changes(part, paths) if paths else ():
                for position in positions[share_a_batch(positions)][:1].tolist():
                    stack(view.load_range(position - 1, position + 1))
