"""What a sample_transform returns is batched a field at a time where it can be, and always as stored samples are."""

import numpy as np
import pytest
import torch

from shardstore import Pad, ShardDataset
from shardstore.stream.batch import samples
from tests.stores import assert_same, write
from tests.tree.test_choices import calls_of

ALIKE = {
    "arrays": lambda n: {"t": torch.full((2, 3), n).T, "a": np.full(n, n, ">i4"), "none": torch.empty(0, n)},
    "numbers": lambda n: (n, n / 2, np.float16(n), torch.tensor(n > 2), [n] * (1 + n), None, ()),
    "texts": lambda n: [{"s": "é" * n, "w": ["a", str(n)]}, b"\0" * n],
}
UNLIKE = {
    "dtypes": lambda n: torch.ones(2, dtype=torch.float64 if n == 3 else torch.float32),
    "ints and floats": lambda n: n if n != 3 else 0.5,
    "gaps": lambda n: {"v": None if n == 3 else n / 2},
    "keys": lambda n: {"a": n, "b": -n} if n != 3 else {"b": -n, "a": n},
    "numbers as keys": lambda n: {1: n},
    "two names": lambda n: {"a": (both := [n]), "b": both},
    "gradients": lambda n: torch.ones(2, requires_grad=n != 3),
    "conjugates": lambda n: torch.tensor([n * 1j]).conj(),
    "bfloat16": lambda n: torch.full((2,), n).bfloat16(),
}


@pytest.mark.parametrize("kind", ALIKE | UNLIKE)
def test_the_batch_is_that_of_the_same_samples_in_a_store(tmp_path, monkeypatch, kind):
    made = list(map((ALIKE | UNLIKE)[kind], range(5)))
    (stored,) = ShardDataset(write(tmp_path, made), batch_size=5, collate=Pad())
    one_by_one = calls_of(monkeypatch, samples, "flatten")
    assert_same(Pad()(made), stored)
    assert bool(one_by_one) == (kind in UNLIKE)


def test_a_batch_of_only_gaps_is_the_same_after_a_sample_transform(tmp_path):
    store = write(tmp_path, [{"f": None, "s": None, "l": []}] * 4 + [{"f": 0.5, "s": "a", "l": [1]}] * 4)
    plain, transformed = (ShardDataset(store, batch_size=4, collate=Pad(), sample_transform=f) for f in (None, dict))
    assert_same(list(transformed), list(plain))
