"""map into a bucket."""

import pytest

import shardstore
from shardstore import ShardDataset
from shardstore.store.store import view_of
from tests.train.test_map import COUNT, Doubling, base, check, run_cut_off  # noqa: F401


def test_finished_shards_outlast_a_kill_and_a_refused_write(base, s3):  # noqa: F811
    data, bounds = ShardDataset(base, batch_size=1), view_of(base).catalog.bounds
    run_cut_off(base, s3.url, "kill", s3.options)
    s3.front.fault = lambda request: 403 if request.method == "PUT" and f"-{bounds[3]:05d}-" in request.path else None
    with pytest.raises(shardstore.ShardstoreError, match="access was refused"):
        shardstore.map(fn := Doubling(), data, s3.url, resume=True, storage_options=s3.options)
    assert fn.seen == list(range(bounds[2], COUNT))
    s3.front.fault = lambda request: None
    check(shardstore.map(fn := Doubling(), data, s3.url, resume=True, storage_options=s3.options))
    assert fn.seen == list(range(bounds[3], COUNT))
