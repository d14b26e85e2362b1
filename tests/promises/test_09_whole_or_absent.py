"""Promise 9: a store is whole or absent, an open one is a snapshot, and only a store's own files are removed."""

import contextlib
import itertools
import shutil

import pytest

import shardstore
from shardstore import ShardstoreError, Writer, convert
from shardstore.files.local import LocalFolder as Disk
from tests.conversion.legacy import SMALL, batch, batches, dump, files_of, ids, logged, rows_of, watched
from tests.stores import write


@pytest.fixture(params=[True, False], ids=["lock", "no lock"])
def locks(request, monkeypatch):
    """Object storage and some network disks cannot keep a second writer out."""
    monkeypatch.setattr(Disk, "flush", lambda self, names: None)  # only for speed
    if not request.param:
        monkeypatch.setattr(Disk, "lock", lambda self: contextlib.nullcontext(False))
    return request.param


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(step):
    """From this change to the disk on, none happens, and the first leaves half a file."""
    steps = itertools.count()

    def mortal(method):
        def change(folder, *arguments, **options):
            if (now := next(steps)) < step:
                return method(folder, *arguments, **options)
            if now == step and method.__name__ == "write":
                data = b"".join(arguments[1])
                method(folder, arguments[0], [data[: len(data) // 2]])
            raise Killed

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "publish", "remove", "remove_if_empty"):
            patch.setattr(Disk, name, mortal(getattr(Disk, name)))
        yield


def content(path):
    try:
        store = shardstore.open(path)
    except FileNotFoundError:
        return None
    store.verify()
    return [int(sample["id"][0]) for sample in store]


@pytest.mark.parametrize(("format", "mode"), [("zarr", "overwrite"), ("webdataset", "new"), ("webdataset", "append")])
def test_a_kill_at_any_step_leaves_the_old_store_or_the_new(tmp_path, format, locks, mode):
    sources = [dump(tmp_path / f"{n}.pkl", {"id": batch(n)["id"]}) for n in (1, 2)]
    options = {"format": format, "shard_size": 900} | ({} if mode == "new" else {mode: True})
    old, new = {"new": (None, [50, 100]), "append": ([0], [0, 50, 100]), "overwrite": ([0], [50, 100])}[mode]
    path = tmp_path / "store"
    for step in itertools.count():
        shutil.rmtree(path, ignore_errors=True)
        if old:
            write(path, [{"id": batch(0)["id"]}], format=format)
        with contextlib.suppress(Killed), killed_at(step):
            convert(sources, path, **options)
            break
        assert content(path) in (old, new)
        if not locks and content(path) == old:  # as the error for this one step says to
            for claim in path.glob("unfinished/*.commit"):
                with pytest.raises(ShardstoreError, match=f"delete {claim}"):
                    convert(sources, path, **options)
                claim.unlink()
        convert(sources, path, **options)
        assert content(path) == new
        assert len(list(path.glob("shards/*.index"))) == len(new)
        assert not locks or sorted(file.name for file in path.iterdir()) == ["manifest.json", "shards", "sources"]
    assert step > 15


def test_a_rerun_finds_the_finished_shards(tmp_path, locks, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    sources = batches(tmp_path / "in", range(6))
    with pytest.raises(Killed), killed_at(40):
        convert(sources, tmp_path / "store", transform=watched, **SMALL)
    reached = len(logged(tmp_path / "log"))
    finished = len(list(tmp_path.glob("store/unfinished/*.json")))
    assert 1 < finished <= reached < 6
    assert ids(convert(sources, tmp_path / "store", transform=watched, **SMALL)) == rows_of(range(6))
    # The first finished object is transformed again, to see that the transform still gives the same.
    assert [number for number, _ in logged(tmp_path / "log")] == [0, *range(finished, 6)]


def test_a_failure_leaves_nothing(tmp_path, format, locks):
    with contextlib.suppress(KeyError), Writer(tmp_path / "store", format=format, shard_size=100) as writer:
        writer.add(batch(0))
        raise KeyError
    assert not (tmp_path / "store").exists()
    dump(tmp_path / "in" / "all.pkl", *map(batch, range(3)), "no rows")
    with pytest.raises(shardstore.SourceError):
        convert(tmp_path / "in", tmp_path / "store", format=format, **SMALL)
    assert not (tmp_path / "store").exists()


def test_of_two_writers_one_fails_clearly_and_the_other_is_whole(tmp_path, format, locks):
    write(tmp_path, [0], format=format)
    with contextlib.ExitStack() as stack:
        if not locks:
            stack.enter_context(pytest.raises(ShardstoreError, match="another writer"))
        stack.enter_context(Writer(tmp_path, append=True, shard_size=1)).add(1)
        with pytest.raises(ShardstoreError, match="another writer") if locks else contextlib.nullcontext():
            write(tmp_path, [2], append=True)
    shardstore.open(tmp_path).verify()
    assert list(shardstore.open(tmp_path)) == [0, 1 if locks else 2]
    assert len(list(tmp_path.glob("shards/*.index"))) == 2


def test_the_same_command_twice_at_once_cannot_harm_the_store(tmp_path, format, locks, monkeypatch):
    """The second starts, and ends, while the first has a shard that it has not noted yet."""
    sources, draws, publish = batches(tmp_path / "in", range(3)), itertools.count(), Disk.publish
    monkeypatch.setattr(itertools, "draw", lambda: next(draws), raising=False)

    def run():
        with contextlib.suppress(ShardstoreError):
            convert(sources, tmp_path / "s", transform=lambda b: b | {"n": itertools.draw()}, format=format, **SMALL)

    def meddle(folder, name, *arguments, **options):
        if name.endswith("00001.json"):
            monkeypatch.setattr(Disk, "publish", publish)
            run()
        publish(folder, name, *arguments, **options)

    monkeypatch.setattr(Disk, "publish", meddle)
    run()
    assert Disk.publish is publish, "the second never started"
    shardstore.open(tmp_path / "s").verify()
    assert ids(shardstore.open(tmp_path / "s")) == rows_of(range(3))


def test_an_open_store_is_a_snapshot_and_shards_never_change(tmp_path, format):
    before, files = write(tmp_path, [1, 2], format=format), files_of(tmp_path / "shards")
    assert list(write(tmp_path, [3], append=True)) == [1, 2, 3]
    assert list(before) == [1, 2]
    assert files.items() <= files_of(tmp_path / "shards").items()


def test_overwrite_removes_only_the_files_of_the_store(tmp_path, format, locks):
    sources, path = batches(tmp_path / "in", range(2)), tmp_path / "store"
    originals = files_of(sources)
    convert(sources, path, format=format)
    with pytest.raises(ShardstoreError, match="overwrite=True"):
        write(path, [1])
    theirs = [dump(path / name, 1) for name in ("notes", "shards/0001.tar", "sources/2024.json", "unfinished/plan")]
    assert list(write(path, [1], overwrite=True)) == [1]
    assert all(file.exists() for file in theirs)
    assert not [*path.glob("shards/0001-*"), *path.glob("sources/0001*")]
    assert files_of(sources) == originals


@pytest.mark.parametrize(
    "names",
    [
        ["thesis.tex"],
        ["unfinished/thesis.tex"],
        ["unfinished/README"],
        ["manifest.json"],
        ["manifest.json", "shards/000000.tar", "sources/0001.json"],
        ["shards/000000.tar", "shards/000000.index"],
    ],
    ids=" ".join,
)
def test_a_folder_that_only_resembles_a_store_is_never_touched(tmp_path, names):
    for name in names:
        dump(tmp_path / name, name)
    before = files_of(tmp_path)
    with pytest.raises(ShardstoreError, match="not a store"):
        write(tmp_path, [1], overwrite=True)
    assert files_of(tmp_path) == before


def test_a_store_with_a_damaged_manifest_is_replaced_only_when_asked(tmp_path, format):
    write(tmp_path, [1], format=format)
    (tmp_path / "manifest.json").write_bytes(b"")
    for options in ({}, {"append": True}):
        with pytest.raises(ShardstoreError, match=r"damaged.*overwrite=True"):
            write(tmp_path, [2], **options)
    assert list(write(tmp_path, [2], overwrite=True)) == [2]


@pytest.mark.parametrize("lost", [False, True], ids=["damaged", "missing"])
def test_the_shards_behind_a_bad_manifest_stay_until_the_new_one_is_written(tmp_path, locks, lost):
    sources, path = batches(tmp_path / "in", range(2)), tmp_path / "store"
    write(path, [1])
    write(path, [2], append=True)
    (path / "manifest.json").unlink() if lost else (path / "manifest.json").write_bytes(b"{")
    old = files_of(path)
    with contextlib.suppress(KeyError), Writer(path, overwrite=True, shard_size=1) as writer:
        writer.add(3)
        raise KeyError
    with pytest.raises(shardstore.SourceError):
        convert(dump(tmp_path / "bad.pkl", "no rows"), path, overwrite=True, **SMALL)
    assert files_of(path) == old
    with pytest.raises(Killed), killed_at(12):
        convert(sources, path, overwrite=True, **SMALL)
    with pytest.raises(ShardstoreError, match="overwrite=True"):
        write(path, [3])
    assert old.items() < files_of(path).items()
    assert ids(convert(sources, path, overwrite=True, **SMALL)) == rows_of(range(2))
    assert not [*path.glob("shards/0001-*"), *path.glob("shards/0002-*")]


def test_a_writer_without_samples_replaces_nothing(tmp_path, locks):
    assert len(write(tmp_path, [], overwrite=True)) == len(write(tmp_path, [], overwrite=True)) == 0
    write(tmp_path, [1], overwrite=True)
    before = files_of(tmp_path)
    with pytest.raises(shardstore.SourceError, match="no samples"):
        write(tmp_path, [], overwrite=True)
    assert files_of(tmp_path) == before
