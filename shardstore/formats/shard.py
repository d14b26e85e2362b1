"""An open shard: finding its chunks, and checking it whole."""

import hashlib
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np
from google_crc32c import value as crc32c

from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array
from ..errors import CorruptStoreError
from ..files import Folder, StoredFile
from . import index
from .base import MINOR_BYTES, OFFSET, SIZE, START, Decode, tile_file
from .damage import checking, damaged
from .entry import ShardEntry
from .registry import find_format

T = TypeVar("T")

_SMALL_INDEX = 1 << 16  # read in one request and kept
_START = attrgetter("start")


def _pages_of(pages: Sequence[index.Page], start: int, stop: int) -> range:
    """Return the numbers of the pages that list some bytes of an array."""
    first = max(1, bisect_right(pages, start, key=_START))
    return range(first - 1, bisect_left(pages, stop, first, key=_START))


class ChunkFile(NamedTuple):
    """A file of chunks, with all that reading it takes."""

    folder: Folder
    file: StoredFile
    decode: Decode
    index_name: str
    is_deflated: bool  # or else its chunks are Blosc frames
    path: bytes | None  # if reading that is all that fetching takes
    kept: Array | None = None  # its first bytes, if they are all that is ever needed


class Shard:
    """An open shard. `cache` keeps the pages of its index, and its minor arrays."""

    def __init__(self, folder: Folder, entry: ShardEntry, format: str, cache: Lru) -> None:
        self.folder, self.entry, self._cache = folder, entry, cache
        self.index_name = entry.name + index.SUFFIX
        size, header_size, crc = entry.index
        self._file = StoredFile(self.index_name, size, f"{header_size} {crc}")
        self._key = repr(self._file)  # a string keeps its hash

        def parse(data: bytes) -> tuple[bytes, index.Header, int]:
            header, text_size = index.decode_header(data[:header_size], crc)
            if header.samples != entry.samples:
                raise ValueError("it disagrees with the manifest")
            for page in (page for array in header.arrays for page in array.pages if len(data) > header_size):
                if crc32c(data[header_size + page.offset :][: page.length]) != page.crc:
                    raise ValueError("it fails its checksum")
            return data, header, text_size

        self._index, self.header, text_size = self._from_index(0, size if size <= _SMALL_INDEX else header_size, parse)
        self.weight = 2048 + 6 * text_size + len(self._index)
        kind = find_format(format)
        self._files = {}
        for name, facts in self.header.files.items():
            file, path = StoredFile(entry.name + name, *facts), folder.path_of(entry.name + name)
            local = None if path is None else os.fsencode(path)
            self._files[name] = ChunkFile(folder, file, kind.decode, self.index_name, kind.DEFLATED, local)
        pages = max((len(array.pages) for array in self.header.arrays), default=1)
        self.chunks_per_sample = (pages - 1) * index.PAGE_CHUNKS / entry.samples  # of one array, roughly

    def _from_index(self, start: int, length: int, parse: Callable[[bytes], T]) -> T:
        with checking(self.folder, self.index_name):
            if length > index.MAX_HEADER_BYTES:
                raise ValueError("a part of it is too large")
            data = np.empty(length, np.uint8).data
            return self.folder.fetch(self._file, start, data, lambda: parse(bytes(data)))

    def _page(self, array: int, number: int) -> Array:
        """Read a page's table of chunks, which has a column for each."""
        if (held := self._cache.peek((self._key, array, number))) is not None:
            return held
        pages, padded = self.header.arrays[array].pages, self.header.arrays[array].padded
        page = pages[number]

        def parse(data: bytes) -> Array:
            chunks = index.decode_page(data, page, padded)
            if pages[number + 1 : number + 2] and chunks[START, -1] + chunks[SIZE, -1] > pages[number + 1].start:
                raise ValueError("its pages overlap")
            return chunks

        def load() -> tuple[Array, int]:
            start = self.entry.index.header_size + page.offset
            if start < len(self._index):
                with checking(self.folder, self.index_name):
                    chunks = parse(self._index[start : start + page.length])
            else:
                chunks = self._from_index(start, page.length, parse)
            return chunks, chunks.nbytes + 256

        return self._cache.get((self._key, array, number), load)

    def chunks(self, array: int, ranges: Array) -> Array:
        """Return a table with all the chunks of some ranges of an array, given a row of starts and one of lengths."""
        pages = self.header.arrays[array].pages
        if not pages:
            raise damaged(self.folder, self.index_name, "it lists no chunk for some values")
        numbers: Sequence[int] = [0]  # as most arrays have one page
        if pages[1:]:
            starts, stops = ranges[0], ranges[0] + ranges[1]
            numbers = _pages_of(pages, starts.item(starts.argmin()), stops.item(stops.argmax()))
            if len(numbers) > len(starts):  # then most of those pages may lie between the ranges
                numbers = sorted({number for own in zip(starts, stops) for number in _pages_of(pages, *own)})
        tables = [self._page(array, number) for number in numbers]
        return np.concatenate(tables, axis=1) if tables[1:] else tables[0]

    def file_of(self, array: int) -> ChunkFile | None:
        """Return an array's file, or None for a minor array that is yet to be kept."""
        own = self.header.arrays[array]
        if not 0 < own.padded <= MINOR_BYTES or self.entry.block == self.entry.samples:
            return self._files[own.file]
        if kept := self._cache.peek((self._key, array)):
            return kept
        chunks = self._page(array, 0)
        is_minor = len(own.pages) == chunks.shape[1] == 1 and not chunks[OFFSET, 0] and chunks[SIZE, 0] == own.padded
        return None if is_minor else self._files[own.file]

    def tile_file(self, array: int, sample: int) -> ChunkFile:
        """Return the file with the tiles of one value."""
        name = tile_file(self.header.arrays[array].file, sample, self.header.layout.columns[array].type.ndim)
        if name not in self._files:
            raise damaged(self.folder, self.index_name, "it lists no file for some tiles")
        return self._files[name]

    def keep(self, array: int) -> ChunkFile:
        """Read a minor array: one small chunk that several blocks need."""
        file = self._files[self.header.arrays[array].file]
        _, length, crc, skip, size = self._page(array, 0)[:START, 0].tolist()
        stored = np.empty(length, np.uint8)
        with checking(self.folder, file.file.name):
            self.folder.fetch(
                file.file, 0, stored.data, lambda: file.decode(stored, crc, skip, np.empty(size, np.uint8))
            )
        return self._cache.get((self._key, array), lambda: (file._replace(kept=stored), length + 512))

    def problems(self) -> Iterator[CorruptStoreError]:
        """Check every byte of every file, and yield an error for each bad one."""
        try:
            for array, own in enumerate(self.header.arrays):
                for number in range(len(own.pages)):
                    self._page(array, number)
            with checking(self.folder, self.index_name):
                if self.folder.size(self.index_name) != self.entry.index.size:
                    raise ValueError("it has the wrong length")
        except CorruptStoreError as error:
            yield error
        for _, (name, size, expected), *_ in self._files.values():
            digest = hashlib.sha256()
            try:
                with checking(self.folder, name):
                    if self.folder.size(name) != size:
                        raise ValueError("it has the wrong length")
                    for start in range(0, size, 8 * MIB):
                        digest.update(self.folder.read(name, start, min(8 * MIB, size - start)))
                    if digest.hexdigest() != expected:
                        raise ValueError("it fails its checksum")
            except CorruptStoreError as error:
                yield error
