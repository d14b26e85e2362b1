"""All that a dataset's passes need, decided once, and the last stage of each: delivering its batches."""

import atexit
import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..base.values import Array
from ..columns.unpack import build_samples
from ..errors import ShardstoreError
from ..formats.registry import find_format
from ..plan.orders import bucketed
from ..plan.orders.registry import make_order
from ..plan.planner import Planner
from ..plan.position import Position
from ..plan.schedule import Schedule
from ..plan.sizes import Sizes
from ..record import map_movable
from ..store.measure import first_structure, measure
from ..store.view import View
from ..tree.nodes import path_text
from ..tree.rebuild import Unbuildable
from .batch.batcher import Batcher, Form
from .batch.check import refuse_misfits
from .batch.layout import BatchLayout
from .batch.padding import refuse_unknown, sequences_in
from .batch.samples import SampleStacker, ragged_in
from .budget import Demand, MemoryBudget, plan_budget
from .device.cuda import CudaLink
from .device.feed import DeviceFeed
from .functions import Functions, Step, Unseeded
from .line import Line
from .options import Options
from .stats import Stats
from .workers import IdleWorkers, in_workers

_MANY_TIMES = 3
_LABEL_BYTES = 40  # of a sample in a window whose number and copy are worked out
_TRIED_SAMPLES = 16  # that show which of a sample_transform's fields are ragged
_NAMED_SAMPLES = 100  # in an error's note

_FORKED = (
    "this pass over a ShardDataset was begun before the process forked, and its threads stayed with the parent. "
    "Begin a new one here: iterate the dataset, not an iterator of it."
)

_passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@atexit.register
def _end_passes() -> None:
    """Left to the interpreter's last collection, a pass would find its threads frozen and its modules gone."""
    for batches in list(_passes):
        if not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()


