import numpy as np
import pytest

import shardstore


@pytest.mark.parametrize("chunks", [None, {"x": (8, 8)}])
def test_patches_are_read_from_a_bucket(s3, engine, chunks):
    images = np.random.default_rng(0).random((3, 40, 50))
    with shardstore.Writer(s3.url, storage_options=s3.options, chunks=chunks) as writer:
        writer.add_rows({"x": images})
    patches = shardstore.open(s3.url, storage_options=s3.options).patches((9, 20), of="x", stride=1)
    data = shardstore.ShardDataset(patches, batch_size=8, shuffle=True, epoch_size=24, with_index=True)
    found = [(patches[at : at + 1], patch) for index, batch in data for at, patch in zip(index.tolist(), batch["x"])]
    assert len(found) == 24
    for one, patch in found:
        ((y, x),) = one.corners
        assert np.array_equal(patch, images[one.indices[0], y : y + 9, x : x + 20])
