"""`fields=` gives the same samples from `convert` and from `open`."""

import pickle
from collections import OrderedDict, UserDict, deque, namedtuple
from enum import Enum
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import zarr
from torch_geometric.data import Batch, Data, HeteroData

import shardstore
from shardstore import ShardDataset
from shardstore.libraries.dgl.parts import import_dgl
from shardstore.store.store import view_of
from tests.stores import assert_same, write

Row = namedtuple("Row", "y weight x")
Key = Enum("Key", {"IMAGE": "image", "LABEL": "label"})
CLASSES = [SimpleNamespace, UserDict, Row, Key]
ONE, TWO, EDGE = torch.ones(2, 1), torch.full((2, 1), 2.0), torch.tensor([[0], [1]])
TABLE = np.array([(1, 2.5, 3), (4, 5.5, 6)], [("a", "i1"), ("b", "f8"), ("c", "i2")])
CA = np.array([(3, 1), (6, 4)], [("c", "i2"), ("a", "i1")])


def hetero(**stores):
    graph = HeteroData()
    for name, attributes in stores.items():
        graph[tuple(name.split("_")) if "_" in name else name].update(attributes)
    return graph


def dgl_graph(**features):
    graph = import_dgl().graph(([0], [1]))
    graph.ndata.update(features)
    return graph


def frame(columns):
    return pd.DataFrame([[1, 2.5, 3]], index=[7], columns=columns)


HETERO = hetero(a={"x": ONE, "y": TWO}, b={"num_nodes": 2, "z": ONE}, a_to_b={"edge_index": EDGE})
NESTED = {"o": {"a": 1, "b": {"x": 2, "y": 3}}, "c": 4}
CASES = {
    "dict": ({"a": 1, "b": 2, "c": 3}, ["c", "a", "c"], {"c": 3, "a": 1}),
    "ordered dict": (OrderedDict(a=1, b=2), ["b", "a"], OrderedDict(b=2, a=1)),
    "user dict": (UserDict(a=1, b=2, c=3), ["c", "a"], UserDict(c=3, a=1)),
    "enum keys": ({Key.LABEL: 1, "a": 2, Key.IMAGE: 3}, ["image", Key.LABEL], {Key.IMAGE: 3, Key.LABEL: 1}),
    "tuple": (("y", 0.5, "x"), [2, 0], ("x", "y")),
    "from the end": (("y", 0.5, "x"), [-1, 0], ("x", "y")),
    "set of fields": (("y", 0.5, "x"), {2, 0}, ("y", "x")),
    "list": (["y", 0.5, "x"], [2, 0], ["x", "y"]),
    "numbers": ([1, 2, 3], [2, 0], [3, 1]),
    "deque": (deque("abc"), [2, 0], deque("ca")),
    "object": (SimpleNamespace(a=1, b=2, c=3), ["c", "a"], SimpleNamespace(c=3, a=1)),
    "structured": (TABLE, ["c", "a"], CA),
    "structured scalar": (TABLE[0], ["c", "a"], CA[0]),
    "recarray": (TABLE.view(np.recarray), ["c", "a"], CA.view(np.recarray)),
    "frame": (frame(["a", "b", "c"]), ["c", "a"], frame(["a", "b", "c"])[["c", "a"]]),
    "numbered frame": (frame(None), [2, 0, 1], frame(None)[[2, 0, 1]]),
    "float labels": (frame([0.5, 1.5, 2.5]), [2.5, 0.5, 1.5], frame([0.5, 1.5, 2.5])[[2.5, 0.5, 1.5]]),
    "equal labels": (frame([5, 5, 0]), [0], frame([5, 5, 0])[[0]]),
    "graph": (Data(x=ONE, y=TWO, z=ONE, num_nodes=3), ["z", "y"], Data(z=ONE).update({"y": TWO, "num_nodes": 3})),
    "types": (HETERO, ["b", "a"], hetero(b={"num_nodes": 2, "z": ONE}, a={"x": ONE, "y": TWO})),
    "attributes of types": (
        HETERO,
        ["y", "x", "edge_index"],
        hetero(a={"y": TWO, "x": ONE}, b={"num_nodes": 2}, a_to_b={"edge_index": EDGE}),
    ),
    "features": (dgl_graph(a=ONE, b=TWO, c=ONE), ["c", "b"], dgl_graph(c=ONE, b=TWO)),
    "paths": (NESTED, ["o.b.y", "c", "o.a"], {"o": {"b": {"y": 3}, "a": 1}, "c": 4}),
    "a path and its start": (NESTED, ["o.a", "c", "o"], {"o": NESTED["o"], "c": 4}),
    "a key with a dot": ({"a": {"b": 1}, "a.b": 2}, ["a.b"], {"a.b": 2}),
    "a path through a key with a dot": ({"a.b": {"c.d": 1, "e": 2}, "f": 3}, ["a.b.c.d"], {"a.b": {"c.d": 1}}),
    "paths through tuples": (({"a": 1, "b": 2}, 0, (ONE, TWO)), ["2.1", "0.b"], ((TWO,), {"b": 2})),
    "paths through objects": (
        SimpleNamespace(a=SimpleNamespace(x=1, y=2), b=UserDict(x=3, y=4), c=5),
        ["a.y", "b.data.x"],
        SimpleNamespace(a=SimpleNamespace(y=2), b=UserDict(x=3)),
    ),
    "a path in a user dict": (UserDict(a={"x": 1, "y": 2}, b=3), ["a.y"], UserDict(a={"y": 2})),
    "a path in a namedtuple": (Row(1, {"a": 2, "b": 3}, 4), [0, "1.b", 2], Row(1, {"b": 3}, 4)),
    "a path into a frame": ({"t": frame(["a", "b", "c"]), "u": 1}, ["t.b"], {"t": frame(["a", "b", "c"])[["b"]]}),
    "a path into a graph": ({"g": Data(x=ONE, y=TWO, num_nodes=2)}, ["g.y"], {"g": Data(y=TWO, num_nodes=2)}),
    "paths into types": (HETERO, ["a.y", "b.z"], hetero(a={"y": TWO}, b={"z": ONE, "num_nodes": 2})),
    "a path to a feature": (dgl_graph(a=ONE, b=TWO), ["ndata.0.b"], dgl_graph(b=TWO)),
}


