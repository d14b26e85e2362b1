"""annbatch's Loader on one matrix of all columns, through zarrs, with Blosc and LZ4 and a window as large as ours."""

from collections.abc import Iterator
from pathlib import Path

import annbatch
import numpy as np
import zarr

from ..samples import Flat, unpickle
from . import zarrs  # noqa: F401  (sets the pipeline)
from .base import Contender
from .zarr import LZ4, RUNS, WINDOWS


class Annbatch(Contender):
    KEEPS_MEMORY = True

    def write(self, files: list[Path], folder: Path) -> None:
        data = np.concatenate([np.hstack(list(unpickle(path).values())) for path in files])
        zarr.create_array(folder, data=data, chunks=(RUNS[self.workload], data.shape[1]), compressors=LZ4)

    def open(self, folder: Path, scratch: Path) -> None:
        self.loader = annbatch.Loader(
            batch_size=self.batch_size,
            chunk_size=RUNS[self.workload],
            preload_nchunks=WINDOWS[self.workload],
            shuffle=True,
            preload_to_gpu=False,
            rng=self.random,
        ).add_dataset(zarr.open_array(folder, mode="r"))

    def epoch(self) -> Iterator[Flat]:
        name = "xy" if self.workload == "table" else "input_ids"  # it is spared splitting features from targets
        return ({name: batch["X"]} for batch in self.loader)
