"""What a source may ask for. Each limit is far above real use, and docs/sources.md lists them all."""

import time
from functools import cache

from ..errors import SourceError
from .machine import resident_memory, total_memory
from .sizes import GIB, KIB, MIB, format_size

# Nesting.
MAX_WRAPPERS = 8  # compression and archives inside one another
MAX_DEPTH = 1000  # of a sample
MAX_KEY_DEPTH = 50  # Python hashes and compares keys by recursion

# The walk of shared parts.
MAX_REPEATS = GIB  # bytes that a pickle's constructors may go through once more; an item of a container is 16
MAX_KEY_PARTS = 100_000
MAX_COLLISIONS = 1000  # keys with one hash: each is compared with all before it
MAX_DTYPE_FIELDS = 100_000  # nested ones included

# Single things that are held, or worked on, whole.
MAX_GLOBALS = 10_000  # different names in one pickle
MAX_NAME = 4 * KIB  # of a global or an archive member
MAX_HEADER = MIB  # a .npy header, an extended tar header, a regular expression
MAX_DIGITS = 100_000  # of a fraction, whose reduction takes quadratic time
MAX_METADATA = 256 * MIB  # of one Zarr array or group
MAX_PADDING = 64 * MIB  # the zeros after a tar
MAX_DICTIONARY = 2 * GIB  # the memory that an xz or zstd stream may ask for

_memory = cache(total_memory)
_next_look = 0.0


def past_limit(what: str, advice: str = "Save it without that part.") -> SourceError:
    """Return the error for a source that may well be sound."""
    return SourceError(f"it is past the limit on {what}", advice=advice)


def out_of_memory(what: str = "what must be held at once") -> SourceError:
    """Return the error for the limit on memory."""
    return past_limit(
        f"memory: {what} does not fit in the {format_size(_memory())} that this process may use",
        'Use fewer workers, or save it in smaller objects. Arrays are read in parts with split="rows" (--split rows).',
    )


def check_memory(size: int) -> None:
    """Refuse one piece of data that cannot be in memory."""
    if size > _memory():
        raise out_of_memory(f"one piece of {_amount(size)}")


def watch_memory() -> None:
    """Stop what grows bit by bit before the system has to. This is cheap enough to call often."""
    global _next_look
    if (now := time.monotonic()) > _next_look:
        _next_look = now + 0.05
        if resident_memory() > 0.95 * _memory():
            raise out_of_memory()


def disk_room(free: int, source_size: int) -> int:
    """Return the bytes that a source's samples may have. What a small file expands to may be small again in a store."""
    return max(free, 1000 * source_size)


def check_disk(size: int, room: int | None) -> None:
    """Refuse samples that the disk cannot take."""
    if room is not None and size > room:
        raise past_limit(
            f"disk space: it expands to {_amount(size)}, and there is room for {_amount(room)}",
            "Each sample is stored with all that it shares, repeats or fills in. Leave such parts out with fields= "
            "(--fields), or convert to a larger disk.",
        )


def _amount(size: int) -> str:
    return format_size(size) if size < 10**18 else "over a million TB"
