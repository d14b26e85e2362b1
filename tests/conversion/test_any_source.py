"""Readers, mappings of sources, and open stores."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

import shardstore
from shardstore import ShardstoreError, SourceError, convert
from shardstore.sources import job
from tests.cli.run import run

from .legacy import batches, dump, files_of, ids, rows_of

LINES = ["--reader", "tests.conversion.test_any_source:lines"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(path):
    for line in Path(path).read_text().split():
        yield {"id": int(line), "file": Path(path).name}


def write(**texts):
    Path("in").mkdir(exist_ok=True)
    for name, text in texts.items():
        Path("in", name.replace("_", ".")).write_text(text)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reader_gets_every_file_but_notes(workers):
    write(a_csv="1 2", b_zip="3", c="4", README_md="x", LICENSE="x", _hidden="x")
    store = convert("in", "s", reader=lines, workers=workers, shard_size=2)
    assert [tuple(one.values()) for one in store] == [(1, "a.csv"), (2, "a.csv"), (3, "b.zip"), (4, "c")]
    assert "Every value of 3 sources" in run("verify", "s", "--against", "in", *LINES)
    assert "with --reader" in run("verify", "s", "--against", "in", status=1)


def test_a_reader_has_reruns_appends_and_skipping():
    write(a="1", b="bad")
    with pytest.raises(SourceError, match=r"in/b: the reader raised ValueError.*line \d+ of"):
        convert("in", "s", reader=lines)
    run("convert", "in", "s", "--on-error", "skip", *LINES)
    write(b="2", c="3")
    assert ids(convert("in", "s", reader=lines, append=True)) == [1, 2, 3]
    before = files_of(Path("s"))
    assert ids(convert(shutil.copytree("in", "copy"), "s", reader=lines, append=True)) == [1, 2, 3]
    with pytest.raises(ShardstoreError, match="made with the reader lines"):
        convert("in", "s", reader=lambda path: [0], append=True)
    assert files_of(Path("s")) == before


def test_a_remote_file_comes_under_its_own_name(tmp_path):
    fsspec.filesystem("memory").pipe(f"{tmp_path}/in/x.txt", b"7")
    assert list(convert(f"memory://{tmp_path}/in", "s", reader=lines)) == [{"id": 7, "file": "x.txt"}]


def test_a_reader_that_returns_an_object_is_refused():
    write(a="1")
    with pytest.raises(SourceError, match="must yield"):
        convert("in", "s", reader=lambda path: {"x": 1})


def save(side, *counts, first=0, names=None):
    Path(side).mkdir(exist_ok=True)
    for number, count in enumerate(counts):
        values = np.arange(first, first + count)
        np.save(f"{side}/{names[number] if names else first}.npy", np.stack([values] * 3, 1) if side == "x" else values)
        first += count


def pairs(store):
    assert all((sample["x"] == sample["y"]).all() for sample in store)
    return [int(sample["y"]) for sample in store]


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("cuts", [(30, 70), (50, 50), (100,), (1, 0, 98, 1)])
def test_sides_are_paired_by_rows_however_they_are_cut(cuts, transform, monkeypatch):
    for module in (job, "shardstore.libraries.numpy.files"):
        monkeypatch.setattr(*([f"{module}.PIECE_BYTES"] if isinstance(module, str) else [module, "PIECE_BYTES"]), 200)
    save("x", 30, 70, names="abcd")
    save("y", *cuts, names="abcd")
    for _ in range(2):
        assert pairs(convert({"x": "x", "y": "y"}, "s", split="rows", transform=transform)) == list(range(100))
    flags = ["--transform", "builtins:dict"] * bool(transform)
    assert "Every value" in run("verify", "s", "--against", "x=x", "y=y", *flags)


@pytest.mark.parametrize(("split", "counts"), [("rows", "x has 5, y has 4"), (None, "x has 2, y has 1")])
def test_unequal_sides_are_refused_and_never_skipped(split, counts):
    save("x", 2, 3)
    save("y", 4)
    with pytest.raises(SourceError, match=counts):
        convert({"x": "x", "y": "y"}, "s", split=split, on_error="skip")
    assert not Path("s").exists()


def test_an_append_takes_the_new_pairs_and_never_an_old_one():
    for count, first in ((4, 0), (6, 4)):
        save("x", count, first=first)
        save("y", count, first=first)
        run("convert", "x=x", "y=y/*.npy", "s", "--split", "rows", "--append")
    assert pairs(shardstore.open("s")) == list(range(10))
    save("x", 2, first=10)
    save("y", 1, 1, first=10)
    with pytest.raises(SourceError, match=r"has changed|only the new files"):
        convert({"x": "x", "y": "y"}, "s", split="rows", append=True)
    with pytest.raises(ShardstoreError, match="mapping of sources"):
        convert({"y": "x/10.npy", "x": "y/1?.npy"}, "s", split="rows", append=True)
    assert pairs(convert({"x": "x/10.npy", "y": "y/1?.npy"}, "s", split="rows", append=True)) == list(range(12))


def test_a_folder_with_an_equals_sign_is_no_mapping():
    dump(Path("year=2024/a.pkl"), 5)
    run("convert", "year=2024", "s")
    assert list(shardstore.open("s")) == [5]


def test_a_subset_is_copied_in_its_order_and_remembers_its_files(format):
    store = convert(batches(Path("in"), range(2)), "all", split="rows")
    for _ in range(2):
        assert ids(convert(store.subset([70, 3, 3, 9]), "s", format=format)) == [70, 3, 3, 9]
    with pytest.raises(ShardstoreError, match="already holds"):
        convert(store.subset([70, 3, 3, 8]), "s", format=format)
    assert ids(convert(batches(Path("in"), [2]), "s", split="rows", append=True)) == [70, 3, 3, 9, *rows_of([2])]
    for again in (store[:2], store):
        with pytest.raises(SourceError, match="could repeat"):
            convert(again, "s", append=True)
    with pytest.raises(SourceError, match="given twice"):
        convert([store[:2], store[:2]], "twice")
    assert "taken in part" in run("verify", "s", "--against", "in", status=1)
    with pytest.raises(ValueError, match="both a source and the destination"):
        convert(store[:2], "all", overwrite=True)


def test_an_open_store_gives_its_own_fields_and_snapshot():
    store = convert(batches(Path("in"), [0]), "all", split="rows")
    convert(batches(Path("in"), [1]), "all", split="rows", append=True)
    assert ids(convert(store, "a")) == rows_of([0])
    assert list(convert([shardstore.open(["all", "a"], fields=["id"])[99:101]], "b")) == [{"id": 99}, {"id": 0}]
    with pytest.raises(SourceError, match="could repeat"):
        convert(store[:5], "a", append=True)
    assert "x: array float64 [4]" in run("peek", "a")


def test_an_append_does_not_give_stored_files_other_partners():
    for side in "xy":
        save(side, 2, 2, first=2)
    convert({"x": "x", "y": "y"}, "s", split="rows")
    save("x", 2, first=0)
    with pytest.raises(SourceError, match="already, as a part of"):
        convert({"x": "x/0.npy", "y": "y/2.npy"}, "s", split="rows", append=True)


def test_sides_that_have_rows_only_together():
    frame = pd.DataFrame({"a": [1, 2, 3], "y": [4, 5, 6]}, index=[7, 0, 3])
    frame[["a"]].to_pickle("x.pkl")
    frame["y"].to_pickle("y.pkl")
    store = convert({"x": "x.pkl", "y": "y.pkl"}, "s", split="rows")
    assert store[2] == {"x": {"a": 3, "index": 3}, "y": 6}
    np.save("w.npy", np.arange(3))
    assert convert({"s": store, "w": "w.npy"}, "t", split="rows")[2] == {"s": store[2], "w": 2}
    with pytest.raises(ValueError, match="pairs the items"):
        convert({"x": "x.pkl", "y": "y.pkl"}, "u", split="items")
