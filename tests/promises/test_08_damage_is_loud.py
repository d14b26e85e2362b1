"""Promise 8: a missing, short, altered or swapped file is a CorruptStoreError that names it."""

import re

import numpy as np
import pytest

import shardstore
from shardstore import CorruptStoreError
from tests.cli.run import run
from tests.conversion.legacy import dump, files_of
from tests.stores import assert_same

pytestmark = pytest.mark.usefixtures("engine")


def make(folder, format, seed):
    """Two shards, with fixed, ragged and pooled values and two structures in each."""
    rng = np.random.default_rng(seed)
    samples = [
        {"x": rng.random(40), "ragged": rng.random(n % 4 + 1)} | ({"rare": rng.random(2)} if n % 2 else {})
        for n in range(8)
    ]
    sources = [dump(folder / "a.pkl", *samples[:4]), dump(folder / "b.pkl", *samples[4:])]
    for source in sources:
        shardstore.convert(source, folder / "store", format=format, append=True)
    return folder / "store", samples


def flipped(data, position):
    changed = bytearray(data)
    changed[position] ^= 1
    return bytes(changed)


DAMAGE = {
    "deleted": lambda data, twin: None,
    "emptied": lambda data, twin: b"",
    "cut": lambda data, twin: data[:-1],
    "halved": lambda data, twin: data[: len(data) // 2],
    "extended": lambda data, twin: data + b"\0",
    "altered at the start": lambda data, twin: flipped(data, 0),
    "altered in the middle": lambda data, twin: flipped(data, len(data) // 3),
    "altered at the end": lambda data, twin: flipped(data, -1),
    "swapped with another store's": lambda data, twin: twin,
}


def check_loud(path, samples, names):
    """verify names every file. A read names one too, or does not need the bad bytes and is right."""
    with pytest.raises(CorruptStoreError) as caught:
        shardstore.open(path).verify()
    assert any(name in str(caught.value) for name in names)
    try:
        assert_same(list(shardstore.open(path)), samples)
    except CorruptStoreError as error:
        return any(name in str(error) for name in names) or pytest.fail(str(error))
    return False


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_file_in_turn(tmp_path, format, damage):
    path, samples = make(tmp_path / "ours", format, 0)
    twins = files_of(make(tmp_path / "theirs", format, 1)[0])
    for name, data in files_of(path).items():
        changed = DAMAGE[damage](data, twins[name])
        if changed == data:
            continue
        (path / name).unlink() if changed is None else (path / name).write_bytes(changed)
        # Another store's manifest is sound in itself, and every other file then looks wrong.
        names = [".index"] if changed is twins["manifest.json"] else [name]
        stopped_a_read = check_loud(path, samples, names)
        only_for_others = name.endswith("zarr.json") or name.startswith("sources/")
        assert stopped_a_read or only_for_others or damage.startswith("altered"), name
        (path / name).write_bytes(data)


def test_files_of_two_shards_that_trade_places(tmp_path, format):
    path, samples = make(tmp_path, format, 0)
    files = files_of(path)
    for name in filter(lambda name: "/0001" in name, files):
        other = name.replace("/0001", "/0002")
        if files[name] != files[other]:
            (path / name).write_bytes(files[other])
            (path / other).write_bytes(files[name])
            check_loud(path, samples, [name, other])
            (path / name).write_bytes(files[name])
            (path / other).write_bytes(files[other])


def test_verify_names_every_bad_file(tmp_path, format):
    path, _ = make(tmp_path, format, 0)
    bad = [name for name in files_of(path) if not name.endswith((".index", "manifest.json"))]
    for name in bad:
        (path / name).write_bytes(flipped((path / name).read_bytes(), 5))
    report = run("verify", path, status=1)
    assert [name for name in bad if name not in report] == []


def test_damage_stops_streaming_and_a_conversion_of_the_store(tmp_path, format):
    path, _ = make(tmp_path, format, 0)
    file = max(path.glob("shards/0002*.tar" if format == "webdataset" else "shards/0002*/x/c*"))
    file.write_bytes(flipped(file.read_bytes(), 600))
    with pytest.raises(CorruptStoreError, match=re.escape(str(file))):
        list(shardstore.ShardDataset(path))
    with pytest.raises(shardstore.SourceError, match=re.escape(str(file))):
        shardstore.convert(path, tmp_path / "copy")
