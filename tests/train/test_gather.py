"""gather in one process."""

from collections import namedtuple

import pytest
import torch

from shardstore import ShardDataset, gather
from tests.stores import assert_same, numbered

Pair = namedtuple("Pair", "ids extra")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    store = numbered(tmp_path_factory.mktemp("rows") / "store", 23)
    return ShardDataset(store, batch_size=5, shuffle=True, tail="drop")


def test_results_keep_their_structure_and_the_stores_order(data):
    def fn(batch):
        ids = batch["id"]
        return {"odd": ids[ids % 2 == 1], "pair": Pair(ids.numpy(), (batch["x"].bfloat16(),))}

    ids = torch.arange(23)
    assert_same(gather(fn, data), {"odd": ids[1::2], "pair": Pair(ids, (_wide(ids),))})


def _wide(ids):
    return ids[:, None].repeat(1, 8).bfloat16()


def test_single_values_are_joined_too(data):
    sizes, sums = gather(lambda batch: (len(batch["id"]), batch["id"].sum()), data)
    assert (sizes.sum(), sums.sum(), len(sums)) == (23, sum(range(23)), 5)


def test_results_are_detached_copies(data):
    reused = torch.zeros(1, requires_grad=True)

    def fn(batch):
        reused.data += 1
        return reused

    assert_same(gather(fn, data), torch.arange(1.0, 6.0))


def test_an_empty_result_fits_any_shape(data):
    assert_same(gather(lambda b: _wide(b["id"][:1]) if 0 in b["id"] else torch.tensor([]), data), _wide(torch.zeros(1)))


@pytest.mark.parametrize("shape", [(0,), (0, 1)])
def test_an_empty_result_does_not_change_the_dtype(data, shape):
    large = torch.tensor([2**24 + 1]).reshape(1, *shape[1:])  # float32 would round it
    assert_same(gather(lambda batch: large if 7 in batch["id"] else torch.zeros(shape), data), large)


def test_a_stray_stop_iteration_does_not_cut_the_result_short(data):
    with pytest.raises(StopIteration):
        gather(lambda batch: next(iter(())) if 12 in batch["id"] else batch["id"], data)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (None, TypeError, "must be a function"),
        (lambda batch: None, TypeError, "not a NoneType"),
        (lambda batch: batch["id"].tolist(), TypeError, "tolist"),
        (lambda batch: torch.zeros(1, int(batch["id"][0])), ValueError, r"shape \['any', 0\] for one batch"),
        (lambda batch: {int(batch["id"][0]): 1}, ValueError, r"the keys \[0\] for one batch"),
    ],
)
def test_an_unusable_result_is_refused(data, fn, error, message):
    with pytest.raises(error, match=message):
        gather(fn, data)


def test_groups_of_results_are_joined_in_order(data, monkeypatch):
    monkeypatch.setattr("shardstore.train.gather._GROUP_BYTES", 1000)
    ids, names = gather(lambda batch: (batch["id"][batch["id"] > 11], list(map(str, batch["id"].tolist()))), data)
    assert (ids.tolist(), names) == (list(range(12, 23)), list(map(str, range(23))))
