"""Python's share of a pass, as calls, which do not depend on the machine."""

import random

import numpy as np
import pandas as pd
import pytest

import shardstore
from shardstore import ShardDataset
from shardstore.base import engines
from tests.stores import assert_same, write
from tools import gpu_check
from tools.bench.calls import calls_per_batch

pytestmark = pytest.mark.skipif(not engines.native, reason="the Python engine makes calls for each chunk")
FOR_A_PASS = 3000


def calls(store, **options):
    data = ShardDataset(store, shuffle=True, **options)
    assert sum(1 for _ in data) == len(data)
    return calls_per_batch(data) - FOR_A_PASS / len(data)


@pytest.mark.parametrize(
    ("workload", "scale", "batch_size", "most"),
    [
        ("table", 0.2, 128_000, 250),
        ("table", 0.02, 32, 15),
        ("graphs", 0.1, 250, 200),
        ("fingerprints", 0.1, None, 500),
    ],
)
def test_a_batch_takes_few_calls(tmp_path, workload, scale, batch_size, most):
    gpu_check.write(workload, tmp_path, scale)
    assert 0 < calls(tmp_path / workload, batch_size=batch_size) <= most


def test_keys_in_any_order_are_batched_together(tmp_path):
    rng = random.Random(0)

    def mixed(**values):
        return dict(rng.sample(list(values.items()), len(values)))

    def sample(n):
        return mixed(id=n, inner=mixed(a=n / 2, b=str(n), c=None), **{f"f{k}": float(k * n) for k in range(8)})

    store = write(tmp_path, samples := list(map(sample, range(1500))))
    assert calls(store, batch_size=500) <= 20 * 500
    for batch in ShardDataset(store, batch_size=500, shuffle=True):
        own = [samples[n] for n in batch["id"].tolist()]
        assert all(batch[f"f{k}"].tolist() == [one[f"f{k}"] for one in own] for k in range(8))
        assert batch["inner"]["b"] == [one["inner"]["b"] for one in own]
    assert_same([list(one) for one in ShardDataset(store)], [list(one) for one in samples])


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_timestamps_are_built_together(tmp_path, unit):
    times = pd.Series(pd.date_range("2024-10-26", periods=4000, freq="min", tz="Europe/Paris", unit=unit))
    frame = pd.DataFrame(
        {"id": np.arange(4000), "at": times, "gaps": times.dt.tz_convert("UTC").mask(times.index % 3 == 0)}
    )
    with shardstore.Writer(tmp_path / "one") as writer:
        writer.add_rows(frame)
    zones = write(
        tmp_path / "two", [{"at": one.tz_convert("Asia/Tokyo") if n % 2 else one} for n, one in enumerate(times[:8])]
    )
    assert calls(tmp_path / "one", batch_size=1000) <= 10 * 1000
    for store, name in [
        (shardstore.open(tmp_path / "one"), "at"),
        (shardstore.open(tmp_path / "one"), "gaps"),
        (zones, "at"),
    ]:
        found = [one for batch in ShardDataset(store, batch_size=700) for one in batch[name]]
        assert [(repr(one), one and one.unit) for one in found] == [
            (repr(one[name]), one[name] and one[name].unit) for one in store
        ]


def test_a_wide_table_takes_few_calls_for_each_column(tmp_path):
    columns = {f"c{n}": np.arange(300, dtype=["f4", "i8", "u1"][n % 3]) * n for n in range(200)}
    with shardstore.Writer(tmp_path) as writer:
        writer.add_rows({"id": np.arange(300), "text": list(map(str, range(300))), **columns, "m": np.eye(300)[:, :3]})
    assert calls(tmp_path, batch_size=300) <= 35 * len(columns)
    for batch in ShardDataset(tmp_path, batch_size=70, shuffle=True):
        rows = batch["id"].numpy()
        assert batch["text"] == list(map(str, rows))
        assert_same({name: batch[name].numpy() for name in columns}, {n: one[rows] for n, one in columns.items()})
        assert_same(batch["m"].numpy(), np.eye(300)[rows, :3])
