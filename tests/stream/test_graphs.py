"""Batches of graphs, against PyG's and DGL's own batching."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.loader import DataLoader

import shardstore
from shardstore import ShardDataset
from shardstore.libraries.dgl.parts import import_dgl
from tests.stores import assert_same, write

pytestmark = pytest.mark.usefixtures("engine")

SIZES = [(3, 5), (1, 0), (0, 0), (4, 9), (2, 2), (0, 0), (0, 0), (5, 1), (3, 0), (6, 40), (2, 3)]  # nodes and edges


class Molecule(Data):
    def mass(self):
        return self.x.sum()


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return len(self.x_other) if key == "other_index" else super().__inc__(key, value, *args, **kwargs)


class Stacked(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "summary" else super().__cat_dim__(key, value, *args, **kwargs)


class Counted(Data):
    @property
    def num_nodes(self):
        return len(self.x) + 1


def edges(nodes, count, rows=2):
    return torch.randint(max(nodes, 1), (rows, count))


def plain(n, e, cls=Data, **more):
    return cls(x=torch.randn(n, 3), edge_index=edges(n, e), **more)


def hetero(n, e):
    graph = HeteroData()
    graph["paper"].x, graph["author"].num_nodes = torch.randn(n, 2), n + 2
    graph["author"].age = torch.arange(n + 2)
    graph["paper"].cited_index = torch.arange(n)
    graph["author", "writes", "paper"].edge_index = edges(n, e)
    graph["author", "writes", "paper"].edge_attr = torch.randn(e)
    graph["paper", "cites", "paper"].edge_index = edges(n, e // 2)
    graph["venue"].name = f"venue {n}"
    graph.y = torch.tensor([n])
    return graph


COMMON = {
    "plain": lambda n, e: plain(n, e, edge_attr=torch.randn(e, 2), y=torch.tensor([n]), pos=torch.randn(n, 3)),
    "one size": lambda n, e: plain(3, 4),
    "plain values": lambda n, e: plain(n, e, y=n, w=e / 3, flag=n > 2, smiles="C" * n, box=[n, e], root_index=0),
    "numpy": lambda n, e: plain(n, e, ids=np.arange(n), label=np.int32(n), other_index=np.arange(e)),
    "0-d tensors": lambda n, e: plain(n, e, y=torch.tensor(n / 2), centre_index=torch.tensor(0)),
    "more indexes": lambda n, e: plain(n, e, face=edges(n, e // 2, 3), picked_index=torch.arange(n), ptr=edges(1, 1)),
    "a count": lambda n, e: Data(edge_index=edges(n, e), num_nodes=n + 1),
    "a count by name": lambda n, e: Data(edge_index=edges(n, e), node_label=torch.arange(n)),
    "small dtypes": lambda n, e: Data(x=torch.randn(n, 2).bfloat16(), edge_index=edges(n, e).int()),
    "with grad": lambda n, e: plain(n, e, pos=torch.randn(n, 3, requires_grad=True)),
    "no nodes at all": lambda n, e: Data(y=torch.randn(1, 2)),
    "subclass": lambda n, e: plain(n, e, Molecule),
    "hetero": hetero,
}
UNUSUAL = {
    "own __inc__": lambda n, e: plain(n, e, Pair, x_other=torch.randn(e + 1), other_index=edges(e, 3)),
    "own __cat_dim__": lambda n, e: plain(n, e, Stacked, summary=torch.randn(4)),
    "own count": lambda n, e: plain(n, e, Counted),
    "inferred count": lambda n, e: Data(edge_index=edges(n, e)),
    "nested": lambda n, e: plain(n, e, more={"inner_index": edges(n, 2)}, views=[torch.randn(n), torch.randn(e)]),
    "a batch vector": lambda n, e: plain(n, e, part_batch=torch.arange(n + 1) // 2),
    "float64 scalar": lambda n, e: plain(n, e, y=np.float64(n)),
    "float index": lambda n, e: plain(n, e, refractive_index=torch.randn(1)),
    "wide index": lambda n, e: plain(n, e, wide_index=edges(n, e, 20)),
    "bare empty edges": lambda n, e: Data(x=torch.randn(n, 3), edge_index=edges(n, e) if e else torch.zeros(0).long()),
    "temporal": lambda n, e: TemporalData(src=edges(n, e + 1)[0], dst=edges(n, e + 1)[0], t=torch.arange(e + 1)),
    "batches": lambda n, e: Batch.from_data_list([plain(n + 1, e), plain(2, 1)]),
}


def stored(path, make, **options):
    torch.manual_seed(0)
    graphs = [make(*size) for size in SIZES]
    write(path, enumerate(graphs), **options)
    return graphs, shardstore.open(path, classes=[Molecule, Pair, Stacked, Counted])


def batches_of(store):
    """Return batches of several sizes and orders, each with the numbers of its graphs."""
    options = [{"batch_size": 1}, {"batch_size": 2}, {"batch_size": 4, "shuffle": True}, {"batch_size": 100}]
    return [(numbers.tolist(), batch) for each in options for numbers, batch in ShardDataset(store, **each)]


def pyg_state(graph):
    """All that a graph holds, bookkeeping included."""
    stores = [{k: v for k, v in sorted(vars(store).items()) if k not in ("_parent", "_key")} for store in graph.stores]
    assert all(store._parent() is graph for store in graph.stores)
    return type(graph), [(type(store), str(store._key)) for store in graph.stores], sorted(vars(graph)), stores


def check_pyg(batches, graphs, unbatch=True):
    for numbers, batch in batches:
        expected = Batch.from_data_list([graphs[number] for number in numbers])
        assert_same(pyg_state(batch), pyg_state(expected))
        if unbatch:
            assert_same(
                *([*map(pyg_state, [each[len(numbers) - 1], *each.to_data_list()])] for each in (batch, expected))
            )


def without_pygs_batching():
    return mock.patch.object(Batch, "from_data_list", side_effect=AssertionError("the slow way was taken"))


@pytest.mark.parametrize("name", COMMON)
def test_common_pyg_graphs_are_batched_from_columns(tmp_path, name):
    graphs, store = stored(tmp_path / "s", COMMON[name])
    with without_pygs_batching():
        batches = batches_of(store)
    check_pyg(batches, graphs)


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_pyg_graphs_equal_pygs_batches_too(tmp_path, name):
    graphs, store = stored(tmp_path / "s", UNUSUAL[name])
    check_pyg(batches_of(store), graphs, unbatch=name not in ("bare empty edges", "temporal", "batches"))


@pytest.mark.parametrize("name", ["plain", "hetero"])
def test_graphs_in_samples_of_several_structures_are_batched_from_columns(tmp_path, format, name):
    graphs = [COMMON[name](*size) for size in SIZES]
    samples = [
        {"note": None, "pair": (n, graph, graphs[-n])} if n % 3 else {"pair": (n, graph, graphs[-n]), "note": "text"}
        for n, graph in enumerate(graphs)
    ]
    samples[0]["pair"] = (0, graphs[0], graphs[0].clone())
    write(tmp_path / "s", samples[:6], format=format)
    store = write(tmp_path / "s", samples[6:], format=format, append=True)
    with without_pygs_batching():
        pairs = [batch["pair"] for batch in ShardDataset(store, batch_size=6, shuffle=True)]
    check_pyg([(numbers.tolist(), batch) for numbers, batch, _ in pairs], graphs)
    check_pyg([((-numbers).tolist(), batch) for numbers, _, batch in pairs], graphs)


def test_no_two_tensors_of_a_pyg_batch_share_memory(tmp_path):
    _, store = stored(tmp_path / "s", COMMON["more indexes"])
    [(_, batch)] = ShardDataset(store, batch_size=100)
    tensors = [*batch.to_dict().values(), *batch._slice_dict.values(), *batch._inc_dict.values()]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)


def test_pyg_graphs_with_chosen_fields(tmp_path):
    graphs = [COMMON["plain"](*size) for size in SIZES]
    write(tmp_path / "s", graphs)
    with without_pygs_batching():
        [batch] = ShardDataset(shardstore.open(tmp_path / "s", fields=["x", "edge_index"]), batch_size=100)
    check_pyg([(range(len(SIZES)), batch)], [Data(x=graph.x, edge_index=graph.edge_index) for graph in graphs])


def test_a_subclass_that_was_not_given_is_batched_by_nobody(tmp_path):
    graphs, _ = stored(tmp_path / "s", UNUSUAL["own __inc__"])
    store = shardstore.open(tmp_path / "s")
    assert store[0][1].num_nodes == 3
    torch.save([graph.clone() for _, graph in store], tmp_path / "again.pt")
    copied = shardstore.convert(tmp_path / "again.pt", tmp_path / "copy", split="items")
    loaders = [
        ShardDataset(store, batch_size=1),
        ShardDataset(copied, batch_size=2, collate=Batch.from_data_list),
        DataLoader(copied, batch_size=2),
        DataLoader(ShardDataset(copied), batch_size=2),
        DataLoader(pickle.loads(pickle.dumps(list(copied))), batch_size=2),
    ]
    for loader in loaders:
        with pytest.raises(ValueError, match=r"Pair cannot be joined.*classes=\{'.*Pair': Data\}"):
            list(loader)
    check_pyg([(range(11), *ShardDataset(shardstore.open(tmp_path / "copy", classes=[Pair]), batch_size=11))], graphs)


def test_a_subclass_behind_a_plain_graph_is_refused_too(tmp_path):
    with pytest.raises(ValueError, match="Pair cannot be joined"):
        list(ShardDataset(write(tmp_path / "s", [plain(2, 1), plain(2, 1, Pair)]), batch_size=2))


def test_the_stock_rules_can_be_declared_right(tmp_path):
    graphs, _ = stored(tmp_path / "s", COMMON["subclass"])
    with without_pygs_batching():
        batches = batches_of(shardstore.open(tmp_path / "s", classes={"Molecule": Data}))
    check_pyg(batches, [Data(**graph.to_dict()) for graph in graphs])
    with pytest.raises(shardstore.ShardstoreError, match="gives it HeteroData"):
        shardstore.open(tmp_path / "s", classes={"Molecule": HeteroData})[0]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
def test_a_graph_without_a_type_has_no_nodes_or_edges_of_it(tmp_path, order):
    graphs = [HeteroData() for _ in order]
    for number, graph in enumerate(graphs):
        graph["author"].x = torch.ones(2, 3)
        if number:
            graph["venue"].x, graph["city"].num_nodes = torch.full((number, 1), number), number
            graph["author", "at", "venue"].edge_index = torch.tensor([[1], [number - 1]])
    [batch] = ShardDataset(write(tmp_path / "s", [graphs[number] for number in order]), batch_size=3)
    authors, venues = batch["author", "at", "venue"].edge_index
    places = [place for place, number in enumerate(order) if number]
    assert batch["author"].batch[authors].tolist() == batch["venue"].batch[venues].tolist() == places
    assert batch["venue"].ptr.diff().tolist() == batch["city"].ptr.diff().tolist() == list(order)


def test_a_graph_without_edges_needs_no_attributes_of_edges(tmp_path):
    graphs = [Data(x=torch.ones(1, 3)), plain(2, 3, edge_attr=torch.ones(3, 4), num_nodes=2)]
    [batch] = ShardDataset(write(tmp_path / "s", graphs), batch_size=2)
    assert_same((batch.edge_index, batch.edge_attr), (graphs[1].edge_index + 1, graphs[1].edge_attr))
    assert [(graph.num_nodes, graph.num_edges) for graph in batch.to_data_list()] == [(1, 0), (2, 3)]


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ({}, {"target": torch.ones(1)}, "target"),
        ({"target": torch.ones(1)}, {}, "target"),
        ({}, {"edge_attr": torch.ones(1)}, "edge_attr"),
        ({"more": {"a": 1}}, {"more": {"a": 1, "b": 2}}, r"more\.b"),
        ({"views": [torch.ones(1)]}, {"views": [torch.ones(1), torch.ones(1)]}, "views"),
    ],
)
def test_an_attribute_that_only_some_graphs_have_is_refused(tmp_path, first, second, name):
    store = write(tmp_path / "s", [plain(2, 1, **first), plain(2, 1, **second)])
    with pytest.raises(ValueError, match=f"^{name} cannot be stacked"):
        list(ShardDataset(store, batch_size=2))


def dgl_plain(n, e, idtype=torch.int64):
    graph = import_dgl().graph(tuple(edges(n, e)), num_nodes=n, idtype=idtype)
    graph.ndata.update(h=torch.randn(n, 3), label=torch.arange(n))
    graph.edata["w"] = torch.randn(e, 2, 2)
    return graph


def dgl_hetero(n, e):
    relations = {("user", "buys", "item"): tuple(edges(n, e)), ("user", "knows", "user"): tuple(edges(n, e // 2))}
    graph = import_dgl().heterograph(relations, {"user": n, "item": n + 3, "shop": 1})
    graph.nodes["item"].data["price"] = torch.randn(n + 3)
    graph.edges["buys"].data["count"] = torch.arange(e)
    return graph


def dgl_lacking(n, e):
    graph = dgl_plain(n, e)
    if not e:
        del graph.edata["w"]
    return graph


def dgl_state(graph):
    nodes = [(t, graph.num_nodes(t), graph.batch_num_nodes(t), dict(graph.nodes[t].data)) for t in graph.ntypes]
    links = [
        (t, graph.edges(etype=t, order="eid"), graph.batch_num_edges(t), dict(graph.edges[t].data))
        for t in graph.canonical_etypes
    ]
    return type(graph), str(graph.idtype), graph.batch_size, nodes, links


def check_dgl(batches, graphs):
    dgl = import_dgl()
    for numbers, batch in batches:
        expected = dgl.batch([graphs[number] for number in numbers])
        assert_same(dgl_state(batch), dgl_state(expected))
        assert_same(*([*map(dgl_state, dgl.unbatch(each))] for each in (batch, expected)))


@pytest.mark.parametrize(
    "make", [dgl_plain, lambda n, e: dgl_plain(n, e, torch.int32), dgl_hetero], ids=["plain", "int32", "hetero"]
)
def test_common_dgl_graphs_are_batched_from_columns(tmp_path, make):
    graphs, store = stored(tmp_path / "s", make)
    with mock.patch.object(import_dgl(), "batch", side_effect=AssertionError("the slow way was taken")):
        batches = batches_of(store)
    check_dgl(batches, graphs)


@pytest.mark.parametrize(
    "make",
    [dgl_lacking, lambda n, e: import_dgl().batch([dgl_plain(n, e), dgl_plain(2, 1)])],
    ids=["features lacking", "batches"],
)
def test_unusual_dgl_graphs_equal_dgls_batches_too(tmp_path, make):
    graphs, store = stored(tmp_path / "s", make)
    check_dgl(batches_of(store), graphs)


def dgl_ragged(n, e):
    graph = dgl_plain(n, e)
    graph.ndata["h"] = torch.randn(n, e)
    return graph


@pytest.mark.parametrize("make", [lambda n, e: plain(n, e, pos=torch.randn(n, e)), dgl_ragged], ids=["PyG", "DGL"])
def test_graphs_that_do_not_fit_together_are_refused_with_the_way_out(tmp_path, make):
    _, store = stored(tmp_path / "s", make)
    with pytest.raises(ValueError, match=r"(?s)refuses these graphs.*collate="):
        list(ShardDataset(store, batch_size=100))


def test_graphs_of_several_widths_come_one_by_one_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr("shardstore.stream.budget._CUT_STEPS", 4)
    graphs = [Data(x=torch.randn(1 + n % 2, 2 if n else 3)) for n in range(20)]
    data = ShardDataset(write(tmp_path, graphs), batch_size=1, shuffle=True, with_index=True)
    assert all(batch.x.equal(graphs[index].x) for index, batch in data)
