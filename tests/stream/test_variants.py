"""Files that differ as real ones do still batch together. What cannot is refused before any batch."""

import numpy as np
import pandas as pd
import pytest
import torch

import shardstore
from shardstore import ShardDataset
from tests.stores import assert_same, write


@pytest.mark.parametrize(
    ("usual", "odd", "common"),
    [
        (np.float32([1]), np.int64([2]), torch.float32),
        (torch.ones(1).bfloat16(), torch.ones(1).half(), torch.float32),
        (np.uint8([1]), torch.tensor([-2], dtype=torch.int8), torch.int16),
        (np.uint16([1]), np.int32([2]), torch.int32),
        (1, 0.5, torch.float64),
        (True, np.int32(2), torch.int32),
    ],
)
def test_one_odd_dtype_gives_all_batches_the_common_one(tmp_path, usual, odd, common):
    store = write(tmp_path, [("a", usual)] * 5 + [("a", odd)], shard_size=40)
    batches = [x for x, _ in ShardDataset(shardstore.open(tmp_path, fields=[1, 0]), batch_size=2)]
    assert {batch.dtype for batch in batches} == {common}
    assert torch.cat(batches).flatten().tolist() == [torch.as_tensor(one).item() for one in [usual] * 5 + [odd]]
    assert type(store[5][1]) is type(odd)


@pytest.mark.parametrize(
    "values", [(np.float32(1), np.int64(2**24 + 1)), (np.datetime64(1, "ns"), np.datetime64("9999-01-01"))]
)
def test_a_value_that_would_not_survive_is_an_error(tmp_path, values):
    with pytest.raises(ValueError, match="cannot hold"):
        list(ShardDataset(write(tmp_path, values), batch_size=2))


def test_lists_of_ints_and_floats(tmp_path):
    batches = list(ShardDataset(write(tmp_path, [[1, 2], [3, 4], [0.5, 6], [0.5, 1.5]]), batch_size=2))
    assert [[place.tolist() for place in batch] for batch in batches] == [[[1, 3], [2, 4]], [[0.5, 0.5], [6, 1.5]]]
    assert {place.dtype for place in batches[0]} == {torch.float64}


def test_text_and_dates_of_other_widths_and_units(tmp_path):
    with shardstore.Writer(tmp_path) as writer:
        writer.add_rows({"name": np.array(["a", "b", "c"]), "day": np.arange(3).astype("M8[D]")})
        writer.add_rows({"name": np.array(["longer"]), "day": np.array([1], "M8[s]")})
    first, second = ShardDataset(tmp_path, batch_size=2)
    assert second["name"].tolist() == ["c", "longer"]
    assert (first["day"].view("i8").tolist(), second["day"].view("i8").tolist()) == ([0, 86400], [172800, 1])


@pytest.mark.parametrize("missing", [float("nan"), np.float64("nan"), None])
def test_missing_text_is_in_a_list_like_any_other(tmp_path, missing):
    store = write(tmp_path, [{"text": text} for text in ("a", missing, missing, missing)])
    assert [list(map(pd.isna, batch["text"])) for batch in ShardDataset(store, batch_size=2)] == [[0, 1], [1, 1]]


def test_frames_of_which_only_some_have_the_default_index(tmp_path):
    frame = pd.DataFrame({"x": np.arange(9.0)})
    with shardstore.Writer(tmp_path) as writer:
        for part in (frame[:3], frame[3:6], frame.iloc[[6, 8]]):
            writer.add_rows(part)
    batches = list(ShardDataset(tmp_path, batch_size=2, shuffle=True))
    assert {key for batch in batches for key in batch} == {"x"}
    assert sorted(x for batch in batches for x in batch["x"].tolist()) == [0, 1, 2, 3, 4, 5, 6, 8]
    assert shardstore.open(tmp_path)[7] == {"x": 8, "index": 8}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("odd", [{"x": np.ones(4)}, {"x": np.ones((3, 1))}, {"x": None}, {}, {"x": "text"}])
def test_what_can_never_batch_is_refused_when_the_dataset_is_built(tmp_path, odd, shuffle):
    store = write(tmp_path, [{"id": 0} | (odd if n == 1500 else {"x": np.ones(3)}) for n in range(2000)])
    with pytest.raises(ValueError, match="cannot be stacked"):
        ShardDataset(store, batch_size=8, shuffle=shuffle)
    for fine in (store[:1500], shardstore.open(tmp_path, fields=["id"])):
        assert len(list(ShardDataset(fine, batch_size=500, shuffle=shuffle))) > 2


