import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstore
from shardstore.base.sizes import parse_size
from tests import strategies
from tests.stores import assert_same, numbered, write

pytestmark = pytest.mark.usefixtures("engine")


def ids(store):
    return [int(sample["id"]) for sample in store]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("rows"), 1000, shard_size="12kB")


def test_indexing(store):
    assert [int(store[i]["id"]) for i in (0, -1, np.int64(300), torch.tensor(7))] == [0, 999, 300, 7]
    assert ids(store[10:2:-3]) == [10, 7, 4]
    with pytest.raises(IndexError, match="1,000 samples"):
        store[1000]
    with pytest.raises(TypeError, match="integer"):
        store["x"]


@settings(max_examples=40)
@given(st.lists(st.integers(-1000, 999), max_size=60), st.slices(60))
def test_a_subset_of_a_subset_is_what_indexing_a_list_gives(store, indices, part):
    subset = pickle.loads(pickle.dumps(store.subset(indices)))
    assert ids(subset) == [index % 1000 for index in indices]
    assert ids(subset.subset(part)) == ids(subset)[part]


def test_subsets_take_masks_and_refuse_nonsense(store):
    assert ids(store.subset(torch.arange(1000) % 400 == 0)) == [0, 400, 800]
    with pytest.raises(IndexError, match="1000"):
        store.subset([0, 1000])
    with pytest.raises(TypeError, match="integers"):
        store.subset([0.5])


def test_random_split_divides_by_fractions_or_counts(store):
    parts = [ids(part) for part in store.random_split([0.9, 0.1])]
    assert (len(parts[1]), sorted(parts[0] + parts[1])) == (100, list(range(1000)))
    assert parts[1] == ids(store.random_split([900, 100], seed=0)[1]) != ids(store.random_split([0.9, 0.1], seed=1)[1])
    with pytest.raises(ValueError, match="sum to 1"):
        store.random_split([0.5, 0.4])


def test_a_store_is_a_map_style_dataset(store):
    loader = torch.utils.data.DataLoader(store[:50], batch_size=8, num_workers=2, timeout=60)
    assert torch.cat([batch["id"] for batch in loader]).tolist() == list(range(50))


def test_stores_of_both_formats_and_any_layout_read_as_one(tmp_path):
    write(tmp_path / "a", [{"x": np.ones(2)}] * 2)
    write(tmp_path / "empty", [])
    write(tmp_path / "b", [{"x": np.ones(3)}, "text"], format="webdataset")
    both = shardstore.open([tmp_path / name for name in ("a", "empty", "b")])
    assert_same(list(both.subset([3, 0, 2])), ["text", {"x": np.ones(2)}, {"x": np.ones(3)}])
    assert (both.schema["x"].shape, both.schema["x"].dtype, both.schema["x"].samples) == ((None,), "float64", 3)


SHARED = [np.arange(3)]


@pytest.mark.parametrize(
    ("sample", "fields", "expected"),
    [
        ({"a": 1, "b": {"a": 2}, 3: 4}, [3, "b"], {3: 4, "b": {"a": 2}}),
        ({"a": SHARED, "b": SHARED}, ["b"], {"b": SHARED}),
        ((np.ones(2), "label"), [1], ("label",)),
        (SimpleNamespace(a=1, b=None), "b", SimpleNamespace(b=None)),
        (strategies.Box(5), ["content"], strategies.Box(5)),
    ],
)
def test_fields_keeps_only_those(tmp_path, sample, fields, expected):
    write(tmp_path, [sample])
    assert_same(shardstore.open(tmp_path, fields=fields, classes=strategies.CLASSES)[0], expected)
    with pytest.raises(ValueError, match="has no field 'nope'"):
        shardstore.open(tmp_path, fields=["nope"])


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MB", 512 * 10**6),
        (" 1.5 gib ", 3 << 29),
        ("2g", 2 * 10**9),
        ("64Mi", 64 << 20),
        ("1e3", 1000),
        (1e9, 10**9),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1", "0", "1,5 GB", "1,500", "5 parsecs", "nan", 0, 0.5, float("inf")])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="512MB"):
        parse_size(text)
