"""A conversion that meets a store: rerun, append and overwrite."""

import os
import shutil

import pytest

from shardstore import ShardstoreError, SourceError, Writer, convert

from .legacy import SMALL, batch, batches, dump, files_of, ids, logged, rows_of, watched


def test_a_rerun_returns_the_store_and_tries_one_object(sources, dest, log, format):
    convert(sources, dest, transform=watched, format=format, **SMALL)
    before, _ = files_of(dest), logged(log)
    os.utime(sources / "batch_1.pkl", (1, 1))
    moved = sources.rename(sources.with_name("moved"))
    assert ids(convert(moved, dest, transform=watched, format=format, **SMALL)) == rows_of(range(6))
    assert (files_of(dest), [number for number, _ in logged(log)]) == (before, [0])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda folder: dump(folder / "batch_2.pkl", batch(9)), {}, "batch_2.pkl has changed"),
        (lambda folder: batches(folder, [6]), {}, "batch_6.pkl is not in it"),
        (lambda folder: (folder / "batch_2.pkl").unlink(), {}, "also holds .*batch_2.pkl"),
        (str, {"split": "rows"}, "made with split=None"),
        (str, {"format": "webdataset"}, "made with format='zarr'"),
        (str, {"transform": dict}, "transform"),
    ],
)
def test_a_rerun_that_would_give_another_store_is_refused(sources, dest, change, options, message):
    os.utime(sources / "batch_2.pkl", (1, 1))
    convert(sources, dest)
    before = files_of(dest)
    change(sources)
    with pytest.raises(ShardstoreError, match=f"{message}.*overwrite=True") as caught:
        convert(sources, dest, **options)
    assert files_of(dest) == before
    assert ("append=True" in str(caught.value)) == ("is not in it" in message)


def test_append_is_not_offered_for_new_sources_where_it_would_fail_or_mix_splits(sources, dest):
    convert(sources, dest)
    dump(sources / "batch_00.pkl", batch(7))
    with pytest.raises(ShardstoreError, match="another destination"):
        convert(sources, dest, split="rows")
    dump(sources / "batch_5.pkl", batch(9))
    with pytest.raises(ShardstoreError, match=r"has changed since.*another destination"):
        convert(sources, dest)


def test_a_transform_is_known_by_its_text_and_its_results(sources, dest):
    def scaled(factor):
        return lambda value: value["x"] * factor

    convert(sources, dest, transform=scaled(2))
    convert(sources, dest, transform=scaled(2))
    for other in (scaled(3), lambda value: value["x"] + 2):
        with pytest.raises(ShardstoreError, match="transform"):
            convert(sources, dest, transform=other)


def test_append_takes_only_new_sources_in_the_format_of_the_store(sources, dest, format):
    convert(sources, dest, format=format, append=True, **SMALL)
    moved = batches(sources.rename(sources.with_name("moved")), [6, 7])
    for _ in range(2):
        assert ids(convert(moved, dest, append=True, **SMALL)) == rows_of(range(8))
    with pytest.raises(ValueError, match="cannot be appended"):
        convert(moved, dest, append=True, format={"zarr": "webdataset", "webdataset": "zarr"}[format])


def test_append_takes_an_equal_file_under_another_name(sources, dest):
    convert(sources, dest, **SMALL)
    shutil.copy(sources / "batch_0.pkl", sources / "batch_6.pkl")
    assert ids(convert(sources, dest, append=True, **SMALL)) == rows_of([*range(6), 0])


def test_append_refuses_a_changed_source(sources, dest):
    convert(sources, dest)
    dump(sources / "batch_2.pkl", batch(2), batch(9))
    with pytest.raises(SourceError, match=r"batch_2\.pkl: it has changed"):
        convert(sources, dest, append=True)


@pytest.mark.parametrize("new", [[], [6]])
@pytest.mark.parametrize("options", [{}, {"split": "items"}, {"split": "rows", "fields": ["id"]}], ids=str)
def test_append_refuses_another_split_or_other_fields(sources, dest, options, new):
    convert(sources, dest, split="rows")
    with pytest.raises(ShardstoreError, match=r"made with (split='rows'|fields=None)"):
        convert(batches(sources, new), dest, append=True, **options)


def test_a_skipped_source_is_reported_until_an_append_takes_it(sources, dest):
    bad = sources / "batch_1.pkl"
    bad.write_bytes(bad.read_bytes()[:-9])
    for _ in range(2):
        with pytest.warns(UserWarning, match="skipped 1 source"):
            assert len(convert(sources, dest, on_error="skip", **SMALL).skipped) == 1
    with pytest.raises(ShardstoreError, match=r"was skipped.*append=True"):
        convert(sources, dest, **SMALL)
    store = convert(batches(sources, [1]), dest, append=True, **SMALL)
    assert (ids(store), store.skipped) == (rows_of([0, 2, 3, 4, 5, 1]), [])


def test_a_rerun_with_trust_does_not_pass_over_what_needed_it(sources, dest):
    (sources / "batch_6.pkl").write_bytes(b"\x80\x02cbuiltins\neval\nX\x01\x00\x00\x007\x85R.")
    with pytest.warns(UserWarning, match="skipped"):
        convert(sources, dest, on_error="skip")
    with pytest.raises(ShardstoreError, match=r"batch_6\.pkl was skipped"):
        convert(sources, dest, on_error="skip", trust=True)
    assert convert(sources, dest, append=True, trust=True)[6] == 7


def test_a_store_that_a_writer_added_to_is_not_the_result_of_a_rerun(sources, dest):
    convert(sources, dest)
    with Writer(dest, append=True) as writer:
        writer.add(1)
    with pytest.raises(ShardstoreError, match="Writer"):
        convert(sources, dest)


def test_a_store_converts_to_the_other_format_and_back(sources, tmp_path):
    convert(sources, tmp_path / "zarr", **SMALL)
    assert ids(convert(tmp_path / "zarr", tmp_path / "tar", format="webdataset")) == rows_of(range(6))
    assert list(convert(tmp_path / "tar", tmp_path / "ids", fields=["id"])) == [{"id": n} for n in rows_of(range(6))]
    with pytest.raises(ValueError, match="both a source and the destination"):
        convert(tmp_path / "tar", tmp_path / "tar", overwrite=True)
