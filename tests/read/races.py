"""Epochs on 16 threads must give the batches of one. `make races` runs this under ThreadSanitizer.

python -m tests.read.races FOLDER EPOCHS
"""

import sys
import zlib
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

import shardstore
from shardstore import Pad, ShardDataset
from shardstore.distributed import rank

MIB = 1 << 20


def datasets(folder):
    """Yield a store and options for each kernel and each kind of load, all large enough to be shared."""
    rng = np.random.default_rng(0)
    for format in ("zarr", "webdataset"):
        with shardstore.Writer(folder / format, format=format, shard_size="4MB") as writer:
            writer.add_rows({"x": rng.integers(0, 9, (200_000, 12)), "id": np.arange(200_000)})
        yield folder / format, {"batch_size": 50_000, "shuffle_window": 8 * MIB}
    yield folder / "zarr", {"batch_size": 700, "shuffle_window": MIB, "weights": np.arange(200_000) % 3}
    with shardstore.Writer(folder / "ragged") as writer:
        for length in rng.integers(0, 4000, 600):
            writer.add({"x": rng.integers(0, 9, length)})
    yield folder / "ragged", {"batch_size": 100, "shuffle_window": 4 * MIB, "collate": Pad()}
    with shardstore.Writer(folder / "scans", chunks={"x": (32, 32, 32)}) as writer:
        writer.add_rows({"x": rng.integers(0, 9, (4, 64, 80, 96)), "whole": rng.integers(0, 9, (4, 300_000))})
    yield shardstore.open(folder / "scans", fields=["x"]).patches((40, 40, 40), of="x"), {"batch_size": 6}
    yield shardstore.open(folder / "scans", fields=["whole"]), {}


def epochs(store, options, count, cores):
    data = ShardDataset(store, shuffle=True, **options)
    with mock.patch.object(rank, "usable_cores", return_value=cores):
        for epoch in range(count):
            for steps in (2, None):  # a pass that is left early stops its threads in the middle of their work
                data.set_epoch(epoch)
                yield [[zlib.crc32(one.numpy()) for one in batch.values()] for batch in islice(data, steps)]


def main(folder, count):
    batches = 0
    for store, options in datasets(Path(folder)):
        found = list(epochs(store, options, count, 16))
        assert found == list(epochs(store, options, count, 1)), options
        batches += sum(map(len, found))
    return batches


if __name__ == "__main__":
    print(main(sys.argv[1], int(sys.argv[2])), "batches were the same on 16 threads as on one")
