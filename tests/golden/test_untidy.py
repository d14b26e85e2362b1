"""Choices and lists as they are written now, and the same samples as 0.1.0 wrote them."""

from pathlib import Path

import pytest

import shardstore
from shardstore.conversion.readback import Readback
from shardstore.store.store import view_of
from shardstore.tree.flatten import flatten
from tests.golden.untidy import SAMPLES
from tests.stores import assert_same

pytestmark = pytest.mark.usefixtures("engine")

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("name", ["choices", "untidy_v1"])
def test_they_open_whole_and_equal_their_sources(name, format):
    store = shardstore.open(FOLDER / name / format)
    store.verify()
    assert_same(list(store), SAMPLES)
    stored = Readback(view_of(store))
    assert [stored.difference(flatten(sample)) for sample in SAMPLES] == [None] * 3


def test_old_and_new_lists_share_a_batch(format):
    both = shardstore.open([FOLDER / name / format for name in ("untidy_v1", "choices")], fields=["words", "numbers"])
    [batch] = shardstore.ShardDataset(both.subset([0, 3]), batch_size=2)
    assert batch["words"] == [["a", "a"], ["", ""], ["é", "é"]]
    assert [place if place is None else place.tolist() for place in batch["numbers"]] == [
        [0, 0],
        [0.5] * 2,
        None,
        [1, 1],
    ]
