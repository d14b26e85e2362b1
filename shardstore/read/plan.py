"""A load as a table of integers: which bytes of which files go where."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.gather import expand_runs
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
    stops = ranges.starts + ranges.lengths
    edges, found = np.empty((2, len(stops), 2), np.int64)
    edges[:, 0], edges[:, 1] = ranges.starts, stops - 1
    changes = ((ranges.shards[1:] != ranges.shards[:-1]) | (ranges.arrays[1:] != ranges.arrays[:-1])).nonzero()[0] + 1
    cuts = np.concatenate([[0], changes, [len(stops)]])
    arrays = list(zip(map(shards.__getitem__, ranges.shards[cuts[:-1]].tolist()), ranges.arrays[cuts[:-1]].tolist()))
    parts = list(map(slice, cuts.tolist(), cuts[1:].tolist()))
    tables = [shard.chunks(array, edges[part]) for (shard, array), part in zip(arrays, parts)]
    for table, part in zip(tables, parts):
        found[part] = table[START].searchsorted(edges[part], "right")

    def gap(wrong: Array) -> Exception:
        shard = shards[ranges.shards[wrong.argmax()]]
        return damaged(shard.folder, shard.index_name, "it lists no chunk for some values")

    lengths = found[:, 1] - found[:, 0] + 1
    if (wrong := (found[:, 0] < 1) | (lengths < 1)).any():
        raise gap(wrong)
    numbers, ends = expand_runs(found[:, 0] - 1, lengths), np.concatenate([[0], lengths.cumsum()])
    bounds = ends[cuts].tolist()
    chunks = np.concatenate([table[:, numbers[a:b]] for table, a, b in zip(tables, bounds, bounds[1:])], axis=1)
    files, numbers_of_files = _files(arrays, space)

    rows = np.empty((chunks.shape[1], AT + 1), np.int64)
    rows[:, :FILE] = chunks[:FILE].T
    rows[:, FILE] = np.array(numbers_of_files).repeat(ends[cuts[1:]] - ends[cuts[:-1]])
    begins = np.maximum(ranges.starts.repeat(lengths), chunks[START])
    rows[:, BEGIN] = begins - chunks[START]
    rows[:, COUNT] = counts = np.minimum(stops.repeat(lengths), chunks[START] + chunks[SIZE]) - begins
    rows[:, TARGET] = ranges.targets.repeat(lengths)
    rows[:, AT] = (ranges.places - ranges.starts).repeat(lengths) + begins
    # Chunks do not overlap, so their parts add up to a range only if nothing is missing.
    if (wrong := (np.add.reduceat(counts, ends[:-1]) != ranges.lengths) | (counts[ends[:-1]] <= 0)).any():
        raise gap(wrong)
    if len(files) < len(arrays):  # their chunks take turns in a tar
        rows = rows[np.lexsort((rows[:, OFFSET], rows[:, FILE]))]
    return ReadPlan(rows, files, targets)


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
