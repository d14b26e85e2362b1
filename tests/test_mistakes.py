"""A newcomer's mistakes in Python, each answered with the way out. Those on the command line are in tests/cli."""

import numpy as np
import pandas as pd
import pytest
import torch

import shardstore
from tests.conversion.legacy import batches
from tests.stores import numbered, write


class Unfitting:
    def __setstate__(self, state):
        raise KeyError("version")


@pytest.mark.parametrize(
    "data",
    [[{"x": 1}], {"x": np.zeros(3)}, np.zeros((3, 2)), torch.zeros(3), torch.tensor(1), pd.DataFrame({"x": [1]})],
    ids=lambda data: type(data).__name__,
)
def test_data_in_place_of_a_path_is_pointed_to_a_writer(data, tmp_path):
    for call in (shardstore.ShardDataset, shardstore.open, lambda data: shardstore.convert(data, tmp_path / "new")):
        with pytest.raises(TypeError, match=r"shardstore\.Writer.*shardstore\.convert"):
            call(data)


@pytest.mark.parametrize("name", ["", "*.pkl", "batch_0.pkl"])
def test_pickles_in_place_of_a_store_are_to_be_converted_first(name, tmp_path):
    with pytest.raises(shardstore.ShardstoreError, match="first: shardstore convert"):
        shardstore.ShardDataset(batches(tmp_path, [0]) / name)


def test_a_part_of_a_remote_store_is_pointed_to_the_whole(tmp_path):
    url = f"memory://{tmp_path.name}/train.store"
    numbered(url, 3)
    with pytest.raises(shardstore.ShardstoreError, match=f"Give the whole one: {url}$"):
        shardstore.open(f"{url}/shards/")


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda store: store.random_split(0.9), r"\[0.9, 0.1\]"),
        (lambda store: store.subset(2), "a sequence of integers"),
        (lambda store: shardstore.ShardDataset(torch.utils.data.Subset(store, [0])), r"store\.subset"),
        (lambda store: shardstore.open("any", fields=0), r"such as \[0\]"),
        (lambda store: shardstore.open("memory://any", storage_options='{"anon": true}'), "must be a dict"),
    ],
)
def test_an_argument_of_the_wrong_type_is_answered_with_the_right_one(mistake, advice, tmp_path):
    with pytest.raises(TypeError, match=advice):
        mistake(numbered(tmp_path, 3))


def test_an_indexed_dataset_says_what_can_be_indexed(tmp_path):
    with pytest.raises(TypeError, match=r"iterate it.*shardstore\.open"):
        shardstore.ShardDataset(numbered(tmp_path, 3))[0]


def test_a_class_that_does_not_fit_names_the_store(tmp_path):
    sample = Unfitting()
    sample.x = np.zeros(2)
    write(tmp_path / "my.store", [sample])
    store = shardstore.open(tmp_path / "my.store", classes=[Unfitting])
    for read in (store, shardstore.ShardDataset(store), shardstore.ShardDataset(store, batch_size=2)):
        with pytest.raises(
            shardstore.ShardstoreError, match=r"my\.store: a stored sample cannot be rebuilt.*Unfitting"
        ):
            list(read)
