"""A shard as a WebDataset tar of gzip members, which the stock decoders open.

A member's deflate stream is flushed in full between chunks, so each chunk also inflates on its own. What stock
readers have no use for goes in a side file, in chunks of the same kind.
"""

import gzip
import io
import json
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import pairwise, repeat
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from ..base.sizes import KIB
from ..base.values import Array
from ..columns.column import Column
from ..columns.layout import POOLED, ColumnSpec, Structure
from ..columns.packed import unpack_leaves
from ..columns.table import Table
from ..tree.leaves import WORDS, LeafType, as_array, carrier
from ..tree.leaves import decode as decode_leaf
from ..tree.nodes import find_paths, path_text
from .base import CHUNK_BYTES, Chunk, Codec, Output, StoredArray, block_bounds, make_extents, unique_names
from .stock_members import has_media, stock_members

CODECS = {"gzip": (1, range(1, 10)), "none": (0, range(1))}
DEFLATED = True

_TAR, _SIDE = ".tar", ".side"
_TINY_ROW = KIB  # a tar spends about this much on each member
_LISTED = (LeafType("text", "str", 1), WORDS)  # a block's values also go into a JSON list
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_LAST_BLOCK = b"\x03\x00"

# Bytes of the file, and the chunk that they are: its array, its start and size there, and its framing.
_Piece = tuple[bytes, tuple[StoredArray, int, int, int] | None]


