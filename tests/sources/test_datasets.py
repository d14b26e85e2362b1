"""Saved dataset objects give the samples that the object would."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, random_split

import shardstore
from tests.stores import assert_same

from .helpers import pickled


class Windows(torch.utils.data.Dataset):
    """Its samples are not the rows of its attribute."""

    def __init__(self):
        self.series = torch.arange(12.0)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"past": self.series[index : index + 2], "next": self.series[index + 2]}


class Backwards(Subset):
    __getitems__ = None

    def __getitem__(self, index):
        return self.dataset[self.indices[-1 - index]]


def table(start, count=5, width=2):
    return TensorDataset(torch.arange(start, start + count * width).reshape(count, width), torch.arange(count) / 2)


STOCK = {
    "tensors": table(0),
    "split": random_split(table(0, 10), [7, 3], torch.Generator().manual_seed(0))[0],
    "permuted": Subset(table(0), torch.tensor([4, 3, 0, 1, 2])),
    "nested": Subset(Subset(table(0, 9), np.array([8, 1, 5, -2])), list(torch.tensor([3, 0, 0]))),
    "joined": ConcatDataset([table(0), Subset(table(50), []), Subset(table(100), range(1, 3))]),
    "of joined": Subset(table(0) + table(100), [7, 0, 9, 1, 5]),
    "of unlike": Subset(ConcatDataset([table(0), table(100, width=3), [("a", 1)]]), [7, 10, 0, 9]),
    "of a list": Subset([{"x": np.ones(n)} for n in range(6)], (5, 2)),
    "of arrays": Subset(ConcatDataset([np.arange(3), np.arange(3.0), np.array(["a", None])]), [4, 0, 7, 6]),
    "stacked": Subset(StackDataset(a=table(0), b=np.arange(5)) + StackDataset(a=table(9), b=list("vwxyz")), [6, 1]),
}


def converted(tmp_path, dataset, **options):
    torch.save(dataset, tmp_path / "a.pt")
    return list(shardstore.convert(tmp_path / "a.pt", tmp_path / "s", overwrite=True, **options))


def samples_of(dataset):
    return [dataset[index] for index in range(len(dataset))]


def unchanged(value):
    return value


@pytest.mark.parametrize("dataset", STOCK.values(), ids=STOCK)
def test_torchs_datasets_split_into_their_own_samples(tmp_path, monkeypatch, dataset):
    assert_same(converted(tmp_path, dataset, split="rows"), samples_of(dataset))
    assert_same(converted(tmp_path, dataset, split="rows", trust=True, transform=unchanged), samples_of(dataset))
    monkeypatch.setattr("shardstore.base.values.PIECE_BYTES", 50)
    assert_same(converted(tmp_path, dataset, split="items"), samples_of(dataset))
    with shardstore.Writer(tmp_path / "w") as writer:
        writer.add_rows({"sample": dataset})
    assert_same([row["sample"] for row in shardstore.open(tmp_path / "w")], samples_of(dataset))


@pytest.mark.parametrize("split", ["rows", "items"])
def test_fields_are_those_of_the_samples(tmp_path, split):
    subset = STOCK["split"]
    assert_same(converted(tmp_path, subset, split=split, fields=["1"]), [(y,) for _, y in samples_of(subset)])
    with pytest.raises(shardstore.SourceError, match="no field 'dataset'"):
        converted(tmp_path, subset, split=split, fields=["dataset"])


@pytest.mark.parametrize("dataset", [Subset(Windows(), [9, 2]), Backwards(table(0), [1, 3]), table(0) + Windows()])
def test_a_class_of_the_users_gives_its_samples_only_through_its_code(tmp_path, dataset):
    for options in ({"split": "items"}, {"split": "rows", "fields": ["dataset"]}):
        with pytest.raises(shardstore.SourceError, match=r"only the code of .*trust=True"):
            converted(tmp_path, dataset, **options)
    assert_same(converted(tmp_path, dataset, split="rows", trust=True), samples_of(dataset))


def test_such_a_dataset_can_be_rebuilt_without_trust(tmp_path):
    def rebuilt(subset):
        return Subset(TensorDataset(subset.dataset.series), subset.indices)

    assert converted(tmp_path, Subset(Windows(), [9, 2]), split="rows", transform=rebuilt) == [(9,), (2,)]


def test_datasets_that_make_no_sense_are_refused(tmp_path):
    doubling, cycle = table(0, width=1000), Subset([], [])
    cycle.dataset = cycle
    for _ in range(17):
        doubling = doubling + doubling
    for dataset, cause in ((Subset(table(0), [5]), "outside"), (cycle, "holds itself"), (doubling, "too many parts")):
        with pytest.raises(shardstore.SourceError, match=cause):
            shardstore.convert(pickled(tmp_path, dataset), tmp_path / "s", split="rows")
