"""Large parts of Zarr and torch sources: left out unread, or refused before anything is written."""

import pickle

import numcodecs
import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import TensorDataset

import shardstore


@pytest.mark.parametrize("split", [None, "rows"])
def test_fields_leave_out_an_array_that_is_past_the_limits(tmp_path, split):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("volume", shape=(100, 10**6, 10**6), chunks=(1, 1000, 1000), dtype="u1")
    group.create_array("y", data=np.arange(100))
    store = shardstore.convert(tmp_path / "a.zarr", tmp_path / "s", split=split, fields=["y"])
    assert np.ravel([sample["y"] for sample in store]).tolist() == [*range(100)]


@pytest.mark.timeout(30)
def test_rows_that_the_disk_cannot_take_are_refused_at_once(tmp_path):
    shared = np.eye(2000)
    torch.save(TensorDataset(torch.zeros(8_000_000).unfold(0, 4_000_000, 1)), tmp_path / "a.pt")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps([{"adj": shared} for _ in range(300_000)]))
    for name in ("a.pt", "b.pkl"):
        with pytest.raises(shardstore.SourceError, match="limit on disk space"):
            shardstore.convert(tmp_path / name, tmp_path / "s", split="rows")


@pytest.mark.parametrize("codec", [numcodecs.LZMA(), numcodecs.GZip(), numcodecs.BZ2()])
def test_a_damaged_chunk_is_called_damaged(tmp_path, codec):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(2000.0), zarr_format=2, compressors=codec)
    chunk = bytearray((tmp_path / "a.zarr/0").read_bytes())
    chunk[-6] ^= 255
    (tmp_path / "a.zarr/0").write_bytes(chunk)
    with pytest.raises(shardstore.SourceError, match="damaged"):
        shardstore.convert(tmp_path / "a.zarr", tmp_path / "s")
