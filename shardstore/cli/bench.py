"""How fast a store streams on this machine."""

import contextlib
import time
from typing import Any

from ..base.machine import peak_memory
from ..base.sizes import MIB, format_size
from ..columns.assemble import Unfit
from ..distributed.rank import decode_threads
from ..store.store import Store, view_of
from ..stream.batch.pad import Pad
from ..stream.dataset import ShardDataset, pipeline_of


def _collate(store: Store, options: dict[str, Any]) -> tuple[Any, str]:
    """Return the first way to batch these samples that works, and how to say it."""
    options = options | {"memory": None}
    for collate, said in ((None, ""), (Pad(), ", padded")) if options["batch_size"] else ((None, ""),):
        with contextlib.suppress(Unfit):
            ShardDataset(store, collate=collate, **options)
            next(iter(ShardDataset(store[:2], collate=collate, **options)))  # and import its library
            return collate, said
    return list, ", as lists of samples"


def measure(store: Store, batch_size: int | None, shuffle: bool, memory: str | None, seconds: float) -> str:
    """Stream a store as training would, and return the report."""
    if not len(store):
        raise ValueError("the store has no samples")
    view = view_of(store)
    sample_bytes = sum(entry.bytes for entry in view.catalog.entries) / len(store)
    is_given = batch_size is not None
    batch_size = min(len(store), batch_size or int(4 * MIB / max(1, sample_bytes)))
    options: dict[str, Any] = {
        "batch_size": batch_size if is_given or batch_size > 1 else None,
        "shuffle": shuffle,
        "memory": memory,
        "rank": 0,
        "world_size": 1,
    }
    collate, how = _collate(store, options)
    if collate is list and not is_given:  # they may be batches already
        collate, how, options["batch_size"] = None, "", None
    try:
        dataset = ShardDataset(store, collate=collate, **options)
    except ValueError as error:  # the budget, whose advice is for a program
        raise ValueError(f"{error} The flags for that are --memory, --batch-size and --no-shuffle.") from None
    before, budget, started = peak_memory(), pipeline_of(dataset).budget(1).memory, time.process_time()
    for _ in dataset:
        if dataset._stats.waited > seconds:
            break
    stats, peak, cpu = dataset.stats, peak_memory(), time.process_time() - started
    samples, elapsed = stats["samples"], stats["waited"]
    batches = "single samples" if options["batch_size"] is None else f"batch size {batch_size:,}{how}"
    return "\n".join(
        [
            f"{samples:,} of {len(store):,} samples in {elapsed:.2f} s: {batches}, "
            f"{'shuffled' if shuffle else 'in order'}",
            f"  speed        {samples / elapsed:,.0f} samples/s, "
            f"{samples * sample_bytes / elapsed / 1e6:,.0f} MB/s decoded",
            f"  read         {format_size(stats['bytes_read'])}, at {stats['bytes_read'] / elapsed / 1e6:,.0f} MB/s",
            f"  engine       {stats['engine']}, which kept {cpu / elapsed:.1f} of {decode_threads()} cores busy",
            f"  peak memory  {format_size(peak)}, of which streaming added {format_size(peak - before)} "
            f"(budget {format_size(budget)})",
            "If your training handles far fewer samples a second than this, data is not its bottleneck.",
        ]
    )
