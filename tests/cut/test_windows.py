"""Windows against slices of plain arrays."""

from collections import namedtuple
from datetime import date

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import shardstore
from shardstore import ShardDataset
from tests.stores import assert_same, numbered, write

Point = namedtuple("Point", "x y")


def series(path, episodes, first=0, **options):
    ids = first + np.arange(len(episodes))
    with shardstore.Writer(path, **options) as writer:
        writer.add_rows({"id": ids, "episode": episodes, "x": (ids[:, None] + np.arange(14)).astype(np.float32)})
    return shardstore.open(path)


def expected(ids, runs, length, stride):
    """Return the ids in each window. `runs` is equal for neighbours that may share one."""
    parts = np.split(ids, np.flatnonzero(np.diff(runs) | (np.diff(ids) != 1)) + 1)
    return [
        row.tolist() for part in parts if len(part) >= length for row in sliding_window_view(part, length)[::stride]
    ]


@pytest.mark.parametrize("seed", range(6))
def test_windows_are_slices_that_stay_within_their_runs(tmp_path, format, engine, seed):
    rng = np.random.default_rng(seed)
    episodes = np.repeat(rng.integers(0, 3, 20), rng.integers(1, 60, 20))
    count, length, stride = len(episodes), int(rng.integers(1, 12)), int(rng.choice([1, 2, 5, 17]))
    half = count // 2
    series(tmp_path / "a", episodes[:100], format=format, shard_size=4000)
    stores = [
        series(tmp_path / "a", episodes[100:half], 100, append=True),
        series(tmp_path / "b", episodes[half:], half),
    ]
    ids = [np.arange(count), np.flatnonzero(rng.random(count) < 0.97), np.roll(np.arange(count), 99)][seed % 3]
    windows = shardstore.open(stores).subset(ids).windows(length, stride=stride, by="episode")
    rows = expected(ids, 2 * episodes[ids] + (ids >= half), length, stride)
    assert [window["id"].tolist() for window in windows] == rows == windows.column("id").tolist()
    assert windows.indices.tolist() == [row[0] for row in rows]
    assert windows[-1]["x"].tolist() == (np.array(rows[-1])[:, None] + np.arange(14)).tolist()
    for shuffle in (False, True):
        batches = list(ShardDataset(windows, batch_size=7, shuffle=shuffle, shuffle_window=20_000, with_index=True))
        assert sorted(torch.cat([index for index, _ in batches]).tolist()) == list(range(len(rows)))
        for index, batch in batches:
            assert batch["id"].tolist() == [rows[at] for at in index]
            assert torch.equal(batch["x"][..., 3], batch["id"] + 3.0)


def test_a_window_is_what_a_batch_of_its_samples_is(tmp_path, format):
    samples = [
        {
            "number": n,
            "widened": n if n % 2 else n / 4,
            "gaps": None if n % 4 == 0 else n / 2,
            "text": "é\0" * n,
            "note": None if n in (0, 4, 5) else "x" * (n % 3),
            "frame": bytes(n),
            "photo": None if n < 7 else bytes(n),
            "day": date(2020, 1, n + 1),
            "time": np.datetime64("2020-01-01") + n,
            "list": [n, 2 * n, 7],
            "inner": (Point(np.int16(n), torch.full((2, 0), n)), {"half": torch.full((2,), n, dtype=torch.bfloat16)}),
            "nothing": None,
        }
        for n in range(9)
    ]
    write(tmp_path / "store", samples, format=format)
    store = shardstore.open(tmp_path / "store", classes=[Point])
    windows = store.windows(3, stride=3)
    assert_same(list(windows), list(ShardDataset(store, batch_size=3)))
    assert_same(list(shardstore.open(list(map(str, [copied(windows, tmp_path)])), classes=[Point])), list(windows))
    (batch,) = ShardDataset(windows, batch_size=3)
    assert batch["text"][1] == [samples[n]["text"] for n in (1, 4, 7)]
    assert batch["note"] == [[None, "", ""], ["x", None, "x"], ["xx", None, "xx"]]
    assert shardstore.open(windows, fields=["photo"])[2] == {"photo": [None, bytes(7), bytes(8)]}


def copied(store, folder):
    shardstore.convert(store, folder / "copy", workers=0)
    return folder / "copy"


def test_shapes_may_change_between_runs_and_not_within_one(tmp_path):
    store = write(tmp_path, ({"clip": f"c{n // 4}", "x": np.full((2 + n // 4, 3), n)} for n in range(12)))
    windows = shardstore.open(store, fields=["x"]).windows(3, by="clip")
    assert windows.shapes("x").tolist() == [[3, rows, 3] for rows in (2, 2, 3, 3, 4, 4)]
    assert [window["x"][:, -1, 0].tolist() for window in windows][3:5] == [[5, 6, 7], [8, 9, 10]]
    (batch,) = ShardDataset(windows, batch_size=6, collate=shardstore.Pad(values=-1))
    assert batch["x"][:, 0, :, 0].tolist()[1:3] == [[1, 1, -1, -1], [4, 4, 4, -1]]
    assert len(store.windows(2, stride=2)) == 6
    with pytest.raises(ValueError, match="'x' changes its shape in the window that starts at sample 3"):
        store.windows(3)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"n": 1}, {"n": None}], "some samples have no 'n'"),
        ([{"n": 1}, {"n": 1, "more": 2}], "only some samples have 'more'"),
        ([{"n": 1}, {"n": "one"}], "'n' do not stack"),
        ([{"n": [1]}, {"n": [1, 2]}], "differ in length"),
        ([{"n": {1}}] * 2, "'n' is a set"),
        ([{1: 0, "1": 0}] * 2, "cannot be told apart"),
    ],
)
def test_what_does_not_stack_is_refused_at_once(tmp_path, samples, message):
    with pytest.raises(ValueError, match=message):
        write(tmp_path, samples).windows(2)


