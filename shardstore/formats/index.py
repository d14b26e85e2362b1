"""A shard's index file: a header that describes the shard, then pages that list its chunks.

The manifest holds the header's checksum, the header each page's, and a page each chunk's. So no file can be swapped
unnoticed, and a reader loads only the pages that it needs.
"""

import json
import math
import re
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from ..base.sizes import MIB
from ..base.values import Array
from ..columns.layout import POOLED, ColumnSpec, Layout, Structure
from ..errors import ShardstoreError
from ..tree.nodes import compact_json
from .base import DECODED, MAX_CHUNK_BYTES, OFFSET, START, Chunk, StoredArray

SUFFIX = ".index"
MAX_HEADER_BYTES = 256 * MIB
PAGE_CHUNKS = 512
_FIELDS = len(Chunk._fields)
_COLUMNS = np.array([0, 1, 2, 5, 4, 3, 4])  # the field for each row of a table of chunks
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class IndexRef(NamedTuple):
    """What the manifest knows of an index file."""

    size: int
    header_size: int
    header_crc: int


class Page(NamedTuple):
    """A page's place after the header, and the first byte of the array that its chunks hold."""

    start: int
    offset: int
    length: int
    crc: int


@dataclass(frozen=True)
class ArrayIndex:
    """A `StoredArray` whose chunks have not been loaded."""

    file: str
    shape: tuple[int, ...] | None
    padded: int
    pages: list[Page]


@dataclass(frozen=True)
class Header:
    """A shard's layout, an array for each column and then the extents, and every file's size and SHA-256."""

    samples: int
    layout: Layout
    arrays: list[ArrayIndex]
    files: dict[str, tuple[int, str]]
    extent_columns: dict[int, slice]  # for each ragged column, its part of a row of the extents
    itemsizes: list[int]
    shapes: tuple[tuple[int, ...] | None, ...]  # of each column's values, where they have one


def encode_index(
    samples: int, layout: Layout, arrays: list[StoredArray], files: dict[str, tuple[int, str]]
) -> tuple[bytes, IndexRef]:
    """Return an index file, and the manifest's reference to it."""
    body, described = bytearray(), []
    for array in arrays:
        pages = []
        for first in range(0, len(array.chunks), PAGE_CHUNKS):
            data = _encode_page(array.chunks[first : first + PAGE_CHUNKS])
            pages.append(Page(array.chunks[first].start, len(body), len(data), crc32c(data)))
            body += data
        described.append({"file": array.file, "shape": array.shape, "padded": array.padded, "pages": pages})
    fields = {"samples": samples, **layout.to_json(), "arrays": described, "files": files}
    text = compact_json(fields).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ShardstoreError(
            f"one sample has so many parts that listing them takes over {MAX_HEADER_BYTES // MIB} MiB",
            advice="If it is a collection, split it into samples. "
            'Converting does so with split="items" (--split items).',
        )
    header = zlib.compress(text)
    if len(text) > _header_limit(header):
        header = zlib.compress(text, 0)
    return header + body, IndexRef(len(header) + len(body), len(header), crc32c(header))


def _header_limit(header: bytes) -> int:
    """Return how long a header's text may be, so that a small file cannot ask for much memory."""
    return min(MAX_HEADER_BYTES, 4 * MIB + 50 * len(header))


def _encode_page(chunks: list[Chunk]) -> bytes:
    offset, length, crc, start, size, skip = np.array(chunks, "<i8").T
    # As gaps after the chunk before, which are nearly all zero.
    offset[1:] -= (offset + length)[:-1]
    start[1:] -= (start + size)[:-1]
    return zlib.compress(np.stack([offset, length, crc, start, size, skip]).tobytes())


def _inflate(data: bytes, crc: int, limit: int) -> bytes:
    if crc32c(data) != crc:
        raise ValueError("it fails its checksum")
    inflater = zlib.decompressobj()
    raw = inflater.decompress(data, limit + 1)
    if not inflater.eof or len(raw) > limit:
        raise ValueError("a part of it is cut short or too large")
    return raw


