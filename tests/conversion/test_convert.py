"""What one conversion makes: options, order, errors and workers."""

import logging
import os
import threading
import uuid

import numpy as np
import pytest

import shardstore
from shardstore import SourceError, convert
from shardstore.conversion import workers as pool
from tests.launch import python
from tests.stores import assert_same

from .legacy import ROWS, SMALL, batch, batches, dump, files_of, ids, logged, rows_of, watched


def test_a_folder_is_taken_in_natural_order(tmp_path, dest, format):
    store = convert(batches(tmp_path / "in", [1, 2, 10]), dest, format=format)
    assert_same(list(store), [batch(1), batch(2), batch(10)])


def test_transform_comes_before_fields_and_split(sources, dest):
    store = convert(sources, dest, transform=lambda b: b | {"twice": 2 * b["id"]}, fields=["twice"], split="rows")
    assert list(store) == [{"twice": 2 * row} for row in rows_of(range(6))]


class Reading:
    def __init__(self, value):
        self.value = value

    def doubled(self):
        return 2 * self.value


def test_with_trust_a_transform_gets_objects_of_their_own_class(tmp_path, dest):
    source = dump(tmp_path / "a.pkl", Reading(4))
    with pytest.raises(SourceError, match="doubled"):
        convert(source, dest, transform=lambda reading: reading.doubled())
    assert list(convert(source, dest, transform=lambda reading: reading.doubled(), trust=True)) == [8]


def test_a_failing_transform_is_named_with_its_source_and_line(sources, dest):
    with pytest.raises(SourceError, match=r"batch_0.pkl: the transform raised KeyError: 'z' \(line \d+ of .*test_conv"):
        convert(sources, dest, transform=lambda value: value["z"])
    with pytest.raises(SourceError, match="returned None"):
        convert(sources, dest, transform=lambda value: None)


@pytest.mark.parametrize(
    "options",
    [
        {"split": "row"},
        {"format": "tar"},
        {"codec": "gzip"},
        {"codec": "zstd:99"},
        {"codec": "gzip", "append": True},
        {"shard_size": "big"},
        {"on_error": "ignore"},
        {"workers": -1},
        {"fields": []},
        {"transform": "name"},
        {"append": True, "overwrite": True},
    ],
    ids=str,
)
def test_a_wrong_argument_leaves_nothing(sources, dest, options):
    with pytest.raises((ValueError, TypeError)):
        convert(sources, dest, **options)
    assert not dest.exists()


def test_a_failure_with_no_other_source_finished_leaves_nothing(tmp_path, dest):
    bad = dump(tmp_path / "all.pkl", *map(batch, range(6)))
    bad.write_bytes(bad.read_bytes()[:-20])
    for workers in (1, 2):
        with pytest.raises(SourceError, match=r"all\.pkl: .*truncated"):
            convert(bad, dest, workers=workers, **SMALL)
        assert not dest.exists()


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("rows", [ROWS, 150_000])  # the larger source has reached shards before it fails
def test_a_skipped_source_leaves_none_of_its_samples(sources, dest, transform, rows):
    bad = dump(sources / "batch_2.pkl", batch(2, rows), batch(3, rows), batch(4))
    bad.write_bytes(bad.read_bytes()[:-20])
    with pytest.warns(UserWarning, match="skipped 1 source"):
        store = convert(sources, dest, split="rows", shard_size="2MB", transform=transform, on_error="skip")
    assert ids(store) == rows_of([0, 1, 3, 4, 5])
    assert [(one.source, "truncated" in one.reason) for one in shardstore.open(dest).skipped] == [(bad.name, True)]
    assert len(list(dest.glob("shards/*.index"))) <= 2


def test_skipping_small_sources_converts_no_other_twice(tmp_path, dest, log):
    sources = batches(tmp_path / "in", range(20))
    for number in range(1, 20, 2):
        dump(sources / f"batch_{number}.pkl", batch(number), "not a batch")
    with pytest.warns(UserWarning, match="skipped 10 sources"):
        store = convert(sources, dest, split="rows", transform=watched, on_error="skip")
    assert ids(store) == rows_of(range(0, 20, 2))
    assert [number for number, _ in logged(log)] == list(range(20))


