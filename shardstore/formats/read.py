"""One shard's bytes: ranged read, checksum, then decoding straight into the destination."""

import contextlib
import hashlib
import mmap
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from google_crc32c import value as crc32c

from ..errors import CorruptStoreError
from ..files import Folder, StoredFile
from ..lru import Lru
from ..sizes import MIB
from ..values import Array
from . import index
from .base import Chunk
from .entry import ShardEntry
from .registry import find_format

T = TypeVar("T")

_SMALL_INDEX = 1 << 16  # read in one request and kept
_JOB_BYTES = 2 * MIB
_scratch = threading.local()

# What malformed JSON or numbers raise on their way through a parser.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, SyntaxError, zlib.error)


def damaged(folder: Folder, name: str, cause: object) -> CorruptStoreError:
    """Return the error for a bad file of a store."""
    return CorruptStoreError(
        f"{folder.locate(name)} is damaged: {cause}. Restore it or convert again; `shardstore verify` lists every "
        "bad file. If the store was overwritten while open, open it again."
    )


@contextlib.contextmanager
def checking(folder: Folder, name: str) -> Iterator[None]:
    """Report a missing or malformed file as damage."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise damaged(folder, name, "it is missing") from error
    except MALFORMED as error:
        raise damaged(folder, name, error if type(error) is ValueError else f"it is malformed ({error!r})") from error


def _buffer(purpose: str, size: int) -> Array:
    """Return this thread's reusable memory. It is mapped, so that it goes back to the system with the thread."""
    buffer = getattr(_scratch, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = np.frombuffer(mmap.mmap(-1, size + size // 4 + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
        setattr(_scratch, purpose, buffer)
    return buffer[:size]


class Want(NamedTuple):
    """A part of a chunk, and where it is to go."""

    chunk: Chunk
    decoded: int  # the size of the whole chunk, with its padding
    begin: int
    out: Array


class Read(NamedTuple):
    """One thread's job: some requests to one file, each for adjacent chunks."""

    shard: "Shard"
    file: str
    requests: list[list[Want]]

    def run(self) -> None:
        folder = self.shard.folder
        file = StoredFile(self.shard.entry.name + self.file, *self.shard.header.files[self.file])
        with checking(folder, file.name), folder.holding(file):
            for wants in self.requests:
                first, last = wants[0].chunk, wants[-1].chunk
                data = _buffer("stored", last.offset + last.length - first.offset)
                folder.fetch(file, first.offset, data.data, partial(self._decode, wants, data, first.offset))

    def _decode(self, wants: list[Want], data: Array, offset: int) -> None:
        decode = self.shard.decode
        for chunk, decoded, begin, out in wants:
            stored = data[chunk.offset - offset : chunk.offset - offset + chunk.length]
            if len(out) == decoded:
                decode(stored, chunk, out)
            else:
                whole = _buffer("decoded", decoded)
                decode(stored, chunk, whole)
                out.data[:] = whole.data[begin : begin + len(out)]


class Shard:
    """An open shard. `cache` keeps the pages of its index."""

    def __init__(self, folder: Folder, entry: ShardEntry, format: str, cache: Lru) -> None:
        self.folder, self.entry, self._cache = folder, entry, cache
        self.decode = find_format(format).decode
        self.index_name = entry.name + index.SUFFIX
        size, header_size, crc = entry.index
        self._file = StoredFile(self.index_name, size, f"{header_size} {crc}")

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
        self._page_starts = [[page.start for page in array.pages] for array in self.header.arrays]

    def _from_index(self, start: int, length: int, parse: Callable[[bytes], T]) -> T:
        with checking(self.folder, self.index_name):
            if length > index.MAX_HEADER_BYTES:
                raise ValueError("a part of it is too large")
            data = np.empty(length, np.uint8).data
            return self.folder.fetch(self._file, start, data, lambda: parse(bytes(data)))

    def _page(self, page: index.Page) -> tuple[memoryview, Array]:
        """Return where each of a page's chunks starts, and a row for each."""

        def load() -> tuple[tuple[memoryview, Array], int]:
            start = self.entry.index.header_size + page.offset
            if start < len(self._index):
                with checking(self.folder, self.index_name):
                    fields = index.decode_page(self._index[start : start + page.length], page)
            else:
                fields = self._from_index(start, page.length, lambda data: index.decode_page(data, page))
            return (fields[Chunk._fields.index("start")].data, fields.T), fields.nbytes + 512

        return self._cache.get((self._file, page), load)

    def wants(self, number: int, start: int, out: Array) -> list[tuple[str, Want]]:
        """Return the chunks that fill `out` with an array's bytes from `start` on, each with its file."""
        array, done, total, wants = self.header.arrays[number], 0, len(out), []
        while done < total:
            found, page = done, bisect_right(self._page_starts[number], start + done) - 1
            if page >= 0:
                starts, rows = self._page(array.pages[page])
                first, last = bisect_right(starts, start + done), bisect_right(starts, start + total - 1)
                for chunk in map(Chunk._make, rows[max(first - 1, 0) : last].tolist()):
                    begin, decoded = start + done - chunk.start, array.padded or chunk.size
                    if not 0 <= begin < chunk.size <= decoded:
                        break
                    size = min(chunk.size - begin, total - done)
                    wants.append((array.file, Want(chunk, decoded, begin, out[done : done + size])))
                    done += size
            if done == found:
                raise damaged(self.folder, self.index_name, "it lists no chunk for some values")
        return wants

    def reads(self, wants: Iterable[tuple[str, Want]]) -> list[Read]:
        """Merge adjacent chunks into requests, and those into jobs. Each request to a server is a job of its own."""
        reads: list[Read] = []
        end = in_request = in_job = 0
        for file, want in sorted(wants, key=lambda item: (item[0], item[1].chunk.offset)):
            size = max(want.decoded, want.chunk.length)
            same_file = bool(reads) and reads[-1].file == file
            if not same_file or want.chunk.offset != end or in_request + size > self.folder.request_bytes:
                if not same_file or self.folder.concurrency or in_job >= _JOB_BYTES:
                    reads.append(Read(self, file, []))
                    in_job = 0
                reads[-1].requests.append([])
                in_request = 0
            reads[-1].requests[-1].append(want)
            end, in_request, in_job = want.chunk.offset + want.chunk.length, in_request + size, in_job + size
        return reads

    def problems(self) -> Iterator[CorruptStoreError]:
        """Check every byte of every file, and yield an error for each bad one."""
        try:
            for page in (page for array in self.header.arrays for page in array.pages):
                self._page(page)
            with checking(self.folder, self.index_name):
                if self.folder.size(self.index_name) != self.entry.index.size:
                    raise ValueError("it has the wrong length")
        except CorruptStoreError as error:
            yield error
        for file, (size, expected) in self.header.files.items():
            name, digest = self.entry.name + file, hashlib.sha256()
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
