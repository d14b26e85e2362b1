"""The force field's closure inside one rank's process: streamed, or with all batches in RAM."""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import shardstore
from shardstore import FullBatch, ShardDataset
from tools.workloads import force_field, force_field_loss

from . import system
from .samples import legacy_files, unpickle


class Streamed:
    KEEP: str | None = None

    def __init__(self, rank: int, world: int) -> None:
        torch.set_num_threads(1)
        self._rank, self._world, self.model = rank, world, force_field()

    def build(self, folder: str, meeting: str, memory: str | None) -> None:
        if self._world > 1:
            # What torchrun would set, so that the ranks know that they share the cores.
            os.environ.update(LOCAL_RANK=str(self._rank), LOCAL_WORLD_SIZE=str(self._world), GLOO_SOCKET_IFNAME="lo")
            dist.init_process_group("gloo", f"file://{meeting}", rank=self._rank, world_size=self._world)
        system.reset_peak()
        self._resident = system.resident()
        self._closure = self.closure(folder, memory)

    def closure(self, folder: str, memory: str | None) -> Callable[[], float]:
        data = ShardDataset(shardstore.open(folder), memory=memory)
        return FullBatch(
            self.model, partial(force_field_loss, self.model), data, reduction="sum", keep_in_memory=self.KEEP
        )

    def evaluate(self) -> dict[str, float]:
        started = time.perf_counter()
        loss = float(self._closure())
        seconds, peak = time.perf_counter() - started, system.peak_resident()
        gradient = torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()]).norm().item()
        return {"seconds": seconds, "loss": loss, "gradient": gradient, "peak": peak, "rise": peak - self._resident}


class OneCore(Streamed):
    """Has no spare core to decode on, as each of several ranks that fill a machine."""

    def __init__(self, rank: int, world: int) -> None:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        super().__init__(rank, world)


class OneCoreKept(OneCore):
    KEEP = "2GB"


class InRam(Streamed):
    def closure(self, folder: str, memory: str | None) -> Callable[[], float]:
        batches, parameters = list(map(unpickle, legacy_files(folder))), list(self.model.parameters())

        def plain_loop() -> float:
            self.model.zero_grad()
            total = 0.0
            for batch in batches:
                loss = force_field_loss(self.model, batch)["loss"]
                loss.backward(inputs=parameters)
                total += loss.item()
            return total

        return plain_loop
