"""Some rows of a load to what a dataset's functions get at each step: a batch, a list of samples, or one sample."""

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
from ...columns.assemble import Assembler, nodes_under
from ...columns.dtypes import dtype_name
from ...columns.field import Field, interleaved
from ...columns.table import Samples
from ...columns.unpack import Group, build, build_nodes, unpack
from ...tree.leaves import LeafType, decoder, is_numeric
from ...tree.nodes import Node, Nodes
from .cut import Cut
from .layout import BatchLayout
from .padding import Padding
from .structure import BatchStructure, has_own_code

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

    def suits_a_device(self, nodes: Nodes) -> bool:
        """Whether samples of a structure are worth sending as they were read, or else only once they are built."""
        hidden, _ = self._hidden(nodes)
        leaves = {number: node.meta for number, node in enumerate(nodes) if node.kind == "leaf"}
        if any(leaves[number].ndim and _tensor_dtype(leaves[number]) for number in hidden & leaves.keys()):
            return False
        return any(self.form == "batch" or _tensor_dtype(leaves[number]) for number in leaves.keys() - hidden)

    def _hidden(self, nodes: Nodes) -> tuple[set[int], bool]:
        """Return the nodes of which something is made on the host, and whether anything is."""

        def hides(node: Node) -> bool:
            is_built = self.form == "sample" and node.kind in ("foreign", "objects")
            return is_built or has_own_code(node, self.assembler.classes)

        return nodes_under(nodes, hides), any(map(hides, nodes))

    def _on_device(self, cut: Cut, group: Group) -> Iterator[list[Any]]:
        """Yield what `build` does for samples whose tensors go straight from the load to the device, unless hidden."""
        recipe, leaves = group.recipe, []
        hidden, is_moved = self._structures.get(recipe, lambda: (self._hidden(recipe.nodes), 100 * len(recipe.nodes)))
        cut.leaves_tensors |= is_moved
        for leaf in recipe.builder.inputs:
            fields = group.fields(leaf)
            values = [_values(cut, one, leaf in hidden, leaf not in recipe.foreign) for one in fields]
            leaves.append(interleaved([one.samples for one in fields], values) if values[1:] else values[0])
        return build(self.assembler, recipe, leaves, group.count)


def _values(cut: Cut, field: Field, on_host: bool, tensors: bool) -> Iterator[Any]:
    """Yield each value of a field, with no reference to its load."""
    leaf_type, column, rows, _ = field
    if leaf_type is None or leaf_type.family == "python":
        return field.values()
    if on_host or (dtype := _tensor_dtype(leaf_type)) is None:
        return map(decoder(leaf_type, tensors), list(field.arrays(copy=True)))
    shapes = [column.shape or ()] * field.length if column.shapes is None else list(map(tuple, field.shapes().tolist()))
    made = cut.tensors(column.gather(rows), dtype, shapes, grad := "+grad" in leaf_type.family)
    return map(torch.nn.Parameter, made, repeat(grad)) if "+parameter" in leaf_type.family else made


@lru_cache(maxsize=256)
def _tensor_dtype(leaf_type: LeafType) -> str | None:
    """Return torch's dtype for a leaf that a stream hands out as a tensor."""
    is_tensor = leaf_type.family.startswith(("torch", "numpy", "scalar")) and is_numeric(leaf_type)
    return dtype_name(leaf_type) if is_tensor else None


def _built(groups: list[Group], copy: bool) -> Iterator[Any]:
    """Yield samples. Nothing runs before the first is asked for."""
    nodes = build_nodes(groups, tensors=True, copy=copy)
    yield from map(itemgetter(0), interleaved([group.samples for group in groups], nodes))
