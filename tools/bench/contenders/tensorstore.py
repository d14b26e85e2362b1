"""TensorStore on zarr-python's layout, but with Blosc and LZ4 as our stores have, and reading one batch ahead."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import tensorstore
from zarr.codecs import BloscCodec

from ..system import CORES
from .zarr import Zarr

_WINDOW = 9  # batches: about as many rows as our default window has


class TensorStore(Zarr):
    COMPRESSORS = BloscCodec(cname="lz4", shuffle="shuffle")

    def open(self, folder: Path, scratch: Path) -> None:
        self.loader = {
            path.name: tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result()
            for path in folder.iterdir()
        }

    def epoch(self) -> Iterator[Any]:
        for reads, _ in pairwise(chain(map(self._start, self.selections()), [None])):
            yield {name: read.result() for name, read in reads.items()}

    def _start(self, ranges: list[slice]) -> dict[str, Any]:
        return {
            name: tensorstore.concat([array[rows] for rows in ranges], 0).read() for name, array in self.loader.items()
        }


class ShuffledRows(TensorStore):
    """Reads windows of its chunks, and shuffles their rows with hand-written numpy on all cores."""

    def selections(self) -> list[list[slice]]:
        chunks = [rows for (rows,) in super().selections()]
        return [chunks[start : start + _WINDOW] for start in range(0, len(chunks), _WINDOW)]

    def epoch(self) -> Iterator[Any]:
        with ThreadPoolExecutor(CORES) as threads:
            for window in super().epoch():
                order = self.random.permutation(len(window["x"]))
                batches = [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]
                yield from threads.map(partial(_take, window), batches)


def _take(window: dict[str, Any], rows: Any) -> dict[str, Any]:
    return {name: column.take(rows, 0) for name, column in window.items()}
