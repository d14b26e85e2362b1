"""TensorStore on zarr-python's layout, but with Blosc and LZ4 as our stores have, and reading one batch ahead."""

from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import tensorstore
from zarr.codecs import BloscCodec

from .zarr import Zarr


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
