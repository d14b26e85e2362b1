"""A store knows its sources by their content, and tells of no folder above them."""

import bz2
import contextlib
import gzip
import json
import lzma
import os
import shutil
import uuid

import fsspec
import numpy as np
import pytest
import zarr

import shardstore
from shardstore import ShardstoreError, SourceError, Writer, convert
from shardstore.conversion import same_source
from shardstore.files import Connection
from tests.cli.run import run

from .legacy import batch, batches, dump, files_of, ids, rows_of


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def append(sources, dest="s", **options):
    return convert(sources, dest, append=True, **{"split": "rows"} | options)


def save(path, number):
    if path.suffix == ".zarr":
        zarr.save_group(path, **batch(number))
    elif path.suffix == ".store":
        with Writer(path) as writer:
            writer.add(batch(number))
    else:
        dump(path, batch(number))


@pytest.mark.parametrize("suffix", ["pkl", "zarr", "store"])
def test_what_was_copied_moved_or_renamed_is_not_added_again(tmp_path, suffix):
    for number in range(2):
        save(tmp_path / f"monday/{number}.{suffix}", number)
    append("monday")
    shutil.copytree("monday", "copy/deeper")
    os.rename("monday", "moved")
    os.rename(f"moved/1.{suffix}", f"moved/001.{suffix}")
    for sources in ("copy", "copy/deeper", f"copy/*/1.{suffix}", "moved"):
        assert ids(append(sources)) == rows_of(range(2))
    assert "Every value of 2 sources" in run("verify", "s", "--against", "copy")
    save(tmp_path / f"tuesday/0.{suffix}", 2)
    assert ids(append("tuesday")) == rows_of(range(3))


def test_an_edit_in_a_copied_folder_is_refused(tmp_path):
    append(batches(batches(tmp_path / "old/a", [0, 1]).with_name("b"), [2]).parent)
    shutil.copytree("old", "new")
    dump(tmp_path / "new/b/batch_2.pkl", batch(2), batch(3))
    with pytest.raises(SourceError, match=r"new/b/batch_2\.pkl: it has changed .* as b/batch_2\.pkl"):
        append("new")


def test_an_equal_file_is_data_beside_the_stored_one_and_unclear_without_it(tmp_path):
    append(batches(tmp_path / "in", [0, 1]))
    shutil.copy("in/batch_0.pkl", "in/again.pkl")
    with pytest.raises(SourceError, match=r"again\.pkl: it has the same bytes as batch_0\.pkl"):
        append("in/again.pkl")
    for _ in range(2):
        assert ids(append(["in/again.pkl", "in/batch_0.pkl"])) == rows_of([0, 1, 0])


@pytest.mark.parametrize("names", [("x", "x"), ("x1", "x2")])
def test_a_new_folder_that_shares_a_file_with_an_old_one_loses_nothing(tmp_path, names):
    for number, (day, name) in enumerate(zip(("monday", "tuesday"), names), 1):
        dump(tmp_path / day / "common.pkl", batch(0))
        dump(tmp_path / day / f"{name}.pkl", batch(number))
    append("monday")
    with pytest.raises(SourceError, match="tuesday/"):
        append("tuesday")
    assert ids(append(["monday", "tuesday"])) == rows_of([0, 1, 0, 2])
    assert len(append(shutil.copytree("tuesday", "copy"))) == 200


def test_many_equal_files_are_matched_with_a_few_steps_each(tmp_path, monkeypatch):
    for number in range(300):
        dump(tmp_path / f"in/{number}.pkl", 0)
    convert("in", "s")
    calls, free = [], same_source._Call._first_free
    monkeypatch.setattr(same_source._Call, "_first_free", lambda *key: calls.append(1) or free(*key))
    assert len(append(shutil.copytree("in", "copy"), split=None)) == 300
    assert len(calls) < 300 * (len(tmp_path.parts) + 8)


def test_a_copy_of_a_store_remembers_the_files_behind_it(tmp_path):
    append(batches(tmp_path / "in", [0, 1]), "a")
    convert("a", "b", format="webdataset")
    convert("b", "c")
    assert len(convert("c", "a", append=True)) == 100
    assert ids(append(batches(tmp_path / "in", [2]), "c")) == rows_of(range(3))
    assert "Every value of 3 sources" in run("verify", "c", "--against", "in")
    with pytest.raises(SourceError, match=r"c: it was made from batch_0\.pkl"):
        convert("c", "a", append=True)
    append(batches(tmp_path / "other", [7]), "d")
    assert ids(convert("d", "a", append=True)) == rows_of([0, 1, 7])


