"""Samples that have a box cut out of some fields. docs/order.md specifies their numbers and their blocks."""

import hashlib
import math
import warnings
from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.sizes import MIB, parse_shape
from ...base.values import Array, Path
from ...base.workspace import Workspace
from ...columns.boxes import Boxes, cells
from ...columns.gather import running_total
from ...columns.schema import Tally, scaled
from ...columns.table import Samples
from ...errors import printable
from ...formats.base import CHUNK_BYTES
from ...formats.entry import most_of
from ...read.load import Choice
from ...tree.leaves import WORDS, carrier
from ...tree.nodes import find_paths, path_text
from ..measure import first_structure, shapes
from ..view import View
from .base import CutCatalog, entry_of

_LAST_AXES = "A patch is cut from the last axes, so store channels first."
_MANY_TIMES, _MANY_BYTES = 8, 8 * MIB  # that a patch may read of a field without a warning
# The shuffle depends on these, so they must never change.
_MOST_COVERS = 8  # how often patches may cover their samples, and still be shuffled in blocks
_NUMBER_BYTES = 128  # of the numbers that a load holds for each axis of a patch


class Patches(CutCatalog):
    def __init__(self, base: View, size: tuple[int, ...], of: Sequence[str], stride: Any, at: Any) -> None:
        if not of:
            raise ValueError("of must name at least one field")
        if stride is not None and at is not None:
            raise ValueError("stride= makes a grid of patches and at= lists them, so pass only one of the two")
        stride, at = _parse_stride(stride, size), None if at is None else _parse_corners(at, len(size))
        where = stride if at is None else hashlib.sha256(at.tobytes()).hexdigest()
        super().__init__(base, size, sorted(of), where)
        self.fields = base.assembler.fields
        self._size, self._stride, self._at = np.array(size), np.array(stride), at
        found = {name: shapes(base, name) for name in of} if len(base) else {}
        self._lengths = self._common_lengths(found) if found else np.empty((0, len(size)), np.int64)
        if at is None:
            self._grids = 1 - (self._size - self._lengths) // self._stride
            self._before = running_total(self._grids.prod(axis=1))
        else:
            self._check_corners(at)
        if found:
            self._describe_patches(found, self._before.item(-1) if at is None else len(at))

    def _common_lengths(self, found: dict[str, Array]) -> Array:
        """Return each sample's lengths on the axes that are cut."""
        axes, (first, *_) = len(self._size), found
        for name, own in found.items():
            if own.shape[1] < axes:
                raise self.refusal(f"{name!r} of sample 0 has {own.shape[1]} axes, and size has {axes}. {_LAST_AXES}")
            if (wrong := (own[:, -axes:] != found[first][:, -axes:]).any(axis=1)).any():
                at = wrong.argmax()
                raise self.refusal(
                    f"sample {at} has {first!r} of shape {found[first][at].tolist()} and {name!r} of shape "
                    f"{own[at].tolist()}, which differ on the last {axes} axes. {_LAST_AXES}"
                )
        lengths = found[first][:, -axes:]
        is_used = True if self._at is None else np.isin(np.arange(len(lengths)), self._at[:, 0])
        if (wrong := (lengths < self._size).any(axis=1) & is_used).any():
            raise self.refusal(
                f"{first!r} of sample {wrong.argmax()} has the shape {found[first][wrong.argmax()].tolist()}, which is "
                f"smaller than the size {self._size.tolist()}. Leave such samples out with subset() and shapes(), or "
                "pad them when you convert."
            )
        return lengths

    def _check_corners(self, at: Array) -> None:
        if (wrong := (at[:, 0] < 0) | (at[:, 0] >= len(self.base))).any():
            raise self.refusal(
                f"at[{wrong.argmax()}] names sample {at[wrong.argmax(), 0]}, and there are {len(self.base):,}"
            )
        last = self._lengths[at[:, 0]] - self._size
        if (wrong := ((at[:, 1:] < 0) | (at[:, 1:] > last)).any(axis=1)).any():
            sample, *corner = at[row := wrong.argmax()].tolist()
            raise self.refusal(
                f"at[{row}] has the corner {corner}, but a patch of sample {sample} must start between 0 and "
                f"{last[row].tolist()}"
            )

    def _describe_patches(self, found: dict[str, Array], count: int) -> None:
        catalog, axes = self.base.catalog, len(self._size)
        nodes = first_structure(self.base, self.base.assembler.fields)
        leaves = {path: nodes[number] for number, path in find_paths(nodes).items() if path_text(path) in found}
        for path, node in leaves.items():
            if node.kind != "leaf" or node.meta == WORDS:
                raise self.refusal(f"{path_text(path)!r} is no array")
        self._paths = frozenset(leaves)
        self._warn_if_untiled(
            {path: (found[path_text(path)][0], carrier(one.meta).itemsize) for path, one in leaves.items()}
        )
        items = {
            path: math.prod(self._size.tolist()) * found[path_text(path)][:, :-axes].prod(axis=1).max().item()
            for path in leaves
        }
        tallies = tuple(self._cut(one, items.get(one.path)) for one in scaled(self.tallies(), count, len(catalog)))
        schema = replace(catalog.schema, tallies=tallies, common_bytes=catalog.schema.common_bytes * (() not in leaves))
        size = self.largest_sample()
        if schema.complete:
            size = min(size, schema.common_bytes + sum(one.largest + 8 * (1 + len(one.shape)) for one in tallies))
        copies = self._grids.prod(axis=1) if self._at is None else np.bincount(self._at[:, 0])
        sizes = self.sizes_of(
            count, copies.max(initial=0).item(), lambda whole: min(whole, size) + _NUMBER_BYTES * axes
        )
        # Where samples share chunks, their patches are read together, unless so many would mix badly.
        covers = count * math.prod(self._size.tolist()) / max(1, self._lengths.prod(axis=1).sum().item())
        together = catalog.block.max().item() if self._at is None and covers <= _MOST_COVERS else 1
        block = 1 if together == 1 else -(-together * count // len(self.base))
        layout = catalog.entries[0].layout if self.has_one_layout() else ""
        entry = entry_of(sizes, max(entry.nodes for entry in catalog.entries), layout, block, most_of(sizes, block))
        requires = tuple({name for entry in catalog.entries for name in entry.requires})
        self.describe(schema, replace(entry, requires=requires))

    def _warn_if_untiled(self, fields: dict[Path, tuple[Array, int]]) -> None:
        """Judge by each field's first shape, and the size of its items. Without tiles, a chunk is some whole slices."""
        untiled = (one for _, one in self.stores if not any("tiles" in entry.requires for entry in one.shards))
        for path in {tally.path for manifest in untiled for tally in manifest.schema.tallies} & fields.keys():
            shape, itemsize = fields[path]
            box, read, whole = [*shape[: -len(self._size)], *self._size], itemsize, itemsize
            for length, own in zip(shape[::-1], box[::-1]):
                read = min(length * whole, own * whole + CHUNK_BYTES) if whole <= CHUNK_BYTES else own * read
                whole *= length
            if read > _MANY_BYTES and (times := read / itemsize / math.prod(box)) > _MANY_TIMES:
                tiles = {path_text(path): tuple((-(-self._size // 2)).tolist())}
                message = (
                    f"{self.name} has {path_text(path)!r} in whole slices, so a patch reads about {times:,.0f} times "
                    f"its size. Copy it into tiles: shardstore.convert(store, ..., chunks={tiles})."
                )
                warnings.warn(printable(message), stacklevel=5)
                return

    def _cut(self, tally: Tally, items: int | None) -> Tally:
        """Return the tally of a field whose patches have at most so many items, if it is cut."""
        if items is None or tally.type.ndim < len(self._size):
            return tally
        size, shape = items * carrier(tally.type).itemsize, (*tally.shape[: -len(self._size)], *self._size.tolist())
        return replace(tally, shape=shape, largest=size, nbytes=size * tally.samples)

    def starts_at(self, samples: Array) -> Array:
        return self._before.searchsorted(samples, "right") - 1 if self._at is None else self._at[samples, 0]

    def corners(self, samples: Array) -> Array:
        if self._at is not None:
            return self._at[samples, 1:]
        owners = self.starts_at(samples)
        steps = cells(self._grids, owners, samples - self._before[owners])
        return np.minimum(steps * self._stride, self._lengths[owners] - self._size)

    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples:
        corners = self.corners(samples)
        boxes = Boxes(self._paths, corners, np.broadcast_to(self._size, corners.shape))
        return self.base.catalog.crop(*self.runs_at(self.starts_at(samples)), boxes, choose, space)


def _parse_stride(stride: Any, size: tuple[int, ...]) -> tuple[int, ...]:
    steps = size if stride is None else parse_shape(stride, "stride")
    if len(steps) != len(size) and np.ndim(stride):
        raise ValueError(f"stride must be a number, or have one for each axis of size={size}, not {stride!r}")
    return steps * (len(size) // len(steps))


def _parse_corners(at: Any, axes: int) -> Array:
    at = at if isinstance(at, Sized) else list(at)
    rows = np.asarray(at).copy() if len(at) else np.empty((0, 1 + axes), np.int64)
    if rows.ndim != 2 or rows.shape[1] != 1 + axes or rows.dtype.kind not in "iu":
        raise ValueError(
            f"at must have a row of {1 + axes} integers for each patch, its sample and then its corner, not the shape "
            f"{list(rows.shape)} and the dtype {rows.dtype}"
        )
    return rows.astype(np.int64, copy=False)
