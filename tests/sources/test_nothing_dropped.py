"""Files of which an obvious reading would keep only a part."""

import array
import copy
import pickle
import tarfile
import zipfile
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
import webdataset
import zarr
from torch_geometric.data import Batch, Data

import shardstore

from .helpers import pickled, read, written
from .specimens import dgl_graph
from .test_containers import tar_of


class Annotated(list):
    pass


@pytest.mark.parametrize("save", [lambda file: torch.save(torch.ones(2), file), lambda file: np.savez(file, a=[1])])
def test_several_zips_in_one_file_are_refused(tmp_path, save):
    with (tmp_path / "two").open("wb") as file:
        save(file)
        save(file)
    with pytest.raises(shardstore.SourceError, match="one after another"):
        shardstore.convert(tmp_path / "two", tmp_path / "s")


def test_the_attributes_of_a_split_list_are_dropped_only_on_request(tmp_path):
    samples = Annotated([1, 2])
    samples.unit = "eV"
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(samples))
    with pytest.raises(shardstore.SourceError, match="would lose its attributes"):
        shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split="items")
    assert list(shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split="items", transform=list)) == [1, 2]


class Versioned(list):
    def __getstate__(self):
        return 2, "eV"


def test_the_state_of_a_split_list_is_not_dropped(tmp_path):
    with pytest.raises(shardstore.SourceError, match="would lose its state"):
        shardstore.convert(pickled(tmp_path, Versioned([1, 2])), tmp_path / "s", split="items")


def test_a_defaultdict_with_a_partial_factory_can_be_used(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(defaultdict(partial(defaultdict, list), a=[1])))
    for split in (None, "rows"):
        sample = shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split=split, overwrite=True)[0]
        assert copy.copy(sample) == pickle.loads(pickle.dumps(sample)) == {"a": 1 if split else [1]}


def test_an_attribute_set_after_batching_is_not_dropped(tmp_path):
    batch = Batch.from_data_list([Data(x=torch.ones(2, 1))] * 2, follow_batch=["x"])
    torch.save(batch, tmp_path / "plain.pt")
    assert len(shardstore.convert(tmp_path / "plain.pt", tmp_path / "plain", split="items")) == 2
    batch.weight = torch.arange(2)
    torch.save(batch, tmp_path / "more.pt")
    with pytest.raises(shardstore.SourceError, match="'weight' was set after"):
        shardstore.convert(tmp_path / "more.pt", tmp_path / "more", split="items")


def test_an_npz_with_slashes_is_one_dict_and_a_zip_of_npy_files_is_samples(tmp_path):
    with (tmp_path / "episode").open("wb") as file:
        np.savez(file, **{"obs/x": np.ones(2), "obs/y": np.arange(2)})
    assert [list(sample) for sample in shardstore.convert(tmp_path / "episode", tmp_path / "a")] == [["obs/x", "obs/y"]]
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for number in range(3):
            np.save(tmp_path / f"{number}.npy", [number])
            archive.write(tmp_path / f"{number}.npy", f"{number}.npy")
    assert [sample.tolist() for sample in shardstore.convert(tmp_path / "data.zip", tmp_path / "b")] == [[0], [1], [2]]


def test_webdataset_samples_with_numbered_fields_and_keys_like_notes(tmp_path):
    samples = [{"__key__": key, **{f"{n}.jpg": b"x" for n in range(5)}, "json": 1} for key in ("license_plate_1", "b")]
    with webdataset.TarWriter(str(tmp_path / "a.tar"), encoder=False) as writer:
        for sample in samples:
            writer.write(sample | {"json": b"1"})
    assert list(shardstore.convert(tmp_path / "a.tar", tmp_path / "s")) == samples


