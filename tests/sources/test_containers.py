import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile
import zlib

import lz4.frame
import numpy as np
import pytest
import scipy.sparse
import torch
import webdataset
import zarr
from backports import zstd

from shardstore.errors import SourceError
from shardstore.libraries.dgl.parts import import_dgl
from shardstore.libraries.numpy import files as npy
from shardstore.sources import job
from shardstore.sources.readers import zarrs
from tests.stores import assert_same

from .helpers import light, read, written
from .specimens import dgl_graph, dgl_hetero

COMPRESSORS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "zstd": zstd.compress,
    "lz4": lz4.frame.compress,
}


def tar_of(members, mode="w", **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, **options) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.LNKTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file.getvalue()


ARCHIVERS = {
    "tar": tar_of,
    "gnu tar": lambda members: tar_of(members, format=tarfile.GNU_FORMAT),
    "tar.gz": lambda members: tar_of(members, "w:gz"),
    "zip": zip_of,
    "stored zip": lambda members: zip_of(members, zipfile.ZIP_STORED),
    "bz2 zip": lambda members: zip_of(members, zipfile.ZIP_BZIP2),
    "lzma zip": lambda members: zip_of(members, zipfile.ZIP_LZMA),
    "tar in tar.gz": lambda members: tar_of([("inner.tar", tar_of(members))], "w:gz"),
}


@pytest.fixture
def small_slabs(monkeypatch):
    for module in (npy, zarrs, job):
        monkeypatch.setattr(module, "PIECE_BYTES", 1000)


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_compressed_streams_in_a_row_are_all_read(tmp_path, compress):
    values = [np.random.default_rng(0).random(20_000), np.zeros(1_000_000), "end"]
    content = b"".join(compress(pickle.dumps(value, protocol)) for value, protocol in zip(values, (4, 5, 0)))
    assert_same(read(written(tmp_path, content)), values)


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_compressed_stream_without_its_last_byte_is_refused(tmp_path, compress):
    with pytest.raises(SourceError, match="truncated"):
        read(written(tmp_path, compress(pickle.dumps([1]))[:-1]))


@pytest.mark.parametrize("pack", ARCHIVERS.values(), ids=ARCHIVERS)
def test_members_come_in_natural_order_and_clutter_is_reported(tmp_path, pack):
    saved, folder, skipped = io.BytesIO(), "long" * 40, []
    torch.save(torch.ones(2), saved)
    members = [
        (f"{folder}/b10.pkl", pickle.dumps(bytes(100_000))),
        (f"{folder}/b3.pt", saved.getvalue()),
        ("README.md", b"About"),
        (f"{folder}/._b1.pkl", b"\0"),
        (f"{folder}/b1.pkl.gz", gzip.compress(pickle.dumps(1))),
    ]
    assert_same(read(written(tmp_path, pack(members)), on_skip=skipped.append), [1, torch.ones(2), bytes(100_000)])
    assert sorted(entry.source.rpartition("/")[2].rpartition(" ")[2] for entry in skipped) == ["._b1.pkl", "README.md"]


@pytest.mark.parametrize("pack", ARCHIVERS.values(), ids=ARCHIVERS)
@pytest.mark.parametrize("content", [b"", pickle.dumps([1, 2])[:-2], bytes(50)])
def test_a_damaged_member_is_named(tmp_path, pack, content):
    with pytest.raises(SourceError, match=r"data\.pkl: .*part_2: "):
        read(written(tmp_path, pack([("part_1", pickle.dumps(1)), ("part_2", content)])))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_hard_link_is_its_target_again(tmp_path, mode):
    members = [("b.pkl", pickle.dumps("b")), ("c.pkl", pickle.dumps("c")), ("a.pkl", "b.pkl"), ("d.pkl", "b.pkl")]
    assert read(written(tmp_path, tar_of(members, mode))) == ["b", "b", "c", "b"]


def test_joined_tars_are_both_read(tmp_path):
    assert read(written(tmp_path, tar_of([("a.pkl", b"K\1.")]) + tar_of([("b.pkl", b"K\2.")]))) == [1, 2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda t: t[:1024],
        lambda t: t[:1100],
        lambda t: t[:1024] + bytes(512) + t[1536:],
        lambda t: t[:1024] + b"x" + t[1025:],
    ],
    ids=["cut at a header", "cut in a header", "header zeroed", "header altered"],
)
def test_a_damaged_tar_does_not_just_end(tmp_path, damage):
    with pytest.raises(SourceError):
        read(written(tmp_path, damage(tar_of([(f"{name}.pkl", pickle.dumps(name)) for name in "abc"]))))


