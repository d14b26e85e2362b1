"""Decompression that never makes much more than was asked for, and that notices a missing end."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import Any

from ...base.extras import require
from ...base.sizes import KIB
from ..failures import cut_short, damaged, summary
from ..limits import MAX_DICTIONARY
from ..stream import Reader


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


class _Zstd:
    """zstandard cannot cap its output, so it gets little input at a time: 1 KiB makes at most 32 MiB."""

    def __init__(self) -> None:
        zstandard = require("zstandard", "zstd", "reading Zstandard")
        self._inner = zstandard.ZstdDecompressor(max_window_size=MAX_DICTIONARY).decompressobj()
        self._input, self._output = memoryview(b""), memoryview(b"")
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if data:
            self._input = memoryview(data)
        while self._input and not self._output and not self._inner.eof:
            self._output, self._input = memoryview(self._inner.decompress(self._input[:KIB])), self._input[KIB:]
        result, self._output = bytes(self._output[:max_length]), self._output[max_length:]
        self.needs_input = not self._input and not self._output
        if self._inner.eof and not self._output:
            self.eof, self.unused_data = True, self._inner.unused_data + self._input
        return result


DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: _Deflate(31),
    "zlib": lambda: _Deflate(15),
    "deflate": lambda: _Deflate(-15),
    "bz2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=MAX_DICTIONARY),
    "zstd": _Zstd,
    "lz4": lambda: require("lz4.frame", "lz4", "reading LZ4").LZ4FrameDecompressor(),
}


class Decompressed:
    """The content of one or more compressed streams in a row."""

    def __init__(self, source: Reader, start: Callable[[], Any]) -> None:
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
                self._source.budget.unpacked.spend(len(result))
                return result
        return b""

    def _next_stream(self) -> bool:
        self._unused = self._unused.lstrip(b"\0")  # gzip and xz allow padding
        while not self._unused:
            if not (data := self._source.read(64 * KIB)):
                return False
            self._unused = data.lstrip(b"\0")
        self._source.budget.step(50)
        self._stream = self._start()
        return True


def decompress(source: Reader, kind: str) -> Reader:
    """Return a reader of what the rest of `source` holds."""
    return Reader(Decompressed(source, DECOMPRESSORS[kind]), source.budget)
