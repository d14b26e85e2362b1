"""Saved datasets, containers and objects of other libraries convert without trust, and from memory alike."""

import datetime
import io
import pickle

import dateutil.parser
import dateutil.tz
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Data, Dataset, InMemoryDataset, TemporalData
from torch_geometric.loader import TemporalDataLoader

import shardstore
from shardstore import ShardDataset, SourceError
from shardstore.columns.rows import split_rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The PyTorch API of nested")


@pytest.fixture(params=["file", "memory"])
def convert(request, tmp_path):
    def converted(value, **options):
        torch.save(value, tmp_path / "a.pt")
        if request.param == "memory":
            options["reader"] = lambda path: [value]
        return shardstore.convert(tmp_path / "a.pt", tmp_path / "s", overwrite=True, workers=0, **options)

    return converted


class Molecules(InMemoryDataset):
    def __init__(self, transform=None):
        super().__init__(None, transform)
        graphs = [Data(x=torch.full((n, 2), float(n)), edge_index=torch.tensor([[0], [n - 1]])) for n in range(1, 7)]
        self.data, self.slices = self.collate(graphs)


def doubled(graph):
    return Data(x=graph.x * 2, edge_index=graph.edge_index)


def graphs(dataset):
    return [(graph.x.tolist(), graph.edge_index.tolist()) for graph in (dataset[i] for i in range(len(dataset)))]


@pytest.mark.parametrize("split", ["rows", "items"])
def test_in_memory_datasets_give_their_graphs(convert, split):
    whole = Molecules()
    for dataset in (whole, whole[2:], whole[[4, 0]], Subset(whole[1:], [3, 0]), ConcatDataset([whole[:1], whole])):
        assert graphs(convert(dataset, split=split)) == graphs(dataset)
    assert len(convert(whole)) == 1


def test_a_dataset_with_a_transform_needs_its_code(tmp_path):
    torch.save(Molecules(doubled), tmp_path / "a.pt")
    with pytest.raises(SourceError, match="trust=True"):
        shardstore.convert(tmp_path / "a.pt", tmp_path / "s", split="items")
    store = shardstore.convert(tmp_path / "a.pt", tmp_path / "s", split="items", trust=True)
    assert graphs(store) == graphs(Molecules(doubled))


@pytest.mark.parametrize("split", ["rows", "items"])
def test_events_keep_their_node_ids_in_a_batch(convert, split):
    events = TemporalData(src=torch.arange(5), dst=torch.arange(5) + 3, t=torch.arange(5), msg=torch.rand(5, 2))
    store = convert(events, split=split)
    assert torch.equal(store[3].msg, events[3].msg)
    for ours, theirs in zip(ShardDataset(store, batch_size=2), TemporalDataLoader(events, 2), strict=True):
        assert all(torch.equal(ours[name], theirs[name]) for name in ("src", "dst", "t", "msg"))


def test_a_tensordict_is_a_dict(convert):
    from tensordict import TensorDict, lazy_stack

    steps = TensorDict({"obs": torch.rand(3, 2), "next": {"done": torch.arange(3)}, "task": "walk"}, [3])
    steps["name"] = ["a", "b", "c"]
    for value in (steps, lazy_stack(list(steps))):
        [batch] = ShardDataset(convert(value, split="rows"), batch_size=3)
        assert torch.equal(batch["obs"], steps["obs"])
        assert (batch["next"]["done"].tolist(), batch["task"], batch["name"]) == ([0, 1, 2], ["walk"] * 3, [*"abc"])


def test_a_batch_encoding_is_a_mapping(convert, tmp_path):
    from transformers import BatchEncoding

    encoded = BatchEncoding({"input_ids": torch.arange(6).reshape(3, 2), "attention_mask": torch.ones(3, 2)})
    [batch] = ShardDataset(convert(encoded, split="rows"), batch_size=3)
    assert dict(**batch).keys() == encoded.keys()
    assert torch.equal(batch["input_ids"], encoded.input_ids)
    assert list(shardstore.open(tmp_path / "s", fields=["input_ids"])[0]) == ["input_ids"]
    assert list(convert(encoded, split="rows", fields=["attention_mask"])[0]) == ["attention_mask"]


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(convert, layout):
    rows = [torch.rand(n, 3) for n in (2, 0, 4)]
    nested = torch.nested.nested_tensor(rows, layout=layout)
    for value in (nested, nested.transpose(1, 2)):
        back = convert({"x": value})[0]["x"]
        assert back.layout == layout
        for found in (back.unbind(), convert(value, split="rows")):
            assert [row.tolist() for row in found] == [row.tolist() for row in value.unbind()]


