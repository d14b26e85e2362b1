"""An open shard: finding its chunks, and checking it whole."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from google_crc32c import value as crc32c

from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array
from ..errors import CorruptStoreError
from ..files import Folder, StoredFile
from . import index
from .base import MINOR_BYTES, SIZE, START, Decode
from .damage import checking, damaged
from .entry import ShardEntry
from .registry import find_format

T = TypeVar("T")

_SMALL_INDEX = 1 << 16  # read in one request and kept


class ChunkFile(NamedTuple):
    """A file of chunks, with all that reading it takes."""

    folder: Folder
    file: StoredFile
    decode: Decode
    index_name: str
    is_deflated: bool  # or else its chunks are Blosc frames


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
        self._files = {
            name: ChunkFile(folder, StoredFile(entry.name + name, *facts), kind.decode, self.index_name, kind.DEFLATED)
            for name, facts in self.header.files.items()
        }
        self._page_starts = [[page.start for page in array.pages] for array in self.header.arrays]

    def _from_index(self, start: int, length: int, parse: Callable[[bytes], T]) -> T:
        with checking(self.folder, self.index_name):
            if length > index.MAX_HEADER_BYTES:
                raise ValueError("a part of it is too large")
            data = np.empty(length, np.uint8).data
            return self.folder.fetch(self._file, start, data, lambda: parse(bytes(data)))

    def _page(self, array: int, number: int) -> tuple[memoryview, Array]:
        """Return where each of a page's chunks starts, and the table of them."""
        if held := self._cache.peek((self._key, array, number)):
            return held
        page, padded = self.header.arrays[array].pages[number], self.header.arrays[array].padded

        def parse(data: bytes) -> Array:
            chunks = index.decode_page(data, page, padded)
            following = self._page_starts[array][number + 1 : number + 2]
            if following and chunks[-1, START] + chunks[-1, SIZE] > following[0]:
                raise ValueError("its pages overlap")
            return chunks

        def load() -> tuple[tuple[memoryview, Array], int]:
            start = self.entry.index.header_size + page.offset
            if start < len(self._index):
                with checking(self.folder, self.index_name):
                    chunks = parse(self._index[start : start + page.length])
            else:
                chunks = self._from_index(start, page.length, parse)
            return (chunks[:, START].data, chunks), chunks.nbytes + 512

        return self._cache.get((self._key, array, number), load)

    def chunks(self, array: int, start: int, stop: int) -> Array:
        """Return the table of the chunks that hold a range of an array's bytes."""
        page_starts, found = self._page_starts[array], []
        if len(page_starts) == 1 and page_starts[0] <= start and stop <= 2**60:  # as most arrays have
            starts, chunks = self._page(array, 0)
            if first := bisect_right(starts, start):
                return chunks[first - 1 : bisect_right(starts, stop - 1, first)]
        for number in range(max(0, bisect_right(page_starts, start) - 1), bisect_right(page_starts, stop - 1)):
            starts, chunks = self._page(array, number)
            found.append(chunks[max(0, bisect_right(starts, start) - 1) : bisect_right(starts, stop - 1)])
        if not (found and len(found[0])) or stop > 2**60:
            raise damaged(self.folder, self.index_name, "it lists no chunk for some values")
        return found[0] if len(found) == 1 else np.concatenate(found)

    def file_of(self, array: int) -> ChunkFile:
        return self._files[self.header.arrays[array].file]

    def is_minor(self, array: int) -> bool:
        """Whether an array is one small chunk that several blocks need, and so worth keeping."""
        pages, padded = self.header.arrays[array].pages, self.header.arrays[array].padded
        if not (0 < padded <= MINOR_BYTES and self.entry.block < self.entry.samples and len(pages) == 1):
            return False
        starts, chunks = self._page(array, 0)
        return len(starts) == 1 and (starts[0], chunks.item(0, SIZE)) == (0, padded)

    def keep(self, array: int, content: bytes) -> None:
        self._cache.get((self._key, array), lambda: (content, len(content) + 256))

    def kept(self, array: int) -> bytes | None:
        """Return a minor array's bytes, if they are at hand."""
        return self._cache.peek((self._key, array)) if 0 < self.header.arrays[array].padded <= MINOR_BYTES else None

    def problems(self) -> Iterator[CorruptStoreError]:
        """Check every byte of every file, and yield an error for each bad one."""
        try:
            for array, starts in enumerate(self._page_starts):
                for number in range(len(starts)):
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
