"""Files of which an obvious reading would keep only a part."""

import copy
import pickle
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

import shardstore


class Annotated(list):
    pass


@pytest.mark.parametrize("save", [lambda file: torch.save(torch.ones(2), file), lambda file: np.savez(file, a=[1])])
def test_several_zips_in_one_file_are_refused(tmp_path, save):
    with (tmp_path / "two").open("wb") as file:
        save(file)
        save(file)
    with pytest.raises(shardstore.SourceError, match="one after another"):
        shardstore.convert(tmp_path / "two", tmp_path / "s")


def test_the_attributes_of_a_split_list_are_dropped_only_on_request(tmp_path):
    samples = Annotated([1, 2])
    samples.unit = "eV"
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(samples))
    with pytest.raises(shardstore.SourceError, match="would lose its attributes"):
        shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split="items")
    assert list(shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split="items", transform=list)) == [1, 2]


def test_a_defaultdict_with_a_partial_factory_can_be_used(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(defaultdict(partial(defaultdict, list), a=[1])))
    for split in (None, "rows"):
        sample = shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split=split, overwrite=True)[0]
        assert copy.copy(sample) == pickle.loads(pickle.dumps(sample)) == {"a": 1 if split else [1]}
