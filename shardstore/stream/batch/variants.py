"""Fields that are not the same in every sample, as the schema shows them before anything is streamed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.values import Array, Path
from ...columns.schema import Tally
from ...columns.table import Samples
from ...store.measure import first_structure, outlines
from ...store.view import View
from ...tree.leaves import LeafType
from ...tree.nodes import find_paths

_GLANCE = 1024  # samples: most that cannot be batched show it early
_INDEX = "index"  # the column of a DataFrame's unnamed index, which a frame with the default one does not get


class Variants:
    """By stored path: the `types` where there are several, the `texts`, and what is `dropped` from every batch."""

    def __init__(self, view: View) -> None:
        tallies: dict[Path, list[Tally]] = defaultdict(list)
        for tally in view.catalog.schema.selected(view.assembler.fields):
            tallies[tally.path].append(tally)
        layouts = {entry.layout for entry in view.catalog.entries}
        every = len(view.catalog) if len(layouts) > 1 or "" in layouts else 0
        rare = {path for path, own in tallies.items() if sum(tally.samples for tally in own) < every}
        ragged = {path for path, own in tallies.items() for t in own if None in t.shape and t.type.family != "text"}
        self.types: dict[Path, list[LeafType]] = {p: [t.type for t in own] for p, own in tallies.items() if own[1:]}
        self.texts = {path for path, own in tallies.items() if any(tally.type.family == "text" for tally in own)}
        self.dropped = {path for path in rare if path[-1:] == (_INDEX,) and _INDEX not in (view.assembler.fields or ())}
        self._uneven = [path for path in tallies if path in (rare | ragged | self.types.keys()) - self.dropped]

    def check(self, view: View, stack: Callable[[Samples], Any], share_a_batch: Callable[[Array], Array]) -> None:
        """Raise now what `stack` would raise in mid-epoch. `share_a_batch` says which samples meet the one before."""
        if not self._uneven or len(view) < 2:
            return
        nodes = first_structure(view)
        opaque = {path for number, path in find_paths(nodes).items() if nodes[number].kind == "foreign"}
        paths = [path for path in self._uneven if not any(path[:end] in opaque for end in range(len(path) + 1))]
        for part in (replace(view, selection=view.selection[:_GLANCE]), view):
            for path, outline in list(zip(paths, outlines(part, paths) if paths else ())):
                changes = np.flatnonzero(outline[1:] != outline[:-1]) + 1
                changes = changes[share_a_batch(changes)] if len(changes) else changes
                # One pair for each way in which neighbours differ.
                _, firsts = np.unique(outline[changes] - outline[changes - 1], return_index=True)
                for position in changes[np.sort(firsts)[:8]].tolist():
                    stack(view.load_range(position - 1, position + 1))
                if len(firsts) > 8:  # it is inside of a value that a batch only lists
                    paths.remove(path)