@pytest.mark.parametrize("split", [None, "rows"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_transform_may_reuse_its_array(tmp_path, dest, split, on_error):
    buffer = np.zeros(2)

    def fill(number):
        buffer[:] = number
        return buffer

    store = convert(dump(tmp_path / "a.pkl", 1, 2, 3), dest, transform=fill, split=split, on_error=on_error)
    assert np.hstack(list(store)).tolist() == [1, 1, 2, 2, 3, 3]


def test_skipping_every_source_is_an_error(tmp_path, dest):
    with pytest.raises(SourceError, match="every source was skipped"):
        convert(dump(tmp_path / "a.pkl", 1), dest, split="items", on_error="skip")
    assert not dest.exists()


def test_a_source_that_changes_while_it_is_read_is_refused(sources, dest):
    def meddle(value):
        os.utime(sources / "batch_0.pkl", (1, 1))
        return value

    with pytest.raises(SourceError, match=r"batch_0\.pkl: it changed while"):
        convert(sources, dest, transform=meddle)


def test_a_store_among_its_own_sources_is_not_taken_too(sources, dest):
    convert(sources, sources / "first.store")
    store = convert(sources, dest)
    assert len(store) == 6
    assert [one.source for one in store.skipped] == ["first.store"]


def test_many_tiny_files_give_one_shard(tmp_path, dest):
    for number in range(1200):
        dump(tmp_path / "in" / f"{number}.pkl", {"id": number})
    assert ids(convert(tmp_path / "in", dest)) == list(range(1200))
    assert len(list(dest.glob("shards/*.index"))) == 1


def test_the_store_does_not_depend_on_the_workers(sources, tmp_path, format, log):
    stores = []
    for workers in (1, 3):
        convert(sources, tmp_path / str(workers), workers=workers, transform=watched, format=format, **SMALL)
        assert len({process for _, process in logged(log)}) == workers
        stores.append(files_of(tmp_path / str(workers)))
    assert stores[0] == stores[1]


def test_no_more_workers_start_than_memory_holds(sources, dest, log, monkeypatch):
    monkeypatch.setattr(pool, "free_memory", lambda: 900 << 20)
    convert(sources, dest, workers=6, transform=watched, **SMALL)
    assert len({process for _, process in logged(log)}) == 2


def test_a_script_needs_no_main_guard(sources, tmp_path):
    (tmp_path / "script.py").write_text(
        "import shardstore, sys\n"
        "print('started')\n"
        "offset = 7\n"
        "store = shardstore.convert(*sys.argv[1:], transform=lambda b: b['id'] + offset, shard_size=3000, workers=2)\n"
        "print(store[5][0])\n"
    )
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "json.py").write_text("raise SystemExit('a file among the data was run')")
    assert python(tmp_path / "script.py", sources, "out", cwd=tmp_path / "data").stdout == "started\n257\n"


def test_a_transform_that_cannot_be_sent_says_so(sources, dest):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="workers=1"):
        convert(sources, dest, transform=lambda value: lock and value, workers=2, **SMALL)
    assert not dest.exists()


def test_a_destination_in_memory_is_written_by_this_process(sources):
    store = convert(sources, f"memory://{uuid.uuid4().hex}", workers=2, **SMALL)
    assert ids(store) == rows_of(range(6))


def test_a_transform_that_logs_is_known_again(sources, dest):
    logger = logging.getLogger(__name__)

    def transform(value):
        logger.debug("converting")
        return value

    for _ in range(2):
        assert len(convert(sources, dest, transform=transform)) == 6


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (batch(0), "has 50 rows: for a sample each, use --split rows"),
        ((np.zeros((9, 2)), np.zeros(9)), "has 9 rows"),
        ([batch(0), batch(1), batch(2)], "has 3 items: for a sample each, use --split items"),
        ({f"molecule {n}": np.zeros(3) for n in range(40)}, "has 40 items"),
        ({"image": np.zeros((1, 4, 4)), "label": 1}, None),
        ({"x": np.zeros(3), "y": np.zeros(4)}, None),
        ([batch(0)], None),
    ],
)
def test_the_summary_suggests_one_useful_split_at_most(tmp_path, dest, capsys, value, hint):
    convert(dump(tmp_path / "a.pkl", value), dest, progress=True)
    summary = capsys.readouterr().err
    assert summary.count("--split") == bool(hint)
    assert (hint or "Converted 1 source") in summary


def test_workers_find_a_scripts_own_function_for_a_trusted_pickle(tmp_path):
    (tmp_path / "script.py").write_text(
        "import pathlib, pickle, shardstore\n"
        "def rebuild(n): return [n]\n"
        "class Odd:\n"
        "    def __reduce__(self): return rebuild, (7,)\n"
        "for name in 'ab': pathlib.Path(name).write_bytes(pickle.dumps(Odd()))\n"
        "print(list(shardstore.convert(['a', 'b'], 'out', trust=True, shard_size=1, workers=2)))\n"
    )
    assert python("script.py", cwd=tmp_path).stdout == "[[7], [7]]\n"
