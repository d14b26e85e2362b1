"""Blosc frames with a CRC32C, as Zarr v3 stores a chunk."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from google_crc32c import value as crc32c
from numcodecs import blosc

from ..base.values import Array
from .base import Codec

# On the main thread Blosc would use a global pool, whose output differs from run to run and obeys BLOSC_* variables.
blosc.use_threads = False

_HEADER = struct.Struct("<4xI4xI")  # the sizes of the data and of the frame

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


def decode_frame(stored: Array, crc: int, skip: int, out: Array) -> None:
    """Decode a frame that is followed by its checksum. Blosc trusts its input, so everything is checked first."""
    frame = stored[:-4]
    if len(frame) < _HEADER.size or not crc32c(frame) == crc == int.from_bytes(stored[-4:].data, "little"):
        raise ValueError("a chunk fails its checksum")
    if _HEADER.unpack_from(frame.data) != (len(out), len(frame)):
        raise ValueError("a chunk has the wrong size")
    try:
        blosc.decompress(frame, out)
    except RuntimeError as error:
        raise ValueError("a chunk does not decompress") from error
