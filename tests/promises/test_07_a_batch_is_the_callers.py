"""Promise 7: keeping or changing a batch affects no other."""

import numpy as np
import pytest

import shardstore
from shardstore import ShardDataset
from tests.stores import write


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (4, {}),
        (4, {"batch_size": 5}),
        (4, {"batch_size": 5, "shuffle": True}),
        (4, {"batch_size": 5, "shuffle": True, "epoch_size": 60}),  # a sample comes several times
        (4, {"batch_size": 5, "collate": shardstore.Pad()}),
        (100_000, {"batch_size": 2, "shuffle": True}),  # decoded straight into the batch
    ],
)
def test_batches_that_are_kept_and_overwritten_leave_the_others_right(tmp_path, width, options):
    store = write(tmp_path, ({"id": np.full(1, n), "x": np.full(width, n, np.float32)} for n in range(24)))
    data, kept = ShardDataset(store, with_index=True, **options), []
    for _ in range(2):
        for index, batch in data:
            for values in batch.values():
                assert (np.asarray(index) == values.numpy().T).all()
                kept.append(values.fill_(-len(kept) - 1))
    assert all((values == -number).all() for number, values in enumerate(kept, 1))
    assert [sample["x"][0] for sample in store] == list(range(24))
