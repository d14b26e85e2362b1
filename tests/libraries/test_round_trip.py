import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data

from shardstore.base.values import Foreign, is_bookkeeping
from shardstore.errors import ShardstoreError, SourceError
from shardstore.tree.objects import Classes, lighten
from shardstore.tree.rebuild import build_foreign, materialize
from tests.sources.specimens import KINDS, pyg_graph, pyg_hetero, specimen
from tests.stores import assert_same


class Pair(Data):
    def __init__(self, required):
        super().__init__(x=required)
        vars(self)["note"] = "kept"


class Image(torch.Tensor):
    pass


class Quantity(np.ndarray):
    pass


@pytest.mark.parametrize("kind", KINDS)
def test_live_objects_come_back_the_same(kind):
    assert_same(materialize(specimen(kind)), specimen(kind))


def test_a_graph_gets_its_class_only_when_given():
    graph = Pair(torch.ones(2, 1))
    assert type(materialize(graph)) is Data
    restored = materialize(graph, Classes([Pair]))
    assert_same(restored, graph)
    assert restored.note == "kept"


def test_a_tensor_gets_its_class_only_when_given():
    image = torch.ones(2).as_subclass(Image)
    assert type(materialize(image)) is torch.Tensor
    assert_same(materialize(image, Classes([Image])), image)


@pytest.mark.parametrize("make", [pyg_graph, pyg_hetero])
def test_a_built_batch_can_be_separated(make):
    batch = Batch.from_data_list([make(2), make(4)])
    assert_same(materialize(batch).to_data_list(), batch.to_data_list())


@pytest.mark.parametrize(
    "value",
    [
        torch.empty(2, device="meta"),
        EdgeIndex([[0], [1]]),
        np.ones(2).view(Quantity),
        pd.Series(pd.arrays.SparseArray([0, 1])),
        Data(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_kept_is_refused(value):
    if isinstance(value, Data):
        value._store._mapping["__slices__"] = 1
    with pytest.raises(SourceError, match="field a"):
        materialize({"a": value})


@pytest.mark.parametrize("kind", ["os.system", "torch.future", "pandas.future"])
def test_an_unknown_kind_is_refused(kind):
    with pytest.raises(ShardstoreError, match="Upgrade"):
        build_foreign(Foreign(kind, {}), Classes())


@pytest.mark.parametrize("name", ["torch.load", "torch_geometric.data.download_url", "os.system"])
def test_only_listed_names_are_values(name):
    assert Classes().value(name) is None


def test_a_frame_can_be_built_from_some_of_its_columns():
    frame = pd.DataFrame([[1, 2.5, "x"]], index=["r"], columns=["a", "a", "b"])
    form = lighten(frame)
    parts = {name: part for name, part in form.parts.items() if name == 2 or is_bookkeeping(name)}
    assert_same(materialize(Foreign(form.kind, parts, form.meta)), frame[["b"]])
