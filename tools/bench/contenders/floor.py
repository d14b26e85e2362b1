"""The least that a reader of our stores must do: decompress each chunk, on all cores.

The chunks are in RAM already, and go to one reused buffer. Nothing is read, checked, shuffled or batched.
"""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numcodecs import blosc

from ..system import CORES
from .base import Contender

blosc.use_threads = False


def _frames(file: Path) -> Iterator[memoryview]:
    """Yield the Blosc frames of a Zarr shard file, which ends with an index of them and that index's checksum."""
    metadata = json.loads(file.with_name("zarr.json").read_text())
    whole, chunk = (part["configuration"]["chunk_shape"] for part in (metadata["chunk_grid"], metadata["codecs"][0]))
    data = memoryview(file.read_bytes())
    index = np.frombuffer(data[-4 - 16 * (math.prod(whole) // math.prod(chunk)) : -4], "<u8").reshape(-1, 2)
    return (data[offset : offset + length - 4] for offset, length in index.tolist())


class Floor(Contender):
    def preload(self, folder: Path) -> None:
        self._frames = [frame for file in folder.glob("shards/*.zarr/*/c.*") for frame in _frames(file)]
        largest = max(int.from_bytes(frame[4:8], "little") for frame in self._frames)
        self._buffers = [np.ones(largest, np.uint8) for _ in range(CORES)]

    def epoch(self) -> tuple[()]:
        frames = iter(self._frames)

        def decode(out: np.ndarray) -> None:
            for frame in frames:
                blosc.decompress(frame, out)

        with ThreadPoolExecutor(CORES) as threads:
            list(threads.map(decode, self._buffers))
        return ()
