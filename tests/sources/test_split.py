from collections import OrderedDict, UserList, namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data, InMemoryDataset

from shardstore.errors import SourceError
from shardstore.libraries.dgl.parts import import_dgl
from shardstore.record import Origin, absorb_state, new_record
from shardstore.sources.split import choose_fields, fitting_splits, items
from shardstore.tree.rebuild import materialize
from tests.stores import assert_same

from .helpers import light, pickled, written
from .specimens import dgl_graph, dgl_hetero, pyg_graph, pyg_hetero

Point = namedtuple("Point", "x y")


class Episode(list):
    pass


class Columnwise(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return 1 if key == "z" else super().__cat_dim__(key, value, *args, **kwargs)


@pytest.fixture(params=["live", "light"])
def form(request, tmp_path):
    return lambda value: value if request.param == "live" else light(pickled(tmp_path, value))[0]


def rich_graph(size):
    nested = {"a": torch.rand(size), "b_index": torch.zeros(2, size).long()}
    return pyg_graph(size, name=str(size), nested=nested, many=[torch.rand(size)], array=np.ones(size), num_nodes=size)


def samples(value):
    return [materialize(item) for item in items(value)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([1, [2]], [1, [2]]),
        ((1, 2), [1, 2]),
        (OrderedDict(b=1, a=2), [("b", 1), ("a", 2)]),
        (Episode([1, 2]), [1, 2]),
        (UserList([1, 2]), [1, 2]),
        (Point(1, 2), [1, 2]),
        (np.array([[1], None], object), [[1], None]),
        ((Data(x=torch.ones(1)), {"label": 1}), [Data(x=torch.ones(1)), {"label": 1}]),
    ],
)
def test_containers_give_their_items(form, value, expected):
    assert_same(samples(form(value)), expected)


@pytest.mark.parametrize("value", [np.ones(3), "text", SimpleNamespace(a=1), pd.DataFrame({"a": [1]})])
def test_other_values_have_no_items(form, value):
    with pytest.raises(SourceError, match='split="items" needs'):
        items(form(value))


@pytest.mark.parametrize("make", [pyg_graph, rich_graph, pyg_hetero])
def test_a_batch_gives_what_pyg_separates(form, make):
    batch = Batch.from_data_list([make(size) for size in (2, 1, 4)])
    assert_same(samples(form(batch)), batch.to_data_list())


def test_a_subclass_that_joins_along_another_axis_is_separated(form):
    graphs = [Columnwise(z=torch.rand(1, size), num_nodes=size) for size in (2, 3)]
    assert_same([graph.z for graph in samples(form(Batch.from_data_list(graphs)))], [graph.z for graph in graphs])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("make", [rich_graph, pyg_hetero])
def test_processed_files_give_their_graphs(tmp_path, make, count):
    graphs = [make(size + 2) for size in range(count)]
    InMemoryDataset.save(graphs, str(tmp_path / "1.pt"))
    torch.save(InMemoryDataset.collate(graphs), tmp_path / "2.pt")
    torch.save((*InMemoryDataset.collate(graphs), {}), tmp_path / "3.pt")
    for saved in light(tmp_path):
        assert_same(samples(saved), graphs)


def test_a_pyg_1_batch_gives_its_graphs(tmp_path):
    state = dict.fromkeys(("edge_attr", "y", "pos", "normal", "face")) | {
        "x": torch.arange(5.0),
        "edge_index": torch.tensor([[0, 2], [1, 4]]),
        "__slices__": {"x": [0, 2, 5], "edge_index": [0, 1, 2]},
        "__cumsum__": {"x": [0, 0, 0], "edge_index": [0, 2, 5]},
        "__num_nodes_list__": [None, None],
    }
    content = pickled(tmp_path, state, 2).read_bytes()
    (batch,) = light(written(tmp_path, b"\x80\2ctorch_geometric.data.batch\nBatch\n)\x81" + content[2:-1] + b"b."))
    expected = [
        Data(torch.tensor([0.0, 1]), torch.tensor([[0], [1]])),
        Data(torch.tensor([2.0, 3, 4]), torch.tensor([[0], [2]])),
    ]
    assert_same(samples(batch), expected)
    assert_same(materialize(batch).to_data_list(), expected)