def test_shapes_that_change_between_unshuffled_batches_are_fine(tmp_path):
    store = write(tmp_path, [np.ones(1 + n // 4) for n in range(12)])
    assert [batch.shape for batch in ShardDataset(store, batch_size=4)] == [(4, 1), (4, 2), (4, 3)]
    with pytest.raises(ValueError, match="cannot be stacked"):
        ShardDataset(store, batch_size=3)


def test_the_attributes_of_graphs_are_promoted_too(tmp_path):
    from torch_geometric.data import Data

    graphs = [Data(x=torch.ones(2, 1), y=torch.tensor([y])) for y in (1, 2, 3, 4.5, 2**24 + 1)]
    store = write(tmp_path, graphs)
    assert [batch.y.tolist() for batch in ShardDataset(store[:4], batch_size=2)] == [[1, 2], [3, 4.5]]
    assert {batch.y.dtype for batch in ShardDataset(store[:4], batch_size=2)} == {torch.float32}
    with pytest.raises(ValueError, match="cannot hold 16777217"):
        list(ShardDataset(store[3:], batch_size=2))


def test_a_sample_outside_a_subset_has_no_say_in_its_dtype(tmp_path):
    [batch] = ShardDataset(write(tmp_path, [np.array(2**40 + 1), np.array(2), np.float32(0.5)])[:2], batch_size=2)
    assert (batch.dtype, batch.tolist()) == (torch.int64, [2**40 + 1, 2])


def test_a_field_of_ones_own_that_is_named_index_is_never_dropped(tmp_path):
    with pytest.raises(ValueError, match="only some samples have 'index'"):
        list(ShardDataset(write(tmp_path, [{"index": np.int64(7), "v": 1}, {"v": 2}]), batch_size=2))


def test_an_index_of_ones_own_that_an_append_lacks_is_not_taken_for_a_frames(tmp_path):
    with shardstore.Writer(tmp_path) as writer:
        writer.add_rows({"x": np.zeros(4), "index": np.arange(4)})
        writer.add_rows({"x": np.ones(4)})
    assert [list(batch) for batch in ShardDataset(tmp_path, batch_size=4)] == [["x", "index"], ["x"]]
    with pytest.raises(ValueError, match="only some samples have 'index'"):
        ShardDataset(tmp_path, batch_size=4, shuffle=True)


@pytest.mark.parametrize("size", [1, 2, 6])
@pytest.mark.parametrize(("spell", "dtype"), [(float, torch.float64), (np.float32, torch.float32)])
def test_floats_with_gaps_batch_with_nan(tmp_path, spell, dtype, size):
    values = [1, 2.5, None, None, None, 4]
    store = write(tmp_path, [{"v": v and spell(v), "pair": [0.5, v]} for v in values])
    batches = list(ShardDataset(store, batch_size=size))
    expected = torch.tensor([np.nan if v is None else v for v in values], dtype=dtype)
    torch.testing.assert_close(torch.cat([batch["v"] for batch in batches]), expected, equal_nan=True)
    torch.testing.assert_close(torch.cat([batch["pair"][1] for batch in batches]), expected.double(), equal_nan=True)


def test_integers_with_gaps_are_refused_with_the_way_to_fill_them(tmp_path):
    with pytest.raises(ValueError, match="Only floats have NaN"):
        ShardDataset(write(tmp_path, [{"n": 1}, {"n": None}]), batch_size=2)


@pytest.mark.parametrize("odd", [{"x": torch.ones(3, 5)}, {"x": torch.ones(3, 4), "y": torch.ones(1)}])
def test_graphs_that_do_not_fit_are_refused_when_the_dataset_is_built(tmp_path, odd):
    from torch_geometric.data import Data

    graphs = [Data(**odd) if n == 1500 else Data(x=torch.ones(1 + n % 3, 4)) for n in range(1600)]
    with pytest.raises(ValueError, match="cannot be stacked"):
        ShardDataset(write(tmp_path, graphs), batch_size=32)


def test_a_batch_does_not_depend_on_the_steps_that_are_cut_with_it(tmp_path):
    values = [None, None, {1}, None, {2}, {3}]
    samples = [{"set": one, "n": n} if n % 4 < 2 else {"n": n, "set": one} for n, one in enumerate(values)]
    together = list(ShardDataset(write(tmp_path, samples), batch_size=2))
    assert_same(together, list(ShardDataset(tmp_path, batch_size=2, num_workers=1)))
    assert [list(batch) for batch in together] == [["set", "n"]] * 3
