"""What a source may ask for. Each limit is far above real use, and docs/sources.md lists them all."""

import os
from functools import cache

from ..base.sizes import GIB, KIB, MIB, format_size
from ..errors import SourceError

# Each of these is a fixed amount, and an amount per byte that the source takes on disk.
OBJECT_BYTES = (256 * MIB, 500)  # what one object may grow to
SOURCE_BYTES = (4 * GIB, 2000)  # the same for all the objects of a source; gzip cannot exceed this
STEPS = (4_000_000, 200)  # pickle instructions and archive members
TRUST_FACTOR = 100  # trust=True multiplies the three above

MAX_WRAPPERS = 8  # compression and archives inside one another
MAX_GLOBALS = 10_000  # different names in one pickle
MAX_NAME = 4 * KIB  # of a global or an archive member
MAX_KEY_PARTS = 100_000  # of a dict key or set member; Python hashes and compares those by recursion
MAX_KEY_DEPTH = 50
MAX_HEADER = 1 * MIB  # a .npy header, an extended tar header, a regular expression
MAX_DTYPE_FIELDS = 100_000  # nested ones included
MAX_DIGITS = 100_000  # of a fraction, whose reduction takes quadratic time
MAX_METADATA = 16 * MIB  # of one Zarr array or group
MAX_DICTIONARY = 2 * GIB  # the memory that an xz or zstd stream may ask for
MAX_MESSAGE = 300  # of a library's message that is passed on

SLAB_BYTES = 32 * MIB  # rows that are read at a time, from a source that is read piecewise


def allowance(limit: tuple[int, int], size: int) -> int:
    """Return a limit for a source of this size."""
    return limit[0] + limit[1] * size


@cache
def _physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_fits_memory(count: int) -> None:
    """Refuse one piece of data that is larger than this machine's memory."""
    if count > _physical_memory():
        raise SourceError(
            f"it holds {_amount(count)} in one piece, more than this machine's memory",
            advice='Arrays in .npy, .npz and Zarr sources are read in parts with split="rows" (--split rows).',
        )


def _amount(count: int) -> str:
    return format_size(count) if count < 10**18 else "over a million TB"


class Meter:
    """Counts the bytes that one cause of growth adds, to the current object and to the whole source."""

    def __init__(self, size: int, factor: int, cause: str, advice: str) -> None:
        self._object_limit = allowance(OBJECT_BYTES, size) * factor
        self._source_limit = allowance(SOURCE_BYTES, size) * factor
        self._size, self._cause = size, cause
        self._advice = advice + (", or raise the limit with trust=True (--trust)." if factor == 1 else ".")
        self._used = 0
        self._limit = self._object_limit

    def spend(self, count: int) -> None:
        self._used += count
        if self._used > self._limit:
            self.expect(0)

    def expect(self, count: int, *, in_pieces: bool = False) -> None:
        """Refuse now what spending `count` would refuse later."""
        limit = self._source_limit if in_pieces else self._limit
        if self._used + count > limit:
            limit = limit if limit == self._source_limit else self._object_limit
            raise SourceError(
                f"{self._cause} past {_amount(limit)}, the limit for a source of {_amount(self._size)}",
                advice=f"If the file is sound, {self._advice}",
            )

    def next_object(self) -> None:
        self._limit = min(self._used + self._object_limit, self._source_limit)


class Budget:
    """All that one source may use."""

    def __init__(self, size: int, trust: bool = False) -> None:
        factor = TRUST_FACTOR if trust else 1
        self.unpacked = Meter(size, factor, "it decompresses or declares a length", "decompress it first")
        self.made = Meter(size, factor, "its instructions repeat or expand data", "save it without the repeats")
        self.stored = Meter(
            size, factor, "its shared references, broadcast views or fill values expand", "save those parts once"
        )
        self._steps = self._step_limit = allowance(STEPS, size) * factor

    def step(self, count: int) -> None:
        self._steps -= count
        if self._steps < 0:
            raise SourceError(
                f"it takes more than {self._step_limit:,} steps to decode, the limit for a source of its size",
                advice="If the file is sound, decompress it first, or raise the limit with trust=True (--trust).",
            )

    def next_object(self) -> None:
        self.unpacked.next_object()
        self.made.next_object()
        self.stored.next_object()
