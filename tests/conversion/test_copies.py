"""What a copy of a store keeps, and what it forgets."""

import gzip
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image

import shardstore
from shardstore import SourceError, Writer, convert
from shardstore.conversion import tasks, workers
from shardstore.store.manifest import seal

from .legacy import batch, batches, dump, files_of, ids, rows_of


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def codecs(store):
    found = (json.loads(path.read_text())["codecs"][0] for path in Path(store).glob("shards/*.zarr/x/zarr.json"))
    return {
        tuple(one["configuration"]["codecs"][1]["configuration"][key] for key in ("cname", "clevel")) for one in found
    }


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("by_writer", [False, True])
def test_a_copy_and_an_append_keep_the_codec(by_writer, is_old):
    if by_writer:
        with Writer("a", codec="zstd:7") as writer:
            writer.add_rows(batch(0))
    else:
        convert(batches(Path("in"), [0]), "a", split="rows", codec="zstd:7")
    if is_old:
        fields = json.loads(Path("a/manifest.json").read_text())
        Path("a/manifest.json").write_bytes(
            seal({key: fields[key] for key in fields if key not in ("codec", "crc32c")})
        )
    for _ in range(2):
        convert(shardstore.open("a")[5:], "b")
    convert("a", "c", codec="lz4hc:2")
    assert len(convert("a", "tar", format="webdataset")) == 50
    convert(batches(Path("more"), [1]), "a", split="rows", append=True)
    with Writer("b", append=True) as writer:
        writer.add_rows(batch(2))
    assert (codecs("a"), codecs("b"), codecs("c")) == ({("zstd", 7)}, {("zstd", 7)}, {("lz4hc", 2)})


def names_in(store):
    data = b"".join(files_of(Path(store)).values())
    return [name for name in ("alice", "bobby", "carol") if name.encode() in data]


def test_a_copy_names_only_the_sources_of_its_samples_and_an_append_brings_no_other_back():
    for number, name in enumerate(("alice", "bobby", "carol")):
        dump(Path(f"in/{name}.pkl"), batch(number))
    store = convert("in", "all", split="rows")
    clean = convert(store.subset(store.column("id") // 50 != 1), "clean")
    convert("clean", "again")
    convert(clean[:50], "less")
    assert (names_in("clean"), names_in("again")) == (["alice", "carol"],) * 2
    assert "carol" not in names_in("less")
    dump(shutil.copytree("in", Path("copy")) / "dora.pkl", batch(3))
    for dest, kept in (("clean", [0, 2]), ("again", [0, 2]), ("less", [0])):
        assert ids(convert("in", dest, split="rows", append=True)) == rows_of(kept)
        assert ids(convert("copy", dest, split="rows", append=True)) == rows_of([*kept, 3])
        assert "bobby" not in names_in(dest)
    dump(Path("in/bobby.pkl"), batch(1, 49))
    with pytest.raises(SourceError, match=r"bobby\.pkl: it has changed"):
        convert("in", "clean", split="rows", append=True)


def test_a_copy_of_several_stores_names_none_that_it_left_out():
    for number, name in enumerate(("bobby", "alice")):
        convert(dump(Path(f"{name}.pkl"), batch(number)), name, split="rows")
    convert(shardstore.open(["bobby", "alice"])[50:], "s")
    assert names_in("s") == ["alice"]


@pytest.mark.parametrize("codec", [None, "none"])
@pytest.mark.parametrize("side", [4, 96])  # the small ones would share a member
def test_a_webdataset_of_images_still_decodes_as_one(codec, side):
    with webdataset.TarWriter("in.tar") as tar:
        for number in range(9):
            kind = "png" if number == 4 else "jpg"
            pixels = np.random.default_rng(number).integers(0, 255, (side, side, 3), np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), kind.replace("jpg", "jpeg"))
            notes = {"boxes": [[number, 0.5]] * number, "name": None}
            members = {kind: file.getvalue(), f"left.{kind}": file.getvalue(), "txt": "é" * number, "json": notes}
            tar.write({"__key__": f"{number:04d}", "cls": number} | members)
    store = convert("in.tar", "s", format="webdataset", codec=codec)
    assert list(store) == list(convert("in.tar", "zarr"))

    def decoded(paths):
        samples = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False).decode("pil")
        return [{name.removesuffix(".gz"): value for name, value in one.items() if name[0] != "_"} for one in samples]

    for theirs, ours in zip(decoded(["in.tar"]), decoded(Path("s").glob("shards/*.tar")), strict=True):
        assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.parametrize("options", [{}, {"fields": ["id"], "shard_size": 400}])
