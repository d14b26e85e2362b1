"""litdata with zstd inside its chunks, so that they stay compressed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import litdata

from ..samples import unpickle
from ..system import CORES
from .base import Peer


class Litdata(Peer):
    def write(self, files: list[Path], folder: Path) -> None:
        small = self.workload == "graphs"
        litdata.optimize(
            self.samples,
            list(map(str, files)),
            str(folder),
            compression="zstd",
            compression_level=None if small else "sample",
            chunk_bytes="4MB" if small else "64MB",
            keep_data_ordered=True,
            num_workers=min(CORES, len(files)),
            start_method="fork",  # spawned workers would each import torch
            verbose=False,
        )

    def open(self, folder: Path, scratch: Path) -> None:
        window = "auto" if self.workload == "graphs" else 1
        dataset = litdata.StreamingDataset(str(folder), shuffle=True, batch_decode=window)
        self.loader = litdata.StreamingDataLoader(dataset, batch_size=self.group, collate_fn=self.collate)


def _graphs(path: str) -> Iterator[Any]:
    yield from unpickle(path)


class LitdataPyg(Litdata):
    """Stores and batches Data objects with litdata's own support for them."""

    def __init__(self, workload: str) -> None:
        super().__init__(workload)
        self.samples, self.collate = _graphs, None
