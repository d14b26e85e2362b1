"""Some rows of a load to what a dataset's functions get at each step: a batch, a list of samples, or one sample."""

from collections.abc import Iterator
from dataclasses import dataclass, field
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
from ...columns.field import interleaved
from ...columns.table import Samples
from ...columns.unpack import Group, build, build_nodes, unpack
from ...tree.leaves import is_numeric
from ...tree.nodes import Node
from .cut import Cut
from .layout import BatchLayout
from .padding import Padding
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
        if for_device and sizes == [1] and not cut.groups[0].recipe.late:
            return cut, self._sample_on_device(cut)
        cut.leaves_tensors, built = True, _built(cut.own_groups(), len(sizes) > 1)
        return cut, built if self.form == "sample" else map(list, map(islice, repeat(built), sizes))

    def _sample_on_device(self, cut: Cut) -> Iterator[Any]:
        """Its tensors go straight from the load to the device, but for those from which an object makes something."""
        (group,) = cut.groups
        recipe, leaves = group.recipe, []
        hidden, cut.leaves_tensors = self._structures.get(
            recipe, lambda: (self._hidden(recipe), 100 * len(recipe.nodes))
        )
        for leaf in recipe.builder.inputs:
            (one,) = group.fields(leaf)
            if one.type and one.type.family.startswith(_ARRAYS) and is_numeric(one.type) and leaf not in hidden:
                shape, grad = tuple(one.shapes()[0].tolist()), "+grad" in one.type.family
                tensors = cut.tensors(one.column.gather(one.rows), dtype_name(one.type), [shape], grad)
                leaves.append(map(torch.nn.Parameter, tensors, [grad]) if "+parameter" in one.type.family else tensors)
            else:
                column = one.column.take(slice(0, one.column.count) if one.rows is None else one.rows)
                leaves.append(one._replace(column=column, rows=None).values(leaf not in recipe.foreign))
        return map(itemgetter(0), build(self.assembler, recipe, leaves, 1))

    def _hidden(self, recipe: Recipe) -> tuple[set[int], bool]:
        hidden = nodes_under(recipe.nodes, _makes_something)
        return hidden, bool(hidden) or has_own_moves(recipe.nodes, self.assembler.classes)


_ARRAYS = ("torch", "numpy", "scalar")


def _makes_something(node: Node) -> bool:
    return node.kind in ("foreign", "objects") or (node.kind == "object" and bool(node.args or "state" in node.meta[5]))


def _built(groups: list[Group], copy: bool) -> Iterator[Any]:
    """Yield samples. Nothing runs before the first is asked for."""
    nodes = build_nodes(groups, tensors=True, copy=copy)
    yield from map(itemgetter(0), interleaved([group.samples for group in groups], nodes))
