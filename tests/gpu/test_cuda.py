import os
from types import SimpleNamespace

import pytest
import torch
from torch_geometric.data import Data

import shardstore
from tests import launch
from tests.stores import assert_same, numbered, write
from tools import workloads

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_stay_right_while_the_gpu_lags_behind(tmp_path, own_stream):
    store = numbered(tmp_path / "s", 400_000, width=64)
    options = {"batch_size": 30_000, "shuffle": True}
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in shardstore.ShardDataset(store, device="cuda", **options):
            torch.cuda._sleep(50_000_000)  # the batch is freed long before it is used
            sums.append(batch["x"].double().sum(1) + batch["id"])
    torch.cuda.synchronize()
    expected = [batch["id"].double() * 65 for batch in shardstore.ShardDataset(store, **options)]
    assert torch.cat(sums).cpu().equal(torch.cat(expected))


def test_the_gpu_holds_at_most_two_batches_ahead(tmp_path):
    store = numbered(tmp_path / "s", 400_000, width=62)
    before = torch.cuda.memory_allocated()
    for batch in shardstore.ShardDataset(store, batch_size=20_000, device="cuda"):
        assert batch["x"].is_cuda
        assert torch.cuda.memory_allocated() - before <= 3.3 * 20_000 * 256


def test_records_and_graphs_reach_the_gpu(tmp_path):
    samples = list(workloads.fingerprints(0.05))
    write(tmp_path / "f", samples)
    for batch, sample in zip(shardstore.ShardDataset(tmp_path / "f", device="cuda"), samples, strict=True):
        assert (batch.fps["H"].is_cuda, batch.fps["H"].is_leaf) == (True, True)
        assert_same(vars(batch.to("cpu")), vars(sample))
    given = shardstore.open(tmp_path / "f", classes=[SimpleNamespace])
    assert next(iter(shardstore.ShardDataset(given, device="cuda"))).forces.is_cuda
    graphs = [Data(x=torch.randn(n, 2), edge_index=torch.randint(n, (2, 9))) for n in range(2, 8)]
    (batch,) = shardstore.ShardDataset(write(tmp_path / "g", graphs), batch_size=6, device="cuda")
    assert all(batch[key].is_cuda for key in ("x", "edge_index", "batch", "ptr"))
    assert_same(batch.cpu()[3].to_dict(), graphs[3].to_dict())


def closure_and_gather(path, device):
    data = shardstore.ShardDataset(path, batch_size=2, device=device)
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1).double().to(device)
    closure = shardstore.FullBatch(
        model, lambda batch: model(batch["x"].double()).square().sum(), data, reduction="sum"
    )
    return float(closure()), model.weight.grad.cpu(), shardstore.gather(lambda batch: batch["id"], data)


def on_own_gpu(paths):
    index = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(index)
    results = [closure_and_gather(path, "cuda") for path in paths]
    others = [other for other in range(torch.cuda.device_count()) if other != index]
    return results, [other for other in others if torch._C._cuda_hasPrimaryContext(other)]


def test_nccl_with_empty_ranks_and_no_context_on_another_gpu(tmp_path):
    """With one GPU this is a group of one, in which nothing is sent."""
    paths = [tmp_path / "one", tmp_path / "many"]
    for path, count in zip(paths, (1, 13)):
        numbered(path, count)
    ranks = min(4, torch.cuda.device_count())
    for results, foreign in launch.torchrun(ranks, on_own_gpu, paths, backend="nccl", warm=()):
        assert not foreign
        for result, path in zip(results, paths):
            torch.testing.assert_close(result, closure_and_gather(path, "cpu"), rtol=1e-12, atol=0)


def test_many_passes_reserve_no_more_than_a_few(tmp_path):
    data, reserved = shardstore.ShardDataset(numbered(tmp_path, 200_000, 64), batch_size=50_000, device="cuda"), []
    for _ in range(40):
        assert sum(len(batch["id"]) for batch in data) == 200_000
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= 1.5 * reserved[3]
