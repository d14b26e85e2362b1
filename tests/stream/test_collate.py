"""Batches of any structure, against stacking the samples one by one."""

import dataclasses
import enum
import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstore
from shardstore import Record, ShardDataset
from tests.stores import assert_same, write

pytestmark = pytest.mark.usefixtures("engine")

Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Scan:
    image: np.ndarray
    name: str


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: int

    def __eq__(self, other):
        return torch.equal(self.value, other.value)


class Colour(enum.Enum):
    RED = 0
    BLUE = 1


class Name(str):
    pass


class Bag(dict):
    pass


CLASSES = [Point, Scan, Slotted, Colour, Name, Bag, SimpleNamespace]


def stacked(values):
    """The plain reference."""
    first = values[0]
    if all(value is None for value in values):
        return None
    if isinstance(first, str | bytes | enum.Enum | set | None):
        return list(values)
    if isinstance(first, torch.Tensor):
        return torch.stack(values).detach().requires_grad_(first.requires_grad)
    if isinstance(first, np.ndarray | np.generic | int | float | complex):
        array = np.stack(values)
        array = array.astype("U3") if array.dtype.kind == "U" else array  # as wide as any sample's
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="))) if array.dtype.kind in "biufc" else array
    if isinstance(first, dict):
        batch = first.copy() if isinstance(first, defaultdict) else type(first)()
        batch.update({key: stacked([value[key] for value in values]) for key in first})
        return batch
    if isinstance(first, tuple | list | deque):
        places = [stacked(list(place)) for place in zip(*values)]
        return Point(*places) if isinstance(first, Point) else type(first)(places)
    names = first.__slots__ if isinstance(first, Slotted) else vars(first)
    return type(first)(**{name: stacked([getattr(value, name) for value in values]) for name in names})


def check(path, make, count=11, batch_size=4, **options):
    """Every batch, shuffled or not, must equal the reference for the samples whose numbers it holds."""
    samples = [(number, make(number)) for number in range(count)]
    write(path, samples, **options)
    for shuffle in (False, True):
        data = ShardDataset(shardstore.open(path, classes=CLASSES), batch_size=batch_size, shuffle=shuffle)
        batches = list(data)
        assert sorted(torch.cat([numbers for numbers, _ in batches]).tolist()) == list(range(count))
        for batch in batches:
            assert_same(batch, stacked([samples[number] for number in batch[0].tolist()]))


LEAVES = {
    "int": lambda n: n,
    "float": lambda n: n / 3,
    "bool": lambda n: n % 2 == 0,
    "complex": lambda n: n * 1j,
    "none": lambda n: None,
    "str": lambda n: "é" * n,
    "bytes": lambda n: b"\0" * n,
    "str or none": lambda n: str(n) if n % 3 else None,
    "str or bytes": lambda n: str(n) if n % 3 else b"x",
    "scalar": lambda n: np.float16(n),
    "array": lambda n: np.full((2, 3), n, np.uint8),
    "0-d array": lambda n: np.array(n),
    "empty array": lambda n: np.zeros((0, 3)),
    "big-endian": lambda n: np.full(2, n, ">i4"),
    "dates": lambda n: np.full(2, n, "M8[s]"),
    "array of strings": lambda n: np.array(["a" * (1 + n % 3), "b"]),
    "tensor": lambda n: torch.full((3,), n),
    "bfloat16": lambda n: torch.full((3,), n, dtype=torch.bfloat16),
    "with grad": lambda n: torch.full((3,), n / 7, requires_grad=True),
    "list": lambda n: [n, 2 * n],
    "empty list": lambda n: [],
    "set": lambda n: set(range(n % 3)),
    "enum": lambda n: Colour(n % 2),
    "subclass of str": lambda n: Name(n),
    "slots": lambda n: Slotted(n),
}
WRAPPERS = [
    lambda a, b: {"a": a, "b": b},
    lambda a, b: {3: a, ("k", None): b},
    lambda a, b: (a, b),
    lambda a, b: [a, b, "end"],
    lambda a, b: deque([a, b]),
    lambda a, b: OrderedDict(b=b, a=a),
    lambda a, b: defaultdict(list, a=a, b=b),
    lambda a, b: Bag(a=a, b=b),
    lambda a, b: SimpleNamespace(a=a, b=b),
    Point,
    Scan,
]


def _wrapped(wrap, a, b):
    return lambda n: wrap(a(n), b(n))


def test_every_kind_of_value(tmp_path, format):
    check(tmp_path / "s", lambda n: {name: make(n) for name, make in LEAVES.items()}, format=format)


@settings(max_examples=30)
@given(
    make=st.recursive(
        st.sampled_from(list(LEAVES.values())),
        lambda parts: st.builds(_wrapped, st.sampled_from(WRAPPERS), parts, parts),
        max_leaves=6,
    ),
    batch_size=st.integers(1, 12),
)
def test_any_structure(tmp_path_factory, make, batch_size):
    check(tmp_path_factory.mktemp("any") / "s", make, batch_size=batch_size)


