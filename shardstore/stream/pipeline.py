"""All that a pass needs, put together: a plan, a budget, the feed, and the making of each batch."""

import atexit
import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..base.generators import Generators
from ..base.permutations import derive_key
from ..base.values import Array
from ..columns.assemble import Assembler
from ..formats.registry import find_format
from ..plan.orders.registry import make_order
from ..plan.packing import most_in_a_batch
from ..plan.planner import Planner, Schedule
from ..plan.position import Position
from ..store.measure import measure
from ..store.view import View
from .batch.collate import Collator
from .batch.variants import Variants
from .budget import Demand, plan_budget
from .feed import StepSamples, feed
from .options import SAMPLES, Options
from .staging import PINNED_BYTES, to_device
from .stats import Stats
from .workers import in_workers

_MANY_TIMES = 3
_PLANNING_BYTES = 48  # for each sample, while batches are packed to limits

_passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@atexit.register
def _end_passes() -> None:
    """Left to the interpreter's last collection, a pass would find its threads frozen and its modules gone."""
    for batches in list(_passes):
        if not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()


@dataclass(frozen=True)
class _BatchMaker:
    """A part to the batch that the user gets. It is sent to workers, so it holds no store."""

    assembler: Assembler
    variants: Variants
    single: bool
    collate: Callable[[list[Any]], Any] | None
    transform: Callable[[Any], Any] | None

    @cached_property
    def _stack(self) -> Collator:
        return Collator(self.assembler, self.variants)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BatchMaker, (self.assembler, self.variants, self.single, self.collate, self.transform)

    def __call__(self, part: StepSamples) -> Any:
        _, samples, row, _ = part
        if self.single:
            return self._transformed(self.assembler.sample(samples, row or 0, tensors=True, copy=row is not None))
        if self.collate is None:
            return self._transformed(self._stack(samples))
        built = [self.assembler.sample(samples, i, tensors=True) for i in range(samples.count)]
        batch = _call(self.collate, built)
        del built
        return self._transformed(batch)

    def each(self, part: StepSamples) -> Iterator[Any]:
        """Return the batches of a part that holds several steps."""
        batches = self._stack.several(part.samples, part.sizes or [part.samples.count])
        return batches if self.transform is None else map(self._transformed, batches)

    def _transformed(self, batch: Any) -> Any:
        return batch if self.transform is None else _call(self.transform, batch)