def test_meta_tensors_stack_and_split(convert, tmp_path):
    from monai.data import MetaTensor, list_data_collate

    images = [MetaTensor(torch.rand(1, 4, 4), torch.eye(4) * (n + 1)) for n in range(3)]
    for value, split in ((images, "items"), (list_data_collate(images), "rows")):
        [batch] = ShardDataset(convert(value, split=split), batch_size=3)
        assert batch.tolist() == torch.stack(images).tolist()
        assert torch.equal(shardstore.open(tmp_path / "s", classes=[MetaTensor])[2].affine, images[2].affine)
    assert convert(MetaTensor(torch.arange(3.0)), split="rows")[2].item() == 2


def test_results_are_named_tuples(convert):
    best = torch.rand(4, 5).topk(2)
    [batch] = ShardDataset(convert(best, split="rows"), batch_size=4)
    values, _ = batch
    assert torch.equal(values, best.values)
    assert torch.equal(batch.indices, best.indices)


def test_atoms_with_a_calculator(convert, tmp_path):
    import ase.io

    atoms = ase.io.read(io.StringIO("1\nProperties=species:S:1:pos:R:3 energy=-1.5\nH 0 0 0\n"), ":", "extxyz")
    assert convert(atoms, split="items")[0]._calc.results["energy"] == -1.5
    back = shardstore.open(tmp_path / "s", classes=[type(atoms[0]), type(atoms[0].calc), type(atoms[0].cell)])[0]
    assert back.get_potential_energy() == -1.5
    assert back.calc.get_spin_polarized() is False


def test_dateutil_zones(convert):
    times = [dateutil.parser.parse(f"2020-07-01T00:00{zone}") for zone in ("Z", "+02:00", "-03:30")]
    times += [datetime.datetime(2020, 7, 1, tzinfo=zone) for zone in (dateutil.tz.UTC, dateutil.tz.gettz("Asia/Tokyo"))]
    assert [time.isoformat() for time in convert(times)[0]] == [time.isoformat() for time in times]
    frame = pd.DataFrame({"t": times[1:2]})
    assert convert(frame)[0]["t"][0].isoformat() == times[1].isoformat()
    with pytest.raises(SourceError, match="neither a fixed offset"):
        convert(datetime.datetime(2020, 1, 1, tzinfo=dateutil.tz.tzstr("EST5EDT")))


def test_a_series_with_dates_splits_as_a_frame_does(convert):
    series = pd.Series([1.5, 2.5], pd.date_range("2020-01-01", periods=2), name="close")
    assert list(convert(series, split="rows")) == list(convert(series.to_frame(), split="rows"))
    assert convert((series.to_frame(), series), split="rows")[1][1] == 2.5


def test_a_transform_gets_shared_arrays_once(tmp_path):
    adjacency = np.eye(2000)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([{"adj": adjacency, "y": i} for i in range(50_000)]))
    torch.save(torch.arange(2e6).unfold(0, 500_000, 1), tmp_path / "b.pt")
    labels = shardstore.convert(tmp_path / "a.pkl", tmp_path / "a", transform=lambda all: all[-1]["y"])
    starts = shardstore.convert(tmp_path / "b.pt", tmp_path / "b", transform=lambda windows: windows[::500_000, 0])
    assert (labels[0], starts[0].tolist()) == (49_999, [0, 5e5, 1e6, 1.5e6])


