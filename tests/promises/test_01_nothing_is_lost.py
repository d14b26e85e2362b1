"""Promise 1: values come back bit for bit, or the error names the file and the field."""

import numpy as np
import pytest
import torch

import shardstore
from tests.conversion.legacy import dump
from tests.stores import assert_same, write

from .samples import Molecule, Point, kinds, python_values

pytestmark = pytest.mark.usefixtures("engine")

KINDS = kinds() | {"python values": python_values()}


def assert_all_same(store, samples):
    for got, sample in zip(store, samples, strict=True):
        assert_same(got, sample)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_survive_writing_and_a_change_of_format(tmp_path, format, kind):
    samples, other = KINDS[kind], {"zarr": "webdataset", "webdataset": "zarr"}[format]
    write(tmp_path / "first", samples, format=format)
    shardstore.convert(tmp_path / "first", tmp_path / "second", format=other)
    for name in ("first", "second"):
        store = shardstore.open(tmp_path / name, classes=[Molecule, Point])
        assert_all_same(store, samples)
        assert_same(store[-1], samples[-1])


def test_pickles_and_torch_files_survive_conversion(tmp_path, format):
    samples = [*KINDS["python values"], *KINDS["odd names"], *KINDS["mixed"], *KINDS["odd shapes"]]
    torch.save(KINDS["tensors"], tmp_path / "b.pt")
    sources = [dump(tmp_path / "a.pkl", samples), tmp_path / "b.pt"]
    shardstore.convert(sources, tmp_path / "store", split="items", format=format)
    assert_all_same(shardstore.open(tmp_path / "store", classes=[Molecule, Point]), samples + KINDS["tensors"])


def test_what_cannot_be_kept_names_the_file_and_the_field(tmp_path, format):
    source = dump(tmp_path / "a.pkl", {"x": np.zeros(2)})
    with pytest.raises(shardstore.SourceError, match=r"a\.pkl.*stream"):
        shardstore.convert(source, tmp_path / "s", format=format, transform=lambda b: b | {"stream": (n for n in b)})
