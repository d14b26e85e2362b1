"""What sits beside the values is kept, and what has two meanings is not guessed."""

import array
import copy
import enum
import io
import json
import pickle
from collections import Counter, OrderedDict, namedtuple
from dataclasses import dataclass

import joblib
import numpy as np
import pytest
import torch
import zarr
from monai.data import MetaTensor
from monai.transforms import Flip
from monai.utils import CommonKeys

import shardstore
from shardstore.columns import template

from .helpers import pickled, read, written


class Colour(enum.Enum):
    RED = (255, 0, 0)
    ONE = 1


@dataclass
class Painted:
    by_colour: dict


@dataclass(frozen=True, slots=True)
class Frozen:
    x: np.ndarray
    y: np.ndarray


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class Renaming(torch.Tensor):
    def __getstate__(self):
        return {"saved": self.unit}

    def __setstate__(self, state):
        self.unit = state["saved"]


Shape = namedtuple("Shape", "height width depth")


def stored(tmp_path, samples, **options):
    with shardstore.Writer(tmp_path / "w", overwrite=True, **options) as writer:
        for sample in samples:
            writer.add(sample)
    return tmp_path / "w"


def config(module):
    return type("Config", (), {"__module__": module})


def test_a_bare_name_matches_only_where_it_has_one_meaning(tmp_path):
    first, second, moved, other = map(config, ("first", "second", "moved", "other"))
    path = stored(tmp_path, [(first(), second())])

    def types(classes):
        return list(map(type, shardstore.open(path, classes=classes)[0]))

    assert types([first]) == [first, shardstore.Record]
    assert types([first, moved]) == types({"first.Config": first, "second.Config": moved}) == [first, moved]
    for classes in ([moved], [moved, other], [first, moved, other], {"Config": moved}):
        with pytest.raises(ValueError, match="Say which is which"):
            types(classes)


@pytest.mark.parametrize(("source", "transform"), [("file", None), ("file", list), ("writer", None)])
def test_a_metatensor_keeps_its_affine(tmp_path, source, transform):
    flip = Flip(0)
    images = [flip(MetaTensor(torch.rand(1, 2, 2, 2), torch.diag(torch.tensor([n, 2, 5, 1.0])))) for n in (3, 4)]
    samples = [{CommonKeys.IMAGE: image, CommonKeys.LABEL: 1} for image in images]
    if source == "file":
        torch.save(samples, tmp_path / "a.pt")
        shardstore.convert(tmp_path / "a.pt", path := tmp_path / "s", split="items", transform=transform)
    else:
        path = stored(tmp_path, samples)
    for classes in ([], [MetaTensor]):
        store = shardstore.open(path, classes=classes)
        (batch,) = shardstore.ShardDataset(store, batch_size=2)
        assert batch["label"].tolist() == [1, 1]
        for got, image in zip([store[0]["image"], store[1][CommonKeys.IMAGE]], images):
            assert torch.equal(got.affine if classes else got._meta["affine"], image.affine)
        assert torch.equal(batch["image"][1].affine if classes else batch["image"]._meta[1]["affine"], images[1].affine)
    assert shardstore.open(path, fields=["label"])[0] == {"label": 1}
    got = store[1]["image"]
    assert got.meta["space"] is images[1].meta["space"]
    assert torch.equal(flip.inverse(got).affine.diag(), torch.tensor([4, 2, 5, 1.0]).double())


def test_enum_keys_can_be_looked_up_and_stay_apart(tmp_path):
    path = stored(tmp_path, [{Colour.ONE: "a", Colour.RED: "b"}, {Colour.ONE: "a", 1: "b"}, Painted({Colour.ONE: 2})])
    apart, beside, _ = shardstore.open(path)
    assert apart[1] == copy.deepcopy(apart)[1] == pickle.loads(pickle.dumps(apart))[1] == "a"
    assert list(beside.values()) == ["a", "b"]
    assert shardstore.open(path, classes=[Painted])[2].by_colour == {Colour.ONE: 2}
    again = shardstore.open(stored(tmp_path / "again", [apart]), classes=[Colour])
    assert again[0] == {Colour.ONE: "a", Colour.RED: "b"}


@pytest.mark.parametrize("cls", [Slotted, Renaming])
def test_a_tensor_subclass_keeps_its_slots_and_its_own_state(tmp_path, cls):
    tensor = torch.ones(2).as_subclass(cls)
    tensor.unit = "m"
    shardstore.convert(pickled(tmp_path, tensor), tmp_path / "s", trust=True)
    store = shardstore.open([stored(tmp_path, [tensor]), tmp_path / "s"], classes=[cls])
    assert [got.unit for got in store] == ["m", "m"]


NOTES = {"enum": {"a": 0}, 1: (b"x", [None, 2.5]), "vlen": str, "like": np.dtype("i2"), "fill": np.float32(3)}
INNER = np.dtype(">i2", metadata={"unit": "m"})
DTYPES = [
    *(np.dtype(code, metadata=NOTES) for code in ("f4", ">f4", "S3", "M8[s]", "O")),
    np.dtype([("a", INNER), ("b", INNER, (2,)), ("c", [("d", INNER)])], metadata=NOTES),
    np.dtype([("a", INNER), ("b", np.dtype("O", metadata=NOTES))]),
]


def metadata(dtype):
    return dtype.str, dtype.base.metadata, [metadata(dtype.base[name]) for name in dtype.base.names or ()]