class Pipeline:
    """Streams one view under one set of options."""

    def __init__(self, view: View, options: Options, any_order: bool = False) -> None:
        self.options = options
        # A shuffle starts from the stored order, whatever order a subset was given in.
        self.view = view.sorted() if options.shuffle or any_order else view
        self._given = None if self.view is view else view.selection.sorting()
        order = make_order(view.catalog.entries, self.view.selection, options.order(self.view, self._given))
        self._sizes = Sizes(partial(measure, self.view), order, options.limits)
        self.planner = Planner(order, self._sizes.table)
        self._idle = IdleWorkers()
        self._budgets: dict[int, MemoryBudget] = {}
        self._warned, self._batcher = False, self._make_batcher()
        collate = None if options.padding else options.collate
        self._functions = Functions(
            options.sample_transform, None, collate, options.transform, options.seed, view.identity
        )
        if options.sample_transform is not None and collate is None and not options.single:
            stack = SampleStacker(options.padding, self._ragged_results(), self._batcher.layout)
            self._functions = replace(self._functions, stack=stack)
        self.has_functions = any(one is not None for one in (options.sample_transform, collate, options.transform))
        self._is_cut_on_gpu = self._on_gpu and not (self.has_functions or options.workers) and self._suits_a_device()
        for _, manifest in view.catalog.stores:
            find_format(manifest.format)  # imported here, and not on a thread that a fork could interrupt

    @property
    def _on_gpu(self) -> bool:
        return self.options.device is not None and self.options.device.type == "cuda"

    def _suits_a_device(self) -> bool:
        """The first sample stands for all. Either way gives any sample the same."""
        view = self.view
        return not len(view) or self._batcher.suits_a_device(first_structure(view, view.assembler.fields))

    def _make_batcher(self) -> Batcher:
        options, view, padding = self.options, self.view, self.options.padding
        is_ours = not options.single and (options.collate is None or padding is not None)
        is_stacked = is_ours and options.sample_transform is None
        form: Form = "sample" if options.single else "batch" if is_stacked else "list"
        layout = BatchLayout.of_view(view, padding is not None) if is_ours else BatchLayout({})
        if padding and is_stacked and len(view) and view.catalog.schema.complete:
            fields = {path_text(path): own for path, own in layout.fields.items() if own.is_sequence or own.items}
            if not padding.named <= fields.keys():  # the schema lists a list that has several names only once
                refuse_unknown(padding.named, [*fields | dict.fromkeys(sequences_in(first_structure(view, None)))])
            for name in fields.keys() & {padding.bucket, *dict(options.limits)}:
                if fields[name].ragged and 0 not in fields[name].ragged:
                    raise ValueError(
                        f"batch_limit and Pad(bucket=) count a field's first axis, but {name!r} varies along another. "
                        "Store it with that axis first, or name a field whose first axis has its length."
                    )
        return Batcher(form, view.assembler, layout, padding)

    def _ragged_results(self) -> dict[Any, frozenset[int]]:
        """Return the axes to round up and to mask in what `sample_transform` makes. It is tried on a few samples."""
        view, padding = self.view, self.options.padding
        if padding is None or not (padding.multiple > 1 or padding.masks):
            return {}

        def result(position: int) -> Any:
            while True:
                samples = list(build_samples(view.assembler, view.load_range(position, position + 1), tensors=True))
                with contextlib.suppress(Unseeded):
                    return self._functions.transformed(samples, self._as_given(np.array([[position], [0]])))[0]

        positions = np.linspace(0, len(view) - 1, min(len(view), _TRIED_SAMPLES)).astype(np.int64).tolist()
        return ragged_in(map(result, positions), padding, self._batcher.layout)

    def budget(self, world: int) -> MemoryBudget:
        """Return the budget of a rank, or raise if `memory` is too little."""
        options, samples = self.options, self.options.rank_size(world) or 1
        if samples not in self._budgets:
            demand = self._demand(samples)
            self._budgets[samples] = plan_budget(self.view, self.planner.order, options.window, demand, options.memory)
        return self._budgets[samples]

    def _demand(self, samples: int) -> Demand:
        options, count, order = self.options, len(self.view), self.planner.order
        sorting = (16 + 8 * (order.options.weights is not None)) * count * (self._given is not None)
        size, fixed, padded = None, sorting + order.nbytes + self._sizes.nbytes, 0
        if options.limits:
            samples, size = self._sizes.most_samples(), self._sizes.most_bytes()
            padded = self._sizes.most_padded_bytes() if options.padding else 0
        places = _LABEL_BYTES * options.labelled + bucketed.PLACE_BYTES * bool(order.options.bucket)
        layout, form = self._batcher.layout, self._batcher.form
        is_padded = form == "batch" and bool(options.padding)
        return Demand(samples, size, options.single, form == "list", 3 * bool(options.workers), fixed, places)._replace(
            padded_bytes=padded if options.padding else None,
            limits_bytes=self._sizes.nbytes,
            is_staged=self._on_gpu and not self._is_cut_on_gpu,
            on_device=self._is_cut_on_gpu,
            by_step=bool(options.workers) or not layout.is_whole,
            on_demand=is_padded and any(len(own.ragged) > 1 for own in layout.fields.values()),
        )

    def refuse_unstackable(self, world: int) -> None:
        """Raise now, and not in mid-epoch, if samples that cannot be stacked would share a batch."""
        options = self.options
        if self._batcher.form != "batch" or not len(self.view):
            return
        if options.padding:
            self._batcher(self.view.load_range(0, 1))
        elif options.batch_size == 1:
            return

        @cache
        def bounds() -> Array:
            partition = self.planner.schedule(Position(0), options.batching(world), 0).partition
            steps = range(partition.steps)
            batches = [
                part for rank in range(world) for step in steps for part in partition.taken(rank, step, step + 1)
            ]
            return np.array([(0, 0), *batches]).T

        def share_a_batch(positions: Array) -> Array:
            if options.shuffle or options.global_size:
                return np.ones(len(positions), bool)
            starts, stops = bounds()
            return stops[starts.searchsorted(positions - 1, "right") - 1] > positions

        refuse_misfits(self.view, self._batcher.layout, self._batcher, share_a_batch)

    def warn_of_oversized(self) -> None:
        found, broken = self._sizes.oversized()
        if broken:
            multiple = self.planner.order.options.padding or 1
            tests = [f"store.sizes({name!r}) <= {limit - limit % multiple}" for name, limit in broken.items()]
            found = found if self._given is None else np.sort(self._given[found])
            warnings.warn(
                f"{len(found):,} samples exceed batch_limit={broken}: those at {str(found[:10].tolist())[1:-1]}"
                f"{', ...' * (len(found) > 10)}. Each is a batch of its own. To leave them out: store = "
                f"store.subset({tests[0] if len(tests) == 1 else ' & '.join(f'({test})' for test in tests)})",
                stacklevel=4,
            )

    def _warn_of_rereading(self, world: int) -> None:
        self._warned, budget, options = True, self.budget(world), self.options
        if (times := self.view.rereading(budget.steps_per_load * budget.batch_samples)) > _MANY_TIMES:
            warnings.warn(
                f"this subset's indices are not sorted, so to keep their order each pass reads its blocks about "
                f"{times:,.0f} times. Sort the indices, pass shuffle=True to the stream, raise memory=, or copy the "
                "subset in its order with shardstore.convert(subset, ...).",
                stacklevel=5,
            )
        elif options.global_size and not options.shuffle and len(self.view):
            times = min(world, self.view.catalog.block.max() / budget.batch_samples)
            if times > _MANY_TIMES and len(self.view) > 64 * self.view.catalog.block.max():
                message = (
                    f"in stored order, the ranks' parts of a global batch lie side by side, so together they read each "
                    f"block about {times:,.0f} times. Pass shuffle=True, or batch_size in place of global_batch_size."
                )
                warnings.warn(message, stacklevel=5)

    def positions(self, schedule: Schedule, step: int) -> Array:
        """Return what `with_index` gives at a step. No pass over that schedule may be running."""
        return self._as_given(np.concatenate([span.samples() for span in schedule.spans(step, step + 1)])[None])[0]

    def _as_given(self, labels: Array) -> Array:
        """Number the samples in the first row as in the store that the dataset was given."""
        return labels if self._given is None else np.concatenate([self._given[labels[:1]], labels[1:]])

    def tables(self, schedule: Schedule, steps: range, stats: Stats) -> Generator[Step, None, None]:
        """Yield each step's samples as they are stored, in a table of their own. `batches` can be `given` those."""
        budget = replace(self.budget(schedule.batching.world), steps_per_cut=1)
        line = Line(self.view, replace(self._batcher, form="table"), budget, True, self.options.labelled, None)
        return _noted(line.values(schedule, steps, stats))

    def batches(
        self,
        schedule: Schedule,
        steps: range,
        stats: Stats,
        epoch: int | None = None,
        given: Iterator[Step] | None = None,
    ) -> Generator[Any, None, None]:
        """Yield the batches of these steps, with the random draws of an `epoch`, by default the schedule's."""
        if not self._warned:
            self._warn_of_rereading(schedule.batching.world)
        functions = replace(
            self._functions, epoch=schedule.origin.epoch if epoch is None else epoch, rank=schedule.rank
        )
        return _noted(self._batches(schedule, steps, stats, functions, given))

    def _batches(
        self, schedule: Schedule, steps: range, stats: Stats, functions: Functions, given: Iterator[Step] | None
    ) -> Generator[Any, None, None]:
        process, step = os.getpid(), steps.start
        try:
            while step in steps:  # once more only if the first step was `Unseeded`
                with contextlib.suppress(Unseeded), contextlib.ExitStack() as stack:
                    batches = self._stages(schedule, steps, stats, functions, given, stack)
                    for step in steps:  # noqa: B007 - an error names its samples
                        yield next(batches)
                        if os.getpid() != process:
                            raise RuntimeError(_FORKED)
                    return
        except Unbuildable as error:
            raise error.named(self.view.catalog.name) from error.__cause__
        except Exception as error:
            if os.getpid() == process and (self.has_functions or isinstance(error, ValueError)):
                self._name_samples(error, schedule, step)
            raise

    def _stages(
        self,
        schedule: Schedule,
        steps: range,
        stats: Stats,
        functions: Functions,
        given: Iterator[Step] | None,
        stack: contextlib.ExitStack,
    ) -> Iterator[Any]:
        """Put the stages in line. `stack` gets all that must be closed."""

        def closed(stage: Any) -> Any:
            return stack.enter_context(contextlib.closing(stage))

        options, budget, device = self.options, self.budget(schedule.batching.world), self.options.fixed_device()
        classes, feed, move = self.view.assembler.classes, None, None
        if device is not None and device.type == "cuda":
            feed = closed(DeviceFeed(CudaLink(device), budget, classes))
            move = feed.send
        elif device is not None:
            move = partial(map_movable, move=lambda value: value.to(device), classes=classes)
        workers = 0 if get_worker_info() else min(options.workers, len(steps))  # a DataLoader's worker can have none
        as_steps = bool(workers or given or self.has_functions or options.with_index)
        if given is None and workers:
            given = closed(self.tables(schedule, steps, stats))
        if given is None:
            feed = feed if self._is_cut_on_gpu else None
            values = closed(
                Line(self.view, self._batcher, budget, as_steps, options.labelled, feed).values(schedule, steps, stats)
            )
            move = None if feed else move
        else:
            values = given
        if self._given is not None and options.labelled:
            values = map(lambda step: step._replace(labels=self._as_given(step.labels)), values)  # noqa: C417
        make = _Making(self._batcher if given else None, functions)
        if workers:
            values = closed(in_workers(make, values, workers, self._idle))
        elif given or self.has_functions:
            values = map(make, values)
        return map(partial(self._deliver, move), values) if as_steps else map(move, values) if move else values

    def _deliver(self, move: Callable[[Any], Any] | None, step: Step) -> Any:
        batch = step.value if move is None else move(step.value)
        if not self.options.with_index or step.labels is None:
            return batch
        return step.labels.item(0) if self.options.single else torch.from_numpy(step.labels[0].copy()), batch

    def _name_samples(self, error: Exception, schedule: Schedule, step: int) -> None:
        """Add to an error in making a step's batch which samples that has."""
        if not isinstance(error, ShardstoreError):
            positions = self.positions(schedule, step)
            listed = f"{str(positions[:_NAMED_SAMPLES].tolist())[1:-1]}{', ...' * (len(positions) > _NAMED_SAMPLES)}"
            error.add_note(f"This was in step {step}, whose samples are at these positions in the store: {listed}")


def _noted(stages: Generator[Any, None, None]) -> Generator[Any, None, None]:
    _passes.add(stages)
    return stages


@dataclass
class _Making:
    """Runs the user's functions on a step: here or in a worker. With a `batcher`, the step comes as a table."""

    batcher: Batcher | None
    functions: Functions
    is_first: bool = True

    def __call__(self, step: Step) -> Step:
        if self.batcher is None:
            return Step(step.number, step.labels, self.functions(step))
        while True:
            # The functions may change what they get, and the first step may have to be made again.
            table = step.value.take(slice(0, step.value.count)) if self.is_first else step.value
            with contextlib.suppress(Unseeded):
                batch, self.is_first = self.functions(step._replace(value=self.batcher(table))), False
                return Step(step.number, step.labels, batch)
