"""The Writer, and the shards that it cuts, in both formats."""

import numpy as np
import pytest

import shardstore
from shardstore import ShardstoreError, SourceError, Writer
from tests.conversion.legacy import files_of
from tests.stores import numbered, write

from . import reseal


def test_shards_are_filled_up_to_their_size(tmp_path, format):
    store = numbered(tmp_path, 1100, format=format, shard_size=10_000)  # 40 bytes a row
    assert [shard["samples"] for shard in reseal.read_manifest(tmp_path)["shards"]] == [250] * 4 + [100]
    assert [sample["id"] for sample in store] == list(range(1100))


@pytest.mark.parametrize("shard_size", [1, "1MB"])
def test_an_array_may_be_reused_after_add(tmp_path, format, shard_size):
    buffer = np.zeros((2, 3))
    with Writer(tmp_path, format=format, shard_size=shard_size) as writer:
        for add in (writer.add, writer.add_rows, writer.add):
            buffer += 1
            add(buffer)
    assert [sample.max() for sample in shardstore.open(tmp_path)] == [1, 2, 2, 3]


def test_the_same_samples_give_the_same_bytes(tmp_path, format):
    for name in "ab":
        write(tmp_path / name, [{"x": np.arange(n), f"own{n}": 1} for n in range(9)], format=format)
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")


def test_a_store_may_be_empty_and_grow(tmp_path, format):
    assert list(write(tmp_path, [], format=format)) == []
    assert list(write(tmp_path, [None, ()], append=True)) == [None, ()]


def test_a_refused_sample_does_not_spoil_the_others(tmp_path):
    with Writer(tmp_path) as writer:
        writer.add(1)
        with pytest.raises(SourceError, match="sample 1"):
            writer.add({"stream": (n for n in "ab")})
        writer.add(2)
    assert list(shardstore.open(tmp_path)) == [1, 2]


def test_rows_that_went_in_only_in_part_are_not_committed(tmp_path):
    with pytest.raises(ShardstoreError, match="part-way"), Writer(tmp_path) as writer, pytest.raises(SourceError):
        writer.add_rows([*range(9), (n for n in "ab")])
    assert not any(tmp_path.iterdir())


def test_a_writer_needs_its_with_block(tmp_path):
    with pytest.raises(ValueError, match="with block"):
        Writer(tmp_path).add(1)
