"""An error advises only what its caller has."""

import re

import numpy as np
import pandas as pd
import pytest

from shardstore import ShardstoreError, Writer, convert
from shardstore.cli import main

from .run import run


@pytest.mark.parametrize(
    "rows",
    [
        {"x": np.ones(2), "y": np.ones(3)},
        5,
        [np.ones((5000, 2)), np.ones(5000)],
        pd.Series([1, 2], index=[4, 0]),
        pd.DataFrame([[1]], columns=pd.interval_range(0, 1)),
        {"x": np.ones(2), "f": lambda: 0},
    ],
)
def test_a_writer_names_no_argument_of_convert(tmp_path, rows):
    with pytest.raises(ShardstoreError) as caught, Writer(tmp_path / "s") as writer:
        writer.add_rows(rows)
    assert caught.value.advice
    assert not re.search(r"(split|fields|transform|trust)=|\(--|a transform", str(caught.value))


def test_a_second_writer_is_told_what_it_can_do(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    refused = pytest.raises(ShardstoreError, match=r"Write on one rank, .* as a list\.$")
    with Writer(tmp_path / "s"), refused, Writer(tmp_path / "s"):
        pass
    with pytest.raises(ShardstoreError, match="Pass overwrite=True to replace it"), Writer(tmp_path / "s"):
        pass


def test_a_command_says_whose_flag_it_advises(tmp_path):
    (tmp_path / "a.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(700))
    assert re.search(r"With `shardstore convert`: .*--reader", run("peek", tmp_path / "a.h5", status=1))
    assert "With `" not in run("convert", tmp_path / "a.h5", tmp_path / "s", status=1)


def test_many_differing_sources_are_a_result_and_a_short_error(tmp_path, capsys):
    for number in range(30):
        np.save(tmp_path / f"{number}.npy", np.full(2, number))
    convert(tmp_path / "0.npy", tmp_path / "s")
    assert main(["verify", str(tmp_path / "s"), "--against", str(tmp_path / "*.npy")]) == 1
    out, err = capsys.readouterr()
    assert (out.count(".npy"), err.count(".npy")) == (29, 10)
    assert re.search(r"keep the sources: .* 29 of them(?s:.*)and 19 more", err)
