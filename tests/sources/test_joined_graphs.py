"""Joined graphs that hold more, or other, than their slices say."""

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.transforms import AddSelfLoops

import shardstore
from shardstore import ShardDataset, SourceError
from shardstore.libraries.dgl.parts import import_dgl
from shardstore.sources.split import items
from tests.stores import assert_same

from .helpers import pickled


class Stacking(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key.startswith("summary") else super().__cat_dim__(key, value, *args, **kwargs)


def chain(size, cls=Data, **more):
    edges = torch.stack([torch.arange(size - 1), torch.arange(1, size)])
    return cls(x=torch.rand(size, 2), edge_index=edges, root_index=torch.tensor([size - 1]), **more)


def hetero(size):
    graph = HeteroData()
    graph["a"].x, graph["b"].num_nodes = torch.rand(size, 1), 2
    graph["a", "to", "b"].edge_index = torch.tensor([[0, size - 1], [1, 0]])
    return graph


def split(tmp_path, value, **options):
    return shardstore.convert(pickled(tmp_path, value), tmp_path / "s", split="items", overwrite=True, **options)


EDITS = {
    "edge_index": lambda batch: batch.edge_index.flip(1),
    "root_index": lambda batch: batch.root_index.flip(0),
    "x": lambda batch: batch.x[:2].repeat(1, 5)[:, :9],  # its other axis has the length of the slices
    "batch": lambda batch: batch.batch.flip(0),
    "ptr": lambda batch: torch.tensor([0, 3, 6, 9]),
    "num_nodes": lambda batch: 10,
    "cluster_batch": lambda batch: batch.batch,
    "names": lambda batch: batch.names[:2],
}


@pytest.mark.parametrize("name", EDITS)
def test_a_batch_that_was_edited_is_refused(tmp_path, name):
    batch = Batch.from_data_list([chain(size, names="n") for size in (2, 3, 4)])
    batch[name] = EDITS[name](batch)
    with pytest.raises(SourceError, match=f"'{name}'"):
        split(tmp_path, batch)


@pytest.mark.parametrize("edit", [AddSelfLoops(), lambda batch: batch.update({"edge_index": batch.edge_index.flip(1)})])
def test_an_edited_batch_of_a_subclass_is_refused_with_and_without_the_class(tmp_path, edit):
    batch = edit(Batch.from_data_list([chain(2, Stacking), chain(2, Stacking)]))
    for attempt in (lambda: split(tmp_path, batch), lambda: items(batch)):
        with pytest.raises(SourceError, match="'edge_index'"):
            attempt()


def test_an_edited_attribute_can_be_left_out(tmp_path):
    graphs = [chain(2), chain(3)]
    batch = AddSelfLoops()(Batch.from_data_list(graphs))
    batch.added = torch.ones(7)
    assert_same(list(split(tmp_path, batch, fields=["x"])), [Data(x=graph.x) for graph in graphs])


def test_an_index_that_never_numbered_nodes_is_no_edit(tmp_path):
    graphs = [chain(3, sample_index=torch.tensor([n]), padded_index=torch.tensor([0, -1])) for n in (4, 0, 900)]
    assert_same(list(split(tmp_path, Batch.from_data_list(graphs))), graphs)
    assert_same(list(split(tmp_path, InMemoryDataset.collate(graphs))), graphs)


@pytest.mark.parametrize("join", [Batch.from_data_list, InMemoryDataset.collate])
@pytest.mark.parametrize("make", [chain, hetero])
def test_edges_that_were_moved_between_graphs_are_refused(tmp_path, join, make):
    joined = join([make(2), make(5)])
    (store,) = (joined[0] if type(joined) is tuple else joined).edge_stores
    store.edge_index = store.edge_index.flip(1)
    with pytest.raises(SourceError, match="'edge_index' gives a graph"):
        split(tmp_path, joined)


def test_a_processed_file_may_have_lost_an_attribute(tmp_path):
    data, slices = InMemoryDataset.collate([chain(2), chain(3)])
    del data.root_index
    assert [graph.num_nodes for graph in split(tmp_path, (data, slices))] == [2, 3]


def test_a_dgl_batch_whose_edges_were_moved_is_refused(tmp_path):
    dgl = import_dgl()
    graph = dgl.graph(([2, 0], [3, 1]))
    graph.set_batch_num_nodes(torch.tensor([2, 2]))
    graph.set_batch_num_edges(torch.tensor([1, 1]))
    with pytest.raises(SourceError, match="edges between nodes of others"):
        split(tmp_path, graph)


@pytest.mark.parametrize("join", [Batch.from_data_list, InMemoryDataset.collate])
@pytest.mark.parametrize("transform", [None, lambda value: value])
def test_the_class_settles_a_stacked_attribute(tmp_path, join, transform):
    graphs = [
        chain(n, Stacking, summary=torch.rand(3), y=torch.rand(1, 3), more={"summary": torch.rand(2)})
        for n in (2, 3, 4)
    ]
    copied = shardstore.convert(pickled(tmp_path, join(graphs)), tmp_path / "s", split="items", transform=transform)
    with shardstore.Writer(tmp_path / "copy") as writer:
        for graph in copied:
            writer.add(graph)
    for name in ("s", "copy"):
        store = shardstore.open(tmp_path / name, classes=[Stacking])
        assert_same(list(store), graphs)
        assert_same(*ShardDataset(store, batch_size=3), Batch.from_data_list(graphs))
    assert shardstore.open(tmp_path / "s", fields=["x"], classes=[Stacking])[0].keys() == ["x"]
    assert shardstore.open(tmp_path / "s", classes={"Stacking": Data})[0].summary.shape == (1, 3)


def test_an_axis_that_the_class_contradicts_is_refused(tmp_path):
    graphs = [chain(3, Stacking, summary_index=torch.tensor([0, 1])) for _ in range(2)]
    split(tmp_path, Batch.from_data_list(graphs))
    with pytest.raises(shardstore.ShardstoreError, match=r"'summary_index' along another axis.*trust=True"):
        shardstore.open(tmp_path / "s", classes=[Stacking])[0]
    with pytest.raises(SourceError, match="trust=True"):
        split(tmp_path, Batch.from_data_list(graphs), transform=lambda batch: batch.to_data_list())
    split(tmp_path, Batch.from_data_list(graphs), trust=True, transform=lambda batch: batch.to_data_list())
    assert_same(list(shardstore.open(tmp_path / "s", classes=[Stacking])), graphs)


@pytest.mark.parametrize("count", [1, 2])
def test_each_graph_keeps_a_processed_files_trailing_dict(tmp_path, count):
    data, slices = InMemoryDataset.collate([chain(2), chain(3)][:count])
    store = split(tmp_path, (data.to_dict(), slices, {"num_node_labels": 7}, Data))
    assert [graph._metadata for graph in store] == [{"num_node_labels": 7}] * count


@pytest.mark.parametrize("cls", [Data, Stacking])
def test_each_graph_keeps_a_batchs_private_attributes(tmp_path, cls):
    batch = Batch.from_data_list([chain(2, cls), chain(3, cls)])
    batch._origin = "lab"
    assert batch.is_node_attr("x")  # which leaves a cache among them
    assert [graph._origin for graph in split(tmp_path, batch, trust=True)] == ["lab", "lab"]


def test_what_can_be_neither_divided_nor_shared_is_refused_until_it_is_left_out(tmp_path):
    graphs = [chain(2), chain(3)]
    batch = Batch.from_data_list(graphs)
    batch._mask = torch.ones(5)
    for value, what in ((batch, "'_mask'"), ((*InMemoryDataset.collate(graphs), {"train": [0]}), "dict at its end")):
        with pytest.raises(SourceError, match=f"{what}.*fields="):
            split(tmp_path, value)
        assert_same(list(split(tmp_path, value, fields=["x", "edge_index", "root_index"])), graphs)
