"""Decompression that never makes much more than was asked for, and that notices a missing end."""

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ...base.extras import require
from ...base.limits import MAX_DICTIONARY
from ...base.sizes import KIB
from ..bytestream import Stream
from ..failures import cut_short, damaged, summary
from ..job import Job
from ..registry import Kind, read_file


class _Deflate:
    """zlib, with the interface of the bz2 and lzma decompressors."""

    def __init__(self, window_bits: int) -> None:
        self._inner = zlib.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        result = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.needs_input = not self._inner.unconsumed_tail and len(result) < max_length
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return result


def _zstd() -> Any:
    zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd", "reading Zstandard")
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: MAX_DICTIONARY.bit_length() - 1})


DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: _Deflate(31),
    "zlib": lambda: _Deflate(15),
    "deflate": lambda: _Deflate(-15),
    "bz2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=MAX_DICTIONARY),
    "zstd": _zstd,
    "lz4": lambda: require("lz4.frame", "lz4", "reading LZ4").LZ4FrameDecompressor(),
}


class Decompressed:
    """The content of one or more compressed streams in a row."""

    def __init__(self, source: Stream, start: Callable[[], Any]) -> None:
        self._source, self._start, self._origin = source, start, source.tell()
        self._stream, self._unused = start(), b""

    def seek(self, offset: int, /) -> None:
        self._source.seek(self._origin)
        self._stream, self._unused = self._start(), b""

    def read(self, count: int, /) -> bytes:
        while self._stream is not None or self._next_stream():
            starved = self._stream.needs_input
            data = (self._unused or self._source.read(64 * KIB)) if starved else b""
            self._unused = b""
            try:
                result = self._stream.decompress(data, count)
            except MemoryError:
                raise
            except Exception as error:  # each library has its own, and bz2's is an OSError
                raise damaged(f"it does not decompress ({summary(error)})") from None
            if self._stream.eof:
                self._stream, self._unused = None, self._stream.unused_data or b""
            elif starved and not data and not result:
                raise cut_short()
            if result:
                return result
        return b""

    def _next_stream(self) -> bool:
        self._unused = self._unused.lstrip(b"\0")  # gzip and xz allow padding
        while not self._unused:
            if not (data := self._source.read(64 * KIB)):
                return False
            self._unused = data.lstrip(b"\0")
        self._stream = self._start()
        return True


def decompress(source: Stream, kind: str) -> Stream:
    """Return a stream of what the rest of `source` holds."""
    return Stream(Decompressed(source, DECOMPRESSORS[kind]))


def read_compressed(kind: str, source: Stream, job: Job) -> Iterator[Any]:
    """Yield the objects of the file inside."""
    job.note(kind)
    return read_file(decompress(source, kind), job)


KINDS = [
    Kind(name, partial(read_compressed, name), re.compile(start).match)
    for name, start in {
        "gzip": rb"\x1f\x8b",
        "bz2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
        "xz": rb"\xfd7zXZ\0|\]\0\0",
        "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        "lz4": rb"\x04\x22\x4d\x18",
        "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    }.items()
]
