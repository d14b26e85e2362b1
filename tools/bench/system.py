"""What Linux says of this machine, this process and the page cache."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


def _field(file: str, name: str) -> str:
    lines = (line.split(":", 1) for line in Path("/proc", file).read_text().splitlines())
    return next((line[1].strip() for line in lines if line[0].strip() == name), "0")


def _bytes(file: str, name: str) -> int:
    return int(_field(file, name).split()[0]) * 1024


def hardware() -> str:
    memory = _bytes("meminfo", "MemTotal") / 2**30
    return f"{CORES} cores of {_field('cpuinfo', 'model name')}, {memory:.0f} GiB of memory, {platform.platform()}"


def resident() -> int:
    return _bytes("self/status", "VmRSS")


def peak_resident() -> int:
    return _bytes("self/status", "VmHWM")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def keep_freed_memory() -> None:
    """Let malloc reuse freed memory of any size, on every thread. Page faults are up to two thirds of an epoch."""
    trim_threshold, mmap_max, arena_max, mallopt = -1, -4, -8, ctypes.CDLL(None).mallopt
    if not (mallopt(trim_threshold, 2**31 - 1) and mallopt(mmap_max, 0) and mallopt(arena_max, 1)):
        raise OSError("mallopt failed: this contender needs glibc")


def cpu_seconds() -> float:
    """Return the time of all threads, and of the workers that have ended."""
    return sum(os.times()[:4])


def bytes_fetched() -> int:
    """Return what this process and its ended workers have read from the disk, as opposed to the page cache."""
    return int(_field("self/io", "read_bytes"))


def _files(*folders: Path) -> Iterator[Path]:
    return (path for folder in folders for path in folder.rglob("*") if path.is_file())


def disk_bytes(*folders: Path) -> int:
    """Return the size of all files. Hard links count once."""
    return sum({status.st_ino: status.st_size for status in map(Path.stat, _files(*folders))}.values())


def warm(*folders: Path) -> None:
    """Bring files into the page cache."""
    buffer = bytearray(1 << 20)
    for path in _files(*folders):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _release_mapped_pages(*folders: Path) -> None:
    """Let go of the pages of these files that this process has mapped, as litdata does: they would stay cached."""
    prefixes = tuple(f"{folder.resolve()}/" for folder in folders)
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        if name.startswith(prefixes):
            start, stop = (int(address, 16) for address in addresses.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def evict(*folders: Path) -> None:
    """Drop files from the page cache."""
    _release_mapped_pages(*folders)
    for path in _files(*folders):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay too
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
