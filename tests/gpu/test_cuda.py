import gc
import os
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch_geometric.data import Data

import shardstore
from shardstore.record import map_movable
from tests import launch
from tests.stores import assert_same, numbered, write
from tests.stream.devices import CASES, dataset, plain, stores_in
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


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return stores_in(tmp_path_factory.mktemp("devices"))


def on_cpu(batch):
    """Check that every tensor is on the GPU, and return the same on the CPU."""

    def moved(value):
        if torch.is_tensor(value):
            assert value.is_cuda
            assert value.is_leaf
            plain = value.detach().cpu().requires_grad_(value.requires_grad)
            return torch.nn.Parameter(plain) if isinstance(value, torch.nn.Parameter) else plain
        return value.cpu()

    return map_movable(batch, moved)


@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_those_of_the_cpu_however_the_gpu_lags(stores, case):
    batches, expected = [], list(dataset(stores, case))
    for batch in dataset(stores, case, device="cuda"):
        torch.cuda._sleep(200_000)
        batches.append(batch)
    if CASES[case][1].get("with_index"):  # which stay on the CPU
        assert_same([indices for indices, _ in batches], [indices for indices, _ in expected])
        batches, expected = ([batch for _, batch in pairs] for pairs in (batches, expected))
    assert_same([plain(on_cpu(batch)) for batch in batches], list(map(plain, expected)))


@pytest.mark.parametrize("case", ["graphs", "pre-made batches"])
def test_the_batches_stay_right_on_a_stream_that_changes_at_each(stores, case):
    expected, streams, batches = list(dataset(stores, case)), [torch.cuda.Stream(), None], []
    on_gpu = iter(dataset(stores, case, device="cuda"))
    for step in range(len(expected)):
        with torch.cuda.stream(streams[step % 2]):
            torch.cuda._sleep(2_000_000)
            batches.append(next(on_gpu))
    torch.cuda.synchronize()
    assert_same([plain(on_cpu(batch)) for batch in batches], list(map(plain, expected)))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("case", ["riffled rows", "padding", "graphs", "a transform"])
def test_no_operation_waits_for_the_gpu(stores, case):
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert sum(1 for _ in dataset(stores, case, device="cuda")) > 1
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("job", [shardstore.gather, shardstore.moments])
def test_a_full_pass_does_not_wait_at_each_batch(stores, job):
    data, done = shardstore.ShardDataset(stores["rows"], batch_size=2000, device="cuda"), []
    job(lambda batch: batch["x"], data)

    def slowly(batch):
        if not done:
            torch.cuda._sleep(2_000_000_000)
            done.append(torch.cuda.current_stream().record_event())
        done.append(done[0].query())
        return batch["x"]

    job(slowly, data)
    assert done[1:6] == [False] * 5


@pytest.mark.parametrize("options", [{"shuffle": True, "shuffle_window": "8MiB"}, {}, {"transform": dict}])
def test_the_gpu_holds_no_more_than_the_budget_besides_the_batches(tmp_path, options):
    data = shardstore.ShardDataset(
        numbered(tmp_path, 800_000, 62), batch_size=9000, memory="40MiB", device="cuda", **options
    )
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for batch in data:
        torch.cuda._sleep(1_000_000)
        assert batch["x"].is_cuda
    assert torch.cuda.max_memory_allocated() - before <= (40 << 20) + 2 * 9000 * 256


def test_a_loop_may_capture_graphs_fork_and_change_its_stream(stores):
    options, static, sums = {"batch_size": 3000, "shuffle": True, "shuffle_window": "300kB"}, torch.zeros(8).cuda(), []
    batches, streams = (
        iter(shardstore.ShardDataset(stores["rows"], device="cuda", **options)),
        [torch.cuda.Stream(), None],
    )
    for step in range(24):
        with torch.cuda.stream(streams[step % 2]):
            batch = next(batches)
            torch.cuda._sleep(2_000_000)
            sums.append(batch["id"] * 2)
        if step % 3 == 0:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                static.add_(1)
        if step % 8 == 0:
            with warnings.catch_warnings(action="ignore"):  # of forking beside threads
                os.waitpid(os.fork() or os._exit(0), 0)
    torch.cuda.synchronize()
    assert (
        torch.cat(sums)
        .cpu()
        .equal(2 * torch.cat([b["id"] for b in shardstore.ShardDataset(stores["rows"], **options)]))
    )


def test_all_batches_are_kept_on_the_gpu_and_give_the_gradient_of_the_cpu(tmp_path):
    store, gradients = write(tmp_path, workloads.fingerprints(0.125)), []
    for device, keep in (("cpu", 0), ("cuda", "1GB")):
        model, data = workloads.force_field().to(device), shardstore.ShardDataset(store, memory="32MiB", device=device)
        loss = partial(workloads.force_field_loss, model)
        closure = shardstore.FullBatch(model, loss, data, reduction="sum", **{"keep_in_memory": keep} if keep else {})
        closure(), closure()
        gradients.append([parameter.grad.cpu() for parameter in model.parameters()])
    assert data.stats["bytes_read"] == 0
    torch.testing.assert_close(*gradients)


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
