"""moments against numpy, and what else goes through every sample once."""

import numpy as np
import pytest
import torch

import shardstore
from shardstore import FullBatch, ShardDataset, gather, moments
from tests.stores import numbered, write


@pytest.mark.parametrize("offset", [0, 1e12])
def test_moments_are_numpys_at_any_offset(tmp_path, offset):
    x = np.random.default_rng(0).integers(0, 1000, (1001, 3)) / 64
    with shardstore.Writer(tmp_path) as writer:
        writer.add_rows({"x": x + offset, "n": np.arange(1001)})
    data = ShardDataset(tmp_path, batch_size=64, shuffle=True)
    found = moments(lambda batch: {"x": batch["x"], "some": (batch["n"][batch["n"] > 900],)}, data)
    assert (found["x"].count, found["some"][0].count, found["some"][0].mean) == (1001, 100, 950.5)
    np.testing.assert_allclose(found["x"].std, x.std(0), rtol=1e-13)
    for name in ("mean", "min", "max"):
        np.testing.assert_allclose(getattr(found["x"], name), getattr(x, name)(0) + offset, rtol=1e-14)


def test_rows_of_another_shape_are_refused(tmp_path):
    with pytest.raises(ValueError, match="for one batch and"):
        moments(lambda sample: sample[None], ShardDataset(write(tmp_path, [np.ones(1), np.ones(2)])))


def test_gather_joins_strings(tmp_path):
    names = ["a", None, None, None, "e"]
    data = ShardDataset(write(tmp_path, [{"name": name} for name in names]), batch_size=2, with_index=True)
    indices, found = gather(lambda pair: (pair[0], pair[1]["name"]), data)
    assert (indices.tolist(), found, type(found)) == ([0, 1, 2, 3, 4], names, list)


def test_minimize_takes_scipys_options(tmp_path):
    torch.manual_seed(0)
    model, data = torch.nn.Linear(8, 1).double(), ShardDataset(numbered(tmp_path, 20), batch_size=8)
    closure = FullBatch(model, lambda batch: (model(batch["x"].double()) - 1).square().mean(), data, reduction="mean")
    assert closure.minimize(options={"gtol": 1e9}).nit == 0 < closure.minimize().nit
    with pytest.raises(ValueError, match="not 'memory'"):
        closure.minimize(options={"memory": 3})


def test_one_number_for_a_whole_batch_is_refused(tmp_path):
    store = numbered(tmp_path, 10)
    for fn in (lambda batch: batch["x"].mean(), lambda batch: {"n": len(batch["x"])}):
        with pytest.raises(ValueError, match="one number for a whole batch"):
            moments(fn, ShardDataset(store, batch_size=3))
    for size in (None, 1):
        assert moments(lambda batch: batch["x"].mean(), ShardDataset(store, batch_size=size)).mean == 4.5


def test_a_subclass_is_reduced_as_a_plain_tensor(tmp_path):
    calls = []

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, arguments, options)

    found = moments(lambda batch: batch["id"].as_subclass(Noting), ShardDataset(numbered(tmp_path, 10), batch_size=4))
    assert (type(found.mean), found.mean) == (torch.Tensor, 4.5)
    assert set(calls) == {"detach", "clone"}
