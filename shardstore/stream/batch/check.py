"""Finding samples that cannot share a batch before any is streamed, and not in mid-epoch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.library import is_batched
from ...base.selection import Numbers
from ...base.values import Array, Path
from ...columns.dtypes import dtype_name, has_nan
from ...columns.table import Samples
from ...store.measure import changes, first_structure
from ...store.view import View
from ...tree.leaves import LeafType, is_numeric
from ...tree.nodes import find_paths
from .layout import BatchLayout

Stack = Callable[[Samples], Any]

_MAX_LAYOUTS = 16
_TRIAL_BYTES = 8 << 20


def refuse_misfits(view: View, layout: BatchLayout, stack: Stack, share_a_batch: Callable[[Array], Array]) -> None:
    """Try neighbours that differ in a field's type or length. `share_a_batch` says which meet the one before."""
    uneven = {
        path: own for path, own in layout.fields.items() if own.types and (own.is_rare or own.ragged or own.types[1:])
    }
    if not uneven or len(view) < 2:
        return
    nodes = first_structure(view, None)
    foreign = {
        path: nodes[number].meta[0] for number, path in find_paths(nodes).items() if nodes[number].kind == "foreign"
    }

    def holders(path: Path) -> list[str]:
        return [foreign[path[:end]] for end in range(len(path) + 1) if path[:end] in foreign]

    optional = {path for path, own in uneven.items() if all(map(_may_be_missing, own.types)) and not holders(path)}
    optional = optional if optional and _have_the_same_keys(view, stack) else set()
    asked = {
        path: own.ragged for path, own in uneven.items() if path not in optional and all(map(is_batched, holders(path)))
    }
    suspects = sorted(changes(view, asked, share_a_batch))
    step = max(1, _TRIAL_BYTES // max(1, *(2 * max(entry.sizes)[0] for entry in view.catalog.entries)))
    for first in range(0, len(suspects), step):
        _try_pairs(view, stack, np.array(suspects[first : first + step]))


def _may_be_missing(leaf_type: LeafType) -> bool:
    return leaf_type.family == "text" or (
        not leaf_type.ndim and is_numeric(leaf_type) and has_nan(dtype_name(leaf_type))
    )


def _have_the_same_keys(view: View, stack: Stack) -> bool:
    """Whether one sample of each layout shows that. A value is then only missing as None."""
    firsts = dict(zip((entry.layout for entry in view.catalog.entries), view.catalog.bounds.tolist()))
    if "" in firsts or len(firsts) > _MAX_LAYOUTS:
        return False
    try:
        stack(replace(view, selection=Numbers(np.array(list(firsts.values())))).load_range(0, len(firsts)))
    except ValueError:
        return False
    return True


def _try_pairs(view: View, stack: Stack, positions: Array) -> None:
    """Stack each of these samples with the one before. A wide table has many, so first try all at once."""
    try:
        stack(view.load(positions - 1, positions + 1))
    except ValueError:
        for position in positions.tolist():
            stack(view.load_range(position - 1, position + 1))
