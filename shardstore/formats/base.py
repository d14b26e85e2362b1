"""What the shard formats have in common: arrays that are cut into checked, compressed chunks."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ..base.sizes import KIB
from ..base.values import Array
from ..columns.column import Column
from ..columns.table import Table
from ..files import Bytes, Folder

CHUNK_BYTES = 512 * KIB  # a chunk and its decoded bytes fit in a core's cache together
MAX_CHUNK_BYTES = 16384 * KIB  # no writer comes near this; a reader refuses more
MINOR_BYTES = 32 * KIB  # an array up to this size may be one chunk for all blocks, which a reader then keeps


class Chunk(NamedTuple):
    """A range of a file that decodes to a range of an array's bytes."""

    offset: int
    length: int
    crc: int
    start: int
    size: int
    skip: int = 0  # framing before the compressed bytes


# The rows of a table of chunks, as reading has them. DECODED is a chunk's SIZE with its padding.
OFFSET, LENGTH, CRC, SKIP, DECODED, START, SIZE = range(7)

Decode = Callable[[Array, int, int, Array], None]


@dataclass
class StoredArray:
    """Where a column's bytes are. `shape` is that of every value, or None if the extents give them."""

    file: str  # after the shard's name
    shape: tuple[int, ...] | None
    chunks: list[Chunk] = field(default_factory=list)
    padded: int = 0  # the size to which every chunk decodes, if they are padded to one


class Codec(NamedTuple):
    """A compressor and its level."""

    name: str
    level: int

    def __str__(self) -> str:
        return f"{self.name}:{self.level}"


class Output:
    """Writes one shard's files, and notes each one's size and SHA-256."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name = folder, name
        self.files: dict[str, tuple[int, str]] = {}

    def write(self, file: str, pieces: Iterable[Bytes]) -> None:
        digest, size = hashlib.sha256(), 0

        def noted() -> Iterator[Bytes]:
            nonlocal size
            for piece in pieces:
                digest.update(piece)
                size += len(piece)
                yield piece

        self.folder.write(self.name + file, noted())
        self.files[file] = (size, digest.hexdigest())


class Format(Protocol):
    """A shard format: a module with these names."""

    CODECS: dict[str, tuple[int, range]]  # each one's default level and its levels; the first is the default
    DEFLATED: bool  # which decoder the compiled engine takes in place of `decode`

    def write(self, output: Output, table: Table, block: int, codec: Codec) -> list[StoredArray]:
        """Store each column and then, if any is ragged, the extents.

        No chunk spans blocks, but for a minor array's and those that are small beside one item.
        """

    def decode(self, stored: Array, crc: int, skip: int, out: Array) -> None:
        """Check a chunk, then decode it to fill `out` exactly. A ValueError says what is wrong."""


def make_extents(ragged: Sequence[tuple[Column, Array]]) -> Column:
    """Return a row for each sample: for each ragged column, the item at which its value starts and then its shape."""
    rows = np.hstack([part for column, starts in ragged for part in (starts[:, None], column.all_shapes())])
    return Column(rows.astype("<i8", order="C").reshape(-1).view(np.uint8), 8, len(rows), rows.shape[1:])


def block_bounds(column: Column, block: int) -> Array:
    """Return where each block of samples starts in a column's bytes, and where the last ends."""
    rows = np.append(np.arange(0, column.count, block), column.count)
    return rows * column.width if column.shapes is None else column.bounds()[rows]


def tile_file(group: str, sample: int, axes: int) -> str:
    """Return the name of the file with the tiles of one value."""
    return f"{group}/{sample}/c{'.0' * axes}"


def unique_names(wanted: Iterable[str | None], reserved: Iterable[str] = ()) -> list[str]:
    """Return names that differ even where case is ignored. None, or one that is taken, becomes "field-<n>"."""
    taken, names = set(reserved), []
    for number, name in enumerate(wanted):
        while name is None or name.casefold() in taken:
            name, number = f"field-{number}", number + 1
        taken.add(name.casefold())
        names.append(name)
    return names