def test_where_trust_alone_would_not_help_the_advice_says_what_does(tmp_path):
    from torch_geometric import EdgeIndex

    torch.save(EdgeIndex([[0, 1], [1, 0]]), tmp_path / "a.pt")
    with pytest.raises(SourceError, match=r"with a transform=.*as_tensor"):
        shardstore.convert(tmp_path / "a.pt", tmp_path / "s")
    store = shardstore.convert(tmp_path / "a.pt", tmp_path / "s", trust=True, transform=EdgeIndex.as_tensor)
    assert store[0].tolist() == [[0, 1], [1, 0]]


def test_a_time_keeps_its_instant_where_dateutil_has_other_rules(convert):
    paris = dateutil.tz.gettz("Europe/Paris")
    times = [datetime.datetime(2020, 3, 29, 2, 30, tzinfo=paris), datetime.datetime(2050, 7, 1, tzinfo=paris)]
    assert [time.isoformat() for time in convert(times, trust=True)[0]] == [time.isoformat() for time in times]


def test_a_subset_by_a_frames_index_and_an_edited_dataset(convert):
    dataset = Molecules()
    assert dataset[1] is not None
    dataset._data_list[1].x = torch.zeros(2, 2)
    assert graphs(convert(Subset(dataset, pd.Index([1, 0])), split="rows")) == graphs(Subset(dataset, [1, 0]))


class Doubled(Molecules):
    def len(self):
        return 4

    def get(self, index):
        return doubled(super().get(index))


class Computed(Dataset):
    def len(self):
        return 3

    def get(self, index):
        return Data(x=torch.ones(index + 1, 2), edge_index=torch.tensor([[0], [index]]))


@pytest.mark.parametrize("make", [Doubled, Computed, lambda: Subset(Doubled()[1:], [2, 0])])
def test_a_datasets_own_get_and_len_give_its_samples(tmp_path, make):
    torch.save(make(), tmp_path / "a.pt")
    with pytest.raises(SourceError, match="trust=True"):
        shardstore.convert(tmp_path / "a.pt", tmp_path / "s", split="items")
    assert graphs(shardstore.convert(tmp_path / "a.pt", tmp_path / "s", split="items", trust=True)) == graphs(make())


@pytest.mark.parametrize(
    "labels",
    [
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.interval_range(0, 2),
        pd.date_range("2024", periods=2, tz="UTC"),
        pd.CategoricalIndex(pd.interval_range(0, 2)),
        pd.MultiIndex.from_product([["sales"], pd.period_range("2024-01", periods=2, freq="M")]),
    ],
)
def test_labels_that_cannot_be_keys_are_refused(convert, labels):
    frame = pd.DataFrame([[1.0, 2.0]], columns=labels)
    with pytest.raises(SourceError, match=r"would lose a DataFrame's label 0, .*pandas\.(period|interval|timestamp)"):
        convert(frame, split="rows")
    store = convert(frame, split="rows", transform=lambda frame: frame.rename(columns=str))
    assert list(store[0]) == list(frame.rename(columns=str))


def test_other_plain_labels_are_kept(convert):
    labels = [datetime.time(9), datetime.timedelta(1), None]
    assert list(convert(pd.DataFrame([[1, 2, 3]], columns=pd.Index(labels, object)), split="rows")[0]) == labels


@pytest.mark.parametrize("gaps", [[7], [0, 1, 599], list(range(0, 600, 2)), list(range(600))])
def test_missing_times_are_none_and_leave_the_other_rows_in_slabs(tmp_path, gaps):
    times = pd.Series(pd.date_range("2024", periods=600, freq="min", tz="Europe/Paris"))
    times[gaps] = pd.NaT
    frame = pd.DataFrame({"t": times, "v": np.arange(600)})
    wanted = [{"t": None if row in gaps else times[row], "v": row} for row in range(600)]
    frame.to_pickle(tmp_path / "a.pkl")
    assert list(shardstore.convert(tmp_path / "a.pkl", tmp_path / "s", split="rows")) == wanted
    assert len(gaps) == 300 or len(list(split_rows(frame))) < 10
    for number, rows in enumerate((250, 350)):
        np.save(tmp_path / f"y{number}.npy", np.zeros(rows))
    sides = {"x": tmp_path / "a.pkl", "y": tmp_path / "y?.npy"}
    assert [one["x"] for one in shardstore.convert(sides, tmp_path / "t", split="rows", transform=dict)] == wanted
