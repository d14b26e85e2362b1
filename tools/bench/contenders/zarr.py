"""zarr-python: an array for each field. A chunk is a few megabytes of rows, or a slab of a volume."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.buffer.cpu import NDBuffer
from zarr.codecs import BloscCodec

from ..samples import Flat, flatten, unpickle
from ..system import CORES
from .base import Contender

LZ4 = BloscCodec(cname="lz4", shuffle="shuffle")  # as our stores have
RUNS = {"table": 128_000, "tokens": 512, "images": 32, "volumes": 2}  # samples that are read in one piece
WINDOWS = {"table": 9, "tokens": 16, "images": 16}  # runs: about as many samples as our default window has
_SLAB = 16  # slices


class Zarr(Contender):
    """With its default codec. A batch is a run of neighbours, and the runs are shuffled."""

    COMPRESSORS: Any = "auto"

    def write(self, files: list[Path], folder: Path) -> None:
        parts = [flatten(unpickle(path)) for path in files]
        for name in parts[0]:
            is_volume = (self.workload, name) == ("volumes", "image")
            data = (np.stack if is_volume else np.concatenate)([part[name] for part in parts])
            chunks = (1, 1, _SLAB, *data.shape[3:]) if is_volume else (RUNS[self.workload], *data.shape[1:])
            zarr.create_array(folder / name, data=data, chunks=chunks, compressors=self.COMPRESSORS)

    def open(self, folder: Path, scratch: Path) -> None:
        self.loader = {path.name: zarr.open_array(path, mode="r") for path in folder.iterdir()}

    def selections(self, runs: int = 1) -> list[list[slice]]:
        """Return an epoch's ranges of the first axis, in groups of so many."""
        count, step = next(iter(self.loader.values())).shape[0], RUNS[self.workload]
        groups = self.shuffled(-(-count // step), runs)
        return [[slice(n * step, min((n + 1) * step, count)) for n in numbers] for numbers in groups]

    def read(self, ranges: list[slice]) -> Flat:
        return {name: _read(array, ranges) for name, array in self.loader.items()}

    def reads(self, selections: list[list[slice]]) -> Iterator[Flat]:
        return map(self.read, selections)

    def epoch(self) -> Iterator[Flat]:
        return self.reads(self.selections())


class ZarrLz4(Zarr):
    KEEPS_MEMORY = True
    COMPRESSORS = LZ4


class ShuffledRows(Zarr):
    """Reads windows of chunks, and shuffles their rows with hand-written numpy on all cores."""

    def epoch(self) -> Iterator[Flat]:
        with ThreadPoolExecutor(CORES) as threads:
            for window in self.reads(self.selections(WINDOWS[self.workload])):
                order = self.random.permutation(len(next(iter(window.values()))))
                batches = [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]
                yield from threads.map(partial(_take, window), batches)


def _read(array: zarr.Array, ranges: list[slice]) -> np.ndarray:
    if len(ranges) == 1:
        return array[ranges[0]]
    bounds = list(accumulate((rows.stop - rows.start for rows in ranges), initial=0))
    out = np.empty((bounds[-1], *array.shape[1:]), array.dtype)
    for rows, (start, stop) in zip(ranges, pairwise(bounds)):
        array.get_basic_selection(rows, out=NDBuffer.from_numpy_array(out[start:stop]))
    return out


def _take(window: Flat, rows: np.ndarray) -> Flat:
    return {name: column.take(rows, 0) for name, column in window.items()}
