"""TensorStore on zarr-python's arrays with Blosc and LZ4, reading one batch or window ahead."""

from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import tensorstore

from ..samples import Flat
from .zarr import ShuffledRows, ZarrLz4


class TensorStore(ZarrLz4):
    def open(self, folder: Path, scratch: Path) -> None:
        self.loader = {
            path.name: tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result()
            for path in folder.iterdir()
        }

    def reads(self, selections: list[list[slice]]) -> Iterator[Flat]:
        for reads, _ in pairwise(chain(map(self._start, selections), [None])):
            yield {name: read.result() for name, read in reads.items()}

    def _start(self, ranges: list[slice]) -> dict[str, Any]:
        return {
            name: tensorstore.concat([array[rows] for rows in ranges], 0).read() for name, array in self.loader.items()
        }


class TensorStoreRows(ShuffledRows, TensorStore):
    pass
