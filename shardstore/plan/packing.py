"""Batches that are filled up to limits."""

import array
import heapq
from collections.abc import Iterable

import numpy as np

from ..base.values import Array
from ..columns.column import running_total
from .blocks import BlockSequence

_STEP = 1 << 16


def pack(slices: Iterable[Array], sizes: Array, limits: Array) -> Array:
    """Fill batches in order, and return their bounds. `sizes` has a row for each limit; `slices` give the samples.

    >>> pack([np.arange(5)], np.array([[3, 4, 9, 1, 2]]), np.array([8])).tolist()
    [0, 2, 3, 5]
    """
    bounds = array.array("q", [0])
    open_batch = sizes[:, :0]
    for samples in slices:
        for first in range(0, len(samples), _STEP):
            row = np.hstack([open_batch, sizes[:, samples[first : first + _STEP]]])
            count = row.shape[1]
            totals = [running_total(values) for values in row]
            reach = [total.searchsorted(total[:-1] + limit, "right") - 1 for total, limit in zip(totals, limits)]
            ends = np.maximum(np.min(reach, axis=0), np.arange(1, count + 1)).data  # an oversized sample goes alone
            base, start = bounds[-1], 0
            while ends[start] < count:
                start = ends[start]
                bounds.append(base + start)
            open_batch = row[:, start:]
    if open_batch.shape[1]:
        bounds.append(bounds[-1] + open_batch.shape[1])
    return np.array(bounds, np.int64)


def divide(bounds: Array, batches: int) -> Array:
    """Halve the batches with the most samples until there are this many. There must be enough samples.

    >>> divide(np.array([0, 6, 8]), 3).tolist()
    [0, 3, 6, 8]
    """
    missing = batches - (len(bounds) - 1)
    longest = np.argsort(-np.diff(bounds), kind="stable")[:missing]
    heap = sorted(zip((bounds[longest] - bounds[longest + 1]).tolist(), bounds[longest].tolist()))
    added = []
    for _ in range(missing):
        negative, start = heapq.heappop(heap)
        half = (1 - negative) // 2
        added.append(start + half)
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (negative + half, start + half))
    return np.sort(np.append(bounds, np.array(added, np.int64)))


def balanced_cuts(sequence: BlockSequence, sizes: Array, limits: Array, world: int) -> list[int]:
    """Return the positions that give each rank an equal part of what the tightest limit counts."""
    tightest = max(
        range(len(limits)), key=lambda row: int(np.minimum(sizes[row], limits[row]).sum()) / int(limits[row])
    )
    loads = np.clip(sizes[tightest], 1, limits[tightest])
    totals = running_total(loads)
    runs = sequence.runs(0, sequence.blocks.count)
    before = running_total(totals[runs.stops] - totals[runs.starts])
    cuts = []
    for rank in range(1, world):
        target = int(before[-1]) * rank // world
        place = int(before.searchsorted(target, "right")) - 1
        inside = np.cumsum(loads[runs.starts[place] + sequence.inner_order(place)])
        cuts.append(
            sequence.before(sequence.SAMPLES, place) + int(inside.searchsorted(target - before[place], "right"))
        )
    return cuts


def most_in_a_batch(values: Array, sizes: Array, limits: Array) -> int:
    """Return a bound on the sum of `values` over any batch: what the samples with the most of it per size reach."""
    bound = int(values.sum())
    for row, limit in zip(sizes, limits):
        best = np.argsort(row / np.maximum(values, 1e-9), kind="stable")
        fitting = int(np.cumsum(row[best]).searchsorted(limit, "right"))
        bound = min(bound, int(values[best[: fitting + 1]].sum()))
    return max(bound, int(values.max(initial=0)))
