"""Reading a box of each value of a column, from only the chunks that it touches."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.boxes import every_cell, flat, rows_in
from ..columns.column import Column
from ..formats.base import DECODED, OFFSET, START
from ..formats.damage import damaged
from ..formats.shard import ChunkFile, Shard
from .engine import execute
from .plan import AT, BEGIN, COUNT, FILE, Ranges, ReadPlan, plan_reads

_TILES_AT_ONCE = 1 << 13


class StoredValues(NamedTuple):
    """Where some values of one array are."""

    shards: Sequence[Shard]
    array: int
    owners: Array  # each one's shard
    rows: Array  # its sample there
    firsts: Array  # the item at which it starts
    shapes: Array


def read_rows(values: StoredValues, corners: Array, out: Column, space: Workspace) -> None:
    """Fill a column from values that are stored in C order. Each row of a box is decoded into its place."""
    order, size = np.lexsort((values.rows, values.owners)), out.itemsize
    for own, starts, places, counts in rows_in(values.shapes[order], corners[order], out.all_shapes()[order]):
        own = order[own]
        shards, starts = values.owners[own], size * (values.firsts[own] + starts)
        places, counts = out.bounds()[own] + size * places, size * counts
        follows = (np.diff(shards) == 0) & (np.diff(starts) == counts[:-1]) & (np.diff(places) == counts[:-1])
        heads = np.flatnonzero(np.append(True, ~follows))
        zeros = np.zeros_like(heads)
        counts = np.add.reduceat(counts, heads)
        ranges = Ranges(shards[heads], zeros + values.array, starts[heads], counts, zeros, places[heads])
        plan = plan_reads(values.shards, ranges, (out.data,), space)
        execute(plan._replace(rows=plan.rows[np.lexsort((plan.rows[:, OFFSET], plan.rows[:, FILE]))]), space)


def read_tiles(values: StoredValues, tile: tuple[int, ...], corners: Array, out: Column, space: Workspace) -> None:
    """Fill a column from values that are stored in tiles. Boxes that touch one tile share its decoding."""
    order, sizes, full = np.lexsort((values.rows, values.owners)), out.all_shapes(), math.prod(tile) * out.itemsize
    lows = corners // tile
    grids = (-(-(corners + sizes) // tile) - lows) * (sizes > 0)
    in_tile, in_box = _strides(np.array([tile]), out.itemsize)[0], _strides(sizes, out.itemsize)
    for own, _, cells in every_cell(grids[order], _TILES_AT_ONCE):
        own = order[own]
        cells += lows[own]
        numbers = values.firsts[own] // math.prod(tile) + flat(cells, -(-values.shapes[own] // tile))
        by_tile = np.lexsort((numbers, values.owners[own]))
        own, numbers, origins = own[by_tile], numbers[by_tile], cells[by_tile] * tile
        is_new = np.append(True, (np.diff(numbers) != 0) | (np.diff(values.owners[own]) != 0))
        plan, slots = _plan_tiles(values, own[is_new], numbers[is_new] * full, out.itemsize, full), is_new.cumsum() - 1
        starts, rows = np.maximum(origins, corners[own]), plan.rows[slots]
        shared = np.minimum(origins + tile, corners[own] + sizes[own]) - starts
        rows[:, BEGIN], rows[:, COUNT] = (starts - origins) @ in_tile, shared[:, -1] * out.itemsize
        rows[:, AT] = out.bounds()[own] + ((starts - corners[own]) * in_box[own]).sum(axis=1)
        axes = np.stack(np.broadcast_arrays(shared, in_tile, in_box[own]), axis=2)[:, :-1]
        execute(ReadPlan(np.hstack([rows, axes.reshape(len(rows), -1)]), plan.files, (out.data,)), space)


def _strides(shapes: Array, itemsize: int) -> Array:
    strides = np.full(shapes.shape, itemsize)
    strides[:, :-1] *= shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return strides


def _plan_tiles(values: StoredValues, own: Array, starts: Array, itemsize: int, full: int) -> ReadPlan:
    """Return where some tiles are, given each one's value and its first byte. Those of a value are adjacent."""
    rows, files = np.zeros((len(own), AT + 1), np.int64), list[ChunkFile]()
    changes = np.flatnonzero((np.diff(values.owners[own]) != 0) | (np.diff(values.rows[own]) != 0)) + 1
    for first, last in pairwise([0, *changes.tolist(), len(own)]):
        shard, value = values.shards[values.owners[own[first]]], own[first]
        # Offsets count from the first tile of the column, and a value's file starts with its own.
        wanted = np.append(values.firsts[value] * itemsize, starts[first:last])
        chunks = shard.chunks(values.array, np.stack([wanted, np.ones_like(wanted)]))
        found = chunks[:, np.maximum(chunks[START].searchsorted(wanted, "right") - 1, 0)]
        if (found[START] != wanted).any() or (found[DECODED] != full).any():
            raise damaged(shard.folder, shard.index_name, "it lists no chunk for some values")
        found[OFFSET] -= found[OFFSET, 0]
        rows[first:last, :FILE], rows[first:last, FILE] = found[:FILE, 1:].T, len(files)
        files.append(shard.tile_file(values.array, values.rows.item(value)))
    return ReadPlan(rows, files, ())
