"""A shard as a Zarr v3 group: an array for each column, each in one file under the sharding codec."""

import json
import math
import re
import struct
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from ..base.sizes import KIB
from ..base.values import TORCH_CARRIERS, Array
from ..columns.column import Column
from ..columns.gather import running_total
from ..columns.layout import ColumnSpec
from ..columns.table import Table
from ..tree.leaves import carrier
from .base import (
    CHUNK_BYTES,
    MINOR_BYTES,
    Chunk,
    Codec,
    Output,
    StoredArray,
    block_bounds,
    make_extents,
    tile_file,
    unique_names,
)
from .blosc import Settings, choose_settings, decode_frame

CODECS = {name: (5, range(1, 10)) for name in ("lz4", "lz4hc", "blosclz", "zlib")}
CODECS |= {"zstd": (3, range(1, 10)), "none": (0, range(1))}
DEFLATED = False

_EXTENTS = "_extents"
_SAFE_NAME = re.compile(r"(?!__|\.)[^\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?\"<>|#%]{1,60}(?<![. ])")
_TRIAL_BYTES = 128 * KIB
# Gaps need chunks of whole items. Larger items than this get no gaps, and chunks that are small beside them.
_HUGE_ITEM = 4 * CHUNK_BYTES
_MINOR_SHARE = 0.02  # what reading the minor arrays whole may add to reading one block


class _Grid(NamedTuple):
    """An array, and the range of the column's bytes that each chunk holds, in C order."""

    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    ranges: list[tuple[int, int]]


decode = decode_frame


