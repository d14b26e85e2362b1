import enum
import pickle
import tempfile
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstore
from tests import strategies
from tests.stores import assert_same, write

formats = st.sampled_from(["zarr", "webdataset"])


def assert_round_trip(samples, **options):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, samples, **options)
        store = shardstore.open(folder, classes=strategies.CLASSES)
        for number, (streamed, sample) in enumerate(zip(store, samples, strict=True)):
            assert_same(streamed, sample)
            assert_same(store[number], sample)


@settings(max_examples=150)
@given(st.lists(strategies.trees, min_size=1, max_size=4), formats, st.sampled_from([50, 10**6]))
def test_any_trees_come_back(samples, format, shard_size):
    assert_round_trip(samples, format=format, shard_size=shard_size)


@settings(max_examples=40)
@given(strategies.trees, formats)
def test_samples_of_one_structure_come_back(sample, format):
    assert_round_trip([sample] * 3, format=format)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([1, 40, 3000, 400_000]), formats)
def test_ragged_values_come_back_across_chunks_blocks_and_shards(seed, scale, format):
    rng = np.random.default_rng(seed)
    lengths = (rng.exponential(scale, min(200, 1_500_000 // scale)) * rng.integers(0, 2)).astype(int) + rng.integers(
        0, 3
    )
    samples = [
        {"x": rng.integers(0, 9, (n, 3), np.int16), "y": rng.random(scale // 2), "t": "a" * (n % 7)} for n in lengths
    ]
    assert_round_trip(samples, format=format, shard_size="3MB")


def test_cycles_through_every_kind_of_container():
    inner = ([], {})
    root = strategies.Box(None)
    inner[0].append((inner, root))
    inner[1]["self"] = inner[1]
    root.content = strategies.Pair(inner, root)
    assert_round_trip([root, inner])


def test_depth_costs_no_recursion_and_has_a_limit(tmp_path):
    def nested(depth):
        sample = np.arange(2)
        for _ in range(depth):
            sample = [sample]
        return sample

    got = write(tmp_path / "deep", [nested(990)])[0]
    for _ in range(990):
        (got,) = got
    assert got.tolist() == [0, 1]
    with pytest.raises(shardstore.SourceError, match="limit on nesting, 1000"):
        write(tmp_path / "deeper", [nested(1100)])


def test_thousands_of_small_leaves_share_a_few_files(tmp_path, format):
    samples = [{"pairs": {(i, seed): torch.full((i % 3, 3), i) for i in range(3000)}, "e": seed} for seed in range(2)]
    assert_same(list(write(tmp_path, samples, format=format)), samples)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) < 15


class Slotted:
    __slots__ = ("__dict__", "a")

    def __init__(self):
        raise AssertionError("restoring must not call __init__")


class Stateful:
    def __getstate__(self):
        return (self.value, "extra")

    def __setstate__(self, state):
        self.value, self.extra = state


class Colour(enum.Enum):
    RED = 1


class Tagged(OrderedDict):
    pass


def test_objects_are_records_until_their_classes_are_given(tmp_path):
    slotted, stateful, tagged = Slotted.__new__(Slotted), Stateful(), Tagged(k=1)
    slotted.a, slotted.b, stateful.value, tagged.tag = torch.ones(2), 2, 3, "t"
    records = write(tmp_path, [[slotted, stateful, tagged, strategies.Pair(4, 5), Colour.RED]])[0]
    for each in (records, pickle.loads(pickle.dumps(records))):
        assert {type(record) for record in each} == {shardstore.Record}
        assert (sorted(vars(each[0])), each[2]["k"], each[2].tag, each[3].right, [*each[3]]) == (
            ["a", "b"],
            1,
            "t",
            5,
            [4, 5],
        )
    assert records[0].to(torch.float64).a.dtype == torch.float64
    assert records[0].a.dtype == torch.float32
    with pytest.raises(AttributeError, match="classes="):
        records[0].method()
    classes = {"Slotted": Slotted, f"{__name__}.Stateful": Stateful, "Tagged": Tagged, "Colour": Colour}
    real = shardstore.open(tmp_path, classes=classes)[0]
    assert (type(real[0]), real[0].a.tolist(), vars(real[0])) == (Slotted, [1, 1], {"b": 2})
    assert vars(real[1]) == {"value": 3, "extra": "extra"}
    assert_same(real[2], tagged)
    assert (real[2].tag, real[4]) == ("t", Colour.RED)


@pytest.mark.parametrize("value", [lambda: 0, threading.Lock(), iter([1]), np.zeros(2, [])], ids=list("abcd"))
def test_what_cannot_be_kept_is_an_error_that_names_the_field(tmp_path, value):
    with pytest.raises(shardstore.SourceError, match=r"sample 1: field outer\.inner"):
        write(tmp_path / "s", [0, {"outer": {"inner": value}}])
    assert not (tmp_path / "s").exists()


def test_a_writer_copies_what_it_is_given(tmp_path):
    buffer = np.zeros(1000)
    for shard_size in (100, 10**6):
        store = write(
            tmp_path / str(shard_size), (np.add(buffer, 1, out=buffer) for _ in range(3)), shard_size=shard_size
        )
        assert [sample[0] - buffer[0] for sample in store] == [-2, -1, 0]
