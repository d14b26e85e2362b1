"""What real releases of pandas have pickled comes back with the same contents. `old_pandas/make.py` wrote the files."""

import base64
import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from shardstore.columns.rows import split_rows
from shardstore.columns.slab import count_of
from shardstore.tree.rebuild import materialize
from tests.libraries.old_pandas.make import VALUES, contents
from tests.sources.helpers import light, written

FILES = sorted(Path(__file__).parent.glob("old_pandas/*.json.gz"))


@pytest.mark.parametrize("file", FILES, ids=[file.name for file in FILES])
def test_every_type_of_a_release(file, tmp_path):
    wrong = {}
    for name, (pickled, expected) in json.loads(gzip.decompress(file.read_bytes())).items():
        try:
            (value,) = light(written(tmp_path, base64.b64decode(pickled)))
            built = materialize(value)
            assert contents(built) == expected
            if isinstance(built, pd.Series | pd.DataFrame) and len(built):
                assert sum(map(count_of, split_rows(value))) == len(built)
        except Exception as error:
            wrong[name] = repr(error)[:300]
    assert not wrong


@pytest.mark.parametrize("name", VALUES)
def test_every_type_from_memory(name):
    assert contents(materialize(VALUES[name]())) == contents(VALUES[name]())
