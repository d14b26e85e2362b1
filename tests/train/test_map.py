"""map: its rows, its refusals, and what outlasts a failure."""

import contextlib
import os
import resource
import signal
import sys
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardstore
from shardstore import ShardDataset, ShardstoreError, SourceError
from shardstore.files.local import LocalFolder
from shardstore.store.store import view_of
from tests import launch
from tests.stores import assert_same, numbered, write
from tests.test_docs import BLOCK

COUNT = 1000


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Shards of 300 rows, with blocks of several."""
    return numbered(tmp_path_factory.mktemp("map") / "base", COUNT, width=64, shard_size=80_000)


class Doubling:
    """Notes the samples that it sees, and fails at one."""

    def __init__(self, failing=None, fail=None):
        self.seen, self.calls, self.failing, self.fail = [], 0, failing, fail

    def __call__(self, batch):
        self.calls += 1
        if self.failing is not None and self.failing in batch["id"]:
            if self.fail:
                self.fail()
            raise KeyError("fn")
        self.seen += batch["id"].tolist()
        return {"twice": 2 * batch["id"]}


def check(store, ids=range(COUNT)):
    store.verify()
    assert store.column("twice").tolist() == [2 * number for number in ids]
    folder = view_of(store).catalog.stores[0][0]
    assert sorted(folder.names()) == ["manifest.json", "shards"]
    assert sum(name.endswith(".index") for name in folder.names("shards")) == len(view_of(store).catalog.entries)


def block_starts(store):
    view = view_of(store)
    return {0, *np.flatnonzero(np.diff(view.catalog.block_around(view.selection.numbers())[0], prepend=-1)).tolist()}


@pytest.mark.parametrize("options", [{"batch_size": 7, "shuffle": True, "tail": "drop"}, {"batch_limit": {"x": 999}}])
@pytest.mark.parametrize("part", [slice(None), slice(13, 900), slice(0, None, 3), slice(None, 700, -1)])
def test_rows_come_in_the_stores_order(base, tmp_path, format, options, part):
    check(shardstore.map(Doubling(), ShardDataset(base[part], **options), tmp_path, format=format), range(COUNT)[part])


@pytest.mark.parametrize("shard_size", [500, "1MB"])
def test_narrow_rows_get_the_borders_of_the_bases_blocks(base, tmp_path, shard_size):
    result = shardstore.map(Doubling(), ShardDataset(base[13:], batch_size=64), tmp_path, shard_size=shard_size)
    assert block_starts(result) == block_starts(base[13:])
    assert len(block_starts(result)) > 20


def test_wide_rows_get_blocks_of_their_own(base, tmp_path):
    def wide(batch):
        return {"wide": batch["x"].repeat(1, 40), "twice": 2 * batch["id"]}

    check(result := shardstore.map(wide, ShardDataset(base, batch_size=64), tmp_path, shard_size="1MB"))
    assert view_of(result).catalog.block.max() < view_of(base).catalog.block.min()


def test_results_are_what_add_rows_takes_and_are_detached(base, tmp_path, capsys):
    weight = torch.ones(1, requires_grad=True)

    def fn(pair):
        ids = pair[0].tolist()
        return {"a": pair[1]["x"][:, :1] * weight, "b": [[n] * n for n in ids], "c": ([n * weight for n in ids], "all")}

    store = shardstore.map(fn, ShardDataset(base[:5], batch_size=3, with_index=True), tmp_path, progress=True)
    assert_same(store[2], {"a": torch.tensor([2.0]), "b": [2, 2], "c": (torch.tensor([2.0]), "all")})
    assert "mapping" in capsys.readouterr().err


def test_lists_of_numbers_are_not_looked_through(base, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[shardstore.map.__module__], "map_movable", None)
    rows = [{"scores": [0.5, 1.5], "words": ["a"], "spans": [(0, 1)]}] * 3
    assert list(shardstore.map(lambda _: rows, ShardDataset(base[:3], batch_size=3), tmp_path)) == rows


def test_a_mapping_of_any_class_is_stored_as_its_items(base, tmp_path):
    result = shardstore.map(lambda batch: UserDict(y=batch["id"]), ShardDataset(base[:9], batch_size=4), tmp_path)
    assert base[:9].with_fields(result)[7]["y"] == 7


def test_without_a_batch_size_each_result_is_one_sample(base, tmp_path):
    store = shardstore.map(lambda sample: {"x": sample["x"][:2]}, ShardDataset(base[:4]), tmp_path)
    assert_same(list(store), [{"x": torch.full((2,), float(number))} for number in range(4)])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: batch["id"][1:], "from 0 on: it returned 4 rows"),
        (lambda batch: [{"a": 1}] * 6, "it returned 6 rows"),
        (lambda batch: {"a": batch["id"], "b": batch["id"][1:]}, "map needs one length"),
        (lambda batch: batch["id"].sum(), "no array"),
        (lambda batch: None, "returned None"),
    ],
)
def test_anything_but_a_row_for_each_sample_is_an_error_and_leaves_nothing(base, tmp_path, fn, message):
    with pytest.raises(SourceError, match=message):
        shardstore.map(fn, ShardDataset(base, batch_size=5), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_taken_destination(base, tmp_path):
    data, fn = ShardDataset(base, batch_size=64), Doubling()
    first = shardstore.map(Doubling(), data, tmp_path)
    with pytest.raises(FileExistsError, match="already holds a store"):
        shardstore.map(fn, data, tmp_path)
    assert shardstore.map(fn, data, tmp_path, resume=True).version == first.version
    for other in (base[::-1], base.with_fields({"id": [0] * COUNT}), shardstore.open(base, fields=["id"])):
        with pytest.raises(FileExistsError, match="not of these samples"):
            shardstore.map(fn, ShardDataset(other, batch_size=64), tmp_path, resume=True)
    with pytest.raises(FileExistsError, match="that the dataset reads"):
        shardstore.map(fn, ShardDataset(first, batch_size=64), tmp_path, overwrite=True)
    assert not fn.calls
    with pytest.raises(KeyError):
        shardstore.map(Doubling(500), ShardDataset(base[100:], batch_size=64), tmp_path, overwrite=True)
    assert shardstore.open(tmp_path).version == first.version
    check(shardstore.map(fn, ShardDataset(base[100:], batch_size=64), tmp_path, resume=True), range(100, COUNT))


@pytest.mark.parametrize("locks", [True, False])
def test_a_failure_costs_no_finished_row(base, tmp_path, monkeypatch, locks):
    if not locks:  # as on S3
        monkeypatch.setattr(LocalFolder, "lock", lambda self: contextlib.nullcontext(False))
    with pytest.raises(KeyError) as raised:
        shardstore.map(Doubling(777), ShardDataset(base, batch_size=10), tmp_path)
    assert "resume=True" in raised.value.__notes__[-1]
    with pytest.raises(ShardstoreError, match="unfinished"):
        shardstore.open(tmp_path)
    with pytest.raises(FileExistsError, match=r"cut off.*resume=True"):
        shardstore.map(Doubling(), ShardDataset(base, batch_size=10), tmp_path)
    second = view_of(base).catalog.bounds[1:3].tolist()
    next(tmp_path.glob(f"shards/*-{second[0]:05d}-*.zarr/twice/c*")).write_bytes(b"lost in a power cut")
    check(result := shardstore.map(fn := Doubling(), ShardDataset(base, batch_size=1), tmp_path, resume=True))
    assert fn.seen == [*range(*second), *range(770, COUNT)]
    assert block_starts(result) == block_starts(base) | {770}


def test_overwrite_keeps_nothing_of_a_run_that_was_cut_off(base, tmp_path):
    data = ShardDataset(base, batch_size=64)
    with pytest.raises(ZeroDivisionError):
        shardstore.map(lambda batch: {"twice": batch["id"] + 1 // (700 not in batch["id"])}, data, tmp_path)
    check(shardstore.map(Doubling(), data, tmp_path, overwrite=True))


def test_resuming_after_an_append_names_the_version_to_open(tmp_path):
    before = numbered(tmp_path / "base", 50)
    with pytest.raises(KeyError):
        shardstore.map(Doubling(30), ShardDataset(before, batch_size=10), tmp_path / "new")
    grown = write(tmp_path / "base", [before[0]], append=True)
    with pytest.raises(FileExistsError, match=f'version="{before.version}"'):
        shardstore.map(Doubling(), ShardDataset(grown, batch_size=10), tmp_path / "new", resume=True)


def test_a_resumed_run_has_the_random_draws_of_an_unbroken_one(base, tmp_path):
    def noisy(failing, **options):
        data = ShardDataset(base[:90], batch_size=10, transform=lambda batch: batch | {"noise": torch.rand(10)})
        fn = Doubling(failing)
        return shardstore.map(lambda batch: fn(batch) | {"noise": batch["noise"]}, data, **options).column("noise")

    with pytest.raises(KeyError):
        noisy(45, dest=tmp_path / "a")
    assert_same(noisy(None, dest=tmp_path / "a", resume=True), noisy(None, dest=tmp_path / "b"))


def cut_off(url, dest, how, storage_options=None):
    """Run in a process of its own, which does not outlive sample 700."""

    def fill_the_disk(batch):
        if 700 in batch["id"]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        return Doubling()(batch)

    fn = fill_the_disk if how == "full" else Doubling(700, lambda: os.kill(os.getpid(), signal.SIGKILL))
    shardstore.map(fn, ShardDataset(url, batch_size=10), dest, storage_options=storage_options)


def run_cut_off(base, dest, how, storage_options=None):
    arguments = view_of(base).catalog.name, str(dest), how, storage_options
    code = f"from {__name__} import cut_off; cut_off(*{arguments!r})"
    return launch.python("-c", code, warm=launch.TORCH, status=1 if how == "full" else -signal.SIGKILL, timeout=90)


@pytest.mark.parametrize("how", ["kill", "full"])
def test_finished_shards_outlast_a_kill_and_a_full_disk(base, tmp_path, how):
    assert ("Make room" in run_cut_off(base, tmp_path, how).stderr) == (how == "full")
    check(shardstore.map(fn := Doubling(), ShardDataset(base, batch_size=1), tmp_path, resume=True))
    assert fn.seen == list(range(view_of(base).catalog.bounds[2], COUNT))


def _on_ranks(base, folder):
    def run(name, fn, store=base, options=None, **more):
        with contextlib.suppress(KeyError, RuntimeError, ValueError):
            data = ShardDataset(store, **options or {"batch_size": 10})
            return shardstore.map(fn, data, folder / name, **more).column("twice").tolist(), fn.seen, fn.calls

    class Talking(Doubling):
        def __call__(self, batch):
            dist.barrier()
            return super().__call__(batch)

    rank = dist.get_rank()
    return {
        "plain": run("plain", Doubling(), options={"batch_limit": {"x": 500}}),
        "few": run("few", Talking(), base[:4], {"batch_size": 1}, lockstep=True),
        "one model": run("model", Doubling(), options={"batch_size": 10, "rank": rank // 2, "world_size": 2}),
        "apart": run(f"apart{rank}", Doubling()),
        "failed": [run(name, Talking(400), lockstep=True) for name in ("failed", "left")],
        "resumed": run("failed", Talking(), lockstep=True, resume=True),
    }


def test_ranks_share_the_work_and_fail_together(base, tmp_path):
    ranks = launch.torchrun(3, _on_ranks, base, tmp_path, warm=launch.TORCH)
    found = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    for name in ("plain", "one model", "resumed"):
        assert [values for values, _, _ in found[name]] == [list(range(0, 2 * COUNT, 2))] * 3
    assert [number for _, seen, _ in found["plain"] for number in seen] == list(range(COUNT))
    assert [(values, calls) for values, _, calls in found["few"]] == [([0, 2, 4, 6], 2)] * 3
    assert found["apart"] == [None] * 3
    assert found["failed"] == [[None, None]] * 3
    assert {calls for _, _, calls in found["resumed"]} == {10}  # what one rank left is shared by all
    assert block_starts(shardstore.open(tmp_path / "plain")) >= block_starts(base)
    check(shardstore.map(fn := Doubling(), ShardDataset(base, batch_size=1), tmp_path / "left", resume=True))
    assert 400 in fn.seen
    assert len(fn.seen) < 280


def test_the_manuals_recipe_for_several_ranks(tmp_path):
    (code,) = (code for reason, code in BLOCK.findall((launch.ROOT / "docs/fields.md").read_text()) if reason)
    (tmp_path / "embed.py").write_text(code)
    images = write(tmp_path / "images.store", ({"image": torch.rand(3, 8, 8)} for _ in range(150)))
    launch.python(*launch.torchrun_arguments(2), "embed.py", cwd=tmp_path, warm=launch.TORCH)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = torch.nn.Linear(192, 16)(torch.from_numpy(images.column("image")).flatten(1))
    found = images.with_fields(shardstore.open(tmp_path / "embeddings.store")).column("embedding")
    torch.testing.assert_close(torch.from_numpy(found), expected)
