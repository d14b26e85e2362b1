"""Blosc frames with a CRC32C, as Zarr v3 stores a chunk."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from google_crc32c import value as crc32c
from numcodecs import blosc

from ..base.values import Array
from .base import SPARE_BYTES, Codec, Rows

# On the main thread Blosc would use a global pool, whose output differs from run to run and obeys BLOSC_* variables.
blosc.use_threads = False

_HEADER = struct.Struct("<4sIII")  # versions, flags and type size; the sizes of the data, of a block and of the frame
_WORD = struct.Struct("<I")
_COPIED = 2  # a flag: the data follows the header as it is

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
# Each shuffle decodes more slowly than the one before. To win, it has to save this share of the raw size more.
_PRICES = (0.0, 0.02, 0.2)


class Settings(NamedTuple):
    """How one array's chunks are compressed."""

    codec: Codec
    shuffle: int
    typesize: int

    @property
    def compressor(self) -> str:
        return "lz4" if self.codec.name == "none" else self.codec.name

    def compress(self, data: Array) -> bytes:
        return blosc.compress(data, self.compressor.encode(), self.codec.level, self.shuffle, 0, self.typesize)

    def to_json(self) -> dict[str, Any]:
        configuration = {"cname": self.compressor, "clevel": self.codec.level, "shuffle": _SHUFFLES[self.shuffle]}
        return {"name": "blosc", "configuration": configuration | {"typesize": self.typesize, "blocksize": 0}}


def choose_settings(codec: Codec, typesizes: Sequence[int], samples: Sequence[Array]) -> Settings:
    """Try each shuffle on samples of the data, and return the one that pays."""
    raw = sum(map(len, samples))
    candidates = [Settings(codec, 0, typesizes[0])]
    candidates += [Settings(codec, shuffle, typesize) for shuffle in (1, 2) for typesize in typesizes]
    return min(
        candidates, key=lambda one: sum(len(one.compress(part)) for part in samples) + _PRICES[one.shuffle] * raw
    )


def decode_frames(data: Array, shift: int, chunks: Rows, out: Array) -> None:
    """Decode frames that are each followed by a checksum. Blosc trusts its input, so everything is checked first."""
    view, size = data.data, len(out) // len(chunks)
    frames, kinds = [], set()
    for offset, length, crc, *_ in chunks:
        start, stop = offset + shift, offset + shift + length - 4
        if stop - start < _HEADER.size or not crc32c(data[start:stop]) == crc == _WORD.unpack_from(view, stop)[0]:
            raise ValueError("a chunk fails its checksum")
        kind, raw, block, stored = _HEADER.unpack_from(view, start)
        if (raw, stored) != (size, stop - start):
            raise ValueError("a chunk has the wrong size")
        frames.append((start, stop))
        kinds.add((kind, block))
    if len(frames) > 1 and len(kinds) == 1 and _join(view, frames, size, *kinds.pop()):
        frames, size = [(0, frames[-1][1])], len(out)
    try:
        for number, (start, stop) in enumerate(frames):
            blosc.decompress(data[start:stop], out[number * size : (number + 1) * size])
    except RuntimeError as error:
        raise ValueError("a chunk does not decompress") from error


def _join(data: memoryview, frames: list[tuple[int, int]], size: int, kind: bytes, block: int) -> bool:
    """Make `data` one frame of these, which Blosc decodes without coming back for the interpreter lock.

    A frame is a header, the offset of each of its blocks, and the blocks, which may lie anywhere after that. So a new
    header and list in the spare bytes are all that it takes, if every block is whole.
    """
    if kind[2] & _COPIED or not block or size % block:
        return False
    blocks = struct.Struct(f"<{size // block}I")
    if _HEADER.size + blocks.size * len(frames) > SPARE_BYTES:
        return False
    offsets: list[int] = []
    for start, stop in frames:
        if _HEADER.size + blocks.size > stop - start:
            return False
        own = blocks.unpack_from(data, start + _HEADER.size)
        if max(own) > stop - start:
            return False
        offsets += [start + offset for offset in own]
    _HEADER.pack_into(data, 0, kind, size * len(frames), block, frames[-1][1])
    struct.pack_into(f"<{len(offsets)}I", data, _HEADER.size, *offsets)
    return True
