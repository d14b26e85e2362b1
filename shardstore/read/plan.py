"""A load as a table of integers: which bytes of which files go where."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..base import engines
from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.gather import expand_runs, running_total
from ..formats.base import OFFSET, SIZE, START
from ..formats.damage import damaged
from ..formats.shard import ChunkFile, Shard

# The columns of a plan. The first five are those of an index: where a chunk is, and what it decodes to.
FILE, BEGIN, COUNT, TARGET, AT = range(5, 10)  # COUNT of its decoded bytes, from BEGIN, go to AT in a target
# Further columns repeat those bytes as a box. An axis has three: its length, and its strides in chunk and target.


class Ranges(NamedTuple):
    """Ranges of the bytes of shards' arrays, and where each goes. Those of one array are adjacent, and ascend."""

    shards: Array
    arrays: Array
    starts: Array
    lengths: Array
    targets: Array
    places: Array


class ReadPlan(NamedTuple):
    """A row for each part of a chunk that is wanted, in the order of the files and of the offsets in them."""

    rows: Array
    files: Sequence[ChunkFile]
    targets: tuple[Array, ...]  # of bytes


def plan_reads(shards: Sequence[Shard], ranges: Ranges, targets: tuple[Array, ...], space: Workspace) -> ReadPlan:
    """Return the plan, unless an index leaves a gap in a range."""
    changes = ((ranges.shards[1:] != ranges.shards[:-1]) | (ranges.arrays[1:] != ranges.arrays[:-1])).nonzero()[0]
    cuts, numbers = [0, *[change + 1 for change in changes.tolist()], len(ranges.starts)], np.array(ranges[2:])
    arrays = [(shards[ranges.shards.item(first)], ranges.arrays.item(first)) for first in cuts[:-1]]
    tables = [shard.chunks(array, numbers[:2, a:b]) for (shard, array), (a, b) in zip(arrays, pairwise(cuts))]
    files, numbers_of_files = _files(arrays, space)
    given = numbers, np.array(cuts), tuple(tables), np.array(numbers_of_files)
    if engines.native and (made := engines.kernels.plan_rows(*given)) is not None:
        rows = np.frombuffer(made, np.int64).reshape(-1, AT + 1)
    elif isinstance(rows := _rows(*given), int):
        shard = shards[ranges.shards[rows]]
        raise damaged(shard.folder, shard.index_name, "it lists no chunk for some values")
    if len(files) < len(arrays):  # their chunks take turns in a tar
        rows = rows[np.lexsort((rows[:, OFFSET], rows[:, FILE]))]
    return ReadPlan(rows, files, targets)


def _rows(ranges: Array, cuts: Array, tables: tuple[Array, ...], files: Array) -> Any:
    """Do as the kernel `plan_rows` does. Where there is a gap, return the number of its range."""
    starts, sizes, targets, places = ranges
    edges, parts = np.stack([starts, starts + sizes - 1], axis=1), map(slice, cuts, cuts[1:])
    found = np.concatenate([table[START].searchsorted(edges[part], "right") for table, part in zip(tables, parts)])
    lengths = found[:, 1] - found[:, 0] + 1
    if (wrong := (found[:, 0] < 1) | (lengths < 1)).any():
        return int(wrong.argmax())
    numbers, ends = expand_runs(found[:, 0] - 1, lengths), running_total(lengths)
    chunks = np.concatenate([table[:, numbers[a:b]] for table, (a, b) in zip(tables, pairwise(ends[cuts]))], axis=1)
    rows = np.empty((chunks.shape[1], AT + 1), np.int64)
    rows[:, :FILE], rows[:, FILE] = chunks[:FILE].T, files.repeat(np.diff(ends[cuts]))
    begins = np.maximum(starts.repeat(lengths), chunks[START])
    rows[:, BEGIN] = begins - chunks[START]
    rows[:, COUNT] = counts = np.minimum((starts + sizes).repeat(lengths), chunks[START] + chunks[SIZE]) - begins
    rows[:, TARGET], rows[:, AT] = targets.repeat(lengths), (places - starts).repeat(lengths) + begins
    # Chunks do not overlap, so their parts add up to a range only if nothing is missing.
    wrong = (np.add.reduceat(counts, ends[:-1]) != sizes) | (counts[ends[:-1]] <= 0)
    return int(wrong.argmax()) if wrong.any() else rows


def _files(arrays: list[tuple[Shard, int]], space: Workspace) -> tuple[list[ChunkFile], list[int]]:
    """Return the files of these arrays, and each array's number among them. A minor array is read only once."""
    files = [shard.file_of(array) for shard, array in arrays]
    if missing := [number for number, file in enumerate(files) if file is None]:
        for number, file in zip(missing, space.map(lambda n: arrays[n][0].keep(arrays[n][1]), missing)):
            files[number] = file
            space.count_read(0 if file.kept is None else len(file.kept))
    distinct = {id(file): file for file in files if file}
    numbers = dict(zip(distinct, range(len(files))))
    return list(distinct.values()), list(map(numbers.__getitem__, map(id, files)))
