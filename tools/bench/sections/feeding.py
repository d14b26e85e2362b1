"""The host's share of feeding a GPU, for which the CPU stands in."""

import os
import time
from functools import partial
from pathlib import Path
from unittest import mock

from ..calls import calls_per_batch
from ..content import sample_bytes
from ..figures import Column, table
from ..roster import OURS
from ..run import Contest, Results, Run
from ..samples import BATCH_SIZES
from ..system import warm
from .unshared import WORKLOADS, timed, timing_kernels

__all__ = ["WORKLOADS", "details", "measure"]


class OneCore:
    """Runs in a process of its own."""

    def __init__(self, workload: str, folder: str) -> None:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        import shardstore

        from ..stand_in import PromptLink, standing_in

        self._folder, self._link = Path(folder), PromptLink()
        with standing_in(self._link):
            self._data = shardstore.ShardDataset(
                folder, batch_size=BATCH_SIZES[workload], shuffle=True, device="cuda:0"
            )

    def _pass(self) -> None:
        for _ in self._data:
            pass

    def epoch(self) -> dict[str, float]:
        from shardstore.stream.device.gathers import DeviceCut

        from ..stand_in import Operations, standing_in

        warm(self._folder)
        link, steps, of_device = self._link, len(self._data), list[float]()
        with standing_in(link):
            size, calls, link.transfers = sum(map(sample_bytes, self._data)), calls_per_batch(self._data), 0
            with Operations() as operations:
                self._pass()
            counts = {"calls": calls, "transfers": link.transfers / steps, "operations": operations.count / steps}
            run = partial(timed, DeviceCut.run, of_device)
            with (
                mock.patch.object(link, "copy", partial(timed, link.copy, of_device)),
                mock.patch.object(DeviceCut, "run", lambda *arguments: run(*arguments)),
                timing_kernels() as kernels,
            ):
                started = time.process_time()
                self._pass()
                cpu = time.process_time() - started - sum(of_device)
        rest = cpu - sum(map(sum, kernels.values()))
        return counts | {"cpu": cpu, "unshared": rest, "limit": size / rest}


def measure(run: Run, workload: str) -> Results:
    with Contest(run.rounds) as contest:
        contest.enter(OURS.name, run.process("sections.feeding:OneCore", workload, run.folder(OURS, workload)))
        return contest.take_turns(lambda _, process: process.call("epoch"))


def details(results: dict[str, Results]) -> str:
    figures = table(
        results,
        Column("Transfers", "transfers", spread=False),
        Column("Operations", "operations", spread=False),
        Column("Calls", "calls", spread=False),
        Column("CPU, ms", "cpu", 1e-3, spread=False),
        Column("Unshared, ms", "unshared", 1e-3),
        Column("Which allows, GB/s", "limit", 1e9, spread=False),
    )
    return f"""{figures}

A later shuffled epoch on one core. Transfers, the device's operations and calls are for each batch. The times leave out
the transfers and the device's cut, and so also what a host spends on starting those. The unshared part is the rest,
less the compiled kernels."""