def test_a_remote_source_is_downloaded_once_and_known_on_the_disk(tmp_path, monkeypatch):
    fs, root, reads, read = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}", [], Connection.read
    fs.put(str(batches(tmp_path / "in", [0, 1])), root, recursive=True)
    monkeypatch.setattr(Connection, "read", lambda *arguments: reads.append(arguments[-1]) or read(*arguments))
    append(f"memory:/{root}")
    assert sum(reads) == fs.du(root)
    assert len(append("in")) == 100
    fs.mv(root, f"{root}-moved", recursive=True)
    assert len(append(f"memory:/{root}-moved")) == 100


@pytest.mark.parametrize("place", ["a.zarr", "memory://{}/a.pkl", "memory://{}/a.zarr"])
def test_a_folder_or_a_remote_file_that_changes_while_it_is_read_is_refused(tmp_path, place):
    url = place.format(uuid.uuid4().hex)

    def write(number):
        if url.endswith("zarr"):
            zarr.open_group(url, mode="w")["id"] = batch(number)["id"]
        else:
            fsspec.filesystem("memory").pipe_file(url, dump(tmp_path / "a", batch(number)).read_bytes())

    write(0)
    with pytest.raises(SourceError, match="changed while"):
        convert(url, "s", transform=lambda value: write(1) or value)


def test_no_file_of_a_store_names_a_folder_above_the_sources(tmp_path):
    folder = batches(tmp_path / "jane doe/in", range(4))
    (folder / "notes.txt").write_text("notes")
    (folder / "link.pkl").symlink_to(folder / "batch_0.pkl")
    (folder / "lost.pkl").symlink_to(folder / "gone")
    zarr.save_group(folder / "a.zarr", **batch(5))
    (folder / "a.zarr/.hidden").touch()
    stop = [KeyboardInterrupt]

    def transform(value):
        password = "hunter2"  # noqa: F841
        if value["id"][0] == 50:
            (folder.parent / "mean.npy").read_bytes()
        if value["id"][0] == 150 and stop:
            raise stop.pop()
        return value

    for outcome in (pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="skipped")):
        with outcome:
            append(folder, transform=transform, on_error="skip", shard_size=3000)
        text = b"".join(files_of(tmp_path / "s").values())
        assert not [word for word in ("jane", " doe", tmp_path.name, "tests/", "hunter2") if word.encode() in text]
    skipped = dict(shardstore.open("s").skipped)
    assert set(skipped) == {"notes.txt", "link.pkl", "lost.pkl", "a.zarr/.hidden", "batch_1.pkl"}
    assert "'mean.npy'" in skipped["batch_1.pkl"]


@pytest.mark.parametrize("sources", ["all/*.store", "all", "all/**"])
def test_an_overwrite_does_not_drop_a_destination_that_is_among_its_sources(tmp_path, sources):
    append(batches(tmp_path / "old", [0]), "all/merged.store")
    append(batches(tmp_path / "new", [1]), "all/new.store")
    with pytest.raises(ShardstoreError, match=r"both a source and the destination.*append=True"):
        convert(sources, "all/merged.store", overwrite=True)
    assert ids(convert(sources, "all/merged.store", append=True)) == rows_of([0, 1])


def test_a_store_beside_its_sources_is_overwritten_unless_they_give_nothing(tmp_path):
    append(batches(tmp_path / "in", [0]), "in/s")
    dump(tmp_path / "in/batch_0.pkl", batch(1))
    assert ids(convert("in", "in/s", split="rows", overwrite=True)) == rows_of([1])
    dump(tmp_path / "in/batch_0.pkl", batch(1, 0))
    with pytest.raises(SourceError, match="no samples"):
        convert("in", "in/s", split="rows", overwrite=True)
    assert ids(shardstore.open("in/s")) == rows_of([1])


def test_a_store_among_its_sources_is_left_out_in_a_copy_too_and_refused_if_it_has_more(tmp_path):
    append(batches(tmp_path / "in", [0, 1]), "in/first")
    assert ids(append(shutil.copytree("in", "copy"))) == rows_of([0, 1])
    os.remove("in/batch_0.pkl")
    with pytest.raises(SourceError, match=r"in/first: it is a store that holds in/batch_1\.pkl"):
        append("in", "t")


@pytest.mark.parametrize(
    ("name", "status"),
    [
        *((name, 0) for name in ("README", "readme.md", "LICENSE-MIT", ".cache", "pre_filter.pt")),
        *((name, 1) for name in ("labels.csv", "license_plates.txt", "authors.json", "a/0.png")),
    ],
)
def test_verify_fails_for_a_file_that_deleting_the_sources_would_lose(tmp_path, name, status):
    (batches(tmp_path / "in", [0]) / "a").mkdir()
    (tmp_path / "in" / name).write_text("1,2\n")
    shutil.make_archive("in", "zip", "in")
    for sources in ("in", "in.zip"):
        convert(sources, f"{sources}.store")
        assert name in run("verify", f"{sources}.store", "--against", sources, status=status)


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"PAR1\x15\4", "Parquet"),
        (b"ARROW1\0\0", "Arrow"),
        (b"\xff\xff\xff\xffx\0\0\0\x10\0\0\0", "Arrow"),
        ((640).to_bytes(8, "little") + b'{"x":', "safetensors"),  # it starts as a pickle does
    ],
)
def test_a_table_in_another_format_is_not_clutter(tmp_path, head, kind):
    (batches(tmp_path / "in", [0]) / "table.xyz").write_bytes(head + bytes(700))
    with pytest.raises(SourceError, match=rf"table\.xyz: it is an? {kind} file"):
        convert("in", "s")


