"""One Writer in several threads and processes."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardstore


def test_threads_add_whole_samples_and_keep_their_rows_together(tmp_path, format):
    def add(number):
        writer.add({"id": number, "x": np.full(3, number)})
        writer.add_rows({"id": [-number - 1] * 2, "x": np.full((2, 3), -number - 1)})

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with shardstore.Writer(tmp_path, format=format, shard_size="20kB") as writer, ThreadPoolExecutor(4) as pool:
            list(pool.map(add, range(1000)))
    finally:
        sys.setswitchinterval(interval)
    samples = list(shardstore.open(tmp_path))
    assert all(sample["x"].tolist() == [sample["id"]] * 3 for sample in samples)
    assert sorted(sample["id"] for sample in samples if sample["id"] >= 0) == list(range(1000))
    rows = [sample["id"] for sample in samples if sample["id"] < 0]
    assert rows[::2] == rows[1::2]
    assert sorted(rows[::2]) == list(range(-1000, 0))


def test_another_process_can_neither_add_nor_end_the_writer(tmp_path):
    writer = pickle.loads(pickle.dumps(shardstore.Writer(tmp_path, shard_size=1)))
    with writer:
        writer.add(1)
        with pytest.raises(TypeError, match="only in the process that opened it"):
            pickle.dumps(writer.add)
        with pytest.raises(ValueError, match="open already"), writer:
            pass
        if not (child := os.fork()):
            try:
                with pytest.raises(RuntimeError, match="only in the process that opened it"):
                    writer.add(2)
                writer.__exit__(SystemExit)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        writer.add(3)
    assert list(shardstore.open(tmp_path)) == [1, 3]