def write(output: Output, table: Table, block: int, codec: Codec) -> list[StoredArray]:
    specs, columns = list(table.layout.columns), list(table.columns.values())
    ragged = [(column, column.bounds()[:-1] // column.itemsize) for column in columns if column.shape is None]
    packed = _is_packed(table)
    arrays = [StoredArray(_SIDE if spec.role == "pool" else _TAR, column.shape) for spec, column in zip(specs, columns)]
    if ragged:
        columns.append(make_extents(ragged))
        arrays.append(StoredArray(_SIDE, columns[-1].shape))
    # Without the writer's token, so that the same samples give the same bytes on any kind of disk.
    prefix = re.sub(r"-[0-9a-f]{12}-", "-", output.name.rpartition("/")[2])
    members = _Entries(table, arrays, codec.level, prefix, packed)
    output.write(_TAR, _place(members.pieces(block if packed else 1)))
    aside = [(column, array) for column, array in zip(columns, arrays) if array.file == _SIDE]
    if aside:
        pieces = (
            (_deflate(column.data[start:stop], codec.level), (array, start, stop - start, 0))
            for column, array in aside
            for start, stop in _cuts(block_bounds(column, block).tolist())
        )
        output.write(_SIDE, _place(pieces))
    return arrays


def decode(stored: Array, crc: int, skip: int, out: Array) -> None:
    if crc32c(stored) != crc:
        raise ValueError("a chunk fails its checksum")
    try:
        raw = zlib.decompressobj(-15).decompress(stored.data[skip:], len(out))
    except zlib.error as error:
        raise ValueError("a chunk does not decompress") from error
    if len(raw) != len(out):
        raise ValueError("a chunk has the wrong size")
    out.data[:] = raw


def _is_packed(table: Table) -> bool:
    """Whether a member holds a block of samples: for tiny rows, whose arrays stack and whose text can be listed.

    With choices, one odd row makes a column ragged, which must not cost a member for every value.
    """
    row_limit = max(_TINY_ROW, _TINY_ROW // 4 * len(table.columns))
    tiny = sum(len(column.data) for column in table.columns.values()) < row_limit * table.count
    return (
        tiny
        and not has_media(table)
        and all(
            spec.role in ("field", "choices")
            and (column.shape is not None or spec.type in _LISTED or table.layout.choices is not None)
            for spec, column in zip(table.layout.columns, table.columns.values())
        )
    )


def _cuts(bounds: list[int]) -> Iterator[tuple[int, int]]:
    for first, stop in pairwise(bounds):
        for start in range(first, stop, CHUNK_BYTES):
            yield start, min(start + CHUNK_BYTES, stop)


def _deflate(data: Array | bytes, level: int) -> bytes:
    compressor = zlib.compressobj(level, zlib.DEFLATED, -15)
    return compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH)  # type: ignore[arg-type]


def _place(pieces: Iterable[_Piece]) -> Iterator[bytes]:
    """Yield a file's bytes, and tell each array where its chunks land."""
    offset = 0
    for data, chunk in pieces:
        if chunk is not None:
            array, start, size, skip = chunk
            array.chunks.append(Chunk(offset, len(data), crc32c(data), start, size, skip))
        offset += len(data)
        yield data


def _name(spec: ColumnSpec) -> str | None:
    """Stock readers lower the case of a name, cut it at dots and hide those that start with two underscores."""
    name = f"_{spec.role}" if spec.role != "field" else "_".join(spec.path).lower() if spec.path else "data"
    return name if re.fullmatch(r"(?!__)[a-z0-9_-]{1,50}", name) else None


def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    if dtype.names:  # the .npy format cannot describe every structured dtype
        try:
            np.lib.format.descr_to_dtype(dtype.descr)  # type: ignore[arg-type]
            str(dtype.descr).encode("latin-1")
        except ValueError:
            dtype = np.dtype(f"V{dtype.itemsize}")
    file = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_2_0(file, fields)
    return file.getvalue()


class _Entries:
    """The members of one tar, in order."""

    def __init__(self, table: Table, arrays: list[StoredArray], level: int, prefix: str, packed: bool) -> None:
        self.table, self.arrays, self.level, self.prefix, self.packed = table, arrays, level, prefix, packed
        self.names = unique_names(map(_name, table.layout.columns))
        self.form: tuple[str | bytes, dict[str, Any]] = ("", {})

    def pieces(self, step: int) -> Iterator[_Piece]:
        stock = stock_members(self.table) if has_media(self.table) else repeat({})
        for first, members in zip(range(0, self.table.count, step), stock):
            last, key = min(first + step, self.table.count), f"{self.prefix}-{first:09d}"
            taken = {f"{name}.txt" for name in self.names} if members else set()  # by other columns
            for number, spec in enumerate(self.table.layout.columns):
                name, field = f"{key}.{self.names[number]}", spec.path[0] if len(spec.path) == 1 else ""
                if spec.role == "pool":
                    yield from _whole_member(f"{name}.npz", self._pooled_arrays(first))
                elif (
                    spec.type.family == "text"
                    and members.get(field) == self.table.columns[number].value(first)[1].tobytes()
                    and field not in taken
                ):
                    taken.add(field)
                    yield from self._field(f"{key}.{field}", number, first, last, bare=True)
                else:
                    yield from self._field(name, number, first, last)
            for field in [field for field in members if field not in taken]:  # copies for stock readers
                yield from _whole_member(f"{key}.{field}", members[field])
        yield bytes(2 * tarfile.BLOCKSIZE), None

    def _field(self, name: str, number: int, first: int, last: int, bare: bool = False) -> Iterator[_Piece]:
        spec, column = self.table.layout.columns[number], self.table.columns[number]
        part = column.part(first, last)
        start = first * column.width if column.shapes is None else int(column.bounds()[first])
        shape = (part.count, *part.shape) if self.packed and part.shape is not None else part.value(0)[0]
        if bare:
            extension, header = "", b""
        elif spec.role == "structure":
            extension, header = ".json", b""
        elif spec.type[:2] == ("text", "str") and not self.packed and _is_utf8(part):
            extension, header = ".txt", b""
        else:
            if self.packed and part.shape is None:
                shape = (len(part.data) // part.itemsize,)
            extension, header = ".npy", _npy_header(carrier(spec.type), shape)
            if spec.type in _LISTED and self.packed:
                texts = [decode_leaf(spec.type, part.value(row)[1]) for row in range(part.count)]
                yield from _whole_member(f"{name}.json", json.dumps(texts).encode())
            elif self.packed and part.shapes is not None:
                shapes = _npy_header(np.dtype("<i8"), part.shapes.shape) + part.shapes.astype("<i8").tobytes()
                yield from _whole_member(f"{name}.shapes.npy.gz", gzip.compress(shapes, 1, mtime=0))
        cuts = list(_cuts([0, len(part.data)]))
        segments = [_deflate(part.data[a:b], self.level) for a, b in cuts]
        lead = _GZIP_HEADER + (_deflate(header, 1) if header else b"")
        crc = zlib.crc32(part.data.data, zlib.crc32(header))
        trail = _LAST_BLOCK + struct.pack("<II", crc, (len(header) + len(part.data)) & 0xFFFFFFFF)
        size = len(lead) + sum(map(len, segments)) + len(trail)
        lead, trail = _tar_header(f"{name}{extension}.gz", size) + lead, trail + bytes(-size % tarfile.BLOCKSIZE)
        if not cuts:
            yield lead + trail, None
        # The framing goes into the first and last chunk, so reads are contiguous and damage to it is noticed too.
        for position, ((a, b), segment) in enumerate(zip(cuts, segments)):
            before, after = lead * (position == 0), trail * (position == len(cuts) - 1)
            yield before + segment + after, (self.arrays[number], start + a, b - a, len(before))

    def _pooled_arrays(self, row: int) -> bytes:
        """Return a sample's pool as an .npz file, for stock readers."""
        layout, columns = self.table.layout, self.table.columns
        assert layout.pool is not None
        text = layout.form or "" if layout.structure is None else columns[layout.structure].value(row)[1].tobytes()
        if text != self.form[0]:
            form = Structure.parse(text)
            paths = find_paths(form.nodes)
            pooled = [number for number, column in form.columns.items() if column == POOLED]
            labels = [path_text(paths.get(number, ())) for number in pooled]
            names = unique_names(label if re.fullmatch(r"\w[ -.0-\[\]-~]{0,200}", label) else None for label in labels)
            self.form = (text, {name: form.nodes[number].meta for name, number in zip(names, pooled)})
        types = self.form[1]
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, (shape, data) in zip(types, unpack_leaves(columns[layout.pool].value(row)[1], types.values())):
                content = _npy_header(as_array(types[name], shape, data).dtype, shape) + data.tobytes()
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content, zipfile.ZIP_DEFLATED, self.level)
        return file.getvalue()


def _is_utf8(column: Column) -> bool:
    try:
        column.data.tobytes().decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True


def _tar_header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


def _whole_member(name: str, content: bytes) -> Iterator[_Piece]:
    yield _tar_header(name, len(content)) + content + bytes(-len(content) % tarfile.BLOCKSIZE), None
