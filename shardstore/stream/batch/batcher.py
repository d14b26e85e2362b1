"""Some rows of a load to what a dataset's functions get at each step: a batch, a list of samples, or one sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, repeat
from operator import itemgetter
from typing import Any, Literal

import torch

from ...base.lru import Lru
from ...base.sizes import MIB
from ...base.values import Array
from ...base.workspace import PLAIN, Workspace
from ...columns.assemble import Assembler, Recipe, nodes_under
from ...columns.dtypes import dtype_name
from ...columns.field import Field, interleaved
from ...columns.table import Samples
from ...columns.unpack import Group, build, build_nodes, unpack
from ...tree.leaves import LeafType, decoder, is_numeric
from ...tree.nodes import Node
from .cut import Cut
from .layout import BatchLayout
from .padding import Padding
from .stacking import item_bytes
from .structure import BatchStructure, has_own_moves

Form = Literal["batch", "list", "sample", "table"]  # the last is for a worker, which makes one of the others from it


class Unplanned(Exception):
    """A structure is new. Working it out may import a library and run the user's classes, which no thread should."""


@dataclass
class Batcher:
    """It is sent to workers, so it holds no store."""

    form: Form
    assembler: Assembler
    layout: BatchLayout
    padding: Padding | None
    _structures: Lru = field(default_factory=lambda: Lru(8 * MIB))

    def __call__(self, samples: Samples) -> Any:
        """Return the value of one step, whose samples nothing else uses."""
        cut, values = self.plan(samples, None, [samples.count], PLAIN, is_own=True)
        cut.run()
        return next(values)

    def plan(
        self,
        samples: Samples,
        rows: Array | None,
        sizes: list[int],
        space: Workspace,
        *,
        is_own: bool,
        for_device: bool = False,
        may_learn: bool = True,
    ) -> tuple[Cut, Iterator[Any]]:
        """Return the cut of some steps, and what yields their values once that has run."""
        if self.form == "table":
            own = samples if is_own else samples.take(slice(0, samples.count) if rows is None else rows, space)
            return Cut([], sizes, space, is_own, False), iter([own])
        cut = Cut(unpack(self.assembler, samples, rows, self.form == "batch"), sizes, space, is_own, for_device)
        if self.form == "batch":
            recipes = tuple([group.recipe for group in cut.groups])
            if (structure := self._structures.peek(recipes)) is None:
                if not may_learn:
                    raise Unplanned
                weight = min(2 * MIB, 1000 * sum(len(recipe.nodes) for recipe in recipes))
                structure = self._structures.get(
                    recipes, lambda: (BatchStructure(cut.groups, self.layout, self.padding), weight)
                )
            return cut, structure(cut)
        if for_device and self.form == "sample" and not any(group.recipe.late for group in cut.groups):
            nodes = [self._on_device(cut, group) for group in cut.groups]
            return cut, map(itemgetter(0), interleaved([group.samples for group in cut.groups], nodes))
        cut.leaves_tensors, built = True, _built(cut.own_groups(), len(sizes) > 1)
        return cut, built if self.form == "sample" else map(list, map(islice, repeat(built), sizes))

    def _on_device(self, cut: Cut, group: Group) -> Iterator[list[Any]]:
        """Tensors go straight from the load to the device, but for those from which an object makes something."""
        recipe, leaves = group.recipe, []
        hidden, is_moved = self._structures.get(recipe, lambda: (self._hidden(recipe), 100 * len(recipe.nodes)))
        cut.leaves_tensors |= is_moved
        for leaf in recipe.builder.inputs:
            fields = group.fields(leaf)
            values = [_values(cut, one, leaf in hidden, leaf not in recipe.foreign) for one in fields]
            leaves.append(interleaved([one.samples for one in fields], values) if values[1:] else values[0])
        return build(self.assembler, recipe, leaves, group.count)

    def _hidden(self, recipe: Recipe) -> tuple[set[int], bool]:
        hidden = nodes_under(recipe.nodes, _makes_something)
        return hidden, bool(hidden) or has_own_moves(recipe.nodes, self.assembler.classes)


def _values(cut: Cut, field: Field, on_host: bool, tensors: bool) -> Iterator[Any]:
    """Yield each value of a field, with no reference to its load."""
    leaf_type, column, rows, _ = field
    if leaf_type is None:
        return repeat(None, field.length)
    if on_host or (dtype := _tensor_dtype(leaf_type)) is None:
        return map(decoder(leaf_type, tensors), list(field.arrays(copy=True)))
    if column.shapes is None:
        shapes, width = [column.shape or ()] * field.length, 0
    elif rows is None:
        shapes, width = list(map(tuple, column.shapes.tolist())), 0
    else:
        shapes = list(map(tuple, column.shapes[rows].tolist()))
        width = item_bytes(field, math.gcd(*map(math.prod, shapes)) * column.itemsize)
    made = cut.tensors(column.gather(rows, width), dtype, shapes, grad := "+grad" in leaf_type.family)
    return map(torch.nn.Parameter, made, repeat(grad)) if "+parameter" in leaf_type.family else made


@lru_cache(maxsize=256)
def _tensor_dtype(leaf_type: LeafType) -> str | None:
    """Return torch's dtype for a leaf that a stream hands out as a tensor."""
    is_tensor = leaf_type.family.startswith(("torch", "numpy", "scalar")) and is_numeric(leaf_type)
    return dtype_name(leaf_type) if is_tensor else None


def _makes_something(node: Node) -> bool:
    return node.kind in ("foreign", "objects") or (node.kind == "object" and bool(node.args or "state" in node.meta[5]))


def _built(groups: list[Group], copy: bool) -> Iterator[Any]:
    """Yield samples. Nothing runs before the first is asked for."""
    nodes = build_nodes(groups, tensors=True, copy=copy)
    yield from map(itemgetter(0), interleaved([group.samples for group in groups], nodes))
