import functools
import gzip
import http.server
import os
import pickle
import threading

import fsspec
import pytest

import shardstore
from shardstore.errors import SourceError
from shardstore.sources.find.search import find_sources

from .helpers import light, pickled, written


def names(found, root):
    return [
        [os.path.relpath(entry, root) for entry in part]
        for part in ([s.name for s in found.sources], [s.source for s in found.skipped])
    ]


def test_a_folder_is_walked_in_natural_order_without_its_clutter(tmp_path):
    for name in ("b10.pkl", "b2.pkl", "b3/x.pt", "odd.xyz", ".git/a.pkl", "pre_filter.pt"):
        pickled(tmp_path, 1, name=name)
    pickled(tmp_path, {"a": [1, 2]}, 0, "old.txt")
    for name, content in {
        "README": b"(c) us\n",
        "classes.txt": b"cat\ncow\n",
        "log.csv.gz": gzip.compress(b"a,b\n"),
    }.items():
        written(tmp_path, content, name)
    os.mkfifo(tmp_path / "pipe.pkl")
    (tmp_path / "b3" / "loop").symlink_to(tmp_path)
    sources, skipped = names(find_sources(tmp_path), tmp_path)
    assert sources == ["b2.pkl", "b3/x.pt", "b10.pkl", "odd.xyz", "old.txt"]
    assert sorted(skipped) == [".git", "README", "classes.txt", "log.csv.gz", "pipe.pkl", "pre_filter.pt"]


@pytest.mark.parametrize("name", ["other.pkl", "other.NPY.gz", "part_2", "test_part", "b.xyz", "run_2.txt"])
@pytest.mark.parametrize(
    "content", [b"", bytes(99), b"<html>", b"version https://git-lfs.github.com/spec/v1\n", b"\x80"]
)
def test_damaged_data_is_never_clutter(tmp_path, name, content):
    for good in ("part_1", "a.xyz", "run_1.txt"):
        pickled(tmp_path, 1, name=good)
    written(tmp_path, content, name)
    with pytest.raises(SourceError, match=f"^{tmp_path}/{name}: "):
        light(tmp_path)


def test_a_broken_link_is_an_error_when_it_is_read(tmp_path):
    (tmp_path / "a.pkl").symlink_to(tmp_path / "gone")
    with pytest.raises(SourceError, match=r"a\.pkl: it cannot be read"):
        light(tmp_path)


def test_globs_lists_and_literal_brackets(tmp_path):
    for name in ("a[1].pkl", "a1.pkl", "a10.pkl", "a9.pkl", "deep/er/a2.pkl"):
        pickled(tmp_path, name, name=name)
    assert light(tmp_path / "a[1].pkl") == ["a[1].pkl"]
    assert light(f"{tmp_path}/**/a[0-9]*.pkl") == ["a1.pkl", "a9.pkl", "a10.pkl", "deep/er/a2.pkl"]
    assert light([tmp_path / "a9.pkl", f"file://{tmp_path}/a1.pkl", tmp_path / "a9.pkl"]) == ["a9.pkl", "a1.pkl"]


@pytest.mark.parametrize("name", ["missing", "*.pkl", ""])
def test_finding_nothing_is_an_error(tmp_path, name):
    written(tmp_path, b"notes", "README")
    with pytest.raises(SourceError, match=f"^{tmp_path}"):
        find_sources(tmp_path / name)


@pytest.mark.parametrize(
    ("sources", "error"), [([], ValueError), ("", ValueError), (3, TypeError), ([None], TypeError)]
)
def test_wrong_arguments_are_not_bad_data(sources, error):
    with pytest.raises(error):
        find_sources(sources)


@pytest.mark.parametrize("pattern", ["", "**"])
def test_stores_and_zarr_folders_are_one_source_and_the_destination_is_none(tmp_path, pattern):
    written(tmp_path, b'{"shardstore": 1}', "old/manifest.json")
    written(tmp_path, b"{}", "z/zarr.json")
    for name in ("old/a.tar", "z/c/0", "out/a.pkl", "out2/a.pkl"):
        pickled(tmp_path, 1, name=name)
    found = find_sources(tmp_path / pattern, exclude=str(tmp_path / "out"))
    assert names(found, tmp_path) == [["old", "out2/a.pkl", "z"], []]
    assert [(source.is_store, source.kind == "zarr") for source in found.sources] == [
        (True, False),
        (False, False),
        (False, True),
    ]


@pytest.mark.parametrize("name", ["a.pkl", "z/c/0"])
def test_the_stamp_follows_a_change_and_the_key_does_not(tmp_path, name):
    written(tmp_path, b"{}", "z/zarr.json")
    path = pickled(tmp_path, 1, name=name)
    before = find_sources(tmp_path).sources[0]
    os.utime(path, ns=(1, 1))
    after = pickle.loads(pickle.dumps(find_sources(os.path.relpath(tmp_path)).sources[0]))
    assert after.key == before.key
    assert after.stamp != before.stamp


def test_a_remote_folder_is_read_like_a_local_one(tmp_path):
    fs, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    fs.pipe({f"{root}/b10.pkl": pickle.dumps(10), f"{root}/b2": pickle.dumps(2), f"{root}/README": b"x"})
    assert light(f"memory://{root}") == light(f"memory:/{root}/b*") == [2, 10]
    assert find_sources(f"memory:/{root}").sources[0].key == find_sources(f"memory:/{root}/b2").sources[0].key
    fs.rm(root, recursive=True)


def test_credentials_stay_out_of_names_and_errors(tmp_path):
    pickled(tmp_path, [1])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://me:secret@127.0.0.1:{server.server_port}/%s.pkl?token=secret"
            assert light(url % "data") == [[1]]
            assert "secret" not in repr(find_sources(url % "data"))
            with pytest.raises(SourceError, match=r"missing\.pkl") as caught:
                find_sources(url % "missing")
            assert "secret" not in str(caught.value)
        finally:
            server.shutdown()


@pytest.mark.parametrize("pattern", ["", "**"])
def test_an_unfinished_store_among_the_sources_is_not_data(tmp_path, format, pattern):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(1))
    with shardstore.Writer(tmp_path / "cut.store", format=format, shard_size=1) as writer:
        writer.add(1)
        found = find_sources(tmp_path / pattern)
    assert [source.name for source in found.sources] == [str(tmp_path / "a.pkl")]
    assert [reason for _, reason in found.skipped] == ["an unfinished store"]
