"""batch_limit."""

import warnings

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

import shardstore
from shardstore import ShardDataset
from tests.stores import assert_same, write
from tests.stream.jobs import ranks
from tools import workloads


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    samples = (graph for part in workloads.graphs(0.05) for graph in part)
    return write(tmp_path_factory.mktemp("graphs") / "store", samples, shard_size="5MB")


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world", [1, 3])
def test_graph_batches_are_full_within_limits_in_equal_steps(graphs, world, shuffle):
    datasets = ranks(graphs, world, batch_limit={"nodes": 2000}, shuffle=shuffle)
    (steps,) = {len(data) for data in datasets}
    for _ in range(2):
        shares = [list(data) for data in datasets]
        assert [len(share) for share in shares] == [steps] * world
        batches = [batch for share in shares for batch in share]
        assert sorted(torch.cat([batch.y for batch in batches]).tolist()) == list(range(3000))
        assert max(batch.num_nodes for batch in batches) <= 2000
        assert np.mean([batch.num_nodes for batch in batches]) >= 0.85 * 2000


def test_every_limit_holds_and_an_oversized_sample_goes_alone_with_one_warning(graphs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = ShardDataset(graphs[:600], batch_limit={"nodes": 900, "edges": 1000}, batch_size=6, shuffle=True)
        batches = [*data, *data]
    alone = [batch for batch in batches if batch.num_edges > 1000]
    assert [str(warning.message) for warning in caught] == [
        f"{len(alone) // 2} samples exceed batch_limit={{'edges': 1000}}: those at 219, 247, 270. "
        "Each is a batch of its own. To leave them out: store = store.subset(store.sizes('edges') <= 1000)"
    ]
    assert caught[0].filename == __file__
    assert {batch.num_graphs for batch in alone} == {1}
    assert max(batch.num_graphs for batch in batches) == 6


def greedy(sizes, limit):
    counts, used = [0], 0
    for size in sizes:
        if counts[-1] and used + size > limit:
            counts, used = [*counts, 0], 0
        counts[-1], used = counts[-1] + 1, used + size
    return counts


def hetero(n):
    graph = HeteroData()
    graph["a"].x, graph["b"].num_nodes = torch.zeros(n, 2), 3
    graph["a", "to", "b"].edge_index = torch.zeros(2, 2 * n, dtype=torch.long)
    return graph


@pytest.mark.parametrize(
    ("make", "name", "size"),
    [
        (lambda n: {"tokens": np.zeros((n, 3)), "label": 1}, "tokens", lambda n: n),
        (lambda n: {"a": {"b": torch.zeros(n)}}, "a.b", lambda n: n),
        (lambda n: {"parts": [np.zeros(2)] * n}, "parts", lambda n: n),
        (lambda n: {"words": ["w"] * n}, "words", lambda n: n),
        (lambda n: {"tokens": np.zeros(n)} if n % 3 else {"other": 1}, "tokens", lambda n: n * (n % 3 > 0)),
        (lambda n: (np.zeros(n, np.uint8), torch.zeros(1, dtype=torch.int16)), "bytes", lambda n: n + 2),
        (lambda n: Data(num_nodes=n), "nodes", lambda n: n),
        (lambda n: Data(pos=torch.zeros(n, 3)), "pos", lambda n: n),
        (lambda n: (Data(x=torch.zeros(n, 1)), Data(x=torch.zeros(2, 1))), "nodes", lambda n: n + 2),
        (hetero, "nodes", lambda n: n + 3),
        (hetero, "edges", lambda n: 2 * n),
    ],
)
def test_each_measure_counts_what_a_plain_loop_does(tmp_path, format, make, name, size):
    lengths = np.random.default_rng(0).integers(0, 20, 60)
    store = write(tmp_path / "store", map(make, lengths.tolist()), format=format, shard_size="4kB")
    for chosen in (slice(None), slice(50, 5, -2)):
        batches = ShardDataset(store[chosen], batch_limit={name: 45}, collate=len)
        assert list(batches) == greedy(map(size, lengths[chosen]), 45)


def test_bytes_count_only_the_chosen_fields(tmp_path):
    write(tmp_path / "store", [{"small": np.zeros(10, np.uint8), "large": np.zeros(999)}] * 20)
    store = shardstore.open(tmp_path / "store", fields=["small"])
    assert list(ShardDataset(store, batch_limit={"bytes": "100B"}, collate=len)) == [10, 10]


def test_graph_batches_come_back_whole_from_workers(graphs):
    options = {"batch_limit": {"nodes": 2000}, "shuffle": True}
    for got, expected in zip(*(ShardDataset(graphs[:200], num_workers=n, **options) for n in (2, 0)), strict=True):
        assert type(got).__name__ == "DataBatch"
        for graph, reference in zip(got.to_data_list(), expected.to_data_list(), strict=True):
            assert_same(graph.to_dict(), reference.to_dict())
