"""Ragged values to one padded tensor, from their columns."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from ...base.values import Array, Path
from ...columns.assemble import Unfit
from ...columns.column import Column
from ...columns.dtypes import common_dtype, dtype_name, has_gaps, has_nan, number_bytes, ragged, unified
from ...columns.field import Field
from ...columns.gather import Gather, expand_runs
from ...columns.unpack import Group
from ...errors import printable
from ...tree.leaves import MIXED, PLACE_DTYPES, LeafType, carrier
from ...tree.nodes import Node, Nodes, branches, find_paths, path_text
from .cut import Cut, Numbers, Shapes
from .layout import FieldLayout, is_item, is_sequence
from .stacking import item_bytes

_MOST_ROWS = 1 << 18  # that one gather copies. Each takes 50 bytes to describe, and may be a pixel.


class Padding(NamedTuple):
    """See `Pad`."""

    fill: Any
    fills: dict[str, Any]
    multiple: int
    masks: dict[str, str]
    bucket: str | None

    @property
    def named(self) -> set[str]:
        return {*self.fills, *self.masks.values(), *filter(None, [self.bucket])}

    def with_masks(self, batch: Any, *masks: torch.Tensor) -> Any:
        """Add the masks that are asked for."""
        is_mapping = hasattr(batch, "keys") and hasattr(batch, "__setitem__")
        entries = batch if is_mapping else getattr(batch, "__dict__", None)
        for key, mask in zip(self.masks, masks):
            if entries is None or key in entries:
                cause = "the samples have that key already" if entries else f"a {type(batch).__name__} takes no keys"
                raise Unfit(
                    printable(f"Pad cannot add the mask {key!r}: {cause}. Reshape them with sample_transform=.")
                )
            entries[key] = mask
        return batch


def refuse_unknown(named: Iterable[str], known: list[str]) -> None:
    if unknown := sorted(set(named).difference(known)):
        message = f"Pad names {unknown[0]!r}, but the arrays and lists of numbers in a sample are {known[:50]}"
        raise Unfit(printable(message))


def can_be_padded(nodes: Nodes, node: Node) -> bool:
    """Whether a node is an array or a list of numbers. A list may be blank, or stored item by item."""
    if node.kind != "list":
        return node.kind == "leaf" and is_sequence(node.meta)
    return is_blank(nodes, node) or all(nodes[n].kind == "leaf" and is_item(nodes[n].meta) for n in node.values)


def is_blank(nodes: Nodes, node: Node) -> bool:
    """Whether a node is a list with no values, which does not show what it is a list of."""
    return node.kind == "list" and all(nodes[n].kind == "none" for n in node.values)


def sequences_in(nodes: Nodes) -> Iterator[str]:
    """Yield the names of a structure's arrays and lists of numbers."""
    for number, path in find_paths(nodes).items():
        named = ((label, nodes[child]) for label, child in branches(nodes, nodes[number]) if label is not None)
        yield from (path_text((*path, label)) for label, node in named if can_be_padded(nodes, node))


class Padder:
    """Pads the sequences at one place of a structure to each step's longest, and the ragged axes to a multiple."""

    def __init__(self, padding: Padding, layout: FieldLayout, numbers: Numbers, path: Path) -> None:
        self._padding, self._layout, self._numbers, self._path = padding, layout, numbers, path
        self.name = path_text(path)
        self._types: dict[frozenset[LeafType], tuple[LeafType, bool]] = {}

    def __call__(self, cut: Cut, masks: dict[str, Iterator[torch.Tensor]]) -> Iterator[torch.Tensor]:
        """Yield the padded tensors, and put the masks of this field into `masks`."""
        found = [self._fields(group, number) for group, number in zip(cut.groups, self._numbers)]
        leaf_type, grad = self._type(frozenset(field.type for own, _ in found for field in own if field.type))
        parts = [
            self._packed(group, own, leaf_type) if is_loose else own
            for group, (own, is_loose) in zip(cut.groups, found)
        ]
        field = unified([one for own in parts for one in own], leaf_type, self._path, cut.space)
        shapes, axes = field.shapes(), sorted(axis for axis in self._layout.ragged if axis < leaf_type.ndim)
        widths = np.maximum.reduceat(shapes, cut.bounds[:-1])
        widths[:, axes] += -widths[:, axes] % self._padding.multiple
        is_short = (shapes != widths[cut.step_of]).any(axis=0)
        for key in (key for key, name in self._padding.masks.items() if name == self.name):
            if is_short[(depth := max(axes, default=0) + 1) :].any():
                raise ragged(self._path, f"it varies along more axes than it did at first, so {key!r} cannot mask it")
            masks[key] = _mask(cut, shapes[:, :depth], widths[:, :depth])
        fill = self._fill(leaf_type.dtype) if axes or is_short.any() else b""
        if is_short.any():
            tensors = _padded(cut, field, leaf_type.dtype, shapes, widths, is_short, fill)
        else:
            tensors = cut.tensors(field.column.gather(field.rows), leaf_type.dtype, _shapes(cut, widths))
        return map(torch.Tensor.requires_grad_, tensors) if grad else tensors

    def _fields(self, group: Group, number: int) -> tuple[list[Field], bool]:
        """Return a group's fields, and whether they are those of a list's items."""
        node = group.recipe.nodes[number]
        if node.kind == "list":
            return [field for item in node.values for field in group.fields(item)], True
        fields = group.fields(number)
        if not all(field.type and is_sequence(field.type) for field in fields):
            raise ragged(self._path, "in some samples it is None, or no array or list of numbers")
        return fields, False

    def _type(self, found: frozenset[LeafType]) -> tuple[LeafType, bool]:
        if found not in self._types:
            layout = self._layout
            types = {*found, *filter(is_sequence, layout.types), *layout.items}
            if len(ranks := {one.ndim or 1 for one in types} or {1}) > 1:
                raise ragged(self._path, "its number of axes differs between samples")
            if not all(is_sequence(one) or is_item(one) for one in found):
                raise ragged(self._path, "some of its items are no numbers")
            letters = layout.places + "f" * (MIXED in types and not layout.knows_all_places)
            names = [dtype_name(one) for one in types - {MIXED}] + [
                np.dtype(PLACE_DTYPES[one]).name for one in set(letters)
            ]
            grad = bool(types) and all("+grad" in one.family for one in types)
            self._types[found] = LeafType("torch", common_dtype(names or ["int64"]), ranks.pop()), grad
        return self._types[found]

    def _packed(self, group: Group, items: list[Field], leaf_type: LeafType) -> list[Field]:
        """Return lists that are stored item by item as one field. The fields of each place add up to the group."""
        places, own, item = [], [], leaf_type._replace(ndim=0)
        for field in items:
            if field.type is None and not has_nan(item.dtype):
                raise has_gaps(self._path, "some of its items are None")
            own.append(field)
            if sum(one.length for one in own) == group.count:
                places.append(unified(own, item, self._path).compact().data.view(carrier(item)))
                own = []
        values = np.stack(places, axis=1) if places else np.empty(0, carrier(item))
        return [Field.of(leaf_type, values, Column(values, 0, group.count, (len(places),)), group.samples)]

    def _fill(self, dtype: str) -> bytes:
        fill, kind = self._padding.fills.get(self.name, self._padding.fill), getattr(torch, dtype)
        if not (kind.is_floating_point or kind.is_complex):
            low, high = (0, 1) if kind == torch.bool else (torch.iinfo(kind).min, torch.iinfo(kind).max)
            if not low <= fill <= high or fill != int(fill):
                cause = f"Pad cannot fill {self.name!r} with {fill}: it is {dtype}."
                raise Unfit(printable(f"{cause} Give it a fill of its own in values=."))
        return number_bytes(fill, dtype)