def decode_page(data: bytes, page: Page, padded: int) -> Array:
    """Return a page's table, with a column for each chunk. They follow one another in the array, without overlap."""
    fields = np.frombuffer(_inflate(data, page.crc, PAGE_CHUNKS * _FIELDS * 8), "<i8").reshape(_FIELDS, -1)
    highs = np.maximum.reduce(fields.view("<u8"), axis=1).tolist()  # where a negative number is huge
    too_large = max(highs) > 2**50 or highs[1] > MAX_CHUNK_BYTES or highs[4] > (padded or MAX_CHUNK_BYTES)
    if too_large or np.count_nonzero(fields[4]) < fields.shape[1] or fields.item(3, 0) != page.start:
        raise ValueError("it lists an impossible chunk")
    table = fields.take(_COLUMNS, axis=0)
    if padded:
        table[DECODED] = padded
    gaps, lengths = fields[0::3], fields[1::3]  # in the file, and in the array
    np.subtract(np.add.accumulate(gaps + lengths, axis=1), lengths, out=table[OFFSET::START])
    return table


def decode_header(data: bytes, crc: int) -> tuple[Header, int]:
    """Return a header, and the length of its text."""
    text = _inflate(data, crc, _header_limit(data))
    fields = parse_json(text)
    layout = _checked(Layout.from_json(fields))
    files = {check_name(f"shard{name}")[5:]: (natural(size), str(sha)) for name, (size, sha) in fields["files"].items()}
    arrays = [
        ArrayIndex(
            array["file"],
            None if array["shape"] is None else tuple(map(natural, array["shape"])),
            natural(array["padded"], MAX_CHUNK_BYTES),
            [Page(*map(natural, page)) for page in array["pages"]],
        )
        for array in fields["arrays"]
    ]
    pairs = list(zip(layout.columns, arrays))
    itemsizes, extent_columns, extents = [spec.itemsize for spec in layout.columns], {}, 0
    for number, (spec, array) in enumerate(pairs):
        if array.shape is None:
            extent_columns[number] = slice(extents, extents := extents + 1 + natural(spec.type.ndim, 64))
    if (
        [array.shape for array in arrays[len(layout.columns) :]] != ([(extents,)] if extents else [])
        or len(pairs) < len(layout.columns)
        or 0 in itemsizes
        or (layout.choices is not None and (layout.form is None or not arrays[layout.choices].shape))
        or any(array.shape is not None and len(array.shape) != spec.type.ndim for spec, array in pairs)
        or any(array.pages and array.file not in files and not layout.tile(n) for n, array in enumerate(arrays))
        or not all(_is_tiled(*pairs[natural(number)], tile) for number, tile in layout.tiles)
    ):
        raise ValueError("its arrays do not match its columns")
    shapes = tuple(array.shape for _, array in pairs)
    return Header(natural(fields["samples"]), layout, arrays, files, extent_columns, itemsizes, shapes), len(text)


def _is_tiled(spec: ColumnSpec, array: ArrayIndex, tile: tuple[int, ...]) -> bool:
    size = math.prod(map(natural, tile)) * spec.itemsize
    return array.shape is None and 0 < len(tile) == spec.type.ndim and 0 < size == array.padded


@lru_cache(maxsize=2)  # most shards have the layout of the one before, and then share its memory
def _checked(layout: Layout) -> Layout:
    if (layout.form is None) == (layout.structure is None):
        raise ValueError("it must have either a form or a column of them")
    if not all(type(text) is str for spec in layout.columns for text in (spec.role, *spec.path, *spec.type[:2])):
        raise ValueError("a column has a name or a type that is not text")
    if layout.form is not None:
        form = Structure.parse(layout.form)
        for node, column in form.columns.items():
            if (
                layout.pool is None
                if column == POOLED
                else layout.columns[natural(column)].type != form.nodes[node].meta
            ):
                raise ValueError("its form does not match its columns")
        choices = [node.meta for node in form.nodes if node.kind == "choice"]
        if choices != list(range(len(choices))) or bool(choices) == (layout.choices is None):
            raise ValueError("its form does not match its choices")
    return layout


def parse_json(text: bytes) -> Any:
    """Parse a store's JSON. Text that is little but brackets would take 30 times its size, and is refused unread."""
    if len(text) > MIB and 8 * (text.count(b"[") + text.count(b"{")) > len(text):
        # Brackets in names and in a form's text cost nothing.
        bare = _STRING.sub(b"", text)
        if 8 * (bare.count(b"[") + bare.count(b"{")) > len(text):
            raise ValueError("it has too many parts for its size")
    return json.loads(text)


def natural(value: Any, most: int = 2**60) -> int:
    """Check a count that a file gives."""
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"{str(value)[:40]} is not a possible count")
    return value


def check_name(name: Any) -> str:
    """Check that a file name from a store stays inside the store."""
    if not isinstance(name, str) or "\\" in name or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{str(name)[:80]!r} is not a possible file name")
    return name
