"""A store of numbered rows at a URL."""

import numpy as np

import shardstore

COUNT = 6000


def rows(first=0, count=COUNT):
    ids = np.arange(first, first + count)
    return {"id": ids, "x": np.random.default_rng(first).random((count, 16))}


def fill(place, first=0, **options):
    """Write straight into the folder of a web server, and through the proxy otherwise."""
    dest = getattr(place, "path", place.url)
    with shardstore.Writer(dest, storage_options=place.options, **{"shard_size": "500kB"} | options) as writer:
        writer.add_rows(rows(first))
    place.front.requests.clear()


def open_at(place, **options):
    return shardstore.open(place.url, **{"storage_options": place.options} | options)


def assert_epoch(store, first=0, **options):
    batches = list(shardstore.ShardDataset(store, batch_size=500, **options))
    ids, x = (np.concatenate([batch[name].numpy() for batch in batches]) for name in ("id", "x"))
    order, expected = ids.argsort(), rows(first)
    assert np.array_equal(ids[order], expected["id"])
    assert np.array_equal(x[order], expected["x"])


def data_requests(place):
    return [request for request in place.front.requests if "/shards/" in request.path]