def test_dumps_of_one_pickler_that_would_collapse_keys_are_refused(tmp_path):
    with (tmp_path / "a.pkl").open("wb") as file:
        pickler = pickle.Pickler(file, 4)
        pickler.dump({"label": 0})
        pickler.dump({"name": "a", "label": 1})
    with pytest.raises(shardstore.SourceError, match="Pickler"):
        shardstore.convert(tmp_path / "a.pkl", tmp_path / "s")


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def test_an_attribute_dict_is_split_pruned_and_moved_whole(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Attributes(x=torch.ones(2, 3), y=torch.arange(2))))
    store = shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split="rows", fields=["y"])
    assert (list(store.schema), int(store[1].y)) == (["y"], 1)
    (batch, _) = shardstore.ShardDataset(shardstore.open(tmp_path / "s", classes=[Attributes]), device="meta")
    assert (batch.y.is_meta, batch["y"].is_meta) == (True, True)


def test_a_wide_table_shares_tar_members(tmp_path):
    with shardstore.Writer(tmp_path, format="webdataset") as writer:
        writer.add_rows({f"c{number}": np.zeros(1000) for number in range(200)})
    assert sum(path.stat().st_size for path in tmp_path.glob("shards/*.tar")) < 50e6  # a member for each value: 200 MB


@pytest.mark.parametrize("names", ["a_T0.1 a_T0.5 b_T0.1 b_T0.5", "mnist.test mnist.train"])
def test_a_tar_of_pickles_with_dots_in_their_names_is_a_plain_archive(tmp_path, names):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in names.split():
            (tmp_path / "member").write_bytes(pickle.dumps(name))
            archive.add(tmp_path / "member", f"{name}.pkl")
    assert list(shardstore.convert(tmp_path / "a.tar", tmp_path / "s")) == names.split()


def test_a_zip_that_only_resembles_a_torch_file_gives_all_its_pickles(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/version", "3")
        for name in ("data", "more"):
            archive.writestr(f"d/{name}.pkl", pickle.dumps(name))
    assert list(shardstore.convert(tmp_path / "a.zip", tmp_path / "s")) == ["data", "more"]


def test_a_hidden_zarr_array_is_listed_as_skipped(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group["x"], group[".y"] = np.ones(2), np.ones(2)
    assert [
        source.rpartition("/")[2] for source, _ in shardstore.convert(tmp_path / "a.zarr", tmp_path / "s").skipped
    ] == [".y"]


def test_a_zarr_array_is_not_replaced_by_the_attributes(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group["__attrs__"] = np.arange(2)
    assert read(tmp_path / "a.zarr")[0]["__attrs__"].tolist() == [0, 1]
    group.attrs["unit"] = "m"
    with pytest.raises(shardstore.SourceError, match=r"a\.zarr: .*__attrs__.*Rename"):
        read(tmp_path / "a.zarr")


def test_a_webdataset_member_is_not_replaced_by_the_key(tmp_path):
    with pytest.raises(shardstore.SourceError, match=r"a\.__key__: .*Rename"):
        read(written(tmp_path, tar_of([("a.__key__", b"mine"), ("a.cls", b"1")])))


def test_a_tar_member_of_an_unknown_type_is_listed_as_skipped(tmp_path):
    continued = tarfile.TarInfo("a.pkl")
    continued.type = b"M"  # the rest of a file that began in another volume
    source = written(tmp_path, continued.tobuf() + tar_of([("b.pkl", pickle.dumps(1))]))
    (skipped,) = shardstore.convert(source, tmp_path / "s").skipped
    assert skipped.source.endswith("data.pkl: a.pkl")


def test_a_dgl_label_keeps_its_gradient_and_leaves_a_feature_of_its_name(tmp_path):
    source = pickled(tmp_path, ([dgl_graph(2)], {"h": torch.ones(1, requires_grad=True)}))
    ((graph, labels),) = shardstore.convert(source, tmp_path / "s", split="items", fields=["h"])
    assert (list(graph.ndata), list(graph.edata), labels["h"].requires_grad) == (["h"], [], True)


def test_an_array_of_windows_longs_keeps_its_numbers(tmp_path):
    content = pickle.dumps(array.array("i", [1, -2]), 4).replace(b"\x8c\x01i", b"\x8c\x01l")
    assert read(written(tmp_path, content), [array.array]) == [pickle.loads(content)] == [array.array("i", [1, -2])]