def both_ways(tmp_path, samples, fields, **options):
    (tmp_path / "a.pkl").write_bytes(b"".join(map(pickle.dumps, samples)))
    shardstore.convert(tmp_path / "a.pkl", tmp_path / "whole", **options)
    shardstore.convert(tmp_path / "a.pkl", tmp_path / "part", fields=fields, **options)
    return (
        shardstore.open(tmp_path / "whole", fields=fields, classes=CLASSES),
        shardstore.open(tmp_path / "part", classes=CLASSES),
    )


@pytest.mark.parametrize("name", CASES)
def test_fields_come_in_the_order_asked_for(tmp_path, name):
    sample, fields, expected = CASES[name]
    opened, converted = both_ways(tmp_path, [sample] * 2, fields)
    assert_same(opened[1], expected)
    assert_same(converted[1], expected)
    shardstore.convert(tmp_path / "whole", tmp_path / "copy", fields=fields)
    assert_same(shardstore.open(tmp_path / "copy", classes=CLASSES)[1], expected)
    assert_same(*(list(ShardDataset(store, batch_size=2)) for store in (opened, converted)))
    # Among samples of another structure, the columns to read are chosen by their paths alone.
    write(tmp_path / "mixed", [sample, None])
    assert_same(shardstore.open(tmp_path / "mixed", fields=fields, classes=CLASSES)[0], expected)


def test_a_namedtuple_never_gets_its_items_under_other_names(tmp_path):
    write(tmp_path / "s", [Row("y", 0.5, "x")])
    for fields in (["x", "weight", "y"], [2, 1, 0]):
        sample = shardstore.open(tmp_path / "s", fields=fields, classes=[Row])[0]
        assert (tuple(sample), sample.x, sample.y) == (("x", 0.5, "y"), "x", "y")
    assert_same(shardstore.open(tmp_path / "s", fields=[0, 1, 2], classes=[Row])[0], Row("y", 0.5, "x"))


def test_the_schema_has_the_order_asked_for(tmp_path):
    write(tmp_path / "dicts", [{"a": 1, "b": {"c": 2, "a": 1}, "c": 3}])
    assert list(shardstore.open(tmp_path / "dicts", fields=["c", "a"]).schema) == ["c", "a"]
    write(tmp_path / "tuples", [(1, 2.5, "x")])
    assert list(shardstore.open(tmp_path / "tuples", fields=[-1, 0]).schema) == ["2", "0"]
    write(tmp_path / "graphs", [HETERO])
    assert list(shardstore.open(tmp_path / "graphs", fields=["y", "x"]).schema) == ["a.y", "a.x"]


def test_positions_that_would_shift_the_others_are_refused(tmp_path):
    write(tmp_path, [("a", "b", "c"), ("a", "b")])
    for fields, cause in (([0, 0], "twice"), ([0, -3], "twice"), ([3], "no field"), ([-4], "no field")):
        with pytest.raises(ValueError, match=cause):
            shardstore.open(tmp_path, fields=fields)[0]
    with pytest.raises(ValueError, match="2 items has no field 2"):
        shardstore.open(tmp_path, fields=[2, 0])[1]


