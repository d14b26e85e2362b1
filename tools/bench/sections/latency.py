"""`store[i]` for random i."""

import time

import numpy as np

from ..figures import Column, table
from ..process import Process
from ..roster import OURS
from ..run import Contest, Results, Run
from ..system import warm

_READS = {"table": 1_000, "graphs": 1_000, "fingerprints": 30, "volumes": 5}
WORKLOADS = tuple(_READS)


class RandomReads:
    """Runs in a process of its own."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def read(self, folder: str, count: int) -> dict[str, float]:
        import shardstore

        store, seconds = shardstore.open(folder), []
        store[0]  # the first read imports what the sample needs
        for index in self._random.integers(len(store), size=count).tolist():
            started = time.perf_counter()
            store[index]
            seconds.append(time.perf_counter() - started)
        return {"median": np.median(seconds), "slow": np.percentile(seconds, 95)}


def measure(run: Run, workload: str) -> Results:
    def turn(_: str, process: Process) -> dict[str, float]:
        store = run.folder(OURS, workload)
        warm(store)
        return process.call("read", store, _READS[workload])

    with Contest(run.rounds) as contest:
        contest.enter(OURS.name, run.process("sections.latency:RandomReads"))
        return contest.take_turns(turn)


def details(results: dict[str, Results]) -> str:
    return table(results, Column("Median, ms", "median", 1e-3), Column("95th percentile, ms", "slow", 1e-3))
