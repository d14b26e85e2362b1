"""A store opens as it was after each commit."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardstore
from shardstore import ShardDataset
from shardstore.store.store import view_of
from tests.cli.run import run
from tests.conversion.legacy import batches
from tests.golden.release_0_2 import stores
from tests.stores import assert_same, ids_of, numbered, write

GOLDEN = Path(__file__).parents[1] / "golden"


def schema_of(store):
    schema = view_of(store).catalog.schema
    return schema.tallies, schema.keys, set(schema.classes), schema.complete


@pytest.mark.parametrize("name", [name for name in stores.ENCODINGS if name != "huge"])
def test_a_version_has_the_samples_and_the_schema_that_it_had(tmp_path, name):
    before = write(tmp_path, stores.ENCODINGS[name](), shard_size=3000)
    write(tmp_path, [{"id": 0.5, "x": np.ones(1, np.float32), "mixed": [0.5, 1, None, 2], "new": 1}], append=True)
    again = shardstore.open(tmp_path, version=before.version)
    assert again.version == before.version == view_of(again).identity != shardstore.open(tmp_path).version
    assert schema_of(again) == schema_of(before)
    assert repr(again[-1]) == repr(before[-1])
    assert len(again) == len(before)
    again.verify()


def test_later_samples_have_no_say_in_a_batch(tmp_path):
    before = numbered(tmp_path / "s", 500, shard_size=2000)
    write(tmp_path / "s", [{"id": 0.5, "x": np.ones(8)}], append=True)
    shutil.copytree(tmp_path / "s", tmp_path / "copy")
    again = pickle.loads(pickle.dumps(shardstore.open(tmp_path / "copy", version=before.version)))
    assert schema_of(again) == schema_of(before)
    assert_same(*(list(ShardDataset(store, batch_size=64, shuffle=True)) for store in (again, before)))
    assert len(shardstore.convert(again, tmp_path / "fixed")) == 500


@pytest.mark.parametrize("folder", ["v1/{}", "release_0_2/files/stores/{}-appended"])
def test_the_stores_of_earlier_releases_open_at_each_version(folder, format):
    url = GOLDEN / folder.format(format)
    facts, whole = json.loads(run("info", url, "--json")), shardstore.open(url)
    assert facts["version"] == facts["versions"][-1]["version"] == whole.version
    assert len({one["samples"] for one in facts["versions"]}) == 3
    for one in facts["versions"]:
        store = shardstore.open(url, version=one["version"])
        assert (len(store), store.version) == (one["samples"], one["version"])
        assert repr(store[-1]) == repr(whole[len(store) - 1])
        assert one["version"] in run("info", url)


def test_a_version_has_only_the_records_of_its_time(tmp_path):
    batches(tmp_path / "old", range(2))
    before = shardstore.convert(tmp_path / "old", tmp_path / "s")
    batches(tmp_path / "old", [2])
    (tmp_path / "old" / "bad.pkl").write_bytes(b"\x80\x04 no pickle")
    with pytest.warns(UserWarning, match="skipped"):
        assert shardstore.convert(tmp_path / "old", tmp_path / "s", append=True, on_error="skip").skipped
    assert shardstore.open(tmp_path / "s", version=before.version).skipped == []


def test_a_store_that_began_empty(tmp_path):
    empty = write(tmp_path, [])
    numbered(tmp_path, 3, append=True)
    assert len(shardstore.open(tmp_path, version=empty.version)) == 0


def test_a_version_that_is_not_there_is_an_error(tmp_path):
    old, new = numbered(tmp_path, 3), numbered(tmp_path, 4, overwrite=True)
    with pytest.raises(ValueError, match=rf"no version '{old.version}'.* {new.version} \(4 samples\)"):
        shardstore.open(tmp_path, version=old.version)
    with pytest.raises(TypeError, match=r"store\.version"):
        shardstore.open(tmp_path, version=1)
    with pytest.raises(ValueError, match="paths or URLs"):
        shardstore.open(new, version=new.version)
    with pytest.raises(ValueError, match="2 were given"):
        shardstore.open([tmp_path, tmp_path], version=new.version)


@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("part", [slice(None), slice(5, 35, 2)])
def test_a_state_that_an_append_spoils_names_the_version_to_open(tmp_path, names, part):
    def dataset(seed=0, **options):
        store = shardstore.open([tmp_path / name for name in names], **options)
        return ShardDataset(store[part], batch_size=4, shuffle=True, seed=seed)

    for name in [*names, "a"]:
        numbered(tmp_path / name, 20, append=True)
    running = iter(data := dataset())
    next(running)
    state = data.state_dict()
    with pytest.raises(ValueError, match="Build the dataset as it was"):
        dataset(seed=1).load_state_dict(state)
    for name in ["a", names[-1]]:
        numbered(tmp_path / name, 7, append=True)
    with pytest.raises(ValueError, match="appended") as raised:
        dataset().load_state_dict(state)
    resumed = dataset(version=re.search('version="(.*)"', str(raised.value))[1])
    resumed.load_state_dict(state)
    assert ids_of(resumed) == ids_of(running)