@pytest.mark.parametrize("firsts", [(0, 3), (3, 0)])
def test_the_labels_that_only_some_frames_have_are_left_out(tmp_path, firsts):
    pd = pytest.importorskip("pandas")
    with shardstore.Writer(tmp_path) as writer:
        for first in firsts:
            writer.add_rows(pd.DataFrame({"x": [1.0, 2.0, 3.0]}, index=pd.RangeIndex(first, first + 3)))
    store = shardstore.open(tmp_path)
    assert_same(store.windows(6)[0], next(iter(ShardDataset(store, batch_size=6))))


def test_series_that_take_turns_give_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="only 0 of the 300 samples .* in one piece"):
        series(tmp_path, np.arange(300) % 3).windows(4, by="episode")


@pytest.mark.parametrize("size", [(5, 6), (2, 5, 6)])
@pytest.mark.parametrize("chunks", [None, {"x": (4, 4)}])
def test_patches_of_windows_are_slices_of_them(tmp_path, monkeypatch, size, chunks):
    monkeypatch.setattr("shardstore.store.cut.base.GROUP_BYTES", 20_000)
    x = np.arange(9 * 8 * 11).reshape(9, 8, 11)
    store = write(tmp_path, ({"x": x[n], "t": n} for n in range(9)), chunks=chunks)
    patches = store.subset([5, 6, 7, 8, 0, 1, 2]).windows(3).patches(size, of="x")
    starts, corners = patches.indices, patches.corners
    for index, batch in ShardDataset(patches, batch_size=5, shuffle=True, with_index=True):
        for start, corner, got, times in zip(starts[index.numpy()], corners[index.numpy()], batch["x"], batch["t"]):
            assert got.tolist() == x[start : start + 3][..., *map(slice, corner, corner + size)].tolist()
            assert times.tolist() == list(range(start, start + 3))


@pytest.mark.parametrize("size", [(64, 64), (2, 64, 64)])
def test_a_patch_of_a_window_reads_only_its_tiles(tmp_path, size):
    frames = np.random.default_rng(0).integers(0, 256, (3, 512, 512), np.uint8)
    store = write(tmp_path, ({"x": frame} for frame in frames), chunks={"x": (64, 64)})
    data = ShardDataset(store.windows(2).patches(size, of="x", at=[(1, *(0, 64, 128)[-len(size) :])]), batch_size=1)
    assert np.array_equal(next(iter(data))["x"][0], frames[1:, 64:128, 128:192])
    assert data.stats["bytes_read"] < 3 * 64 * 64


def test_short_and_empty_stores_have_no_windows(tmp_path):
    store = numbered(tmp_path, 5)
    assert list(store.windows(6)) == list(ShardDataset(store[:0].windows(2), batch_size=2, shuffle=True)) == []
    with pytest.raises(ValueError, match="stride must be at least 1"):
        store.windows(2, stride=0)
    with pytest.raises(ValueError, match="has no field 'run'"):
        store.windows(2, by="run")


def test_a_shuffled_epoch_reads_at_most_twice_the_rows_and_mixes_runs(tmp_path):
    store = series(tmp_path, np.arange(100_000) // 500, codec="none")
    plain = ShardDataset(store, batch_size=4096)
    data = ShardDataset(store.windows(50, stride=5, by="episode"), batch_size=128, shuffle=True, shuffle_window="4MiB")
    assert np.median([len(batch["episode"].unique()) for batch in data]) > 50
    assert len(list(plain)) == 25
    assert plain.stats["bytes_read"] < data.stats["bytes_read"] < 2 * plain.stats["bytes_read"]


def test_one_long_text_spoils_neither_the_memory_nor_the_shuffle(tmp_path):
    count = 40_000
    notes = ["x" * (100_000 if n == 777 else 5) for n in range(count)]
    with shardstore.Writer(tmp_path) as writer:
        writer.add_rows({"run": np.arange(count) // 100, "x": np.zeros((count, 2)), "note": notes})
    store = shardstore.open(tmp_path)
    for cut in (store.windows(8, stride=4, by="run"), store.patches(1, of="x")):
        batch = next(iter(ShardDataset(cut, batch_size=64, shuffle=True, memory="80MiB")))
        assert len(batch["run"].unique()) > 45


def test_overlapping_windows_are_each_the_callers_own(tmp_path):
    windows = numbered(tmp_path, 20).windows(4)
    for source in (windows, ShardDataset(windows), ShardDataset(windows, shuffle=True)):
        for window in source:
            assert window["x"].min() >= 0
            window["x"].fill_(-1)


def test_the_chosen_columns_of_records_stay_chosen(tmp_path):
    records = np.array([(n, n / 2, -n) for n in range(5)], [("a", "i4"), ("b", "f8"), ("c", "i2")])
    write(tmp_path, records)
    store = shardstore.open(tmp_path, fields=["c", "a"])
    assert_same(store.windows(2)[0], next(iter(ShardDataset(store, batch_size=2))))
