"""Files that a release wrote. Every later one must open them whole, and give the same orders."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shardstore
from shardstore.base.permutations import derive_key
from shardstore.plan.spread import spread_at
from tests.golden import content
from tests.stores import assert_same

pytestmark = pytest.mark.usefixtures("engine")

FOLDER = Path(__file__).parent / "v1"


def golden(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def test_the_stores_open_whole(format):
    store = shardstore.open(FOLDER / format, classes=[SimpleNamespace])
    store.verify()
    (batch,) = shardstore.ShardDataset(store[: content.ROWS], batch_size=content.ROWS)
    assert_same({name: values.numpy() for name, values in batch.items()}, content.rows())
    *samples, graph, frame, matrix = store[content.ROWS :]
    assert_same(samples, content.samples())
    expected = content.library_samples()
    assert_same(graph.to_dict(), expected[0].to_dict())
    assert frame.equals(expected[1])
    assert_same(matrix.toarray(), expected[2].toarray())


@pytest.mark.parametrize("name", content.ORDERS)
def test_the_orders_are_the_same(name, format):
    store = shardstore.open(FOLDER / format)[: content.ROWS]
    assert content.order(store, **content.ORDERS[name]) == golden("orders")[name]


def test_the_state_goes_on_and_the_split_is_the_same():
    store, expected = shardstore.open(FOLDER / "zarr")[: content.ROWS], golden("orders")
    assert content.order(store, golden("state"), world=3, **content.ORDERS["shuffled"]) == expected["resumed"]
    assert [int(row["id"]) for row in store.random_split([0.98, 0.02], seed=1)[1]] == expected["split"]


def test_the_order_of_a_huge_stores_blocks_is_the_same():
    assert spread_at(np.array([0, 1, 10**9]), 10**10, derive_key("golden")).tolist() == [
        3262325787,
        8580929742,
        1127494816,
    ]
