"""The cores and the memory that this process may use, control groups included."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield this process's groups and all above them: any one may set the limit."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / part for part in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Return a file's numbers: none if it is absent or says "max"."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def _statistic(path: Path, name: str) -> int | None:
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            if line.split()[0] == name:
                return int(line.split()[1])
    return None


def usable_cores(process: int = 0) -> int:
    """Return how many cores this process can keep busy, or could if it were bound as another one is."""
    cores = len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def free_memory() -> int:
    """Return the bytes that can be taken without swapping or being killed."""
    available = _statistic(Path("/proc/meminfo"), "MemAvailable:")
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2 if available is None else available * 1024
    for group in _control_groups("memory"):
        for limit, usage, prefix in (("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")):
            figures = _numbers(group / f"memory.{limit}") + _numbers(group / f"memory.{usage}")
            if len(figures) == 2:
                cached = _statistic(group / "memory.stat", f"{prefix}inactive_file") or 0
                free = min(free, figures[0] - figures[1] + cached)
    return max(0, free)


def total_memory() -> int:
    """Return the most memory that this process could have, were it alone."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limit for limit in limits if limit > 0)


def resident_memory() -> int:
    """Return the memory that this process has now."""
    resident = _statistic(Path("/proc/self/status"), "VmRSS:")
    return peak_memory() if resident is None else resident * 1024


def peak_memory() -> int:
    """Return the most resident memory that this process has had."""
    peak = _statistic(Path("/proc/self/status"), "VmHWM:")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if peak is None else peak * 1024  # macOS counts bytes
