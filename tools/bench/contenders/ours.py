"""shardstore, through its public names and with its defaults."""

from pathlib import Path

import shardstore

from ..samples import SPLITS
from .base import Contender


class Shardstore(Contender):
    def __init__(self, workload: str, batch_size: int | None = None, memory: str | None = None) -> None:
        super().__init__(workload, batch_size)
        self._memory, self._convert = memory, shardstore.convert  # imported before the clock starts, as the peers are

    def write(self, files: list[Path], folder: Path) -> None:
        self._convert(files, folder, split=SPLITS.get(self.workload))

    def preload(self, folder: Path) -> None:
        self._dataset = shardstore.ShardDataset  # this imports torch
        if self.workload == "graphs":
            import torch_geometric  # noqa: F401

    def open(self, folder: Path, scratch: Path) -> None:
        store = shardstore.open(folder)
        self.loader = self._dataset(store, batch_size=self.batch_size, shuffle=True, memory=self._memory)

    def count(self) -> int:
        return self.loader.num_samples
