"""The compiled engine beside the plain one."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

import shardstore
from shardstore.base import engines
from shardstore.distributed import rank
from shardstore.read import engine as executor
from tests.stores import assert_same, numbered, write

compiled = pytest.mark.skipif(not engines.native, reason="the compiled module is not in use")


def test_the_compiled_module_was_built():
    assert find_spec("shardstore.base._kernels"), "`pip install -v -e .` shows why it was not"


def samples(kind, count, width, rng):
    for n in rng.integers(0, 30, count).tolist():
        if kind == "graphs":
            links = torch.from_numpy(rng.integers(0, n + 1, (2, 3 * n)))
            yield Data(x=torch.ones(n + 1, width) * n, edge_index=links, node_index=links[0].int(), y=n)
        else:
            yield {"x": rng.integers(0, 9, width, np.uint8), "text": "é" * n, "v": rng.random((n, width))}


@compiled
@settings(max_examples=40)
@given(
    kind=st.sampled_from(["rows", "ragged", "graphs"]),
    width=st.sampled_from([1, 2, 3, 5, 8, 13, 16, 31, 33, 64, 65]),
    options=st.sampled_from([{"codec": "zstd"}, {"codec": "none"}, {"shard_size": "400kB"}, {"format": "webdataset"}]),
    steps=st.sampled_from([1, 7, 150]),
    shuffle=st.booleans(),
    world=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_both_give_the_same_batches(tmp_path_factory, kind, width, options, steps, shuffle, world, seed):
    path, rng = tmp_path_factory.mktemp("engines"), np.random.default_rng(seed)
    with shardstore.Writer(path, **options) as writer:
        if kind == "rows":  # enough for a riffle
            writer.add_rows({"x": rng.integers(0, 9, (210_000, width), np.uint8), "id": np.arange(210_000)})
        for sample in samples(kind, 300 * (kind != "rows"), width, rng):
            writer.add(sample)

    def epoch(native):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engines, "native", native)
            if native:  # or a kernel that fails would go unnoticed
                patch.setattr(executor, "_fetch", None)
            store = shardstore.open(path)
            choices = {"batch_size": len(store) // steps, "collate": list if kind == "ragged" else None}
            data = shardstore.ShardDataset(
                store, shuffle=shuffle, seed=seed, rank=seed % world, world_size=world, **choices
            )
            batches = [batch.to_dict() if kind == "graphs" else batch for batch in data]
            return batches, store[seed], data.stats["samples"]

    assert_same(epoch(True), epoch(False))


@compiled
def test_the_kernels_survive_a_short_fuzzing(tmp_path):
    from tests.read import fuzz

    outcomes = fuzz.main(tmp_path, 1500)
    assert min(outcomes[name] for name in ("read", "refused", "planned", "had a gap", "gathered", "did not fit")) > 100


def test_sixteen_threads_give_the_batches_of_one(tmp_path):
    from tests.read import races

    assert races.main(tmp_path, 1) > 300


@compiled
def test_a_window_is_read_in_one_call_on_many_threads(tmp_path, monkeypatch):
    calls, kernel = [], engines.kernels.read_rows
    monkeypatch.setattr(engines.kernels, "read_rows", lambda *given: calls.append(given) or kernel(*given))
    monkeypatch.setattr(rank, "usable_cores", lambda: 12)
    store = numbered(tmp_path, 400_000)
    (batch,) = shardstore.ShardDataset(store, batch_size=len(store), shuffle=True)
    assert batch["id"].sort().values.equal(torch.arange(len(store)))
    assert batch["x"][:, 7].long().equal(batch["id"])
    ((*_, room, stored, decoded, _),) = calls
    assert len(room) // (stored + decoded) == 12


@pytest.mark.parametrize(
    ("launcher", "own", "expected"), [(64, 64, 8), (64, 8, 8), (64, 32, 8), (64, 2, 2), (16, 16, 2), (4, 4, 1)]
)
def test_ranks_divide_their_launchers_cores_once(monkeypatch, launcher, own, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(rank, "usable_cores", lambda process=0: launcher if process == os.getppid() else own)
    assert rank.decode_threads() == expected


@pytest.mark.parametrize("options", [{"batch_size": 7}, {"batch_size": 9000, "shuffle": True}])
def test_stats_describe_the_current_or_last_pass(tmp_path, format, engine, options):
    data = shardstore.ShardDataset(numbered(tmp_path, 30_000, format=format), **options)
    assert data.stats == {"batches": 0, "samples": 0, "waited": 0, "bytes_read": 0, "engine": engine}
    for _ in range(2):
        for step, _ in enumerate(data, 1):
            assert step > 2 or (data.stats["batches"], data.stats["samples"]) == (step, step * options["batch_size"])
        stored = sum(file.stat().st_size for file in tmp_path.rglob("shards/**/*") if file.is_file())
        assert (data.stats["batches"], data.stats["samples"]) == (len(data), 30_000)
        assert 0.6 * stored < data.stats["bytes_read"] < 1.2 * stored
        assert data.stats["waited"] > 0


def test_waiting_leaves_out_the_loops_own_time(tmp_path, monkeypatch):
    clock = [0]

    def tick(seconds):
        clock[0] += seconds

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    data = shardstore.ShardDataset(numbered(tmp_path, 12), batch_size=4, transform=lambda _: tick(1))
    for _ in data:
        tick(100)
    assert data.stats["waited"] == 3


@pytest.mark.parametrize(
    ("asked", "is_built", "said"),
    [("python", True, "python"), ("", False, "python"), ("native", False, "C compiler"), ("fast", True, "'fast'")],
)
def test_the_variable_and_the_install_choose_the_engine(asked, is_built, said):
    hide = "" if is_built else "import sys; sys.modules['shardstore.base._kernels'] = None; "
    command = [sys.executable, "-c", f"{hide}from shardstore.base import engines; print(engines.name())"]
    done = subprocess.run(
        command, env=os.environ | {"SHARDSTORE_ENGINE": asked}, capture_output=True, text=True, timeout=60
    )
    assert said in (done.stdout + done.stderr).splitlines()[-1]


def test_small_batches_share_no_memory(tmp_path):
    rows = [(np.full(3, n), {"y": float(n)}) for n in range(40)]
    batches = list(shardstore.ShardDataset(write(tmp_path, rows), batch_size=4))
    expected = [
        (torch.arange(n, n + 4)[:, None].repeat(1, 3), {"y": torch.arange(n, n + 4).double()}) for n in range(0, 40, 4)
    ]
    assert_same(batches, expected)
    assert {x.untyped_storage().nbytes() for x, _ in batches} == {96}
