"""`verify --against` compares values, and says what it has not proved."""

import os
import shutil

import numpy as np
import pytest

from shardstore import convert
from tests.cli.run import run
from tests.launch import python

from .legacy import SMALL, batch, batches, dump


def against(dest, *arguments, status=0):
    return run("verify", dest, "--against", *arguments, status=status)


@pytest.mark.parametrize("split", [None, "items", "rows"])
def test_copies_and_renamed_sources_are_compared_too(sources, dest, format, split):
    convert(sources, dest, split=split, format=format, shard_size=5000)
    copy = shutil.copytree(sources, sources.with_name("copy"))
    (copy / "batch_3.pkl").rename(copy / "renamed.pkl")
    for folder in (sources, copy):
        assert "Every value of 6 sources" in against(dest, folder)


def test_one_changed_bit_is_found_under_an_unchanged_size_and_time(sources, dest, format):
    convert(sources, dest, format=format, split="rows")
    path, changed = sources / "batch_2.pkl", batch(2)
    before = path.stat()
    changed["x"][7, 1] = np.nextafter(changed["x"][7, 1], 2)
    os.utime(dump(path, changed), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "batch_2.pkl: sample 107 of the store differs in the field x" in against(dest, sources, status=1)


def test_every_source_that_differs_is_named(sources, dest):
    (sources / "batch_0.pkl").write_bytes(b"\x80\x04")
    with pytest.warns(UserWarning, match="skipped"):
        convert(sources, dest, on_error="skip", **SMALL)
    dump(sources / "batch_1.pkl", batch(1, 49))
    dump(sources / "batch_2.pkl", batch(2), batch(2))
    dump(sources / "batch_3.pkl", batch(3) | {"id": batch(3)["id"].astype("i4")})
    lines = against(dest, batches(sources, [6]), status=1).splitlines()[-5:]
    causes = {0: "skipped", 1: "fewer samples", 2: "more samples", 3: "dtypes", 6: "not one of the sources"}
    for line, (number, cause) in zip(lines, causes.items(), strict=True):
        assert f"batch_{number}.pkl" in line
        assert cause in line


def test_what_the_store_lacks_on_purpose_is_said(sources, dest):
    (sources / "README.md").write_text("notes")
    convert(sources, dest, fields=["x"], transform=dict)
    assert "Pass the same one with --transform" in against(dest, sources, status=1)
    text = against(dest, sources, "--transform", "builtins:dict")
    assert all(caveat in text for caveat in ("left any others out", "after the transform", "README.md"))


def test_sets_compare_equal_in_another_process(tmp_path, dest):
    source = dump(tmp_path / "a.pkl", {"tags": set("abcdefgh"), frozenset("xyz"): {("a", 1), ("b", 2), None}})
    python("-m", "shardstore", "convert", source, dest, env={"PYTHONHASHSEED": "1"})
    python("-m", "shardstore", "verify", dest, "--against", source, env={"PYTHONHASHSEED": "2"})


@pytest.mark.parametrize("name", ["a.zarr/labels.csv", "a.store/more.pkl", "out/shards/more.pkl", "license-plates.txt"])
def test_data_that_lies_inside_a_source_or_the_store_is_not_passed_over(sources, name):
    import zarr

    zarr.save_array(sources / "a.zarr", np.arange(3))
    convert(dump(sources.parent / "other.pkl", 1), sources / "a.store")
    (sources / "LICENSE-MIT").touch()
    convert(sources, sources / "out")
    against(sources / "out", sources)
    (sources / name).write_text("1,2")
    assert name in against(sources / "out", sources, status=1)
