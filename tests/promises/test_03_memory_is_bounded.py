"""Promise 3, by the real peak of resident memory in a fresh process."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shardstore
from tests import launch
from tests.stores import ids_of, numbered
from tools import servers
from tools.bench.stand_in import PromptLink, standing_in

MIB = 1 << 20

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc"),
    pytest.mark.usefixtures("engine"),
]


def least_for(store, **options):
    with pytest.raises(ValueError, match="the least that works") as caught:
        shardstore.ShardDataset(store, memory=1, **options)
    return int(re.search(r"(\d+)MiB", str(caught.value))[1]) * MIB


def status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def rise(path, subset, options):
    store = shardstore.open(path)
    return rise_of(store.random_split([0.9, 0.1])[0] if subset else store, options)


def rise_of(store, options):
    """Return how far one epoch at the least budget raises the peak, and that budget."""
    least = least_for(store, **options)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    steps = sum(map(bool, shardstore.ShardDataset(store, memory=least, **options)))  # which holds no batch
    assert steps > 1
    return status("VmHWM") - before, least


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Large when decoded, or in their number of samples, and small on disk."""
    folder, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    makers = {
        "rows": lambda writer: [
            writer.add_rows({"x": np.ones((10**6, 7), "f4"), "y": np.ones((10**6, 4), "f4")}) for _ in range(10)
        ],
        "bytes": lambda writer: [writer.add_rows({"x": np.ones(10**7, "u1")}) for _ in range(3)],
        "ragged": lambda writer: [writer.add({"x": np.ones(int(n))}) for n in rng.lognormal(7.5, 1.3, 13_000)],
        "widened": lambda writer: [writer.add({"x": np.ones(10**6, "u1" if n % 8 else "f8")}) for n in range(24)],
        "large": lambda writer: [writer.add({"x": torch.ones(15 * 10**6)}) for _ in range(7)],
    }
    with shardstore.Writer(folder / "tar", format="webdataset") as writer:
        writer.add_rows({"x": np.ones((40_000, 270), "f4"), "y": np.arange(40_000), "z": np.arange(40_000)})
    for name, make in makers.items():
        with shardstore.Writer(folder / name) as writer:
            make(writer)
    return folder


CASES = [
    ("rows", False, {"batch_size": 128_000, "shuffle": True}),
    ("rows", False, {"batch_size": 3_000_000, "shuffle": True, "shuffle_window": "8MiB"}),
    ("rows", False, {"batch_size": 4096}),
    ("widened", False, {"batch_size": 8}),
    ("rows", True, {"batch_size": 128_000, "shuffle": True}),
    ("bytes", False, {"batch_size": 10**6, "shuffle": True}),
    ("ragged", False, {"shuffle": True}),
    ("ragged", True, {"batch_limit": {"bytes": "20MB"}, "collate": len, "shuffle": True}),
    ("tar", False, {"batch_size": 128, "shuffle": True}),
    ("large", False, {"batch_size": 2, "shuffle": True}),
]


def test_the_least_budget_holds(stores):
    script = (
        f"import json, {__name__} as t; print(json.dumps([t.rise({str(stores)!r} + '/' + n, *c) for n, *c in t.CASES]))"
    )
    results = json.loads(launch.python("-W", "ignore", "-c", script, timeout=280).stdout)
    for case, (risen, least) in zip(CASES, results, strict=True):
        assert risen <= least + 32 * MIB, case  # half of what the promise allows
        assert least <= 400 * 10**6, case  # or loading everything would pass
    assert results[-1][1] <= 1.05 * 120 * 10**6  # large samples need one batch and no more


def rise_into_a_gpu(path, batch_size):
    store, options = shardstore.open(path), {"batch_size": batch_size, "shuffle": True, "device": "cuda"}
    with standing_in(PromptLink("meta")):  # so that the device's memory is not the host's
        list(shardstore.ShardDataset(store[:9], **options))  # "meta" imports much when it is first used
        return rise_of(store, options)


def test_the_least_budget_holds_on_the_way_to_a_gpu(stores):
    """Most of these batches span two windows."""
    script = f"import {__name__} as t; print(*t.rise_into_a_gpu({str(stores / 'rows')!r}, 10**6))"
    risen, least = map(int, launch.python("-c", script).stdout.split())
    assert risen <= least + 32 * MIB
    assert least == least_for(stores / "rows", batch_size=10**6, shuffle=True)


def rise_over_http(url, memory):
    data = shardstore.ShardDataset(url, batch_size=4096, shuffle=True, memory=memory)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    assert all(sum(map(bool, data)) == len(data) for _ in range(3))
    return status("VmHWM") - before


def test_the_budget_holds_with_many_requests_under_way(tmp_path):
    with shardstore.Writer(tmp_path / "s") as writer:
        writer.add_rows({"x": np.random.default_rng(0).random((3_000_000, 8))})
    with servers.Front(tmp_path, delay=0.01) as front:
        script = f"import {__name__} as t; print(t.rise_over_http('{front.url}/s', {200 * MIB}))"
        assert int(launch.python("-c", script).stdout) <= (200 + 64) * MIB
        assert front.most_at_once > 8


def test_the_least_that_an_error_names_is_the_least_and_changes_no_order(tmp_path):
    store = numbered(tmp_path, 100_000, width=32)
    for options in ({"batch_size": 999}, {"batch_size": 30_000, "shuffle": True, "shuffle_window": "2MB"}):
        least = least_for(store, **options)
        with pytest.raises(ValueError, match=str(least)):
            shardstore.ShardDataset(store, memory=least - 1, **options)
        tight, roomy = (shardstore.ShardDataset(store, memory=memory, **options) for memory in (least, "4GB"))
        assert ids_of(tight) == ids_of(roomy)


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("rows", {"batch_size": 10**6}, ", or lower batch_size."),
        ("rows", {"batch_size": 8, "shuffle": True}, ", or lower shuffle_window."),
        ("rows", {"shuffle": True}, ", or lower shuffle_window."),
        ("rows", {"batch_size": 10**6, "num_workers": 1}, ", or lower batch_size, or do without num_workers"),
        ("ragged", {"batch_size": 10**6}, ", or lower batch_size (a batch is counted as if"),
        ("ragged", {"batch_limit": {"bytes": "20MB"}}, ", or lower batch_limit."),
        ("large", {}, ". One sample takes up to"),
    ],
)
def test_a_refusal_advises_what_would_lower_the_least(stores, name, options, advice):
    with pytest.raises(ValueError, match=re.escape(f"or more{advice}")):
        shardstore.ShardDataset(stores / name, memory=1, **options)


def test_a_refusal_names_the_plan_of_a_batch_limit(tmp_path):
    with pytest.raises(ValueError, match="or more, or use batch_size in place of batch_limit, whose plan"):
        shardstore.ShardDataset(numbered(tmp_path, 200_000), batch_limit={"bytes": 4000}, memory=1)


def test_the_budget_counts_only_the_chosen_fields(stores):
    least = [least_for(shardstore.open(stores / "rows", fields=f), batch_size=10**6) for f in (["y"], None)]
    assert least[0] < 0.5 * least[1]