X, Y = np.ones((6, 3), "f4"), np.arange(6)
TABLE = {"x": X, "y": Y}


@pytest.mark.parametrize(
    ("objects", "alike"),
    [
        ({"a": X, "b": Y}, False),
        ({"X_train": X, "y_train": Y[:, None]}, False),
        ({"a": list("abcdef"), "b": Y}, False),
        ({"a": TABLE, "b": {"classes": ["cat", "dog"]}}, False),
        ({"a": TABLE, "b": {"x": X[0]}}, False),
        ({"a": {"id": Y, "x": X}, "b": {"id": Y, "y": Y}}, False),
        ({"a": (X, Y), "b": Y}, False),
        ({"x_0": X, "x_1": X[:, :2].astype("f8")}, True),
        ({"a1": TABLE, "a2": {"y": Y[:, None] / 2, "x": X[:, :1]}}, True),
        ({"x_data": X, "y_data": X}, False),
        ({"trainX": X, "trainY": X}, False),
        ({"inputs": X, "outputs": X}, False),
        ({"coords": X, "species": Y[:, None]}, False),
        ({"batch": TABLE, "stats": {"x": X[0], "y": Y[:3]}}, False),
        ({"test": X, "train": X.astype("f8")}, True),
        ({"test": X, "train": X[:5, :2]}, True),
        ({"a": TABLE | {"weight": Y}, "b": TABLE | {"mask": Y}}, True),
        ({"a": TABLE, "b": {"x": X}}, True),
        ({"a": [[], [1, 2]], "b": [[3], [4.0, 5]]}, True),
        ({"a": [{"cat": 1}, {"dog": 2}], "b": [{"cow": 1}]}, True),
    ],
)
def test_rows_come_from_batches_of_one_table(tmp_path, objects, alike):
    first, second = (dump(tmp_path / f"in/{name}.pkl", value) for name, value in objects.items())
    append(first, "appended")
    archive = shutil.make_archive("in", "zip", "in")
    for sources, dest, shard_size in (
        ("in", "a", 1 << 20),
        ("in", "b", 99),
        (archive, "c", 99),
        (second, "appended", 99),
    ):
        with contextlib.nullcontext() if alike else pytest.raises(SourceError, match=rf"{second.name}: .*{first.name}"):
            append(sources, dest, shard_size=shard_size)


def test_the_rows_are_checked_within_a_file_across_workers_and_after_a_resume(tmp_path):
    with pytest.raises(SourceError, match="an earlier object"):
        append(dump(tmp_path / "both.pkl", X, Y))
    dump(batches(tmp_path / "in", [0, 1]) / "notes.pkl", {"mean": X[0]})
    for options in ({"workers": 2}, {"on_error": "skip"}):
        with pytest.raises(SourceError, match=r"notes\.pkl: each row has mean"):
            append("in", shard_size=1800, **options)
    assert ids(append("in/batch_*", shard_size=1800)) == rows_of([0, 1])


def test_a_file_that_was_moved_and_has_grown_is_not_added_again(tmp_path):
    append(dump(tmp_path / "here/log.pkl", batch(0)))
    dump(shutil.move(tmp_path / "here", tmp_path / "there") / "log.pkl", batch(0), batch(1))
    with pytest.raises(SourceError, match="has changed"):
        append("there")
    assert ids(append(dump(tmp_path / "tuesday/log.pkl", batch(1), batch(2)))) == rows_of(range(3))


def test_positions_are_the_fields_of_a_lists_rows(tmp_path):
    source = dump(tmp_path / "a.pkl", [(number, "name", -number) for number in range(5)])
    assert list(append(source, fields=[2, 0])) == [(-number, number) for number in range(5)]


def test_a_zarr_groups_attributes_go_with_its_items():
    group = zarr.open_group("g.zarr", attributes={"unit": "m"})
    for name in "ab":
        group.create_array(name, data=Y, attributes={"of": name})
    found = [(key, json.loads(value["__attrs__"])) for key, value in append("g.zarr", split="items")]
    assert found == [(name, {"/": {"unit": "m"}, f"/{name}": {"of": name}}) for name in "ab"]


