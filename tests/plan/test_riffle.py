"""The shuffle of large windows."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstore
from shardstore.base.permutations import derive_key
from shardstore.plan.riffle import RIFFLED_FROM, Riffle
from shardstore.stream import loads
from tests.stream.jobs import ranks

pytestmark = pytest.mark.usefixtures("engine")

ROWS = 3 * RIFFLED_FROM + 1001


@settings(max_examples=25)
@given(count=st.integers(RIFFLED_FROM, RIFFLED_FROM + 2000), seed=st.integers(0, 99))
def test_both_ways_give_one_permutation(count, seed):
    riffle, rows = Riffle(count, derive_key(seed)), np.arange(count)
    order = riffle.order()
    assert np.array_equal(np.sort(order), rows)
    riffle.shuffle_piles(rows)
    assert np.array_equal(rows[riffle.order(shuffled_piles=True)], order)


@pytest.mark.parametrize("label", [lambda row: row * 10 // 200_000, lambda row: row % 10, lambda row: row // 781 % 10])
@pytest.mark.parametrize("batch", [32, 1000])
def test_batches_are_mixed_at_least_as_by_a_plain_shuffle(label, batch):
    def distance(order):
        shares = (label(order).reshape(-1, batch, 1) == np.arange(10)).mean(1)
        return abs(shares - 0.1).sum(1).mean()

    plain = distance(np.random.default_rng(0).permutation(200_000))
    assert np.mean([distance(Riffle(200_000, derive_key(seed)).order()) for seed in range(4)]) < 1.1 * plain


def test_rows_that_meet_in_one_epoch_do_not_in_the_next():
    first, second = (Riffle(102_400, derive_key(epoch)).order().argsort() // 256 for epoch in range(2))
    _, met = np.unique(first * 400 + second, return_counts=True)
    assert (met * (met - 1)).sum() / (102_400 * 255) < 2 / 400  # by chance alone, 1 / 400


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    path, ids = tmp_path_factory.mktemp("tall") / "store", np.arange(ROWS)
    with shardstore.Writer(path, shard_size="1MB") as writer:
        writer.add_rows({"id": ids, "x": (ids[:, None] + [0, 1, 2]).astype(np.float32), "none": np.zeros((ROWS, 0))})
    return shardstore.open(path)


def streamed(data):
    batches = list(data)
    assert all((batch["x"][:, 2] == batch["id"] + 2).all() for batch in batches)
    return np.concatenate([batch["id"] for batch in batches])


@pytest.mark.parametrize("world", [1, 2])
def test_narrow_rows_come_in_the_order_of_wide_ones(tall, world, monkeypatch):
    piled, shuffle_piles = [], Riffle.shuffle_piles
    monkeypatch.setattr(Riffle, "shuffle_piles", lambda *arguments: piled.append(shuffle_piles(*arguments)))
    narrow = np.concatenate([streamed(data) for data in ranks(tall, world, batch_size=5000, shuffle=True)])
    assert piled
    piled.clear()
    monkeypatch.setattr(loads, "_NARROW_BYTES", 0)
    wide = np.concatenate([streamed(data) for data in ranks(tall, world, batch_size=5000, shuffle=True)])
    assert not piled
    assert np.array_equal(narrow, wide)
    assert np.array_equal(np.sort(narrow), np.arange(ROWS))


def test_a_resumed_epoch_keeps_the_order_of_every_release(tall):
    datasets = ranks(tall, 2, batch_size=5000, shuffle=True, seed=3)
    seen = [next(iter(data))["id"].numpy() for data in datasets]
    for data in ranks(tall, 3, batch_size=7000, shuffle=True, seed=3):
        data.load_state_dict(datasets[0].state_dict())
        seen.append(streamed(data))
    order = np.concatenate(seen)
    assert np.array_equal(np.sort(order), np.arange(ROWS))
    assert hashlib.sha256(order.astype("<i8").tobytes()).hexdigest()[:12] == "e1706889af78"
