"""What a mean is over, where count= is left out."""

from types import SimpleNamespace

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from shardstore import FullBatch, Record, ShardDataset
from tests.stores import write

from . import problems


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return problems.write_rows(tmp_path_factory.mktemp("rows") / "store")


def mean(data, values, **options):
    model = torch.nn.ParameterList([torch.ones((), dtype=torch.float64)])
    return float(FullBatch(model, lambda batch: model[0] * values(batch).mean(), data, reduction="mean", **options)())


def positive(batch):
    return batch["x"][batch["x"][:, 0] > 0]


@pytest.mark.parametrize("batch_size", [2, 7, 64])
@pytest.mark.parametrize(
    ("transform", "values"),
    [
        (positive, lambda b: b),
        (lambda b: [positive(b), positive(b)[:, 0]], lambda b: b[0]),
        (lambda b: {"x": positive(b).numpy(), "names": ["a"], "scale": torch.tensor(1.0)}, lambda b: b["x"]),
        (lambda b: SimpleNamespace(pair=(Record(x=positive(b)), None)), lambda b: b.pair[0].x),
        (lambda b: b["x"].repeat_interleave(b["id"] % 4, 0), lambda b: b),
    ],
)
def test_a_mean_is_over_the_rows_that_the_loss_gets(store, transform, values, batch_size):
    expected = float(values(transform(problems.rows())).mean())
    data = ShardDataset(store, batch_size=batch_size, transform=transform)
    assert mean(data, values) == pytest.approx(expected, rel=1e-12)


def test_a_collate_that_joins_sequences_gives_a_mean_over_their_items(tmp_path):
    store = write(tmp_path / "s", [torch.full((n,), float(n)) for n in (1, 20, 1, 20, 3)])
    assert mean(ShardDataset(store, batch_size=2, collate=torch.cat), lambda b: b) == pytest.approx(811 / 45)
    with pytest.raises(ValueError, match="Pass count="):
        mean(ShardDataset(store, batch_size=2, collate=list), torch.cat)


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda b: {"x": positive(b), "y": b["y"]}},
        {"transform": lambda b: b["x"].T},
        {"collate": list},
        {"collate": lambda samples: [sample["x"] for sample in samples]},
    ],
)
def test_a_batch_without_one_length_needs_a_count(store, options):
    with pytest.raises(ValueError, match="Pass count="):
        mean(ShardDataset(store, batch_size=8, **options), lambda _: torch.ones(1))


@pytest.mark.parametrize("make", [lambda x: Data(x=x), lambda x: HeteroData(atom={"x": x})])
def test_graphs_need_a_count(tmp_path, make):
    data = ShardDataset(
        write(tmp_path / "s", [make(torch.full((n, 1), float(n))) for n in (1, 1, 20, 20)]), batch_size=2
    )
    with pytest.raises(ValueError, match=r"count=.*num_graphs"):
        mean(data, lambda b: b.node_stores[0].x)
    assert mean(data, lambda b: b.node_stores[0].x, count=lambda b: b.num_nodes) == pytest.approx(802 / 42)
