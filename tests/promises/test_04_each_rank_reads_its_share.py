"""Promise 4: each rank reads its own share. That it waits for no other is in tests/distributed/test_agreement.py."""

import numpy as np
import pytest

from shardstore import ShardDataset
from tests.stores import numbered, write


def bytes_read(store, **options):
    data = ShardDataset(store, **options)
    assert sum(1 for _ in data) == len(data)
    return data.stats["bytes_read"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_of_small_samples_each_rank_reads_a_tenth_more_at_most(tmp_path, shuffle):
    store, options = numbered(tmp_path, 300_000, width=16, codec="none"), {"batch_size": 5000, "shuffle": shuffle}
    whole = bytes_read(store, **options)
    assert whole >= 300_000 * 72
    for rank in range(3):
        assert whole / 3.1 < bytes_read(store, rank=rank, world_size=3, **options) <= 1.1 * whole / 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_of_large_samples_each_rank_reads_only_its_own(tmp_path, format, shuffle):
    rng, size = np.random.default_rng(0), 3_000_000
    write(tmp_path / "store", ({"image": rng.integers(0, 256, size, np.uint8)} for _ in range(8)), format=format)
    for rank in range(2):
        read = bytes_read(tmp_path / "store", batch_size=2, shuffle=shuffle, rank=rank, world_size=2)
        assert 4 * size <= read < 4.05 * size
