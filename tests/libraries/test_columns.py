import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import shardstore
from shardstore.base.library import library_of
from shardstore.tree.objects import lighten
from shardstore.tree.rebuild import materialize
from tests.sources.specimens import specimen
from tests.stores import assert_same


def columns(value):
    light = lighten(value)
    return materialize(library_of(light.kind).columns(light))


def test_every_cell_of_a_frame_is_in_its_column(tmp_path):
    frame = specimen("frames")["frames"][0]
    with shardstore.Writer(tmp_path) as writer:
        writer.add_rows(frame)
    rows = list(shardstore.open(tmp_path))
    assert list(rows[0])[: frame.shape[1]] == list(frame)
    for name in frame:
        for cell, expected in zip((row[name] for row in rows), frame[name], strict=True):
            assert (cell is None or np.isnan(cell)) if pd.isna(expected) is True else cell == expected


def test_an_index_attrs_and_repeated_labels_are_not_lost():
    frame = pd.DataFrame([[1, 2]], pd.MultiIndex.from_tuples([("s", 7)], names=["site", None]), ["a", "a"])
    frame.attrs = {"unit": "eV"}
    found = {name: list(column) for name, column in columns(frame).items()}
    assert found == {"a": [1], "a.1": [2], "site": ["s"], "level_1": [7], "attrs": [{"unit": "eV"}]}
    assert list(columns(pd.DataFrame({"index": [1]}, [5]))) == ["index", "index.1"]


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
def test_a_sparse_matrix_has_sparse_rows(form):
    matrix = sp.csr_matrix(np.array([[0, 1.5], [0, 0], [2, 3]]))
    assert_same([row.toarray() for row in columns(matrix.asformat(form))], [row.toarray() for row in matrix])


def test_a_masked_array_has_masked_rows():
    array = np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]])
    assert_same(columns(array), list(array))


def test_other_forms_have_no_rows():
    assert columns(torch.Size([1])) is None
    assert columns(pd.NA) is None
    assert columns(specimen("pyg")["hetero"]) is None
