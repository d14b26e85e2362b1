"""After any interruption there is no half store, and the same command goes on from the finished shards."""

import contextlib
import os
import signal

import pytest

import shardstore
from shardstore import ShardstoreError, SourceError, convert
from shardstore.files.local import LocalFolder
from tests.launch import python

from .legacy import ROWS, SMALL, SMALL_FLAGS, WATCHED, batch, batches, dump, files_of, ids, logged, rows_of, watched


def run(sources, dest, *flags, **options):
    return python("-m", "shardstore", "convert", sources, dest, *SMALL_FLAGS, *WATCHED, *flags, timeout=60, **options)


def cut_off(sources, dest, at, *flags):
    run(sources, dest, *flags, env={"FAULT": "kill-self", "FAULT_AT": str(at)}, status=-signal.SIGKILL)


@pytest.mark.parametrize(
    ("fault", "workers", "status", "message"),
    [
        ("kill-self", 1, -signal.SIGKILL, ""),
        ("kill-parent", 2, -signal.SIGKILL, ""),  # the run returns only once the workers have closed their output
        ("ctrl-c", 1, 130, "The same command goes on"),
        ("ctrl-c", 2, 130, "The same command goes on"),
        ("kill-self", 2, 1, "a worker died with exit code -9 while converting"),
    ],
)
def test_the_same_command_goes_on(sources, dest, tmp_path, log, fault, workers, status, message):
    errors = run(sources, dest, "--workers", workers, env={"FAULT": fault, "FAULT_AT": "5"}, status=status).stderr
    assert message in errors
    assert "Traceback" not in errors
    with pytest.raises(ShardstoreError, match="unfinished"):
        shardstore.open(dest)
    logged(log)
    convert(sources, dest, transform=watched, **SMALL)
    assert len(logged(log)) <= 1 + workers  # one finished object is tried again
    convert(sources, tmp_path / "at once", transform=watched, **SMALL)
    assert files_of(dest) == files_of(tmp_path / "at once")


def test_a_full_disk_is_not_a_bad_source(sources, dest, log, format):
    dump(sources / "batch_6.pkl", batch(6, 5000))
    limited = (
        "import resource, sys; from shardstore.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); sys.exit(main())"
    )
    flags = ["--shard-size", 3000, "--format", format, "--on-error", "skip", *WATCHED]
    assert "Make room" in python("-c", limited, "convert", sources, dest, *flags, status=1).stderr
    logged(log)
    store = convert(sources, dest, shard_size=3000, format=format, on_error="skip", transform=watched)
    store.verify()
    assert (len(store), [number for number, _ in logged(log)]) == (7, [0, 6])


def test_one_large_source_goes_on_from_its_finished_shards(tmp_path, dest, log):
    source = dump(tmp_path / "all.pkl", *map(batch, range(6)))
    cut_off(source, dest, 5)
    finished = {path: path.stat().st_mtime_ns for path in dest.glob("shards/*.index")}
    assert ids(convert(source, dest, transform=watched, **SMALL)) == rows_of(range(6))
    assert len(finished) == 3
    assert finished == {path: path.stat().st_mtime_ns for path in finished}


def test_a_source_that_fails_only_when_resumed_leaves_none_of_its_samples(tmp_path, dest, monkeypatch):
    def transform(number):
        if number == 3 and "RESUMED" not in os.environ:
            raise KeyboardInterrupt
        if number == 0 and "RESUMED" in os.environ:
            raise TimeoutError
        return batch(number)

    sources = [dump(tmp_path / "a.pkl", 0, 1, 2, 3), dump(tmp_path / "b.pkl", 4, 5, 6)]
    with pytest.raises(KeyboardInterrupt):
        convert(sources, dest, transform=transform, **SMALL)
    monkeypatch.setenv("RESUMED", "")
    with pytest.warns(UserWarning, match="skipped 1 source"):
        assert ids(convert(sources, dest, transform=transform, on_error="skip", **SMALL)) == rows_of([4, 5, 6])


def test_changed_sources_and_damaged_shards_are_converted_again(sources, dest, log):
    cut_off(sources, dest, 5)
    logged(log)
    dump(sources / "batch_1.pkl", batch(9, ROWS - 1))
    next(dest.glob("shards/*-00003-*.zarr/x/c*")).write_bytes(b"lost in a power cut")
    store = convert(sources, dest, transform=watched, **SMALL)
    store.verify()
    assert [number for number, _ in logged(log)] == [0, 9, 3, 5]
    assert ids(store) == rows_of([0, 9])[:-1] + rows_of(range(2, 6))


def test_other_options_keep_nothing_of_the_run_that_was_cut_off(sources, dest, tmp_path, log):
    cut_off(sources, dest, 5)
    for folder in (dest, tmp_path / "fresh"):
        convert(sources, folder, format="webdataset")
    assert files_of(dest) == files_of(tmp_path / "fresh")


@pytest.mark.parametrize("locks", [True, False])
@pytest.mark.parametrize("remedy", ["mend", "remove", "skip"])
def test_a_bad_source_does_not_cost_the_finished_shards(sources, dest, log, monkeypatch, remedy, locks):
    if not locks:  # as on S3
        monkeypatch.setattr(LocalFolder, "lock", lambda self: contextlib.nullcontext(False))
    bad = sources / "batch_4.pkl"
    bad.write_bytes(bad.read_bytes()[:-20])
    with pytest.raises(SourceError, match=r"batch_4\.pkl: .*\nThe finished shards are kept"):
        convert(sources, dest, transform=watched, **SMALL)
    with pytest.raises(ShardstoreError, match="unfinished"):
        shardstore.open(dest)
    logged(log)
    if remedy == "mend":
        batches(sources, [4])
    elif remedy == "remove":
        bad.unlink()
    with pytest.warns(UserWarning, match="skipped") if remedy == "skip" else contextlib.nullcontext():
        store = convert(sources, dest, transform=watched, on_error="skip" if remedy == "skip" else "raise", **SMALL)
    rest = [4, 5] if remedy == "mend" else [5]
    assert [number for number, _ in logged(log)] == [0, *rest]
    assert ids(store) == rows_of([0, 1, 2, 3, *rest])
    assert len(list(dest.glob("shards/*.index"))) == 4 + len(rest)
    assert not (dest / "unfinished").exists()


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_the_shards_kept_after_a_failure_do_not_change_the_store_that_is_there(sources, dest, tmp_path, mode):
    convert(dump(tmp_path / "old.pkl", batch(9)), dest, **SMALL)
    (sources / "batch_4.pkl").write_bytes(b"")
    with pytest.raises(SourceError, match="are kept"):
        convert(sources, dest, **{mode: True}, **SMALL)
    shardstore.open(dest).verify()
    assert ids(shardstore.open(dest)) == rows_of([9])
    store = convert(batches(sources, [4]), dest, **{mode: True}, **SMALL)
    assert ids(store) == rows_of([9] * (mode == "append") + [*range(6)])


@pytest.mark.parametrize("workers", [1, 2])
def test_nothing_is_kept_of_a_transform_that_failed(sources, dest, workers):
    with pytest.raises(SourceError, match="the transform raised"):
        convert(sources, dest, transform=lambda b: b if b["id"][0] < 4 * ROWS else b["z"], workers=workers, **SMALL)
    assert not dest.exists()