def _mask(cut: Cut, shapes: Array, widths: Array) -> Iterator[torch.Tensor]:
    if _has_many_rows(shapes):
        sizes = shapes.prod(axis=1)
        ones = Gather(None, 1, places := sizes.cumsum() - sizes, sizes, places, np.ones_like(sizes))
        return _pasted(cut, ones, "bool", shapes, widths, b"\0")
    _, counts, places = _rows(cut, shapes, widths)
    return cut.tensors(
        Gather(None, 1, places, counts, places, np.ones_like(counts), b"\0"), "bool", _shapes(cut, widths)
    )


def _padded(
    cut: Cut, field: Field, dtype: str, shapes: Array, widths: Array, is_short: Array, fill: bytes
) -> Iterator[torch.Tensor]:
    depth = 1 + max((is_short | (shapes != shapes[0]).any(axis=0)).nonzero()[0])
    if _has_many_rows(shapes[:, :depth]):
        return _pasted(cut, field.column.gather(field.rows), dtype, shapes, widths, fill)
    field, row = field.direct(), field.column.itemsize * int(shapes[0, depth:].prod())
    width, bounds = item_bytes(field, row), field.column.bounds()
    owners, counts, places = _rows(cut, shapes[:, :depth], widths[:, :depth])
    counts, places, sizes = (row // width * one for one in (counts, places, shapes[:, :depth].prod(axis=1)))
    firsts = bounds[slice(-1) if field.rows is None else field.rows] // width - (sizes.cumsum() - sizes)
    gather = Gather(field.column.data, width, firsts[owners] + counts.cumsum() - counts, counts, places, None, fill)
    return cut.tensors(gather, dtype, _shapes(cut, widths))


def _has_many_rows(shapes: Array) -> bool:
    return bool(shapes[:, :-1].prod(axis=1).sum() > _MOST_ROWS + len(shapes))


def _pasted(cut: Cut, values: Gather, dtype: str, shapes: Array, widths: Array, fill: bytes) -> Iterator[torch.Tensor]:
    """Cut the values end to end, and pad them one by one when their step's turn comes."""
    steps = np.split(shapes.copy(), cut.bounds[1:-1])
    flat = cut.tensors(values, dtype, [(int(own.prod(axis=1).sum()),) for own in steps])
    return map(_paste, flat, steps, _shapes(cut, widths), repeat(fill))


def _paste(flat: torch.Tensor, shapes: Array, shape: tuple[int, ...], fill: bytes) -> torch.Tensor:
    padded = flat.new_full(shape, torch.frombuffer(bytearray(fill), dtype=flat.dtype).item())
    for number, (own, value) in enumerate(zip(shapes.tolist(), flat.split(shapes.prod(axis=1).tolist()))):
        padded[number][tuple(map(slice, own))] = value.view(own)
    return padded


def _shapes(cut: Cut, widths: Array) -> Shapes:
    return [(size, *shape) for size, shape in zip(cut.sizes, widths.tolist())]


def _rows(cut: Cut, shapes: Array, widths: Array) -> tuple[Array, Array, Array]:
    """Return the rows along the last axis of these values: each one's sample, its length, and its place once padded."""
    padded = widths[cut.step_of]
    owners, sizes = np.arange(len(shapes)), padded.prod(axis=1)
    places = sizes.cumsum() - sizes
    for axis in range(shapes.shape[1] - 1):
        lengths = shapes[owners, axis]
        owners = owners.repeat(lengths)
        strides = padded[:, axis + 1 :].prod(axis=1)[owners]
        places = places.repeat(lengths) + expand_runs(np.zeros_like(lengths), lengths) * strides
    return owners, shapes[owners, -1], places
