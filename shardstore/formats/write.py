"""A table to one shard."""

import hashlib
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..base.sizes import KIB, MIB
from ..base.values import Array
from ..columns.layout import Structure
from ..columns.table import Table
from ..errors import printable
from ..files import Folder
from ..tree.choices import has_one_shape
from ..tree.leaves import MIXED, WORDS, LeafType, is_numeric
from ..tree.nodes import compact_json, path_text
from . import index
from .base import Codec, Output
from .entry import ShardEntry
from .registry import find_format

# Smaller blocks mix better and larger ones read faster. tools/bench/shuffle.py measures the first.
_BLOCK_BYTES = 256 * KIB
_BYTES_PER_COLUMN = 32 * KIB  # a wide table needs larger blocks, or its chunks would be tiny
_MIN_BLOCKS = 128  # a small shard gets small blocks, so that it still divides evenly among ranks
_SMALLEST_CHUNK = 4 * KIB  # but a smaller chunk costs as much to find and read
_FEW_COLUMNS = 8  # that may share a block of that size all the same
_SMALLEST_APPENDED = 64 * KIB  # or each small append would add as many blocks again
_LARGE_BLOCKS = 16
_MAX_TILE_BYTES = 8 * MIB

Chunks = tuple[tuple[str, tuple[int, ...]], ...]  # fields by their dotted paths, each with the shape of its tiles


class Facts(NamedTuple):
    """What is known of a table besides its columns."""

    nodes: int  # the most that a sample has
    types: set[LeafType]
    is_appended: bool
    block: int = 0  # the samples of each block, where those of another store are to be matched


def write_shard(
    folder: Folder, name: str, table: Table, facts: Facts, format: str, codec: Codec, chunks: Chunks = ()
) -> ShardEntry:
    """Write a shard durably, and return its entry for the manifest."""
    table = _tiled(table, dict(chunks)) if chunks else table
    total = int(_sample_sizes(table).sum())
    target = min(max(_BLOCK_BYTES, _BYTES_PER_COLUMN * len(table.columns)), 2 * MIB, total // _MIN_BLOCKS)
    least = min(_SMALLEST_CHUNK * max(1, len(table.columns) + 1 - _FEW_COLUMNS), 8 * MIB)
    target = max(target, least, _SMALLEST_APPENDED * facts.is_appended)
    block = max(1, min(table.count, target * table.count // max(total, table.count)))
    if target > max(_SMALLEST_CHUNK, total // _MIN_BLOCKS):  # of few blocks, a short last one would be mostly padding
        block = -(-table.count // (table.count // block))
    block = min(facts.block, table.count) or block
    output = Output(folder, name)
    arrays = find_format(format).write(output, table, block, codec)
    data, reference = index.encode_index(table.count, table.layout, arrays, output.files)
    folder.write(name + index.SUFFIX, [data])
    folder.flush([name + file for file in (*output.files, index.SUFFIX)])
    stored = len(data) + sum(size for size, _ in output.files.values())
    return replace(describe(table, facts, block), name=name, stored=stored, index=reference)


def describe(table: Table, facts: Facts, block: int) -> ShardEntry:
    """Return the entry of a table that is in no file."""
    sizes = _sample_sizes(table)
    blocks = np.add.reduceat(sizes, np.arange(0, table.count, block))
    # Listing the few giants apart keeps them from shrinking every shuffle window.
    usual = max(1.5 * float(np.median(blocks)), int(np.sort(blocks)[-_LARGE_BLOCKS - 1 :][0]))
    plain = table.layout.form is not None and table.layout.pool is None
    if table.layout.choices is not None:
        plain = has_one_shape(Structure.parse(table.layout.form or "").nodes)
    return ShardEntry(
        name="",
        samples=table.count,
        bytes=int(sizes.sum()),
        stored=0,
        index=index.IndexRef(0, 0, 0),
        block=min(block, table.count),
        block_bytes=int(blocks[blocks <= usual].max()),
        large_blocks=tuple((number, int(blocks[number])) for number in np.flatnonzero(blocks > usual).tolist()),
        sizes=_histogram(sizes),
        layout=hashlib.sha256(compact_json(table.layout.to_json()).encode()).hexdigest()[:12] if plain else "",
        nodes=facts.nodes,
        requires=("choices",) * (table.layout.choices is not None)
        + ("lists",) * bool(facts.types & {WORDS, MIXED})
        + ("tiles",) * bool(table.layout.tiles),
    )


def _tiled(table: Table, chunks: dict[str, tuple[int, ...]]) -> Table:
    """Return a table whose layout has the tiles of these fields. The extents then hold their shapes."""
    tiles, columns = [], dict(table.columns)
    for number, spec in enumerate(table.layout.columns):
        if spec.role == "field" and (tile := chunks.get(name := path_text(spec.path))):
            if spec.type.ndim < len(tile) or not is_numeric(spec.type):
                cause = f"has too few axes ({spec.type.ndim})" if is_numeric(spec.type) else "is no array of numbers"
                raise ValueError(printable(f"chunks= gives {name!r} the tiles {tile}, but it {cause}"))
            if math.prod(tile) * spec.itemsize > _MAX_TILE_BYTES:
                raise ValueError(
                    printable(f"chunks= gives {name!r} the tiles {tile}, of over {_MAX_TILE_BYTES // MIB} MiB each.")
                    + " Some hundred KiB read fastest."
                )
            tiles.append((number, (1,) * (spec.type.ndim - len(tile)) + tile))
            columns[number] = replace(columns[number], shape=None, shapes=columns[number].all_shapes())
    return Table(replace(table.layout, tiles=tuple(tiles)), table.count, columns)


def _sample_sizes(table: Table) -> Array:
    sizes: Array = np.zeros(1, np.int64)
    for column in table.columns.values():
        ragged = column.shapes is not None
        sizes = sizes + (np.diff(column.bounds()) + 8 * (1 + column.all_shapes().shape[1]) if ragged else column.width)
    return np.broadcast_to(sizes, table.count)


def _histogram(sizes: Array) -> tuple[tuple[int, int], ...]:
    if sizes.min() == sizes.max():
        return ((int(sizes[0]), len(sizes)),)
    classes = np.frexp(sizes)[1]
    return tuple((int(sizes[classes == c].max()), int((classes == c).sum())) for c in np.unique(classes)[::-1])