def _call(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except StopIteration as error:  # it would pass for the end of the epoch
        raise RuntimeError("the transform or collate function raised StopIteration") from error


class _Watched:
    """Gives each batch with whether making it drew a random number."""

    def __init__(self, make: _BatchMaker) -> None:
        self._make = make

    @cached_property
    def _generators(self) -> Generators:
        return Generators((self._make.transform, self._make.collate))

    def __call__(self, part: StepSamples) -> tuple[Any, bool]:
        if self._make.transform is None and self._make.collate is None:
            return self._make(part), False
        is_first, before = "_generators" not in vars(self), self._generators.peek()
        batch = self._make(part)
        return batch, before != self._generators.peek() or (is_first and self._generators.adopt_late())


class Pipeline:
    """Streams one view under one set of options."""

    def __init__(self, view: View, options: Options, any_order: bool = False) -> None:
        self.options = options
        # A shuffle starts from the stored order, whatever order a subset was given in.
        self.view = view.sorted() if options.shuffle or any_order else view
        order = make_order(view.catalog.entries, self.view.selection, options.order)
        self.planner = Planner(order, _Measures(self.view))
        self._demanded, self._warned = self._demand(self.view is not view), False
        self.budget = plan_budget(self.view, order, options.window, self._demanded, options.memory)
        self._make = _BatchMaker(view.assembler, Variants(view), options.single, options.collate, options.transform)
        for _, manifest in view.catalog.stores:
            find_format(manifest.format)  # imported here, and not on a thread that a fork could interrupt

    def _demand(self, copied: bool) -> Demand:
        options, count = self.options, len(self.view)
        samples, size, fixed = options.batch_size or 1, None, 8 * count * copied + self.planner.order.nbytes
        if options.limits:
            names, values = zip(*options.limits)
            table, limits = self.planner.measure((*names, "bytes")), np.array(values)
            samples = most_in_a_batch(np.ones(count, np.int64), table[:-1], limits)
            size = most_in_a_batch(table[-1], table[:-1], limits)
            fixed += count * (_PLANNING_BYTES + 16 * len(table))
        staged = options.device is not None and options.device.type == "cuda"
        copies = 3 * bool(options.workers) + (options.device is not None)
        collated = options.collate is not None
        return Demand(samples, size, options.single, collated, copies, fixed + PINNED_BYTES * staged)

    def refuse_unstackable(self, world: int) -> None:
        """Raise now, and not in mid-epoch, if samples that cannot be stacked would share a batch."""
        options, variants = self.options, self._make.variants
        if options.collate is not None or options.single or options.batch_size == 1:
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
            if options.shuffle:
                return np.ones(len(positions), bool)
            starts, stops = bounds()
            return stops[starts.searchsorted(positions - 1, "right") - 1] > positions

        variants.check(self.view, Collator(self.view.assembler, variants), share_a_batch)

    def warn_of_oversized(self) -> None:
        if self.options.limits:
            names, values = zip(*self.options.limits)
            over = self.planner.measure(names) > np.array(values)[:, None]
            if over.any():
                broken = {name: limit for name, limit, row in zip(names, values, over) if row.any()}
                message = f"{over.any(axis=0).sum():,} samples exceed batch_limit={broken}. Each is a batch of its own."
                warnings.warn(message, stacklevel=3)

    def _warn_of_rereading(self) -> None:
        self._warned, samples = True, self.budget.steps_per_load * self._demanded.batch_samples
        if (times := self.view.rereading(samples)) > _MANY_TIMES:
            warnings.warn(
                f"this subset's indices are not sorted, so to keep their order each pass reads its blocks about "
                f"{times:,.0f} times. Sort the indices, pass shuffle=True to the stream, raise memory=, or copy the "
                "subset in its order with shardstore.convert(subset, ...).",
                stacklevel=4,
            )

    def batches(
        self, schedule: Schedule, steps: range, stats: Stats, seed: int = 0, watched: bool = False
    ) -> Generator[Any, None, None]:
        """Yield the batches of these steps, or if `watched` each with whether it is random. None is kept afterwards."""
        if not self._warned:
            self._warn_of_rereading()
        batches = self._batches(schedule, steps, stats, seed, watched)
        _passes.add(batches)
        return batches

    def _batches(
        self, schedule: Schedule, steps: range, stats: Stats, seed: int, watched: bool
    ) -> Generator[Any, None, None]:
        if not steps:
            return
        options, make = self.options, _Watched(self._make) if watched else self._make
        budget = replace(self.budget, steps_per_cut=1) if watched or steps.step > 1 else self.budget
        with contextlib.ExitStack() as stack:

            def stage(items: Any) -> Iterator[Any]:
                return stack.enter_context(contextlib.closing(items))

            parts = stage(feed(self.view, schedule, steps, budget, options.single, stats))
            if options.workers and not get_worker_info():  # a DataLoader's worker cannot have its own
                position = schedule.origin
                key = derive_key(
                    torch.initial_seed(), options.seed, position.epoch, len(position.segments), schedule.rank, seed
                )
                batches = stage(in_workers(make, parts, min(options.workers, len(steps)), key))
            elif budget.steps_per_cut > 1:
                batches = chain.from_iterable(map(self._make.each, parts))
            else:
                batches = map(make, parts)
            if (device := options.fixed_device()) is not None:
                batches = stage(to_device(batches, device, self.view.assembler.classes))
            process = os.getpid()
            for _ in steps:
                yield next(batches)
                if os.getpid() != process:
                    raise RuntimeError(
                        "this pass over a ShardDataset was begun before the process forked, and its threads stayed "
                        "with the parent. Begin a new one here: iterate the dataset, not an iterator of it."
                    )


class _Measures:
    """Each sample's sizes, measured once."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._rows: dict[str, Array] = {SAMPLES: np.broadcast_to(np.int64(1), len(view))}
        self._last: tuple[tuple[str, ...], Array] = ((), np.empty(0))

    def __call__(self, names: tuple[str, ...]) -> Array:
        if names != self._last[0]:
            missing = [name for name in dict.fromkeys(names) if name not in self._rows]
            if missing:
                self._rows.update(zip(missing, measure(self._view, missing)))
            self._last = (names, np.stack([self._rows[name] for name in names]))
        return self._last[1]
