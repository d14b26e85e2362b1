"""How fast a store streams on this machine."""

import time
from typing import Any

from ..base.machine import peak_memory
from ..base.sizes import MIB, format_size
from ..distributed.rank import decode_threads
from ..store.store import Store, view_of
from ..stream.dataset import ShardDataset, pipeline_of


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
    """Stream a store as training would, and return the report."""
    if not len(store):
        raise ValueError("the store has no samples")
    view = view_of(store)
    sample_bytes = sum(entry.bytes for entry in view.catalog.entries) / len(store)
    batch_size = _natural_batch_size(store, sample_bytes) if batch_size is None else min(batch_size, len(store))
    options: dict[str, Any] = {
        "batch_size": batch_size,
        "shuffle": shuffle,
        "memory": memory,
        "rank": 0,
        "world_size": 1,
    }
    try:
        dataset = ShardDataset(store, **options)
    except ValueError as error:  # the budget, whose advice is for a program
        raise ValueError(f"{error} The flags for that are --memory, --batch-size and --no-shuffle.") from None
    next(iter(ShardDataset(store[:1], **options)))  # imports the samples' library, which is not part of an epoch
    before, budget, started = peak_memory(), pipeline_of(dataset).budget(1).memory, time.process_time()
    for _ in dataset:
        if dataset._stats.waited > seconds:
            break
    stats, peak, cpu = dataset.stats, peak_memory(), time.process_time() - started
    samples, elapsed = stats["samples"], stats["waited"]
    batches = "single samples" if batch_size is None else f"batch size {batch_size:,}"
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