def write(output: Output, table: Table, block: int, codec: Codec) -> list[StoredArray]:
    specs, columns = table.layout.columns, list(table.columns.values())
    names = unique_names(map(_name, specs), ("zarr.json", _EXTENTS))
    extents_bytes = sum(8 * c.count * (1 + c.all_shapes().shape[1]) for c in columns if c.shape is None)
    left = extents_bytes + sum(len(column.data) for column in columns)

    def span(size: int) -> int:
        """Return the samples that may share a chunk: all, where what is left to write is nothing beside one block."""
        stored = sum(length for length, _ in output.files.values())
        return table.count if size <= MINOR_BYTES and left * table.count <= _MINOR_SHARE * stored * block else block

    arrays, ragged = {}, {}
    # Largest first: whether an array is minor depends on what the larger ones took once compressed.
    for number in sorted(range(len(columns)), key=lambda number: -len(columns[number].data)):
        name, spec, column = names[number], specs[number], columns[number]
        dtype, tail = _zarr_dtype(carrier(spec.type))
        attributes = {"role": spec.role, "path": spec.path, **spec.type._asdict(), "ragged": column.shape is None}
        if tile := table.layout.tile(number):
            arrays[number], starts = _write_tiles(output, name, column, tile, dtype, codec, attributes)
            ragged[number], left = (column, starts), left - len(column.data)
            continue
        if column.shape is None:
            grid, starts = _ragged_grid(column, span(len(column.data)), dtype.itemsize)
            ragged[number] = (column, starts)
        else:
            grid = _fixed_grid((column.count, *column.shape, *tail), span(len(column.data)), dtype.itemsize)
        typesizes = (8, 4) if spec.role == "pool" else (column.itemsize if column.itemsize < 256 else 1,)
        arrays[number] = _write_array(output, name, column, grid, dtype, codec, typesizes, attributes)
        left -= len(column.data)
    if ragged:
        extents = make_extents([ragged[number] for number in sorted(ragged)])
        grid = _fixed_grid((table.count, extents.width // 8), span(extents_bytes), 8)
        attributes = {"role": "extents"}
        arrays[len(columns)] = _write_array(output, _EXTENTS, extents, grid, np.dtype("<i8"), codec, (8,), attributes)
    form = table.layout.form and json.loads(table.layout.form)
    attributes = {"samples": table.count, "columns": names, "form": form}
    _write_metadata(output, "", {"node_type": "group", "attributes": attributes})
    return [arrays[number] for number in sorted(arrays)]


def _name(spec: ColumnSpec) -> str | None:
    name = f"_{spec.role}" if spec.role != "field" else ".".join(spec.path) if spec.path else "data"
    return name if _SAFE_NAME.fullmatch(name) else None


def _zarr_dtype(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Return a dtype that every Zarr reader has, and the axes that it adds."""
    if dtype.name in TORCH_CARRIERS:
        return dtype, ()
    return (np.dtype("<i8"), ()) if dtype.kind in "mM" else (np.dtype("u1"), (dtype.itemsize,))


def _fixed_grid(shape: tuple[int, ...], block: int, itemsize: int) -> _Grid:
    """Cut along one axis, so that every chunk is a contiguous range: by blocks, or within a large sample."""
    if not math.prod(shape):
        return _Grid(shape, tuple(max(1, length) for length in shape), [])
    strides = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
    axis, step = 0, block
    if block == 1 and strides[0] > CHUNK_BYTES:
        axis = next(axis for axis, stride in enumerate(strides) if stride <= CHUNK_BYTES)
        step = math.ceil(shape[axis] / math.ceil(shape[axis] / (CHUNK_BYTES // strides[axis])))
    run, size = shape[axis] * strides[axis], step * strides[axis]
    ranges = [
        (first + start, first + min(start + size, run))
        for first in range(0, shape[0] * strides[0], run)
        for start in range(0, run, size)
    ]
    return _Grid(shape, (*[1] * axis, step, *shape[axis + 1 :]), ranges)


def _ragged_grid(column: Column, block: int, itemsize: int) -> tuple[_Grid, Array]:
    """Lay values end to end, but start each block on a new chunk: a rank then reads nothing of another's.

    Returns the grid, and the item at which each value starts.
    """
    if column.itemsize > _HUGE_ITEM:
        return _fixed_grid((len(column.data),), _HUGE_ITEM // 16, 1), column.bounds()[:-1] // column.itemsize
    bounds = block_bounds(column, block)
    sizes = np.diff(bounds)
    typical = len(column.data) / max(1, int(np.count_nonzero(sizes)))
    # Half a chunk of padding for each block is decoded in vain, so large blocks get several chunks.
    wanted = min(typical * (1.25 if len(sizes) > 1 else 1), max(192 * KIB, typical / 4), CHUNK_BYTES)
    size = max(1, math.ceil(max(wanted, 256) / column.itemsize)) * column.itemsize
    ranges = [
        (start, min(start + size, stop))
        for first, stop in zip(bounds[:-1].tolist(), bounds[1:].tolist())
        for start in range(first, stop, size)
    ]
    shifts = running_total(-(-sizes // size))[:-1] * size - bounds[:-1]
    starts = (column.bounds()[:-1] + np.repeat(shifts, block)[: column.count]) // column.itemsize
    return _Grid((len(ranges) * size // itemsize,), (size // itemsize,), ranges), starts


def _write_array(
    output: Output,
    name: str,
    column: Column,
    grid: _Grid,
    dtype: np.dtype[Any],
    codec: Codec,
    typesizes: tuple[int, ...],
    attributes: dict[str, Any],
) -> StoredArray:
    full = math.prod(grid.chunk_shape) * dtype.itemsize
    trials = [grid.ranges[i] for i in sorted({len(grid.ranges) * k // 6 for k in (1, 3, 5)}) if grid.ranges]
    settings = choose_settings(codec, typesizes, [column.data[a : min(b, a + _TRIAL_BYTES)] for a, b in trials])
    stored = StoredArray(f".zarr/{name}/c{'.0' * len(grid.shape)}", column.shape, padded=full)
    parts = (column.data[start:stop] for start, stop in grid.ranges)
    padded = (data if len(data) == full else np.pad(data, (0, full - len(data))) for data in parts)
    frames = _write_chunks(output, stored.file, padded, settings) if grid.ranges else []
    for number, (frame, (start, stop)) in enumerate(zip(frames, grid.ranges)):
        stored.chunks.append(Chunk(*frame, *((number * full, full) if column.shape is None else (start, stop - start))))
    _describe_array(output, name, grid, dtype, settings, attributes)
    return stored


def _write_tiles(
    output: Output,
    name: str,
    column: Column,
    tile: tuple[int, ...],
    dtype: np.dtype[Any],
    codec: Codec,
    attributes: dict[str, Any],
) -> tuple[StoredArray, Array]:
    """Store each value as an array of its own. Return also the item at which each one's tiles start, end to end."""

    def tiles(row: int) -> Iterator[Array]:
        shape, data = column.value(row)
        value = data.reshape(*shape, column.itemsize)
        for corner in product(*(range(0, length, edge) for length, edge in zip(shape, tile))):
            part, whole = value[tuple(map(slice, corner, np.add(corner, tile)))], np.zeros(full, np.uint8)
            whole.reshape(*tile, -1)[tuple(map(slice, part.shape))] = part
            yield whole

    full, counts = math.prod(tile) * column.itemsize, (-(-column.all_shapes() // tile)).prod(axis=1)
    trials = list(islice(tiles(counts.argmax()), 0, None, counts.max() // 7 + 1))
    settings = choose_settings(codec, (column.itemsize if column.itemsize < 256 else 1,), trials)
    stored, before = StoredArray(f".zarr/{name}", None, padded=full), 0
    for row, shape in enumerate(column.all_shapes().tolist()):
        # Offsets count through the files of all values, as if those lay end to end without their indexes.
        file = tile_file(stored.file, row, len(tile))
        for _, length, crc in _write_chunks(output, file, tiles(row), settings) if counts[row] else ():
            stored.chunks.append(Chunk(before, length, crc, full * len(stored.chunks), full))
            before += length
        _describe_array(output, f"{name}/{row}", _Grid(tuple(shape), tile, []), dtype, settings, {})
    _write_metadata(output, f"{name}/", {"node_type": "group", "attributes": attributes | {"tiles": tile}})
    return stored, running_total(counts)[:-1] * math.prod(tile)


def _write_chunks(output: Output, file: str, chunks: Iterable[Array], settings: Settings) -> list[tuple[int, int, int]]:
    """Write an array's one file, and return each chunk's offset, length and checksum."""
    frames: list[tuple[int, int, int]] = []

    def pieces() -> Iterator[bytes]:
        offset = 0
        for frame in map(settings.compress, chunks):
            frames.append((offset, len(frame) + 4, crc := crc32c(frame)))
            offset += len(frame) + 4
            yield frame
            yield struct.pack("<I", crc)
        index = np.array([frame[:2] for frame in frames], "<u8").tobytes()
        yield index + struct.pack("<I", crc32c(index))

    output.write(file, pieces())
    return frames


def _describe_array(
    output: Output, name: str, grid: _Grid, dtype: np.dtype[Any], settings: Settings, attributes: dict[str, Any]
) -> None:
    little = {"name": "bytes", "configuration": {"endian": "little"}}
    sharding = {
        "chunk_shape": grid.chunk_shape,
        "codecs": [little, settings.to_json(), {"name": "crc32c"}],
        "index_codecs": [little, {"name": "crc32c"}],
        "index_location": "end",
    }
    whole = [max(1, math.ceil(length / edge)) * edge for length, edge in zip(grid.shape, grid.chunk_shape)]
    metadata = {
        "node_type": "array",
        "shape": grid.shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": whole}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"b": False, "c": [0.0, 0.0]}.get(dtype.kind, 0),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": attributes,
    }
    _write_metadata(output, f"{name}/", metadata)


def _write_metadata(output: Output, node: str, metadata: dict[str, Any]) -> None:
    # Half a surrogate pair is valid in a Python key, and not in TensorStore's JSON.
    text = json.dumps({"zarr_format": 3, **metadata}, ensure_ascii=False, separators=(",", ":"))
    output.write(f".zarr/{node}zarr.json", [text.encode("utf-8", "replace")])
