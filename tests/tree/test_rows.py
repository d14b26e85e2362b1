import tempfile
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstore
from tests import strategies
from tests.stores import assert_same


def rows_of(path, *trees, **options):
    with shardstore.Writer(path, **options) as writer:
        for tree in trees:
            writer.add_rows(tree)
    return list(shardstore.open(path, classes=strategies.CLASSES))


@st.composite
def tables(draw):
    count = draw(st.integers(1, 30))
    numeric = strategies.dtypes.filter(lambda dtype: dtype.byteorder != ">")
    column = st.one_of(
        strategies.arrays(numeric, strategies.shapes.map(lambda shape: (count, *shape))),
        *(st.lists(cell, min_size=count, max_size=count) for cell in (strategies.texts, st.floats(), st.integers())),
        st.lists(st.none() | strategies.texts | strategies.tensors(), min_size=count, max_size=count),
    )
    return count, draw(st.dictionaries(strategies.hashables, column, min_size=1, max_size=3))


@settings(max_examples=60)
@given(tables(), st.sampled_from(["zarr", "webdataset"]), st.sampled_from([300, 10**6]))
def test_rows_equal_indexing_each_column(table, format, shard_size):
    count, columns = table
    with tempfile.TemporaryDirectory() as folder:
        got = rows_of(folder, columns, format=format, shard_size=shard_size)
    assert len(got) == count
    for row, sample in enumerate(got):
        assert_same(sample, {key: column[row] for key, column in columns.items()})


def test_lone_values_go_with_every_row_under_the_same_structure(tmp_path):
    x = torch.randn(3, 2, requires_grad=True)
    got = rows_of(tmp_path, SimpleNamespace(pair=(x, np.arange(3)), name="run", rate=np.array(0.5), none=None))
    rows = [(x[i].detach().requires_grad_(), np.int64(i)) for i in range(3)]
    assert_same(got, [SimpleNamespace(pair=pair, name="run", rate=np.array(0.5), none=None) for pair in rows])


def test_tables_of_different_layouts_follow_one_another(tmp_path):
    got = rows_of(tmp_path, {"a": [1, 2]}, {"a": []}, {"b": ["x"], "a": [0.5]}, {"a": np.ones((1, 2))})
    assert_same(got, [{"a": 1}, {"a": 2}, {"b": "x", "a": 0.5}, {"a": np.ones(2)}])


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"x": np.zeros(2), "f": (n for n in ())}, "field f: a .*generator"),
        ({"x": np.zeros(512), "y": [0] * 511}, "x has 512 rows, y has 511 rows. Leave some out"),
        ({"a": 1}, "found no array"),
        ([np.zeros((9, 2)), np.zeros(9)], "make it a tuple"),
    ],
)
def test_what_has_no_rows_says_why(tmp_path, tree, message):
    with pytest.raises(shardstore.SourceError, match=message):
        rows_of(tmp_path / "s", tree)


def test_a_tuple_of_plain_values_is_a_column_and_never_goes_with_every_row(tmp_path):
    got = rows_of(tmp_path / "s", (np.ones((2, 3)), ("a", "b"), range(2)))
    assert_same(got, [(np.ones(3), "a", 0), (np.ones(3), "b", 1)])
    with pytest.raises(shardstore.SourceError, match="needs one length"):
        rows_of(tmp_path / "zipped", tuple(zip(*[(np.ones(2), label) for label in range(3)])))


def test_the_index_of_a_series_is_not_lost(tmp_path):
    frame = pd.DataFrame({"a": [1, 2], "y": [3, 4]}, index=["u", "v"])
    assert [int(row["y"]) for row in rows_of(tmp_path / "s", {"x": frame[["a"]], "y": frame["y"]})] == [3, 4]
    assert rows_of(tmp_path / "alone", {"y": frame["y"]})[1] == {"y": {"y": 4, "index": "v"}}
    with pytest.raises(shardstore.SourceError, match="would lose the index of the Series y"):
        rows_of(tmp_path / "shuffled", {"y": frame["y"].set_axis([7, 2])})


@pytest.mark.parametrize("lone", ["n" * 50_000, np.array(b"n" * 50_000)], ids=["text", "array"])
def test_a_lone_value_is_not_repeated_for_all_rows_at_once(tmp_path, lone):
    with shardstore.Writer(tmp_path, shard_size="4MB") as writer:
        tracemalloc.start()
        try:
            writer.add_rows({"id": np.arange(2000), "notes": lone})  # 100 MB as rows
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 50e6
    assert_same(shardstore.open(tmp_path)[1999], {"id": np.int64(1999), "notes": lone})


class Labels(list):
    pass


class Keywords:
    def __getnewargs_ex__(self):
        return (), {"y": np.arange(3)}


def test_no_column_inside_an_object_goes_whole_with_every_row(tmp_path):
    labels = Labels("abc")
    got = rows_of(tmp_path / "s", {"label": labels, "made": Keywords()})
    assert [(row["label"], row["made"].__origin__.kwargs["y"].tolist()) for row in got] == [*zip("abc", range(3))]
    labels.source = "survey"
    with pytest.raises(shardstore.SourceError, match=r"cannot divide label, a .*Labels.*plain list"):
        rows_of(tmp_path / "tagged", {"x": np.zeros(3), "label": labels})
