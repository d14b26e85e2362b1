"""shardstore, through its public names and with its defaults."""

from pathlib import Path

import shardstore

from ..samples import BATCH_SIZES, OF_GRAPHS, SPLITS, flat_samples
from .base import Contender


class Shardstore(Contender):
    def __init__(self, workload: str, batch_size: int | None = None, memory: str | None = None) -> None:
        super().__init__(workload, batch_size)
        self._memory, self._convert = memory, shardstore.convert  # imported before the clock starts, as the peers are

    def write(self, files: list[Path], folder: Path) -> None:
        self._convert(files, folder, split=SPLITS.get(self.workload))

    def preload(self, folder: Path) -> None:
        self._dataset = shardstore.ShardDataset  # this imports torch
        if self.workload in OF_GRAPHS:
            import torch_geometric  # noqa: F401

    def open(self, folder: Path, scratch: Path) -> None:
        store = shardstore.open(folder)
        self.loader = self._dataset(store, batch_size=self.batch_size, shuffle=True, memory=self._memory)

    def count(self) -> int:
        return self.loader.num_samples


class Ordered(Shardstore):
    def __init__(self, workload: str, order: str) -> None:
        super().__init__(workload)
        self._order = order

    def open(self, folder: Path, scratch: Path) -> None:
        source = store = shardstore.open(folder)
        options, count = {"batch_size": self.batch_size}, len(store)
        if self._order == "weights for samples":
            options["weights"] = 1 + 8 * (self.random.random(count) < 0.1)
        elif self._order == "weights for stores":
            source, options["weights"] = [store[: count * 4 // 5], store[count * 4 // 5 :]], [0.7, 0.3]
        elif self._order == "epoch_size":
            options["epoch_size"] = count
        elif self._order == "global_batch_size":
            options = {"global_batch_size": self.batch_size}
        self.loader = self._dataset(source, shuffle=True, **options)


class WholeBatches(Shardstore):
    """The table as the peers have it: each sample is a pre-made batch."""

    def __init__(self, workload: str) -> None:
        super().__init__(workload)
        self.batch_size = None

    def write(self, files: list[Path], folder: Path) -> None:
        with shardstore.Writer(folder) as writer:
            for path in files:
                for batch in flat_samples(self.workload, BATCH_SIZES[self.workload], path):
                    writer.add(batch)
