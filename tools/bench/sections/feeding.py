"""The host's share of feeding a GPU, for which the CPU stands in."""

from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

from ..calls import calls_per_batch
from ..figures import Column, table
from ..run import Results, Run
from ..samples import BATCH_SIZES
from . import unshared

WORKLOADS = unshared.WORKLOADS


class Feeding(unshared.OneCore):
    def __init__(self, workload: str, folder: str) -> None:
        super().__init__(workload, folder)
        import torch

        from ..stand_in import Operations

        link, steps, before = self._link, len(self._data), self._link.transfers
        with Operations() as operations:
            self._pass()
        self._counts = {"transfers": (link.transfers - before) / steps, "operations": operations.count / steps}
        self._counts["calls"] = calls_per_batch(self._data)
        link.device = torch.device("meta")  # which has no values, so that no time goes to copying or freeing them
        self._pass()

    def _open(self, workload: str) -> Callable[[], Iterable[Any]]:
        from shardstore import ShardDataset

        from ..stand_in import PromptLink, standing_in

        self._standing_in = standing_in(PromptLink())
        self._link = self._standing_in.__enter__()  # for as long as the process lasts, so that the buffers are kept
        self._data = ShardDataset(self._folder, batch_size=BATCH_SIZES[workload], shuffle=True, device="cuda:0")
        return self._data.__iter__

    def _cpu_seconds(self) -> float:
        from shardstore.stream.device.gathers import DeviceCut

        cut, on_device = DeviceCut.run, list[float]()

        def run(*arguments: Any) -> Any:
            return unshared.timed(cut, on_device, *arguments)

        with mock.patch.object(DeviceCut, "run", run):
            return super()._cpu_seconds() - sum(on_device)

    def epoch(self) -> dict[str, float]:
        return self._counts | super().epoch()


def measure(run: Run, workload: str) -> Results:
    return unshared.measure(run, workload, "sections.feeding:Feeding")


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
