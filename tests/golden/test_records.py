"""Stores that 0.1.0 converted, with their sources. Their records still serve for reruns, appends and verifying."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardstore import ShardstoreError, convert
from tests.cli.run import run
from tests.conversion.legacy import files_of, ids

PLAIN = {"split": "rows", "fields": ["x", "id"], "format": "webdataset"}


def doubled(batch):
    return batch | {"x": 2 * batch["x"]}


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "records_v1", tmp_path / "copy"))


def save(number, name=None):
    batch = {"id": np.arange(4) + 4 * number, "x": np.full((4, 2), number, "f4"), "y": np.zeros(4, "i1")}
    Path(f"batches/{name or number}.pkl").write_bytes(pickle.dumps(batch))


def test_a_rerun_an_append_and_verifying_know_the_sources():
    assert len(convert("batches", "plain", **PLAIN)) == 12
    save(3)
    store = convert("batches", "plain", append=True, **PLAIN)
    assert ids(store) == list(range(16))
    assert list(store[15]) == list(store[0]) == ["id", "x"]  # 0.1.0 kept the source's order
    assert "Every value of 4 sources" in run("verify", "plain", "--against", "batches")
    save(9, "1")
    with pytest.raises(ShardstoreError, match=r"1\.pkl: it has changed"):
        convert("batches", "plain", append=True, **PLAIN)


def test_a_transform_is_known_by_what_it_makes():
    options = {"split": "rows", "format": "webdataset"}
    assert len(convert("batches", "doubled", transform=doubled, **options)) == 12
    save(3)
    for other in (None, lambda batch: batch | {"x": batch["x"] + 1}):
        with pytest.raises(ShardstoreError):
            convert("batches", "doubled", transform=other, append=True, **options)
    store = convert("batches", "doubled", transform=doubled, append=True, **options)
    assert (ids(store), store[15]["x"][0]) == (list(range(16)), 6)


def test_a_copy_remembers_the_sources_and_not_their_folders():
    convert("plain", "new")
    assert not any(b"legacy" in data for data in files_of(Path("new")).values())
    assert len(convert("batches", "new", split="rows", fields=["id", "x"], append=True)) == 12


def test_fields_that_were_named_otherwise_then_are_not_mixed_in():
    Path("batches/9.pkl").write_bytes(pickle.dumps({"id": [1], "x": [1], "y": [1], "__attrs__": "{}"}))
    before = files_of(Path("plain"))
    with pytest.raises(ShardstoreError, match=r"0\.1\.0 made it.*__attrs__"):
        convert("batches", "plain", append=True, **PLAIN)
    assert files_of(Path("plain")) == before
