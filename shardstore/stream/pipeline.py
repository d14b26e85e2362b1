"""All that a pass needs, put together: a plan, a budget, the feed, and the making of each batch."""

import atexit
import contextlib
import os
import warnings
import weakref
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..base.permutations import derive_key
from ..base.values import Array
from ..formats.registry import find_format
from ..plan.orders import bucketed
from ..plan.orders.registry import make_order
from ..plan.packing import most_in_a_batch
from ..plan.planner import Planner
from ..plan.position import Position
from ..plan.schedule import Schedule
from ..store.measure import measure
from ..store.view import View
from ..tree.nodes import path_text
from .batch.collate import Collator
from .batch.variants import Variants
from .budget import Demand, MemoryBudget, plan_budget
from .feed import StepSamples, feed
from .maker import BatchMaker
from .options import SAMPLES, Options
from .staging import PINNED_BYTES, to_device
from .stats import Stats
from .workers import IdleWorkers, in_workers

_MANY_TIMES = 3
_LABEL_BYTES = 40  # of a sample in a window whose number and copy are worked out
_PLANNING_BYTES = 48  # for each sample, while batches are packed to limits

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
        self._given = None if self.view is view else np.argsort(np.asarray(view.selection), kind="stable")
        order = make_order(view.catalog.entries, self.view.selection, options.order(self.view, self._given))
        self.planner = Planner(order, _Measures(self.view, order.options.padding))
        self._idle = IdleWorkers()
        self._budgets: dict[int, MemoryBudget] = {}
        self._warned, variants = False, Variants.of_view(view)
        functions = options.sample_transform, options.collate, options.transform
        self._make = BatchMaker(view.assembler, variants, options.single, *functions, options.with_index, options.seed)
        if options.padding and options.sample_transform is None and len(view) and view.catalog.schema.complete:
            options.padding.refuse_unknown(map(path_text, variants.sequences))
            counted = {options.padding.bucket, *dict(options.limits)}
            for name in (path_text(path) for path, axes in variants.ragged.items() if axes and 0 not in axes):
                if name in counted:
                    raise ValueError(
                        f"batch_limit and Pad(bucket=) count a field's first axis, but {name!r} varies along another. "
                        "Store it with that axis first, or name a field whose first axis has its length."
                    )
        for _, manifest in view.catalog.stores:
            find_format(manifest.format)  # imported here, and not on a thread that a fork could interrupt

    def budget(self, world: int) -> MemoryBudget:
        """Return the budget of a rank, or raise if `memory` is too little."""
        options, samples = self.options, self.options.rank_size(world) or 1
        if samples not in self._budgets:
            demand = self._demand(samples)
            self._budgets[samples] = plan_budget(self.view, self.planner.order, options.window, demand, options.memory)
        return self._budgets[samples]

    def _demand(self, samples: int) -> Demand:
        options, count, order = self.options, len(self.view), self.planner.order
        size, fixed, padded = None, 16 * count * (self._given is not None) + order.nbytes, 0
        if options.limits:
            names, values = zip(*options.limits)
            table, limits = self.planner.measure((*names, "bytes")), np.array(values)
            samples = most_in_a_batch(np.ones(count, np.int64), table[:-1], limits, order.most_copies)
            size = most_in_a_batch(table[-1], table[:-1], limits, order.most_copies)
            fixed += count * (_PLANNING_BYTES + 16 * len(table)) + 16 * max(0, order.length - count)
            if options.padding and count:
                rates = (table[-1] / np.maximum(table[:-1], 1)).max(axis=1)
                padded = max(int((rates * limits).min()), int(table[-1].max()))
        fixed += 24 * count * bool(order.options.bucket)
        staged = options.device is not None and options.device.type == "cuda"
        copies = 3 * bool(options.workers) + (options.device is not None)
        collated = options.sample_transform is not None or (options.collate is not None and not options.padding)
        places = _LABEL_BYTES * options.labelled + bucketed.PLACE_BYTES * bool(order.options.bucket)
        demand = Demand(samples, size, options.single, collated, copies, fixed + PINNED_BYTES * staged, places)
        return demand._replace(padded_bytes=padded if options.padding else None)

    def refuse_unstackable(self, world: int) -> None:
        """Raise now, and not in mid-epoch, if samples that cannot be stacked would share a batch."""
        options, variants = self.options, self._make.variants
        if options.single or options.sample_transform is not None or not len(self.view):
            return
        if options.padding:
            self._make.stack(self.view.load_range(0, 1))
        elif options.collate is not None or options.batch_size == 1:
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

        variants.check(self.view, Collator(self.view.assembler, variants, options.padding), share_a_batch)

    def warn_of_oversized(self) -> None:
        if self.options.limits:
            names, values = zip(*self.options.limits)
            over = self.planner.measure(names) > np.array(values)[:, None]
            if over.any():
                multiple, found = self.planner.order.options.padding or 1, np.flatnonzero(over.any(axis=0))
                broken = {name: limit for name, limit, row in zip(names, values, over) if row.any()}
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
                stacklevel=4,
            )
        elif options.global_size and not options.shuffle and len(self.view):
            times = min(world, self.view.catalog.block.max() / budget.batch_samples)
            if times > _MANY_TIMES and len(self.view) > 64 * self.view.catalog.block.max():
                message = (
                    f"in stored order, the ranks' parts of a global batch lie side by side, so together they read each "
                    f"block about {times:,.0f} times. Pass shuffle=True, or batch_size in place of global_batch_size."
                )
                warnings.warn(message, stacklevel=4)

    def batches(
        self,
        schedule: Schedule,
        steps: range,
        stats: Stats,
        epoch: int | None = None,
        parts: Iterator[StepSamples] | None = None,
    ) -> Generator[Any, None, None]:
        """Yield the batches of these steps. A full pass has its own `epoch`, and may have read its `parts` before."""
        if not self._warned:
            self._warn_of_rereading(schedule.batching.world)
        batches = self._batches(schedule, steps, stats, epoch, parts)
        _passes.add(batches)
        return batches

    def parts(self, schedule: Schedule, steps: range, stats: Stats) -> Iterator[StepSamples]:
        """Yield the samples of each of these steps."""
        options, budget = self.options, replace(self.budget(schedule.batching.world), steps_per_cut=1)
        if steps:
            yield from feed(self.view, schedule, steps, budget, options.single, stats, options.labelled)

    def _batches(
        self, schedule: Schedule, steps: range, stats: Stats, epoch: int | None, parts: Iterator[StepSamples] | None
    ) -> Generator[Any, None, None]:
        if not steps:
            return
        options, make = self.options, self._make
        budget = self.budget(schedule.batching.world)
        budget = replace(budget, steps_per_cut=1) if parts or steps.step > 1 else budget
        with contextlib.ExitStack() as stack:

            def stage(items: Any) -> Iterator[Any]:
                return stack.enter_context(contextlib.closing(items))

            parts = parts or stage(feed(self.view, schedule, steps, budget, options.single, stats, options.labelled))
            if options.labelled:
                parts = map(partial(self._as_given, schedule.origin.epoch if epoch is None else epoch), parts)
            if options.workers and not get_worker_info():  # a DataLoader's worker cannot have its own
                position, seed = schedule.origin, 0 if epoch is None else epoch + 1
                key = derive_key(
                    torch.initial_seed(), options.seed, position.epoch, len(position.segments), schedule.rank, seed
                )
                batches = stage(in_workers(make, parts, min(options.workers, len(steps)), key, self._idle))
            elif budget.steps_per_cut > 1:
                batches = chain.from_iterable(map(self._make.each, parts))
            else:
                batches = map(make, parts)
            if (device := options.fixed_device()) is not None:
                batches = stage(to_device(batches, device, self.view.assembler.classes))
            if options.with_index and not options.single:  # only now, so that they stay on the CPU
                batches = map(_with_tensor, batches)
            process = os.getpid()
            for _ in steps:
                yield next(batches)
                if os.getpid() != process:
                    raise RuntimeError(
                        "this pass over a ShardDataset was begun before the process forked, and its threads stayed "
                        "with the parent. Begin a new one here: iterate the dataset, not an iterator of it."
                    )

    def _as_given(self, epoch: int, part: StepSamples) -> StepSamples:
        """Number a part's samples as in the store that the dataset was given."""
        if self._given is not None and part.labels is not None:
            part = part._replace(labels=np.stack([self._given[part.labels[0]], part.labels[1]]))
        return part._replace(epoch=epoch)


def _with_tensor(made: Any) -> Any:
    return torch.from_numpy(made[0].copy()), made[1]


class _Measures:
    """Each sample's sizes, measured once. Lengths are rounded up to the `multiple` of any padding."""

    def __init__(self, view: View, multiple: int) -> None:
        self._view, self._multiple = view, multiple or 1
        self._rows: dict[str, Array] = {SAMPLES: np.broadcast_to(np.int64(1), len(view))}
        self._last: tuple[tuple[str, ...], Array] = ((), np.empty(0))

    def __call__(self, names: tuple[str, ...]) -> Array:
        if names != self._last[0]:
            missing = [name for name in dict.fromkeys(names) if name not in self._rows]
            if missing:
                for name, row in zip(missing, measure(self._view, missing)):
                    self._rows[name] = row if name == "bytes" else row + -row % self._multiple
            self._last = (names, np.stack([self._rows[name] for name in names]))
        return self._last[1]
