"""Stores that 0.2.0 converted and appended to. Their records still serve for reruns, appends and verifying."""

import shutil
from pathlib import Path

import pytest

import shardstore
from shardstore import ShardstoreError, convert
from tests.cli.run import run
from tests.conversion.legacy import files_of, ids
from tests.golden.release_0_2 import conversions
from tests.golden.release_0_2.conversions import CHANGES, CONVERSIONS, ROWS
from tests.golden.release_0_2.states import FILES
from tests.golden.release_0_2.write import save_sources


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Return a function that copies a store to the working folder, which has the sources."""
    monkeypatch.chdir(tmp_path)
    for name in ("batches", "lists", "ids", "images"):
        shutil.copytree(FILES / "records" / name, name)
    return lambda name: Path(shutil.copytree(FILES / "records" / name, name))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_the_same_call_goes_on_and_another_is_refused(name, copy):
    before = files_of(copy(name))
    assert ids(convert(dest=name, **CONVERSIONS[name])) == list(range(8))
    save_sources(2)
    with pytest.raises(ShardstoreError, match=r"transform|reader|fields|split"):
        convert(dest=name, append=True, **CONVERSIONS[name] | CHANGES[name])
    assert files_of(Path(name)) == before
    assert ids(convert(dest=name, append=True, **CONVERSIONS[name])) == list(range(12))


@pytest.mark.parametrize(
    ("name", "sources", "flags"),
    [
        ("plain", "batches", []),
        ("random", "batches", ["--transform", f"{conversions.__name__}:noisy"]),
        ("reader", "lists", ["--reader", f"{conversions.__name__}:read_json"]),
    ],
)
def test_verifying_finds_every_value(name, sources, flags, copy):
    assert "Every value of 2 sources" in run("verify", copy(name), "--against", sources, *flags)


def test_an_edited_source_is_refused(copy):
    copy("tar")
    Path("batches/1.pkl").write_bytes(Path("batches/1.pkl").read_bytes().replace(b"\x07\0\0\0", b"\x09\0\0\0"))
    with pytest.raises(ShardstoreError, match=r"1\.pkl"):
        convert(dest="tar", append=True, **CONVERSIONS["tar"])


@pytest.mark.parametrize(
    ("name", "original", "held"), [("copy", "function", range(8)), ("subset", "plain", [0, 1, 3, 6])]
)
def test_a_copy_knows_the_files_behind_it(name, original, held, copy):
    save_sources(2)
    options = {key: value for key, value in CONVERSIONS[original].items() if key != "codec"}
    assert ids(convert(dest=copy(name), append=True, **options)) == [*held, 8, 9, 10, 11]


def test_a_skipped_source_is_listed_and_tried_again(copy):
    assert [source for source, _ in shardstore.open(copy("skipped")).skipped] == ["2.pkl"]
    save_sources(2)
    assert ids(convert(dest="skipped", append=True, **ROWS)) == list(range(12))