def test_a_list_of_saved_splits_is_not_taken_for_rows():
    import torch

    torch.save(torch.utils.data.random_split(torch.utils.data.TensorDataset(torch.arange(9)), [6, 3]), "splits.pt")
    with pytest.raises(SourceError, match="list of datasets"):
        append("splits.pt")


@pytest.mark.parametrize("lead", [" ", "\n", "'"])
def test_a_url_after_a_blank_is_no_folder_and_keeps_its_password(tmp_path, lead):
    with pytest.raises(ValueError, match="before its protocol") as caught:
        append(dump(tmp_path / "a.pkl", X), f"{lead}memory://me:hunter2@bucket/s")
    assert "hunter2" not in str(caught.value)


def compress(path, old, new):
    modules = {"": None, ".gz": gzip, ".xz": lzma, ".bz2": bz2}
    data = path.with_name(path.name + old).read_bytes()
    path.with_name(path.name + old).unlink()
    data = modules[old].decompress(data) if old else data
    level = {"compresslevel": 1} if old == new else {}
    path.with_name(path.name + new).write_bytes(modules[new].compress(data, **level) if new else data)


@pytest.mark.parametrize("place", ["in", "elsewhere"])
@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(("old", "new"), [("", ".gz"), ("", ".xz"), (".gz", ""), (".gz", ".bz2")])
def test_a_source_that_was_only_compressed_or_unpacked_is_not_new(tmp_path, old, new, transform, place):
    for path in list(batches(tmp_path / "in", [0, 1]).iterdir()) if old else ():
        compress(path, "", old)
    append("in" if old else batches(tmp_path / "in", [0, 1]), transform=transform)
    os.rename("in", place)
    for number in range(2):
        compress(tmp_path / place / f"batch_{number}.pkl", old, new)
    assert len(convert(place, "s", split="rows", transform=transform)) == 100
    assert ids(append(batches(tmp_path / place, [2]), transform=transform)) == rows_of(range(3))
    assert "Every value of 3" in run(
        "verify", "s", "--against", place, *["--transform", "builtins:dict"] * bool(transform)
    )


def test_a_compressed_file_beside_its_original_is_not_new_and_one_with_other_content_is_an_edit(tmp_path):
    append(batches(tmp_path / "in", [0]))
    path = tmp_path / "in/batch_0.pkl"
    compress(path, "", ".gz")
    assert len(append(batches(tmp_path / "in", [0]))) == 50
    compress(dump(path, batch(7)), "", ".gz")
    with pytest.raises(SourceError, match=r"batch_0\.pkl\.gz: it has changed"):
        append("in")
    compress(dump(tmp_path / "tuesday/batch_0.pkl", batch(1)), "", ".gz")
    assert ids(append("tuesday")) == rows_of([0, 1])


def test_a_file_that_was_compressed_under_another_name_is_not_taken_for_new(tmp_path):
    convert(path := dump(tmp_path / "d/batch_0.pkl", batch(0)), tmp_path / "s")
    compress(path.rename(path.with_name("monday.pkl")), "", ".gz")
    with pytest.raises(SourceError, match=r"same bytes as batch_0\.pkl"):
        convert(tmp_path / "d", tmp_path / "s", append=True)


def test_compressing_anew_or_one_side_of_a_mapping_adds_nothing(tmp_path):
    for side in "xy":
        compress(dump(tmp_path / side / "0.pkl", Y), "", ".gz" if side == "x" else "")
    append({"x": "x", "y": "y"})
    append("x", "t")
    compress(tmp_path / "y/0.pkl", "", ".gz")
    compress(tmp_path / "x/0.pkl", ".gz", ".gz")
    assert (len(append({"x": "x", "y": "y"})), len(append("x", "t"))) == (6, 6)


@pytest.mark.parametrize("version", [2, 3])
def test_rows_are_not_taken_along_different_dimensions(version):
    group = zarr.open_group("g.zarr", zarr_format=version)
    for name, axes in {"u": ["time", "x"], "time": ["time"], "x": ["x"]}.items():
        named = {"dimension_names": axes} if version == 3 else {"attributes": {"_ARRAY_DIMENSIONS": axes}}
        group.create_array(name, data=np.ones([4] * len(axes)), **named)
    with pytest.raises(SourceError, match="time starts with time, x starts with x"):
        append("g.zarr")
    assert len(append("g.zarr", fields=["u", "time", "__attrs__"])) == 4


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_of_stored_sources_is_refused_and_one_of_their_namesakes_is_new(tmp_path, kind):
    append(batches(tmp_path / "in", [0, 1]))
    with pytest.raises(SourceError, match=r"one of these files is in .* already, as batch_[01]\.pkl"):
        append(shutil.make_archive("backup", kind, "in"))
    dump(tmp_path / "tuesday/batch_0.pkl", batch(2))
    assert ids(append(shutil.make_archive("tuesday", kind, "tuesday"))) == rows_of(range(3))