def test_workers_share_one_store_and_make_the_same_copy(options, monkeypatch):
    store = convert(batches(Path("in"), range(12)), "all", split="rows")
    options, started, start = {"shard_size": 2000} | options, [], workers._Worker.__init__
    monkeypatch.setattr(workers._Worker, "__init__", lambda self: started.append(1) or start(self))
    for source, wanted in (("all", list(range(600))), (store.subset(range(599, 0, -2)), list(range(599, 0, -2)))):
        for count in (1, 2):
            assert ids(convert(source, str(count), workers=count, overwrite=True, **options)) == wanted
        assert files_of(Path("1")) == files_of(Path("2"))
        assert len(list(Path("2").glob("shards/*.index"))) == len(wanted) // 50
        assert ids(convert(source, "2", **options)) == wanted
        assert ids(convert("in", "2", split="rows", append=True, **options)) == wanted
    assert len(started) == 4


def test_a_store_that_is_overwritten_between_two_of_its_parts_is_refused(monkeypatch):
    convert(batches(Path("in"), range(6)), "all", split="rows")
    run = tasks.Runner.__call__

    def meddling(self, task, report):
        if task.part and task.part.samples.start == 100:
            convert(batches(Path("other"), range(6, 12)), "all", split="rows", overwrite=True)
        return run(self, task, report)

    monkeypatch.setattr(tasks.Runner, "__call__", meddling)
    with pytest.raises(SourceError, match="all: it changed while"):
        convert("all", "copy", shard_size=2000)


def written(name, number, **options):
    with Writer(name, **options) as writer:
        writer.add_rows(batch(number))
    return shardstore.open(name)


def test_a_copy_knows_the_stores_that_it_was_drawn_from_though_no_files_are_behind_them():
    names = ["bobby", "alice", "carol"]
    convert(shardstore.open([written(name, number) for number, name in enumerate(names)])[90:], "clean")
    convert("clean", "again")
    written("dora", 3)
    for dest in ("clean", "again"):
        for source in ("bobby", "alice", "carol", shardstore.open(["dora", "bobby"]), shardstore.open("alice")[:41]):
            with pytest.raises(SourceError, match="could repeat samples"):
                convert(source, dest, append=True)
        assert ids(convert("dora", dest, append=True)) == list(range(90, 200))
        assert "bobby" not in names_in(dest)
    assert len(convert(shardstore.open("alice")[:40], "clean", append=True)) == 150
    grown = written("dora", 4, append=True)
    for source in (grown[49:], grown.with_fields({"id": np.arange(100)})):
        with pytest.raises(SourceError, match="could repeat samples"):
            convert(source, "again", append=True)
    assert ids(convert(grown[50:], "again", append=True)) == list(range(90, 250))


def test_every_store_of_a_list_is_held_against_the_destination():
    for number, options in enumerate([{}, {}, {"transform": dict}]):
        convert(dump(Path(f"{number}.pkl"), batch(number)), str(number), split="rows", **options)
    convert("0.pkl", "s", split="rows")
    with pytest.raises(SourceError, match=r"made from 0\.pkl"):
        convert(shardstore.open(["1", "0"]), "s", append=True)
    with pytest.raises(shardstore.ShardstoreError, match="without a transform"):
        convert(shardstore.open(["1", "2"]), "s", append=True)
    assert ids(convert(shardstore.open(["0", "1"])[50:], "s", append=True)) == rows_of([0, 1])


def test_a_copy_does_not_name_the_first_files_of_long_sides():
    for number, name in enumerate(("alice", "bobby")):
        dump(Path(f"x/{name}.pkl"), np.full(2, number))
    convert(convert({"x": "x", "y": dump(Path("y.pkl"), np.arange(4))}, "all", split="rows")[2:], "s")
    assert names_in("s") == []


def test_sources_that_were_packed_or_unpacked_since_do_not_come_back_into_a_copy():
    def unpacked(folder):
        for path in Path("in").glob("*/*.gz"):
            dump(Path(folder, path.parent.name, path.stem), batch(int(path.parent.name)))

    for number in range(2):
        path = dump(Path(f"in/{number}/scan.pkl"), batch(number))
        path.with_suffix(".pkl.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    convert(convert(convert("in", "all", split="rows")[60:], "clean")[5:], "less")
    unpacked("moved")
    assert ids(convert("moved", "all", split="rows", append=True)) == rows_of([0, 1])
    with zipfile.ZipFile("late.zip", "w") as archive:
        archive.write("in/0/scan.pkl.gz", "other.pkl.gz")
    unpacked("in")
    for sources, dest in (("moved", "clean"), ("late.zip", "clean"), ("in/*/*.pkl", "less")):
        with pytest.raises(SourceError, match=r"has changed since|already"):
            convert(sources, dest, split="rows", append=True)
