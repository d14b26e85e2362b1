"""The host's share of feeding a GPU, for which the CPU stands in."""

import os
import time
from pathlib import Path
from typing import Any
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
        import torch

        import shardstore

        from ..stand_in import Operations, PromptLink, standing_in

        self._folder, self._link = Path(folder), PromptLink()
        self._standing_in = standing_in(self._link)
        self._standing_in.__enter__()  # for as long as the process lasts, so that the buffers are kept
        data = shardstore.ShardDataset(folder, batch_size=BATCH_SIZES[workload], shuffle=True, device="cuda:0")
        self._data, self._bytes, self._link.transfers = data, sum(map(sample_bytes, data)), 0
        with Operations() as operations:
            self._pass()
        self._counts = {"transfers": self._link.transfers / len(data), "operations": operations.count / len(data)}
        self._counts["calls"] = calls_per_batch(data)
        self._link.device = torch.device("meta")  # which has no values, so that no time goes to copying or freeing them
        self._pass()

    def _pass(self) -> None:
        for _ in self._data:
            pass

    def epoch(self) -> dict[str, float]:
        from shardstore.stream.device.gathers import DeviceCut

        warm(self._folder)
        on_device: list[float] = []
        cut = DeviceCut.run

        def run(*arguments: Any) -> Any:
            return timed(cut, on_device, *arguments)

        with mock.patch.object(DeviceCut, "run", run), timing_kernels() as kernels:
            started = time.process_time()
            self._pass()
            cpu = time.process_time() - started - sum(on_device)
        rest = cpu - sum(map(sum, kernels.values()))
        return self._counts | {"cpu": cpu, "unshared": rest, "limit": self._bytes / rest}


def measure(run: Run, workload: str) -> Results:
    with Contest(3 * run.rounds) as contest:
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

Three later shuffled epochs in each round, on one core. The counts are for each batch. The times leave out
the transfers and the device's cut, and so also what a host spends on starting those. The unshared part is the rest,
less the compiled kernels."""
