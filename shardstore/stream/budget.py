"""How much a pass may read ahead. Sizes are upper bounds from the manifest, so they hold for any order."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..plan.blocks import Blocks
from ..sizes import KIB, MIB
from ..store.view import GROUP_BYTES, View

DEFAULT_MEMORY = 256 * MIB

_LOADS_AHEAD = 2  # more only evens out a slow disk's hiccups
_BATCHES_AHEAD = 4
_THREAD_WORTHY = 256 * KIB  # a smaller batch is cut faster than it is passed between threads
_READ_BLOCKS = 16  # unshuffled, a read covers this many, so the block that two reads share adds little
_PLACE_BYTES = 9  # of a sample in a window's permutation
_OBJECT_BYTES = 400  # of one Python value with its tensor
_REQUEST_BYTES = 3 * MIB  # what a remote request under way can hold
_PIECE_BYTES = 512  # the bookkeeping to read one field of one block


class Demand(NamedTuple):
    """What the dataset's options need."""

    batch_samples: int
    batch_bytes: int | None  # where limits give a better bound than the count does
    single: bool  # samples are handed out one by one
    objects: bool  # each sample of a batch may become Python objects
    copies: int  # batches held besides the one being made: for workers and devices
    plan_bytes: int


@dataclass(frozen=True)
class Budget:
    """A pass's depths of reading ahead."""

    memory: int
    steps_per_load: int  # where there are no windows
    loads_ahead: int
    batches_ahead: int  # 0: batches are cut when they are asked for
    requests: int  # under way at once, for remote stores


class _Sizes:
    """Bounds on the memory of any k samples of a view."""

    def __init__(self, view: View, repeats: bool) -> None:
        schema, fields, entries = view.catalog.schema, view.assembler.fields, view.catalog.entries
        tallies = schema.selected(fields)
        histogram: Counter[int] = Counter()
        for size, count in (pair for entry in entries for pair in entry.sizes):
            histogram[size] += len(view) if repeats else count
        self.largest = max(histogram, default=0)
        if fields is not None and schema.complete:
            self.largest = min(self.largest, sum(tally.largest for tally in tallies) + schema.common_bytes)
        self.histogram = sorted(((min(size, self.largest), count) for size, count in histogram.items()), reverse=True)
        self.columns = min(len(tallies) + 2, 320)
        self.uniform = len({entry.layout for entry in entries}) <= 1 and all(entry.layout for entry in entries)
        self.ragged = any(None in tally.shape for tally in tallies)
        self.nodes = max((entry.nodes for entry in entries), default=0)
        # Shapes and bounds of ragged values, the places of mixed samples, and the numbers of scattered ones.
        shapes = sum(16 * (2 + len(tally.shape)) for tally in tallies if None in tally.shape)
        self.overhead = min(shapes, 64 * self.columns) + 128 * (not self.uniform) + 48 * view.scattered

    def of(self, samples: int) -> int:
        total, left = self.overhead * samples, samples
        for size, count in self.histogram:
            total += size * min(left, count)
            if (left := left - count) <= 0:
                break
        return total


def plan_budget(view: View, blocks: Blocks | None, window: int, demand: Demand, memory: int | None) -> Budget:
    """Return the depths that fit `memory`. `blocks` are those of a shuffled view."""
    entries, count = view.catalog.entries, len(view)
    sizes = _Sizes(view, blocks.repeats if blocks else not view.sorted().ascending)
    samples = max(1, min(demand.batch_samples, count))
    batch = sizes.of(samples)
    if demand.batch_bytes is not None:
        batch = min(batch, demand.batch_bytes + 2 * sizes.overhead * samples)
    block = max((entry.block for entry in entries), default=1)
    windowed = blocks is not None and not blocks.single
    steps = 1
    if blocks is not None and windowed:
        heaviest, lightest = blocks.extremes()
        held = min(count, math.ceil((window + heaviest) / lightest))
        load = min(window + heaviest + sizes.overhead * held, sizes.of(held) + _PLACE_BYTES * held)
    else:
        wanted = _READ_BLOCKS * block if block > 1 else MIB * count // max(1, sizes.of(count))
        if not view.ascending:  # a read may touch every block, so there should be few of them
            wanted = max(wanted, min(window, DEFAULT_MEMORY // 8) * count // max(1, sizes.of(count)))
        typical = samples if demand.batch_bytes is None else batch * count // max(1, sizes.of(count))
        steps = max(1, min(wanted, count) // max(1, min(typical, samples)))
        held = min(count, steps * samples)
        load = min(steps * batch, sizes.of(held))
    direct = not windowed and steps == 1
    reading = min(held, held // min((entry.block for entry in entries), default=1) + 2, max(64, load // (4 * KIB)))
    fixed = demand.plan_bytes + reading * sizes.columns * _PIECE_BYTES + 2048 * len(entries)
    if view.scattered:  # picked from whole blocks, joined, then perhaps put in order
        largest_block = max(max([entry.block_bytes, *(size for _, size in entry.large_blocks)]) for entry in entries)
        fixed += load + (min(GROUP_BYTES + largest_block, sum(entry.bytes for entry in entries)) if block > 1 else 0)
    copied = not sizes.uniform or (sizes.ragged and not demand.single)  # on its way from columns to a batch
    fixed += batch * ((0 if direct else 2 - demand.single) + 2 * copied + demand.copies)
    if demand.objects or not sizes.uniform:
        fixed += _OBJECT_BYTES * sizes.nodes * samples
    requests = min(view.catalog.concurrency, 2)
    least = -(-(fixed + load + requests * _REQUEST_BYTES) // MIB) * MIB
    if memory is not None and memory < least:
        advice = "lower batch_size" + (" or shuffle_window" if windowed else "")
        raise ValueError(
            f"memory={memory:,} bytes is too small for {view.catalog.name}: the least that works is "
            f'{least // MIB}MiB ({least} bytes). Pass memory="{least // MIB}MiB" or more, or {advice}.'
        )
    memory = max(DEFAULT_MEMORY, least) if memory is None else memory
    spare = memory - least
    loads = 1 + min(_LOADS_AHEAD - 1, spare // max(1, load))
    spare -= (loads - 1) * load
    more = min(view.catalog.concurrency - requests, spare // _REQUEST_BYTES)
    spare -= more * _REQUEST_BYTES
    threaded = not direct and not demand.single and batch >= _THREAD_WORTHY
    batches = 1 + min(_BATCHES_AHEAD - 1, spare // batch) if threaded else 0
    return Budget(memory, steps, loads, batches, requests + more)
