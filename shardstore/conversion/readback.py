"""Samples from a source against those in a store."""

from itertools import chain
from typing import Any

import numpy as np

from ..columns.slab import Slab, count_of, without_choices
from ..store.view import View
from ..tree.flatten import Flat
from ..tree.leaves import ROW_LABEL
from ..tree.nodes import Node, Nodes, find_paths, leaf_numbers, path_text
from .store_source import items_in, sample_of


class Readback:
    """A view's samples, which are compared in turn. `left` have not been, and `surplus` found none to compare with."""

    def __init__(self, view: View) -> None:
        self.left, self.surplus = len(view), 0
        self._items = chain.from_iterable(map(without_choices, items_in(view)))
        self._item: Flat | Slab | None = None
        self._used = 0

    def difference(self, ours: Flat | Slab) -> str | None:
        """Compare an item with the next samples, as far as there are any. After a difference, `left` includes it."""
        return next(filter(None, map(self._difference, without_choices(ours))), None)

    def _difference(self, ours: Flat | Slab) -> str | None:
        done = 0
        while self.left and done < count_of(ours):
            if self._item is None or self._used == count_of(self._item):
                self._item, self._used = next(self._items), 0
            count = min(count_of(ours) - done, count_of(self._item) - self._used)
            if count == 1 or not _same_rows(ours, done, self._item, self._used, count):
                for offset in range(count):
                    theirs = sample_of(self._item, self._used + offset)
                    if field := _differing_field(sample_of(ours, done + offset), theirs):
                        self.left -= offset
                        return field
            done, self._used, self.left = done + count, self._used + count, self.left - count
        self.surplus += count_of(ours) - done
        return None


def _same_structure(ours: Nodes, theirs: Nodes) -> bool:
    """Stores of 0.2.0 and before have the labels of a frame's rows as plain integers."""
    plain = Node("leaf", ROW_LABEL._replace(dtype="<i8"))
    return ours == theirs or tuple(plain if node.meta == ROW_LABEL else node for node in ours) == theirs


def _same_rows(ours: Any, start: int, theirs: Any, other_start: int, count: int) -> bool:
    pairs = (
        (a.part(start, start + count), b.part(other_start, other_start + count))
        for a, b in zip(ours.columns, theirs.columns)
    )
    return _same_structure(ours.nodes, theirs.nodes) and all(
        np.array_equal(a.all_shapes(), b.all_shapes()) and np.array_equal(a.data, b.data) for a, b in pairs
    )


def _differing_field(ours: Flat, theirs: Flat) -> str | None:
    if not _same_structure(ours.nodes, theirs.nodes):
        return "its structure, keys or dtypes"
    for number, a, b in zip(leaf_numbers(ours.nodes), ours.leaves, theirs.leaves):
        if a.shape != b.shape or not np.array_equal(np.frombuffer(a.raw(), np.uint8), np.frombuffer(b.raw(), np.uint8)):
            return f"the field {path_text(find_paths(ours.nodes).get(number, ()))}"
    return None
