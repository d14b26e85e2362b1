"""The arrays of some consecutive steps, as gathers from a load. They are carried out together, here or on a GPU."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, groupby, islice, pairwise, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from ...base.values import TORCH_CARRIERS, Array, array_over
from ...base.workspace import Workspace
from ...columns.column import Column
from ...columns.field import Field, interleaved
from ...columns.gather import Gather, expand_runs, run_gathers, running_total
from ...columns.unpack import Cast, Group, build_nodes
from ...read.buffers import MAPPED_FROM
from ...tree.leaves import LeafType, decoder

Numbers = Sequence[int]  # a node's number in each group
Shapes = Sequence[tuple[int, ...]]  # of an array in each step


class Output(NamedTuple):
    """One array of each step."""

    gather: Gather
    dtype: np.dtype[Any]
    shapes: Shapes
    on_device: str | None  # torch's name of its dtype, if it is to be a tensor there
    sizes: list[int]  # the bytes of each
    made: list[Any]  # those that are still to be handed out, the last step's first


def _bytes_of(shapes: Shapes, dtype: np.dtype[Any]) -> list[int]:
    return list(map(dtype.itemsize.__mul__, map(math.prod, shapes)))


class Totals(NamedTuple):
    """Running totals of a number for each sample, which start anew with each step."""

    before: Array  # each sample
    bounds: Array  # the same, with each step's sum after its samples
    sums: list[int]


class Cut:
    """Each method that returns values yields one for each step, lazily, once the outputs have been made.

    Planning runs on a thread. Whatever needs torch or the user's classes belongs into those iterators, which the
    caller's thread runs. They refer neither to the load nor to this object.
    """

    def __init__(self, groups: list[Group], sizes: list[int], space: Workspace, is_own: bool, for_device: bool) -> None:
        """If the samples are the cut's own, nothing else will use their memory."""
        self.groups, self.sizes, self.for_device, self.space, self._is_own = groups, sizes, for_device, space, is_own
        self.outputs: list[Output] = []
        self.leaves_tensors = False  # whether the values have tensors on the CPU that belong on the device
        self._objects: _Objects | None = None

    @cached_property
    def bounds(self) -> Array:
        """Where each step's samples start, and where the last end."""
        return running_total(np.array(self.sizes))

    @cached_property
    def step_of(self) -> Array:
        """Each sample's step."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def stay_on_host(self) -> None:
        """Make the tensors from here on in the host's memory. They are moved once their batch is built."""
        self.for_device, self.leaves_tensors = False, True

    def fields(self, leaves: Numbers) -> list[Field]:
        """Return the fields of a leaf, which together have each sample once."""
        return [field for group, leaf in zip(self.groups, leaves) for field in group.fields(leaf)]

    def by_step_and_row(self, rows: int) -> tuple[Array, Array]:
        """For samples of so many rows, return each row's sample and number: by step, then row, then sample."""
        sizes = np.array(self.sizes).repeat(rows)
        return expand_runs(self.bounds[:-1].repeat(rows), sizes), (np.arange(len(sizes)) % max(1, rows)).repeat(sizes)

    def totals(self, numbers: Array) -> Totals:
        totals = running_total(numbers)
        sums = totals[self.bounds]
        return Totals(
            totals[:-1] - sums.repeat([*self.sizes, 0]), self.running(totals), (sums[1:] - sums[:-1]).tolist()
        )

    def running(self, totals: Array) -> Array:
        """Given running totals over all samples, return the `bounds` of their `Totals`."""
        ends, firsts = self._with_ends
        return totals[ends] - totals[firsts]

    @cached_property
    def _with_ends(self) -> tuple[Array, Array]:
        steps = np.arange(len(self.sizes)).repeat(self.bounds[1:] - self.bounds[:-1] + 1)
        return np.arange(len(steps)) - steps, self.bounds[steps]

    def arrays(
        self, gather: Gather, dtype: np.dtype[Any], shapes: Shapes, on_device: str | None = None
    ) -> Iterator[Any]:
        """Yield what a gather makes, in these shapes."""
        self.outputs.append(output := Output(gather, dtype, shapes, on_device, _bytes_of(shapes, dtype), []))
        return map(list.pop, repeat(output.made, len(shapes)))

    def tensors(
        self, gather: Gather | Array, dtype: str, shapes: Shapes, grad: bool = False, on_host: bool = False
    ) -> Iterator[torch.Tensor]:
        """Yield the same as tensors. In place of a gather, an array may have the values of all steps."""
        if not isinstance(gather, Gather):
            gather = Gather.whole(np.ascontiguousarray(gather).reshape(-1).view(np.uint8))
        carrier, is_moved = TORCH_CARRIERS[dtype], self.for_device and not on_host
        made = self.arrays(gather, carrier, shapes, dtype if is_moved else None)
        if not is_moved:
            made = map(decoder(LeafType("torch", dtype, 0)), made)
        return map(torch.Tensor.requires_grad_, made) if grad else made

    def stacked(self, columns: list[Column], dtypes: list[str]) -> Iterator[torch.Tensor]:
        """Yield the tensors of the first step, then of the next. Each column has one shape, and a dtype that numpy has.

        This is `tensors` at a fraction of its cost for each column, since a table may have thousands.
        """
        rows, kinds, made = self.groups[0].rows, dict[Any, tuple[Any, Shapes, str | None, list[int]]](), []
        for column, dtype in zip(columns, dtypes):
            if (key := (column.shape, dtype)) not in kinds:
                carrier, shapes = TORCH_CARRIERS[dtype], [(size, *(column.shape or ())) for size in self.sizes]
                kinds[key] = carrier, shapes, dtype if self.for_device else None, _bytes_of(shapes, carrier)
            self.outputs.append(output := Output(column.gather(rows), *kinds[key], []))
            made.append(output.made)
        arrays = map(list.pop, chain.from_iterable(repeat(made, len(self.sizes))))
        return arrays if self.for_device else map(torch.from_numpy, arrays)

    def lists(self, fields: list[Field], values: Sequence[Iterator[Any]]) -> Iterator[list[Any]]:
        """Yield the values of some fields, which are taken now."""
        every = list(interleaved([field.samples for field in fields], values))
        return iter([every[start:stop] for start, stop in pairwise(self.bounds.tolist())])

    def own_groups(self) -> list[Group]:
        """Return the groups in memory that the load does not need back."""
        if self._is_own:
            return self.groups
        own = []
        for table, same in groupby(self.groups, attrgetter("table")):  # one copy, as there may be hundreds of groups
            groups = list(same)
            rows = slice(0, table.count) if groups[0].rows is None else np.concatenate([one.rows for one in groups])
            taken, bounds = table.take(rows, self.space), accumulate((one.count for one in groups), initial=0)
            for group, (start, stop) in zip(groups, pairwise(bounds)):
                own.append(Group(group.assembler, taken.part(start, stop), group.recipe, None, group.samples))
        return own

    def objects(self, numbers: Numbers, cast: Cast | None = None) -> Iterator[list[Any]]:
        """Yield each sample's value of a node. This builds every sample, so it is the slow way."""
        self.leaves_tensors = True
        self._objects = self._objects or _Objects(self.own_groups(), self.sizes, cast)
        return map(self._objects.at, range(len(self.sizes)), repeat(numbers))

    def run(self) -> None:
        """Make the outputs that stay on the host."""
        gathers, outs, taken = [], [], set()
        for output in self.outputs:
            gather, dtype, shapes, on_device, sizes, made = output
            if on_device:
                continue
            source = gather.source if self._is_own and gather.is_whole and not shapes[1:] else None
            if source is not None and (memory := id(source if source.base is None else source.base)) not in taken:
                taken.add(memory)  # a second value gets a copy
                made.append(array_over(shapes[0], dtype, source))
                continue
            if max(sizes) < MAPPED_FROM:
                arrays = list(map(np.empty, shapes, repeat(dtype)))
            else:
                arrays = list(map(array_over, shapes, repeat(dtype), map(self.space.allocate, sizes)))
            gathers.append(gather)
            outs.append(arrays)
            made += arrays[::-1]
        if gathers:
            run_gathers(gathers, outs, self.space.cores)


class _Objects:
    """Builds the samples of one step after another, once for all who ask."""

    def __init__(self, groups: list[Group], sizes: list[int], cast: Cast | None) -> None:
        self._groups, self._sizes, self._cast, self._step = groups, sizes, cast, -1
        self._built: list[tuple[int, list[Any]]] = []

    @cached_property
    def _samples(self) -> Iterator[tuple[int, list[Any]]]:
        built = build_nodes(self._groups, tensors=True, copy=len(self._sizes) > 1, cast=self._cast)
        numbered = [zip(repeat(number), own) for number, own in enumerate(built)]
        return interleaved([group.samples for group in self._groups], numbered)

    def at(self, step: int, numbers: Numbers) -> list[Any]:
        if step != self._step:
            self._step, self._built = step, list(islice(self._samples, self._sizes[step]))
        return [nodes[numbers[group]] for group, nodes in self._built]
