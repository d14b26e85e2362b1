"""The stopwatch inside a contender's process."""

import gc
import shutil
import time
from collections import deque
from collections.abc import Iterable
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from . import system
from .calls import calls_per_batch
from .content import digest, touch
from .process import load
from .samples import legacy_files


def _spin(batches: Iterable[Any], turns: int) -> float:
    started = time.perf_counter()
    for _ in batches:
        for _turn in repeat(None, turns):
            pass
    return time.perf_counter() - started


class Runner:
    """Takes the same measurements of any contender."""

    def __init__(self, target: str, workload: str, scratch: str, options: dict[str, Any]) -> None:
        self._workload, self._scratch, self._opened = workload, Path(scratch), 0
        self._contender = load(f"contenders.{target}")(workload, **options)

    def write(self, legacy: str, folder: str) -> dict[str, float]:
        """Convert the legacy files."""
        started = time.perf_counter()
        self._contender.write(legacy_files(legacy), Path(folder))
        return {"seconds": time.perf_counter() - started, "disk": system.disk_bytes(Path(folder))}

    def attach(self, folder: str) -> None:
        """Choose the data. Contenders that work from RAM load it now."""
        self._folder = Path(folder)
        self._contender.preload(self._folder)
        if self._contender.KEEPS_MEMORY:
            system.keep_freed_memory()
        gc.collect()
        system.reset_peak()
        self._resident = system.resident()

    def turn(self, cold: bool) -> dict[str, float]:
        """Time a fresh open with its first epoch, a later epoch and perhaps one from the disk."""
        self._start_afresh()
        started = time.perf_counter()
        self._open()
        self._epoch()
        figures = {"first": time.perf_counter() - started}
        cpu = system.cpu_seconds()
        figures["later"] = self._epoch()
        figures["cpu"] = system.cpu_seconds() - cpu
        if cold:
            system.evict(self._folder, self._scratch)
            fetched = system.bytes_fetched()
            figures["cold"] = self._epoch()
            figures["fetched"] = system.bytes_fetched() - fetched
        return figures | self._footprint()

    def pace(self, batches: int) -> dict[str, float]:
        """Time a few batches, and extrapolate an epoch. The first is counted once, as it pays for the shuffle."""
        self._start_afresh()
        self._open()
        started = time.perf_counter()
        stream = iter(self._contender.epoch())
        head = touch(self._workload, next(stream))
        first = time.perf_counter() - started
        rest = sum(touch(self._workload, batch) for batch in islice(stream, batches))
        each = (time.perf_counter() - started - first) / rest if rest else first / head
        later = first + each * (self._contender.count() - head)
        return {"later": later, "batch": each * self._contender.batch_size} | self._footprint()

    def busy(self, seconds: float) -> dict[str, float]:
        """Time a later epoch whose steps each spin for about so long, and the steps alone before and after it."""
        self._start_afresh()
        self._open()
        steps = range(sum(1 for _ in self._contender.epoch()))
        turns = int(100_000 * seconds / min(_spin([None], 100_000) for _ in range(9)))
        before, epoch, after = _spin(steps, turns), _spin(self._contender.epoch(), turns), _spin(steps, turns)
        return {"epoch": epoch, "alone": (before + after) / 2}

    def calls(self) -> dict[str, float]:
        """Count the calls for each batch of a later epoch."""
        self._open()
        deque(self._contender.epoch(), 0)
        return {"calls": calls_per_batch(self._contender.epoch())}

    def digest(self) -> list[int]:
        return digest(self._workload, self._contender.epoch())

    def _start_afresh(self) -> None:
        self._contender.close()
        gc.collect()
        shutil.rmtree(self._scratch, ignore_errors=True)
        system.warm(self._folder)

    def _open(self) -> None:
        self._opened += 1  # Mosaic refuses a folder that it has seen
        self._contender.open(self._folder, self._scratch / str(self._opened))

    def _epoch(self) -> float:
        started = time.perf_counter()
        for batch in self._contender.epoch():
            touch(self._workload, batch)
        return time.perf_counter() - started

    def _footprint(self) -> dict[str, float]:
        peak = system.peak_resident()
        return {"peak": peak, "rise": peak - self._resident, "disk": system.disk_bytes(self._folder, self._scratch)}
