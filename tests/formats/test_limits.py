"""A store from a stranger gives data or a ShardstoreError, quickly and in bounded memory."""

import json
import tarfile
import tracemalloc

import numpy as np
import pytest

import shardstore
from shardstore import CorruptStoreError, ShardstoreError
from shardstore.formats import index
from shardstore.store import manifest
from tests.launch import python
from tests.promises.samples import NAMES
from tests.stores import assert_same, write

from . import reseal


@pytest.fixture
def path(tmp_path, format):
    write(tmp_path / "store", [{"x": np.arange(3)}], format=format)
    return tmp_path / "store"


def test_fuzzed_manifests_and_indexes_give_data_or_a_clear_error(tmp_path):
    assert python("-m", "tests.formats.fuzz", tmp_path, 500).stdout == ""


def refused_within(path, memory, message):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptStoreError, match=message):
            shardstore.open(path)[0]
        assert tracemalloc.get_traced_memory()[1] < memory
    finally:
        tracemalloc.stop()


def test_a_huge_manifest_is_not_read_whole(path):
    with (path / "manifest.json").open("ab") as file:
        file.truncate(1 << 36)
    refused_within(path, 200 << 20, "larger than 64 MiB")


def test_a_manifest_of_brackets_is_not_parsed(path):
    reseal.write_manifest(path, reseal.read_manifest(path) | {"extra": [[]] * 1_000_000})
    refused_within(path, 20 << 20, "too many parts")
    (path / "manifest.json").write_bytes(b"[" * 100_000)
    refused_within(path, 20 << 20, "manifest.json")


def test_an_index_that_inflates_without_end_is_refused(path):
    header, pages = reseal.read_index(path)
    reseal.write_index(path, json.dumps(header).encode() + b" " * 30_000_000, pages)
    refused_within(path, 20 << 20, "too large")


def test_a_real_index_that_compresses_as_well_is_still_read(tmp_path, format):
    sample = {"[" * 3_000_000: 1}
    assert_same(write(tmp_path, [sample], format=format)[0], sample)


@pytest.mark.parametrize(
    ("module", "limit", "advice"), [(index, "MAX_HEADER_BYTES", "split"), (manifest, "MAX_BYTES", "shard_size")]
)
def test_what_a_reader_would_refuse_is_never_committed(tmp_path, monkeypatch, module, limit, advice):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(ShardstoreError, match=advice):
        write(tmp_path / "store", [{"x": 1}])
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("change", [{"version": 2}, {"requires": ["zarr", "teleport"]}])
def test_a_store_from_a_later_version_says_to_upgrade(path, change):
    reseal.write_manifest(path, reseal.read_manifest(path) | change)
    for use in (shardstore.open, lambda path: write(path, [1], overwrite=True)):
        with pytest.raises(ShardstoreError, match="Upgrade shardstore"):
            use(path)


@pytest.mark.parametrize("name", ["../other", "shards/../../other", "/etc/passwd", "shards//x", "shards/..\\x"])
def test_a_store_cannot_name_a_file_outside_itself(path, name):
    fields, (header, pages) = reseal.read_manifest(path), reseal.read_index(path)
    for change in ({"shards": [fields["shards"][0] | {"name": name}]}, {"records": [[name, 1, 1]]}):
        reseal.write_manifest(path, fields | change)
        with pytest.raises(CorruptStoreError, match="not a possible file name"):
            shardstore.open(path)
    reseal.write_manifest(path, fields)
    reseal.write_index(path, header | {"files": header["files"] | {f"/{name}": [1, ""]}}, pages)
    with pytest.raises(CorruptStoreError, match="not a possible file name"):
        shardstore.open(path).verify()


def test_field_names_never_leave_their_shard(tmp_path, format):
    sample = {name: {name: np.ones(300)} for name in NAMES}
    assert_same(write(tmp_path / "a" / "b" / "store", [sample], format=format)[0], sample)
    for file in filter(lambda file: file.is_file(), tmp_path.rglob("*")):
        parts = file.relative_to(tmp_path / "a" / "b" / "store").parts
        assert parts == ("manifest.json",) or (parts[1].startswith("0001-0000.") and len(parts) <= 4)
        assert str(file).isprintable()
        if file.suffix == ".tar":
            with tarfile.open(file) as archive:
                assert all("/" not in name and name.isprintable() for name in archive.getnames())
