"""Promise 5: the order follows the store, the options, the seed, the epoch and the world size, and nothing else."""

import hashlib

import numpy as np

from shardstore import ShardDataset
from tests.stores import ids_of, numbered
from tests.stream.jobs import ranks, take


def test_the_order_is_the_same_in_every_release_format_and_budget(tmp_path, format, engine):
    store = numbered(tmp_path / "store", 5000, format=format, shard_size="100kB")
    for options in ({}, {"memory": "8MiB"}, {"num_workers": 2}):
        shares = take(ranks(store, 2, batch_size=300, shuffle=True, seed=7, shuffle_window="40kB", **options))
        assert hashlib.sha256(str(shares).encode()).hexdigest()[:12] == "ca07ef00aa94"


def test_seeds_epochs_and_ranks_are_unrelated(tmp_path):
    store = numbered(tmp_path / "store", 20_000)

    def share(seed, epoch):
        data = ShardDataset(store, batch_size=10_000, shuffle=True, seed=seed, rank=0, world_size=2)
        data.set_epoch(epoch)
        return np.array(ids_of(data)[0])

    first, *others = share(0, 1), share(1, 0), share(0, 0), share(1, 1), share(-1, 1)
    for other in others:
        assert 0.3 < len(np.intersect1d(first, other)) / 10_000 < 0.7
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05
