"""Promise 11: cost follows the bytes and the arrays. Calls and bytes are counted, never timed."""

import tracemalloc
import warnings

import numpy as np
import pytest
import torch

import shardstore
from shardstore import ShardDataset
from tests.stores import numbered


def test_a_closure_reads_an_unsorted_subset_once_and_others_warn(tmp_path):
    store = numbered(tmp_path, 200_000, width=16)
    indices = np.random.default_rng(0).permutation(len(store))[:150_000]
    data, model = ShardDataset(store.subset(indices), batch_size=5000, memory="16MiB"), torch.nn.Linear(1, 1).double()
    with warnings.catch_warnings(action="error"):
        closure = shardstore.FullBatch(model, lambda b: model(b["id"][:, None].double()).sum(), data, reduction="sum")
        closure()
    assert model.weight.grad.item() == indices.sum()
    assert (
        0 < data.stats["bytes_read"] < 1.2 * sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    )
    with pytest.warns(UserWarning, match="not sorted") as warned:
        found = shardstore.gather(lambda batch: batch["id"], data), next(iter(data))["id"]
    assert len(warned) == 1
    assert (found[0].tolist(), found[1].tolist()) == (indices.tolist(), indices[:5000].tolist())


def test_a_split_holds_no_number_for_each_sample(tmp_path):
    with shardstore.Writer(tmp_path) as writer:
        writer.add_rows(np.zeros(5_000_000, np.uint8))
    store = shardstore.open(tmp_path)
    tracemalloc.start()
    try:
        parts = store.random_split([0.9, 0.1])
        assert tracemalloc.get_traced_memory()[1] < 2 * len(store)
    finally:
        tracemalloc.stop()
    assert [len(part) for part in parts] == [4_500_000, 500_000]
