"""Promise 2: nothing that a file names is run or imported, and a store holds no pickle."""

import gzip
import io
import os
import pickle
import sys
import tarfile

import numpy as np
import pytest
import torch

import shardstore
from tests.cli.run import run
from tests.conversion.legacy import dump
from tests.stores import write

from .samples import Molecule, Point, kinds, python_values


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def save_in_array(value, path):
    with path.open("wb") as file:
        np.save(file, np.array([value], object))


@pytest.mark.parametrize("save", [lambda value, path: dump(path, value), torch.save, save_in_array])
def test_a_call_is_made_only_with_trust(tmp_path, format, save):
    source, sprung = tmp_path / "data", tmp_path / "sprung"
    save({"x": Trap(sprung)}, source)
    assert "mkdir" in run("peek", source)
    with pytest.raises(shardstore.SourceError, match=r"mkdir.*trust=True"):
        shardstore.convert(source, tmp_path / "store", format=format)
    assert not sprung.exists()
    shardstore.convert(source, tmp_path / "store", format=format, trust=True)
    sprung.rmdir()
    assert "--trust" in run("verify", tmp_path / "store", "--against", source, status=1)
    assert not sprung.exists()


def test_a_module_that_a_file_names_is_never_imported(tmp_path, format, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    data = pickle.dumps([Molecule(x=1), Molecule], 2).replace(Molecule.__module__.encode(), b"named_by_a_file")
    (tmp_path / "a.pkl").write_bytes(data)
    store = shardstore.convert(tmp_path / "a.pkl", tmp_path / "store", format=format, transform=list)
    assert (type(store[0][0]), store[0][0].x) == (shardstore.Record, 1)
    assert "named_by_a_file" not in sys.modules


def test_reading_a_store_unpickles_nothing(tmp_path, format, monkeypatch):
    samples = [*python_values(), np.array([None, "a"], object)]
    write(tmp_path / "store", samples, format=format)
    for name in ("load", "loads", "Unpickler", "_Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert len(list(shardstore.open(tmp_path / "store", classes=[Molecule, Point]))) == len(samples)


@pytest.mark.parametrize("kind", ["odd names", "objects"])
def test_no_tar_member_is_a_pickle_or_is_named_like_one(tmp_path, kind):
    samples = kinds().get(kind) or [*python_values(), np.array([None, "a"], object)]
    write(tmp_path, samples, format="webdataset")
    with tarfile.open(next(tmp_path.glob("shards/*.tar"))) as archive:
        for member in archive:
            assert member.name.split(".", 2)[2] in ("npy.gz", "txt.gz", "json.gz", "json", "npz")
            data = archive.extractfile(member).read()
            if member.name.endswith(".npy.gz"):
                np.load(io.BytesIO(gzip.decompress(data)), allow_pickle=False)
            elif member.name.endswith(".npz"):
                dict(np.load(io.BytesIO(data), allow_pickle=False))
