"""An open shard: finding its chunks, and checking it whole."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
from google_crc32c import value as crc32c

from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array
from ..errors import CorruptStoreError
from ..files import Folder, StoredFile
from ..read.jobs import JOB_BYTES, Read, Want, make_jobs
from . import index
from .base import MINOR_BYTES, Chunk
from .damage import checking, damaged
from .entry import ShardEntry
from .registry import find_format

T = TypeVar("T")

_SMALL_INDEX = 1 << 16  # read in one request and kept
_RUN_CHUNKS = 64  # the most that are decoded together


class Shard:
    """An open shard. `cache` keeps the pages of its index, and its minor arrays."""

    def __init__(self, folder: Folder, entry: ShardEntry, format: str, cache: Lru) -> None:
        self.folder, self.entry, self._cache = folder, entry, cache
        self._decode = find_format(format).decode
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
        self._files = {name: StoredFile(entry.name + name, *facts) for name, facts in self.header.files.items()}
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

    def _chunks(self, number: int, start: int, stop: int) -> Iterator[Chunk]:
        """Yield the chunks that hold a range of an array's bytes."""
        array = self.header.arrays[number]
        while start < stop:
            found, page = start, bisect_right(self._page_starts[number], start) - 1
            if page >= 0:
                starts, rows = self._page(array.pages[page])
                first, last = bisect_right(starts, start), bisect_right(starts, stop - 1)
                for chunk in map(Chunk._make, rows[max(first - 1, 0) : last].tolist()):
                    if not 0 <= start - chunk.start < chunk.size <= (array.padded or chunk.size):
                        break
                    yield chunk
                    start = chunk.start + chunk.size
            if start == found:
                raise damaged(self.folder, self.index_name, "it lists no chunk for some values")

    def wants(self, number: int, start: int, out: Array) -> list[Want]:
        """Return what to read to fill `out` with an array's bytes from `start` on: nothing, if they are at hand."""
        array, stop = self.header.arrays[number], start + len(out)
        kept = self._cache.peek((self._file, number)) if 0 < array.padded <= MINOR_BYTES else None
        if kept is not None and stop <= len(kept):
            out.data[:] = memoryview(kept)[start:stop]
            return []
        runs: list[list[Chunk]] = []
        open_end = None  # in the file, of a run that the next chunk may join
        for chunk in self._chunks(number, start, stop):
            whole = chunk.size == array.padded and start <= chunk.start and chunk.start + chunk.size <= stop
            if whole and chunk.offset == open_end and self._has_room(runs[-1], chunk):
                runs[-1].append(chunk)
            else:
                runs.append([chunk])
            open_end = chunk.offset + chunk.length if whole else None
        wants = []
        for run in runs:
            first, decoded = run[0].start, len(run) * (array.padded or run[0].size)
            part = out[max(first - start, 0) : run[-1].start + run[-1].size - start]
            keep = partial(self._keep, number) if self._is_minor(array, run[0]) else None
            wants.append(Want(self._files[array.file], run, decoded, max(start - first, 0), part, keep))
        return wants

    def _has_room(self, run: list[Chunk], chunk: Chunk) -> bool:
        stored = chunk.offset + chunk.length - run[0].offset
        return len(run) < _RUN_CHUNKS and len(run) * chunk.size < JOB_BYTES and stored <= self.folder.request_bytes

    def _is_minor(self, array: index.ArrayIndex, chunk: Chunk) -> bool:
        """Whether this small chunk is a whole array that several blocks need, and so worth keeping."""
        return (
            chunk.start == 0
            and chunk.size == array.padded <= MINOR_BYTES
            and self.entry.block < self.entry.samples
            and self._page(array.pages[0])[1].shape[0] == len(array.pages) == 1
        )

    def _keep(self, number: int, content: bytes) -> None:
        self._cache.get((self._file, number), lambda: (content, len(content) + 256))

    def reads(self, wants: Iterable[Want]) -> list[Read]:
        """Return the jobs that fetch these chunks."""
        return make_jobs(self.folder, self._decode, wants)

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
        for name, size, expected in self._files.values():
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