def test_an_altered_tensor_fails_its_checksum(tmp_path):
    torch.save(torch.full((8,), 65, dtype=torch.uint8), tmp_path / "a.pt")
    with pytest.raises(SourceError, match="CRC"):
        read(written(tmp_path, (tmp_path / "a.pt").read_bytes().replace(b"AAAAAAAA", b"AAAABAAA")))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_webdataset_samples_are_dicts(tmp_path, name):
    samples = [
        {
            "__key__": key,
            "cls": 3,
            "json": {"a": [1]},
            "pth": torch.ones(2),
            "pyd": {1},
            "txt": "é",
            "x.npy": np.ones(2),
        }
        for key in ("z/9", "a/1")
    ]
    with webdataset.TarWriter(str(tmp_path / name)) as writer:
        for sample in samples:
            writer.write({**sample, "y.jpg": b"\xff\xd8"})
    assert_same(read(tmp_path / name), [{**sample, "y.jpg": b"\xff\xd8"} for sample in samples])


def test_numbered_files_are_not_one_webdataset_sample(tmp_path):
    assert read(written(tmp_path, tar_of([(f"batch.{n}.pkl", pickle.dumps(n)) for n in range(3)]))) == [0, 1, 2]


def test_numpy_files_come_back_the_same(tmp_path):
    values = {"c": np.arange(6).reshape(2, 3), "f": np.ones((2, 3), ">f4", "F"), "é": np.zeros(2, [("é", "i2")])}
    for name, value in {**values, "z": {"a": 1}}.items():
        np.save(tmp_path / f"{len(list(tmp_path.iterdir()))}{name}", value)
    np.savez_compressed(tmp_path / "8", **values)
    scipy.sparse.save_npz(tmp_path / "9", matrix := scipy.sparse.coo_array(np.eye(2)))
    assert_same(read(tmp_path), [*values.values(), {"a": 1}, values, matrix])


@pytest.mark.parametrize("order", "CF")
def test_a_large_npy_comes_in_slabs(tmp_path, small_slabs, order):
    np.save(tmp_path / "a", array := np.arange(3000).reshape((500, 2, 3), order=order))
    slabs = light(tmp_path, piecewise=True)
    assert max(slab.nbytes for slab in slabs) <= 1000
    assert_same(np.concatenate(slabs), array)
    assert len(light(tmp_path)) == 1


@pytest.mark.parametrize("kind", ["npz", "compressed npz", 2, 3])
def test_large_groups_of_arrays_come_in_slabs(tmp_path, small_slabs, kind):
    values = {"scale": np.array(2.5), "x": np.arange(3000.0).reshape(1000, 3), "y": np.arange(1000)}
    if isinstance(kind, str):
        (np.savez if kind == "npz" else np.savez_compressed)(tmp_path / "a", **values)
    else:
        group = zarr.open_group(tmp_path / "a", zarr_format=kind)
        for name, value in values.items():
            group.create_array(name, data=value, chunks=(100, 3)[: value.ndim])
    slabs = light(tmp_path, piecewise=True)
    assert len(slabs) >= 10
    assert_same(
        {name: np.concatenate([s[name] for s in slabs]) if name != "scale" else slabs[-1][name] for name in values},
        values,
    )


def test_arrays_of_different_lengths_come_whole(tmp_path, small_slabs):
    np.savez(tmp_path / "a", x=np.ones(900), y=np.ones(901))
    assert len(light(tmp_path, piecewise=True)) == 1


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_groups_become_dicts_and_keep_their_attributes(tmp_path, version):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=version)
    group.create_group("inner").create_array("x", data=np.eye(2)).attrs["unit"] = "m"
    group.create_array("names", shape=(1,), dtype=str)[:] = ["é"]
    zarr.create_array(tmp_path / "b.zarr", data=np.arange(3), zarr_format=version)
    expected = {"inner": {"x": np.eye(2)}, "names": np.array(["é"], "T"), "__attrs__": '{"/inner/x": {"unit": "m"}}'}
    assert_same(read(tmp_path), [expected, np.arange(3)])


def test_a_zarr_codec_that_runs_code_is_refused(tmp_path):
    zarr.create_array(tmp_path / "a", data=np.arange(3), zarr_format=2)
    metadata = tmp_path / "a" / ".zarray"
    metadata.write_text(json.dumps({**json.loads(metadata.read_text()), "filters": [{"id": "pickle"}]}))
    with pytest.raises(SourceError, match=r"codec pickle.*trust=True"):
        read(tmp_path)


@pytest.mark.parametrize("formats", [None, "csr", "csc", ["coo", "csr", "csc"]])
def test_saved_dgl_graphs_come_back_the_same(tmp_path, formats):
    graphs, labels = [dgl_graph(4), dgl_hetero(2)], {"y": torch.tensor([1.0, 2.0])}
    import_dgl().save_graphs(str(tmp_path / "a.bin"), graphs, labels, formats)
    assert_same(read(tmp_path), [(graphs, labels)])