@pytest.mark.parametrize("name", ["int", "str", "tensor", "list", "enum"])
def test_a_sample_need_not_be_a_container(tmp_path, name):
    samples = [LEAVES[name](n) for n in range(5)]
    write(tmp_path / "s", samples)
    [batch] = ShardDataset(shardstore.open(tmp_path / "s", classes=CLASSES), batch_size=5)
    assert_same(batch, stacked(samples))


def test_pooled_leaves(tmp_path):
    check(tmp_path / "s", lambda n: [np.full(2, n + place) if place % 2 else f"{n}" for place in range(700)], count=6)


@pytest.mark.parametrize("period", [1, 10], ids=["within shards", "between shards"])
def test_key_order_and_libraries_may_differ(tmp_path, period):
    path = tmp_path / "s"
    for first in range(0, 30, 10):
        samples = [{"id": n, "x": np.full(3, n, np.float32), "name": str(n)} for n in range(first, first + 10)]
        flipped = [{"name": s["name"], "x": torch.from_numpy(s["x"]), "id": s["id"]} for s in samples]
        write(path, [pair[pair[0]["id"] // period % 2] for pair in zip(samples, flipped)], append=first > 0)
    backwards = shardstore.open(path).subset(range(29, -1, -1))
    for store, shuffle in ((path, False), (path, True), (backwards, False)):
        batches = list(ShardDataset(store, batch_size=7, shuffle=shuffle))
        singles = [sample["id"] for sample in ShardDataset(store, shuffle=shuffle)]
        assert torch.cat([batch["id"] for batch in batches]).tolist() == singles
        for batch in batches:
            assert_same(batch["x"], batch["id"].float()[:, None].repeat(1, 3))
            assert batch["name"] == list(map(str, batch["id"].tolist()))


@pytest.mark.parametrize("protocol", [1, 5])
def test_pickled_objects_are_records_or_their_classes(tmp_path, protocol):
    samples = [Scan(np.full(2, n), Point(n, str(n))) for n in range(3)]
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(samples, protocol))
    store = shardstore.convert(tmp_path / "old.pkl", tmp_path / "s", split="items", workers=1)
    [batch] = ShardDataset(store, batch_size=3)
    assert type(batch) is Record
    assert_same(batch.image, stacked(samples).image)
    assert_same(tuple(batch.name), tuple(stacked(samples).name))
    [batch] = ShardDataset(shardstore.open(tmp_path / "s", classes=CLASSES), batch_size=3)
    assert_same(batch, stacked(samples))


def test_a_cycle_is_a_cycle_of_the_batch(tmp_path):
    samples = [{"id": n} for n in range(3)]
    for sample in samples:
        sample["self"] = sample
    [batch] = ShardDataset(write(tmp_path / "s", samples), batch_size=3)
    assert batch["self"] is batch
    assert batch["id"].tolist() == [0, 1, 2]


def test_numbers_that_no_tensor_holds_stay_a_list(tmp_path):
    numbers = [1, 2**70]
    assert_same(list(ShardDataset(write(tmp_path / "s", numbers), batch_size=2)), [numbers])


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (np.zeros(2), np.zeros(3), r"the shapes \[2\] and \[3\]\. collate=shardstore\.Pad"),
        (np.zeros(2), np.zeros((2, 1)), "float64 with 1 axes in some samples and float64 with 2 axes in others"),
        (1, None, "None in some samples and int64"),
        (1, "one", "a str in some samples and int64"),
        ([1, 2], [1], r"the shapes \[1\] and \[2\]"),
        ([1], [], "length differs"),
        (["a"], ["a", "b"], "length differs"),
        ({"p": 1}, {"p": 1, "q": 2}, "only some samples have 'q'"),
        ({7: 1}, {8: 1}, "only some samples have '7'"),
        ({"p": 1}, (1,), "a dict in some samples and a tuple in others"),
        (Scan(1, 2), Slotted(1), "Scan in some samples and a .*Slotted in others"),
    ],
)
def test_ragged_samples_are_refused_with_the_way_out(tmp_path, one, other, message):
    store = write(tmp_path / "s", [{"top": {"field": value}} for value in (one, other)])
    with pytest.raises(ValueError, match=f"top.field cannot be stacked.*{message}.*collate="):
        list(ShardDataset(store, batch_size=2))
    assert list(ShardDataset(store, batch_size=2, collate=len)) == [2]


def test_a_ragged_field_can_be_left_out(tmp_path):
    write(tmp_path / "s", [{"id": n, "ragged": np.zeros(n)} for n in range(3)])
    [batch] = ShardDataset(shardstore.open(tmp_path / "s", fields=["id"]), batch_size=3)
    assert_same(batch, {"id": torch.arange(3)})
