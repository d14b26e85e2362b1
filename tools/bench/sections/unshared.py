"""The part of an epoch's CPU time that more cores cannot share."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from ..content import sample_bytes
from ..figures import Column, table
from ..process import load
from ..roster import OURS
from ..run import Contest, Results, Run
from ..system import warm

WORKLOADS = ("table", "tokens", "images", "graphs", "volumes", "fingerprints")
# Not `plan_rows`, which holds the lock.
KERNELS = ("read_rows", "shuffle_piles", "deal", "gather")


def timed(kernel: Callable[..., Any], seconds: list[float], *arguments: Any) -> Any:
    started = time.thread_time()
    result = kernel(*arguments)
    seconds.append(time.thread_time() - started)
    return result


@contextlib.contextmanager
def timing_kernels() -> Iterator[dict[str, list[float]]]:
    """Yield the CPU seconds of each call of each kernel. Threads that a kernel starts are missed, so use one core."""
    from shardstore.base.engines import kernels

    seconds: dict[str, list[float]] = {name: [] for name in KERNELS}
    patches = {name: partial(timed, getattr(kernels, name), seconds[name]) for name in KERNELS}
    deal = patches["deal"]
    patches["deal"] = lambda *arguments: deal(*arguments[:-1], 1)  # it would start a thread even on one core
    with mock.patch.multiple(kernels, **patches):
        yield seconds


class OneCore:
    """Runs in a process of its own."""

    def __init__(self, workload: str, folder: str) -> None:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        self._folder = Path(folder)
        self._batches = self._open(workload)
        self._bytes = sum(map(sample_bytes, self._batches()))

    def _open(self, workload: str) -> Callable[[], Iterable[Any]]:
        """Return what gives an epoch's batches."""
        ours = load(f"contenders.{OURS.target}")(workload)
        ours.preload(self._folder)
        ours.open(self._folder, self._folder)
        return ours.epoch

    def _pass(self) -> None:
        for _ in self._batches():
            pass

    def _cpu_seconds(self) -> float:
        started = time.process_time()
        self._pass()
        return time.process_time() - started

    def epoch(self) -> dict[str, float]:
        warm(self._folder)
        with timing_kernels() as calls:
            cpu = self._cpu_seconds()
        shared = {name: sum(seconds) for name, seconds in calls.items()}
        rest = cpu - sum(shared.values())
        return shared | {"cpu": cpu, "unshared": rest, "share": rest / cpu, "limit": self._bytes / rest}


def measure(run: Run, workload: str, player: str = "sections.unshared:OneCore") -> Results:
    with Contest(3 * run.rounds) as contest:
        contest.enter(OURS.name, run.process(player, workload, run.folder(OURS, workload)))
        return contest.take_turns(lambda _, process: process.call("epoch"))


def details(results: dict[str, Results]) -> str:
    times = table(
        results,
        Column("CPU, ms", "cpu", 1e-3, spread=False),
        *(Column(f"`{name}`, ms", name, 1e-3, spread=False) for name in KERNELS),
        Column("Unshared, ms", "unshared", 1e-3, spread=False),
        Column("Unshared, %", "share", 0.01),
        Column("Which allows, GB/s", "limit", 1e9, spread=False),
    )
    return f"""{times}

Three later epochs in each round, shuffled, on one core. The unshared part is the process's CPU time, less that inside
the compiled kernels, which free the interpreter lock and share their work among threads.
The last column is the samples' bytes over that time.

- It counts too much where numpy or the system works without the lock, which the threads of several loads do at once.
- It counts too little where a kernel's call is too small to share, or to free the lock (a `gather` under 64 KiB), and
  for `deal`, which uses two threads at most.
- One core does not show the cost of starting threads and passing the lock around, nor the limit of the memory bus."""
