"""Ragged values to one padded tensor, from their columns."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from ...base.values import TORCH_CARRIERS, Array, Path
from ...columns.assemble import Unfit
from ...columns.column import Column
from ...columns.members import Members, Numbers, RowGroup
from ...errors import printable
from ...tree.leaves import MIXED, MIXED_KINDS, PLACE_DTYPES, LeafType, carrier, encode, is_numeric, to_tensor
from ...tree.nodes import Node, Nodes, path_text
from .stacking import cast_exactly, common_dtype, dtype_name, ragged
from .variants import Variants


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

    def refuse_unknown(self, known: Iterable[str]) -> None:
        if unknown := sorted(self.named.difference(known := list(known))):
            message = f"Pad names {unknown[0]!r}, but the arrays and lists of numbers in a sample are {known[:50]}"
            raise Unfit(printable(message))

    def with_masks(self, batch: Any, masks: dict[str, Array]) -> Any:
        """Add the masks that are asked for, of those that the fields have."""
        for key, name in self.masks.items():
            if name not in masks:
                self.refuse_unknown(masks)
            entries = (
                batch if hasattr(batch, "keys") and hasattr(batch, "__setitem__") else getattr(batch, "__dict__", None)
            )
            if entries is None or key in entries:
                cause = "the samples have that key already" if entries else f"a {type(batch).__name__} takes no keys"
                raise Unfit(
                    printable(f"Pad cannot add the mask {key!r}: {cause}. Reshape them with sample_transform=.")
                )
            entries[key] = torch.from_numpy(masks[name].copy())
        return batch


def is_sequence(nodes: Nodes, node: Node) -> bool:
    """Whether a node is an array or a list of numbers. A list may be empty, or stored item by item."""
    if node.kind == "leaf":
        return node.meta == MIXED or (node.meta.ndim > 0 and is_numeric(node.meta))
    return node.kind == "list" and all(
        nodes[n].kind == "leaf" and nodes[n].meta.family == "python" for n in node.values
    )


@dataclass(frozen=True)
class Padder:
    """Pads the sequences at one place of a structure, and notes their mask in `masks`."""

    padding: Padding
    variants: Variants
    numbers: Numbers
    path: Path
    stored: Path
    masks: dict[str, Array]

    def __call__(self, members: Members) -> torch.Tensor:
        refined, nodes, numbers = members.refined(self.numbers)
        if not all(node.kind == "list" or is_sequence((), node) for node in nodes):
            raise ragged(self.path, "in some samples it is None, or no array or list of numbers")
        found = [self._column(members, *own) for own in zip(refined.groups, nodes, numbers)]
        types = [*filter(None, (leaf_type for leaf_type, _ in found)), *self.variants.sequences.get(self.stored, ())]
        if len({one.ndim for one in types}) > 1:
            raise ragged(self.path, "its number of axes differs between samples")
        names = {dtype_name(one) for one in types if one != MIXED}
        letters = set(self.variants.places.get(self.stored, "f" * (MIXED in types)))
        names.update(np.dtype(PLACE_DTYPES[letter]).name for letter in letters)
        dtype = common_dtype(names or {"int64"})
        column = refined.join([self._cast(dtype, *one) for one in found])
        grad = all("+grad" in one.family for one in types) and bool(types)
        return to_tensor(self._padded(column, dtype), dtype, grad)

    def _column(self, members: Members, group: RowGroup, node: Node, number: int) -> tuple[LeafType | None, Column]:
        if node.kind == "leaf":
            return node.meta, group.column(number)
        rows = group.all_rows().tolist()
        if not node.values:
            return None, Column(np.empty(0, np.uint8), 1, len(rows), (0,))
        leaves = [encode(members.assembler.values(group.table, row)[number]) for row in rows]
        if None in leaves:
            raise ragged(self.path, "its numbers have no one type")
        items = np.concatenate([leaf.data for leaf in leaves if leaf])
        assert leaves[0] is not None
        return leaves[0].type, Column(items.view(np.uint8), items.itemsize, len(rows), (len(node.values),))

    def _cast(self, dtype: str, leaf_type: LeafType | None, column: Column) -> Column:
        values = column.data.view(carrier(leaf_type) if leaf_type else TORCH_CARRIERS[dtype])
        if leaf_type == MIXED:
            if (values["kind"] == MIXED_KINDS[type(None)]).any():
                raise ragged(self.path, "some of its items are None")
            values = values["value"].astype(dtype)
        elif leaf_type and dtype_name(leaf_type) != dtype:
            values = cast_exactly(self.path, dtype, leaf_type, values)
        return Column(values.view(np.uint8), values.itemsize, column.count, column.shape, column.shapes)

    def _padded(self, column: Column, dtype: str) -> Array:
        shapes, name, multiple = column.all_shapes(), path_text(self.path), self.padding.multiple
        longest = shapes.max(axis=0)
        axes = {*self.variants.ragged.get(self.stored, ()), *np.flatnonzero(shapes.min(axis=0) < longest).tolist()}
        axes = {axis for axis in axes if axis < len(longest)} or ({0} if name in self.padding.named else set())
        values = column.data.view(TORCH_CARRIERS[dtype])
        if not axes:
            return values.reshape(column.count, *longest)
        shape = [
            -(-size // multiple) * multiple if axis in axes else size for axis, size in enumerate(longest.tolist())
        ]
        grids = np.indices(shape[: max(axes) + 1], sparse=True)
        reals = (grid < shapes[:, axis].reshape(-1, *[1] * len(grids)) for axis, grid in enumerate(grids))
        self.masks[name] = real = reduce(np.logical_and, reals)
        padded = np.full((column.count, *shape), self._fill(name, dtype), values.dtype)
        if values.size:
            padded[real] = values.reshape(-1, *shape[len(grids) :])
        return padded

    def _fill(self, name: str, dtype: str) -> Array:
        fill, kind = self.padding.fills.get(name, self.padding.fill), getattr(torch, dtype)
        if kind.is_floating_point or kind.is_complex:
            return np.asarray(torch.tensor([float(fill)], dtype=kind).view(torch.uint8)).view(TORCH_CARRIERS[dtype])
        low, high = (0, 1) if kind == torch.bool else (torch.iinfo(kind).min, torch.iinfo(kind).max)
        if not low <= fill <= high or fill != int(fill):
            raise Unfit(
                printable(f"Pad cannot fill {name!r} with {fill}: it is {dtype}. Give it a fill of its own in values=.")
            )
        return np.array(int(fill), dtype)
