"""How fast a store streams on this machine, and where the time goes."""

import contextlib
import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..base.machine import peak_memory
from ..base.sizes import MIB, format_size
from ..distributed.rank import decode_threads
from ..plan.position import Position
from ..read.threads import ReadThreads
from ..store.catalog import Catalog
from ..store.store import Store, view_of
from ..stream.dataset import ShardDataset, pipeline_of


class _Stopwatch(ReadThreads):
    """Does all of a pass on the calling thread, and times its nested parts."""

    def __init__(self, memory: int) -> None:
        super().__init__(0, memory)
        self.seconds: Counter[str] = Counter()

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.seconds[part] += time.perf_counter() - started  # type: ignore[assignment]

        return run

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return self.timed("fetch", super().map)(work, items)

    def ahead(self, items: Iterator[Any], depth: int, *, lent: bool) -> Iterator[Any]:
        return iter(self.timed("load", items.__next__), None)


def _run(dataset: ShardDataset, seconds: float, threads: ReadThreads | None = None) -> tuple[int, float]:
    """Return the samples and the seconds of one pass."""
    pipeline, started, samples = pipeline_of(dataset), time.perf_counter(), 0
    schedule = pipeline.planner.schedule(Position(0), pipeline.options.batching(1), 0)
    with contextlib.closing(pipeline.batches(schedule, range(schedule.steps), threads)) as batches:
        for step in range(schedule.steps):
            next(batches)
            samples += schedule.size(step)
            if time.perf_counter() - started > seconds:
                break
    return samples, time.perf_counter() - started


def _natural_batch_size(store: Store, sample_bytes: float) -> int | None:
    size = min(len(store), int(4 * MIB / max(1, sample_bytes)))
    try:
        return (
            size
            if size > 1 and [next(iter(ShardDataset(store[:size], batch_size=size, rank=0, world_size=1)))]
            else None
        )
    except ValueError:  # such samples need a collate function
        return None


def measure(store: Store, batch_size: int | None, shuffle: bool, memory: str | None, seconds: float) -> str:
    """Stream a store twice, as training would and then on one thread, and return the report."""
    if not len(store):
        raise ValueError("the store has no samples")
    view = view_of(store)
    sample_bytes = sum(entry.bytes for entry in view.catalog.entries) / len(store)
    batch_size = _natural_batch_size(store, sample_bytes) if batch_size is None else min(batch_size, len(store))
    options: dict[str, Any] = {"batch_size": batch_size, "shuffle": shuffle, "memory": memory}
    try:
        dataset = ShardDataset(store, **options)
    except ValueError as error:  # the budget, whose advice is for a program
        raise ValueError(f"{error} The flags for that are --memory, --batch-size and --no-shuffle.") from None
    before, budget = peak_memory(), pipeline_of(dataset).budget.memory
    samples, elapsed = _run(dataset, seconds)
    peak = peak_memory()

    watch = _Stopwatch(budget)
    stores = [(copy.copy(folder), manifest) for folder, manifest in view.catalog.stores]
    for folder, _ in stores:
        vars(folder)["read_into"] = watch.timed("read", folder.read_into)
    _, total = _run(ShardDataset(Store(replace(view, catalog=Catalog(stores))), **options), seconds, watch)
    spent = watch.seconds
    parts = {
        "read": spent["read"],
        "check and decode": spent["fetch"] - spent["read"],
        "plan and shuffle": spent["load"] - spent["fetch"],
        "collate": total - spent["load"],
    }
    batches = "single samples" if batch_size is None else f"batch size {batch_size:,}"
    return "\n".join(
        [
            f"{samples:,} of {len(store):,} samples in {elapsed:.2f} s: {batches}, "
            f"{'shuffled' if shuffle else 'in order'}, on up to {decode_threads()} cores",
            f"  speed        {samples / elapsed:,.0f} samples/s, "
            f"{samples * sample_bytes / elapsed / 1e6:,.0f} MB/s decoded",
            f"  peak memory  {format_size(peak)}, of which streaming added {format_size(peak - before)} "
            f"(budget {format_size(budget)})",
            "Where the time goes, on one thread:",
            *(f"  {name:17}{part / total:4.0%}" for name, part in parts.items()),
            "If your training handles far fewer samples a second than this, data is not its bottleneck.",
        ]
    )
