"""Chunks to their destination: ranged read, checksum, then decoding in place.

Each read and each decoding passes the interpreter lock around, which costs more than a small one takes. So adjacent
chunks are read together, and decoded together where they can be.
"""

import mmap
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..base.sizes import MIB
from ..base.values import Array
from ..files import Folder, StoredFile
from ..formats.base import SPARE_BYTES, Chunk, Decode
from ..formats.damage import checking

JOB_BYTES = 2 * MIB  # decoded
_scratch = threading.local()


class Want(NamedTuple):
    """Where decoded bytes are to go: all those of some adjacent chunks, or a part of one."""

    file: StoredFile
    chunks: list[Chunk]
    decoded: int  # the size of them all, with their padding
    begin: int
    out: Array
    keep: Callable[[bytes], None] | None = None  # is given the whole chunk


class Read(NamedTuple):
    """One thread's job: some requests to one file, each for adjacent chunks."""

    folder: Folder
    file: StoredFile
    decode: Decode
    requests: list[list[Want]]

    def run(self) -> None:
        folder, file = self.folder, self.file
        with checking(folder, file.name), folder.holding(file):
            for wants in self.requests:
                start, last = wants[0].chunks[0].offset, wants[-1].chunks[-1]
                data = _buffer("stored", SPARE_BYTES + last.offset + last.length - start)
                folder.fetch(file, start, data.data[SPARE_BYTES:], partial(self._decode, wants, data, start))

    def _decode(self, wants: list[Want], data: Array, start: int) -> None:
        at_hand = None
        for _, chunks, decoded, begin, out, keep in wants:
            if chunks != at_hand:
                at_hand, whole = chunks, out if len(out) == decoded else _buffer("decoded", decoded)
                self.decode(data, SPARE_BYTES - start, chunks, whole)
                if keep is not None:
                    keep(whole.tobytes())
            if whole is not out:
                out.data[:] = whole.data[begin : begin + len(out)]


def make_jobs(folder: Folder, decode: Decode, wants: Iterable[Want]) -> list[Read]:
    """Merge adjacent chunks into requests, and those into jobs. Each request to a server is a job of its own."""
    reads: list[Read] = []
    start = end = in_job = 0
    for want in sorted(wants, key=lambda want: (want.file.name, want.chunks[0].offset)):
        offset, stop = want.chunks[0].offset, want.chunks[-1].offset + want.chunks[-1].length
        same_file = bool(reads) and reads[-1].file == want.file
        if same_file and stop == end and want.chunks == reads[-1].requests[-1][-1].chunks:
            reads[-1].requests[-1].append(want)  # every block of a load wants a part of a minor array's one chunk
            continue
        same_job = same_file and in_job < JOB_BYTES
        if not same_job or offset != end or stop - start > folder.request_bytes:
            if not same_job or folder.concurrency:
                reads.append(Read(folder, want.file, decode, []))
                in_job = 0
            reads[-1].requests.append([])
            start = offset
        reads[-1].requests[-1].append(want)
        end, in_job = stop, in_job + want.decoded
    return reads


def _buffer(purpose: str, size: int) -> Array:
    """Return this thread's reusable memory. It is mapped, so that it goes back to the system with the thread."""
    buffer = getattr(_scratch, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = np.frombuffer(mmap.mmap(-1, size + size // 4 + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
        setattr(_scratch, purpose, buffer)
    return buffer[:size]
