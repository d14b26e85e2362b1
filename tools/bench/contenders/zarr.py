"""zarr-python with its default codec: an array for each field. A chunk is one batch of rows, or a slab of a volume."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.buffer.cpu import NDBuffer

from ..samples import flatten, unpickle
from .base import Contender

_SLAB = 10  # slices: about 3 MB, so that one volume keeps several threads busy


class Zarr(Contender):
    COMPRESSORS: Any = "auto"

    def write(self, files: list[Path], folder: Path) -> None:
        parts = [flatten(unpickle(path)) for path in files]
        for name in parts[0]:
            data = (np.stack if name == "image" else np.concatenate)([part[name] for part in parts])
            chunks = (1, 1, _SLAB, *data.shape[3:]) if name == "image" else (self.batch_size, *data.shape[1:])
            zarr.create_array(folder / name, data=data, chunks=chunks, compressors=self.COMPRESSORS)

    def open(self, folder: Path, scratch: Path) -> None:
        self.loader = {path.name: zarr.open_array(path, mode="r") for path in folder.iterdir()}

    def selections(self) -> list[list[slice]]:
        """Return the ranges of the first axis that make up each batch of an epoch."""
        count = next(iter(self.loader.values())).shape[0]
        step, group = (self.batch_size, 1) if self.workload == "table" else (1, self.batch_size)
        batches = self.shuffled(-(-count // step), group)
        return [[slice(n * step, min((n + 1) * step, count)) for n in numbers] for numbers in batches]

    def epoch(self) -> Iterator[Any]:
        for ranges in self.selections():
            yield {name: _read(array, ranges) for name, array in self.loader.items()}


def _read(array: zarr.Array, ranges: list[slice]) -> np.ndarray:
    out = np.empty((sum(rows.stop - rows.start for rows in ranges), *array.shape[1:]), array.dtype)
    for rows, part in zip(ranges, np.split(out, len(ranges))):
        array.get_basic_selection(rows, out=NDBuffer.from_numpy_array(part))
    return out