def test_slices_that_do_not_fit_are_refused(form):
    data, slices = InMemoryDataset.collate([pyg_graph(2), pyg_graph(3)])
    slices["x"] = torch.tensor([0, 2, 4])
    with pytest.raises(SourceError, match="'x' is not cut"):
        items(form((data, slices)))


@pytest.mark.parametrize("make", [dgl_graph, dgl_hetero])
def test_dgl_batches_and_saved_lists_give_their_graphs(form, make):
    graphs = [make(2), make(4)]
    assert_same(samples(form(import_dgl().batch(graphs))), graphs)
    labelled = [(graph, {"y": torch.tensor(number)}) for number, graph in enumerate(graphs)]
    assert_same(samples(form((graphs, {"y": torch.arange(2)}))), labelled)


def test_items_that_each_hold_the_whole_are_refused():
    whole = [new_record(Origin("Sample")) for _ in range(3000)]
    for record in whole:
        absorb_state(record, {"x": np.zeros(1000), "dataset": whole})
    with pytest.raises(SourceError, match="its own copy"):
        items(whole)
    assert len(list(items(choose_fields(whole, ["x"], "items")))) == 3000


@pytest.mark.parametrize(
    ("value", "fields", "split", "expected"),
    [
        ({"a": 1, 2: 2, b"c": 3}, ["c", "2"], None, {b"c": 3, 2: 2}),
        ((1, 2, 3), ["2", "0"], "rows", (3, 1)),
        (pd.DataFrame({"a": [1], "b": [2]}, [7]), ["b"], "rows", pd.DataFrame({"b": [2]}, [7])),
        (np.ones(2, [("a", "i1"), ("b", "f8")]), ["b"], None, np.ones(2, [("b", "f8")])),
        (Data(x=torch.ones(1), y=2), ["y"], None, Data(y=2)),
        ([{"a": 1, "b": 2}], ["b"], "items", [{"b": 2}]),
        ([(1, 2), (3, 4)], ["1"], "items", [(2,), (4,)]),
        ({"k": {"a": 1, "b": 2}}, ["b"], "items", {"k": {"b": 2}}),
        ({"k": {"a": 1}, "l": {"a": 2}}, ["l"], "items", {"l": {"a": 2}}),
    ],
)
def test_fields_are_kept_in_the_order_asked_for(form, value, fields, split, expected):
    assert_same(materialize(choose_fields(form(value), fields, split)), expected)


def test_fields_of_objects_and_graphs(form):
    assert vars(choose_fields(form(SimpleNamespace(a=1, b=2)), ["b"], None)) == {"b": 2}
    batch = form(Batch.from_data_list([pyg_hetero(2), pyg_hetero(3)]))
    for graphs in (
        samples(choose_fields(batch, ["x"], "items")),
        materialize(choose_fields(batch, ["x"], None)).to_data_list(),
    ):
        assert [(graph["paper"].x.shape[0], graph.edge_types, "label" in graph) for graph in graphs] == [
            (2, [], False),
            (3, [], False),
        ]
    graph = materialize(choose_fields(form(dgl_graph(2)), ["w"], None))
    assert (list(graph.ndata), list(graph.edata), graph.num_edges()) == ([], ["w"], 2)


def test_a_missing_field_lists_those_that_exist():
    with pytest.raises(SourceError, match=r"item 1 has no field 'a'\. Its fields are: b, c"):
        choose_fields([{"a": 1}, {"b": 1, "c": 2}], ["a"], "items")


def test_fitting_splits_counts_the_samples():
    assert fitting_splits((np.ones(5), np.ones(4))) == {"items": 2}
    assert fitting_splits(pd.DataFrame({"a": [1, 2, 3]})) == {"rows": 3}
    assert fitting_splits(Batch.from_data_list([pyg_graph(2)] * 4)) == {"items": 4}
    assert fitting_splits("text") == {}