@pytest.mark.parametrize("format", ["zarr", "webdataset"])
def test_dtype_metadata_is_kept(tmp_path, format):
    arrays = [np.ones((3, 2), dtype) for dtype in DTYPES]
    for protocol in (2, 5):
        pickled(tmp_path / "in", arrays, protocol, f"{protocol}.pkl")
    joblib.dump(arrays, tmp_path / "in" / "a.joblib")
    np.save(tmp_path / "in" / "b.npy", np.array({"arrays": arrays}))
    *plain, wrapped = shardstore.convert(tmp_path / "in", tmp_path / "s", format=format)
    row = shardstore.convert(pickled(tmp_path, tuple(arrays[:6])), tmp_path / "r", split="rows", format=format)[0]
    for got in (*plain, wrapped["arrays"], shardstore.open(stored(tmp_path, [arrays], format=format))[0], row):
        assert [metadata(one.dtype) for one in got] == list(map(metadata, DTYPES))[: len(got)]
        assert all((one == original[0]).all() for one, original in zip(got, arrays))
    (batch,) = shardstore.ShardDataset(stored(tmp_path, [arrays[0], np.ones((3, 2), "f4")]), batch_size=2)
    assert torch.equal(batch, torch.ones(2, 3, 2))


def test_metadata_that_cannot_be_kept_can_be_left_out(tmp_path):
    source = pickled(tmp_path, {"x": np.ones(2, np.dtype("f4", metadata={"colour": Colour.RED}))})
    with pytest.raises(shardstore.SourceError, match=r"field x: .*drop_metadata"):
        shardstore.convert(source, tmp_path / "s")

    def dropped(sample):
        return sample["x"].view(np.lib.format.drop_metadata(sample["x"].dtype))

    assert shardstore.convert(source, tmp_path / "s", trust=True, transform=dropped)[0].tolist() == [1, 1]


@pytest.mark.parametrize("value", [Counter("a"), np.ma.array([1]), np.zeros(1, "i2,i2").view(np.recarray)])
def test_attributes_that_cannot_be_kept_are_refused(tmp_path, value):
    value.unit = "m"
    with pytest.raises(shardstore.SourceError, match=r"attributes \['unit'\]"):
        stored(tmp_path, [value])


def test_the_attributes_of_a_split_ordereddict_are_not_dropped(tmp_path):
    value = OrderedDict(a=1)
    value.unit = "m"
    with pytest.raises(shardstore.SourceError, match="would lose its attributes"):
        shardstore.convert(pickled(tmp_path, value), tmp_path / "s", split="items")


def test_zarr_dimension_names_are_kept(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("x", data=np.eye(2), dimension_names=["time", None])
    group.create_array("y", data=np.ones(2), dimension_names=["time"], attributes={"dimension_names": 1})
    assert json.loads(shardstore.convert(tmp_path / "a.zarr", tmp_path / "s", split="rows")[1]["__attrs__"]) == {
        "/x": {"dimension_names": ["time", None]},
        "/y": {"dimension_names": 1, "_dimension_names": ["time"]},
    }


def test_an_absent_zarr_shard_is_fill_and_an_empty_one_is_damage(tmp_path):
    zarr.open_group(tmp_path, mode="w").create_array("x", data=np.array([0, 0, 1, 1]), chunks=(1,), shards=(2,))
    assert read(tmp_path)[0]["x"].tolist() == [0, 0, 1, 1]
    (tmp_path / "x/c/1").write_bytes(b"")
    with pytest.raises(shardstore.SourceError, match="shard x/c/1 is empty"):
        read(tmp_path)


def test_an_array_without_axes_goes_whole_with_every_row(tmp_path, monkeypatch):
    def rows(**options):
        return list(shardstore.convert(tmp_path / "a.npz", tmp_path / "s", split="rows", overwrite=True, **options))

    np.savez(tmp_path / "a.npz", x=np.arange(3), config={"mean": [1, 2, 3], "size": (4, 4)})
    assert rows() == [{"x": x, "config": {"mean": [1, 2, 3], "size": (4, 4)}} for x in range(3)]
    np.savez(tmp_path / "a.npz", x=np.arange(3), more={"y": [1, 2, 3]})
    assert rows(fields=["more"]) == [{"more": {"y": y}} for y in (1, 2, 3)]
    monkeypatch.setattr(template, "_MAX_COPIES", 10)
    with pytest.raises(shardstore.SourceError, match="transform=dict"):
        rows()
    assert rows(transform=dict)[2] == {"x": 2, "more": {"y": 3}}


@pytest.mark.parametrize("protocol", [0, 4])
def test_the_fields_of_an_object_are_not_dealt_out(tmp_path, protocol):
    batch = Frozen(np.arange(3), np.ones(3)), Colour.RED, Shape(7, 8, 9), array.array("i", [4, 5, 6])
    shardstore.convert(pickled(tmp_path, batch, protocol), tmp_path / "s", split="rows")
    assert list(shardstore.open(tmp_path / "s", classes=[Frozen, Colour, Shape])) == [
        (Frozen(row, 1), Colour.RED, Shape(7, 8, 9), 4 + row) for row in range(3)
    ]


@pytest.mark.parametrize("second", [{"dog", "cat"}, frozenset({"dog", "cat"})])
def test_a_set_that_a_reused_pickler_would_shrink_is_refused(tmp_path, second):
    pickler = pickle.Pickler(file := io.BytesIO(), 4)
    pickler.dump(["cat"] if type(second) is set else "cat")
    pickler.dump(second)
    with pytest.raises(shardstore.SourceError, match="one Pickler was reused"):
        read(written(tmp_path, file.getvalue()))