def test_only_the_chosen_columns_are_read(tmp_path):
    write(tmp_path, [{"x": np.ones(2), "raw": {"x": np.ones(9)}, "y": 1}])
    table = view_of(shardstore.open(tmp_path, fields=["x"])).load_range(0, 1)
    assert [table.layout.columns[number].path for number in table.columns] == [("x",)]


def test_pooled_values_and_cycles_survive_the_choice(tmp_path):
    sample = {f"k{number}": number for number in range(300)}
    sample["self"] = sample
    write(tmp_path, [sample] * 2)
    store = shardstore.open(tmp_path, fields=["k299", "self", "k7"])
    for got in (store[1], *ShardDataset(store, batch_size=2)):
        assert list(got) == ["k299", "self", "k7"]
        assert (got["self"] is got, np.max(np.asarray(got["k299"])), np.max(np.asarray(got["k7"]))) == (True, 299, 7)


def test_a_batch_keeps_which_nodes_are_whose(tmp_path):
    graphs = [Data(x=torch.rand(size, 2), extra=torch.rand(size), other=torch.rand(1)) for size in (1, 2)]
    batch = Batch.from_data_list(graphs, follow_batch=["other", "extra"])
    for (got,) in both_ways(tmp_path, [batch], ["other", "x"]):
        assert list(got.to_dict()) == ["other", "x", "batch", "ptr", "other_batch", "other_ptr"]
        assert_same((got.batch, got.ptr, got[1].x), (batch.batch, batch.ptr, graphs[1].x))


def test_a_heterogeneous_batch_keeps_that_for_each_type(tmp_path):
    for (got,) in both_ways(tmp_path, [Batch.from_data_list([HETERO] * 2)], ["x"]):
        assert (got.node_types, got["a"].batch.tolist(), set(got[1]["a"])) == (["a"], [0, 0, 1, 1], {"x"})


@pytest.mark.parametrize("split", [None, "rows"])
def test_a_zarr_sources_attributes_are_kept(tmp_path, split):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", attributes={"unit": "m"})
    group["x"], group["y"] = np.ones(2), np.ones(2)
    whole = shardstore.convert(tmp_path / "a.zarr", tmp_path / "whole", split=split)
    converted = shardstore.convert(tmp_path / "a.zarr", tmp_path / "part", split=split, fields=["y"])
    for store in (converted, shardstore.open(tmp_path / "whole", fields=["y"])):
        assert (list(store[0]), store[0]["__attrs__"]) == (["y", "__attrs__"], whole[0]["__attrs__"])


def test_each_path_of_the_schema_opens_alone_and_nothing_else_is_read(tmp_path):
    def sample(number):
        obs = {"camera": np.ones(9), "arm": {"joints": np.full(2, number), "name": "left" if number else None}}
        return (
            {"obs": obs, "graph": HETERO, "matrix": scipy.sparse.csr_matrix(np.eye(2))} | {"late": 1}
            if number
            else {"obs": obs}
        )

    whole = write(tmp_path, map(sample, range(3)))
    for path in whole.schema:
        store = shardstore.open(tmp_path, fields=[path])
        table = view_of(store).load_range(0, 3)
        read = {".".join(table.layout.columns[number].path) for number in table.columns}
        assert list(store.schema) == [path]
        assert {name for name in read if name and "__" not in name and "num_nodes" not in name} <= {path}
        assert len(list(store)) == 3
    assert_same(shardstore.open(tmp_path, fields=["matrix.data"])[1], {"matrix": {"data": np.ones(2)}})
    (batch,) = ShardDataset(shardstore.open(tmp_path, fields=["obs.arm.joints"]), batch_size=3)
    assert_same(batch, {"obs": {"arm": {"joints": torch.arange(3).repeat(2, 1).T}}})
    with pytest.raises(ValueError, match=r"no field 'obs\.leg'.*'obs\.arm\.joints'"):
        shardstore.open(tmp_path, fields=["obs.leg"])


def test_a_copy_with_fewer_fields_builds_no_sample(tmp_path, monkeypatch):
    samples = [
        {"x": np.ones(number % 3), "gap": [None, 1, "a"][number % 3], "drop": number} | {"rare": 1}
        for number in range(9)
    ]
    del samples[4]["rare"]
    write(tmp_path / "s", samples)
    with pytest.raises(shardstore.SourceError, match="no field 'rare'"):
        shardstore.convert(tmp_path / "s", tmp_path / "none", fields=["x", "rare"])
    monkeypatch.setattr("shardstore.columns.unpack.build", None)
    strict = shardstore.convert(tmp_path / "s", tmp_path / "a", fields=["gap", "x"])
    lenient = shardstore.convert(shardstore.open(tmp_path / "s", fields=["gap", "rare"]), tmp_path / "b")
    monkeypatch.undo()
    for copy, names in ((strict, ["gap", "x"]), (lenient, ["gap", "rare"])):
        assert_same(list(copy), [{name: one[name] for name in names if name in one} for one in samples])
