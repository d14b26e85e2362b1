"""Real tensor-parallel and FSDP models on a 2 x 2 mesh of ranks. One launch runs every scene."""

import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardstore
from shardstore import FullBatch, ShardDataset, gather, moments
from tests import launch
from tests.stores import numbered

from . import problems
from .problems import assert_close, in_memory, mean_closure, mean_error, network, outcome
from .test_ranks import _failure

BATCH = 21  # five batches, so one of two ranks runs out


def _models(mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def split(**options):
        return parallelize_module(network(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel(**options)})

    def sharded(model):
        fully_shard(model[0], mesh=mesh["dp"])  # a root alone would gather its parameters only once
        return fully_shard(model, mesh=mesh["dp"])

    wrap = partial(FullyShardedDataParallel, process_group=mesh["dp"].get_group(), device_id=torch.device("cpu"))
    return {
        "tp": split(),
        "dtensor output": split(use_local_output=False),
        "fsdp": sharded(network()),
        "both": sharded(split()),
        "first fsdp": wrap(network()),
        "inside first fsdp": wrap(network(), use_orig_params=True).module,
    }


def _shards(model):
    return [(one.to_local() if hasattr(one, "to_local") else one).tolist() for one in model.parameters()]


def _refused(model, folder):
    before = _shards(model)
    return _failure(lambda: mean_closure(model, folder / "rows")), _shards(model) == before


def _mapped(model, data, folder, mesh):
    def run(dest, fail_at=0, **options):
        def fn(batch):
            calls.append(y := model(batch["x"]))
            if len(calls) == fail_at:
                raise KeyError
            return {"y": y}

        return torch.as_tensor(shardstore.map(fn, data, folder / dest, lockstep=True, **options).column("y"))

    calls = []
    failures = [_failure(lambda: run("mapped", 2))]
    calls.clear()
    found = [run("mapped", resume=True), run("mapped", resume=True)]
    failures.append(_failure(lambda: run("mapped")))
    resumed = len(calls)
    return [*found, run("mapped", overwrite=True), run(f"own-{mesh['tp'].get_local_rank()}")], failures, resumed


def on_a_mesh(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    models, dp = _models(mesh), mesh["dp"].get_local_rank()
    seen = {"refused": {name: _refused(model, folder) for name, model in models.items()}, "outputs": {}}
    del models["inside first fsdp"]
    rows = partial(ShardDataset, folder / "rows", batch_size=BATCH)
    ways = {
        "the dataset's group": (rows(group=mesh["dp"]), None),
        "a given group": (rows(), mesh["dp"]),
        "rank=": (rows(rank=dp, world_size=2), None),
        "reversed rank=": (rows(rank=1 - dp, world_size=2), None),
        "world_size=1": (rows(rank=0, world_size=1), None),
        "a rank without batches": (rows(batch_size=500, group=mesh["dp"]), None),
    }
    with torch.no_grad():
        for name, model in models.items():
            for way, (data, group) in ways.items():
                calls = []

                def fn(batch, model=model, calls=calls):
                    calls.append(1)
                    return model(batch.pop("x"))

                found = gather(fn, data, group=group, lockstep=True), moments(fn, data, group=group, lockstep=True)
                seen["outputs"][name, way] = found[0], found[1].count, found[1].mean, len(calls)
        seen["map"] = _mapped(models["both"], rows(group=mesh["dp"].get_group()), folder, mesh)
        seen["no group"] = _failure(
            lambda: gather(lambda batch: models["dtensor output"](batch["x"][:9]), rows(), lockstep=True)
        )
        damaged = ShardDataset(folder / "damaged", batch_size=100, group=mesh["dp"], memory="8MB")
        forward = lambda batch: models["fsdp"](batch["x"][:, :3].double())  # noqa: E731
        seen["damage"] = _failure(lambda: gather(forward, damaged, lockstep=True))

    model, data = network(mesh["tp"].get_local_rank()), rows(group=mesh["dp"])
    closure = FullBatch(model, partial(mean_error, model), data, reduction="mean")
    seen["closure"] = outcome(closure, model), data.stats["batches"]
    seen["halves"] = _failure(lambda: FullBatch(model, len, rows(rank=dp, world_size=2), reduction="sum"))
    seen["part"] = _failure(lambda: gather(len, rows(rank=dp, world_size=3)))
    fully_shard(model, mesh=mesh["dp"])
    seen["sharded later"] = _failure(closure)
    dist.barrier()
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    problems.write_rows(folder / "rows")
    numbered(folder / "damaged", 3000, shard_size=20_000)
    shutil.rmtree(max(path.parent for path in (folder / "damaged").rglob("id") if path.is_dir()) / "id")
    return launch.torchrun(4, on_a_mesh, folder)


def test_gather_and_moments_give_a_sharded_models_true_outputs(ranks):
    wanted = network()(problems.rows()["x"]).detach()
    for seen in ranks:
        assert len(seen["outputs"]) == 30
        for case, (outputs, count, mean, calls) in seen["outputs"].items():
            torch.testing.assert_close((outputs, mean), (wanted, wanted.mean(0)), rtol=0, atol=1e-12, msg=str(case))
            assert (type(outputs), count, calls) == (torch.Tensor, problems.ROWS, ranks[0]["outputs"][case][-1]), case


def test_the_groups_that_hold_a_models_parts_map_into_one_store(ranks):
    for found, failures, resumed in (seen["map"] for seen in ranks):
        torch.testing.assert_close(found, [network()(problems.rows()["x"]).detach()] * 4, rtol=0, atol=1e-12)
        assert ("KeyError" in failures[0], "already holds" in failures[1], resumed) == (True, True, 2)


def test_a_result_that_is_spread_over_ranks_with_other_batches_is_refused(ranks):
    assert all("got another batch" in seen["no group"] for seen in ranks)


def test_damage_on_one_rank_does_not_leave_the_others_inside_the_model(ranks):
    assert all(seen["damage"].startswith("CorruptStoreError") for seen in ranks)


def test_the_closure_refuses_sharded_models_and_leaves_them_whole(ranks):
    for seen in ranks:
        for name, (failure, is_whole) in (*seen["refused"].items(), ("later", (seen["sharded later"], True))):
            assert (failure[:9], "is sharded" in failure, is_whole) == ("TypeError", True, True), name


def test_the_closure_works_within_its_datasets_group(ranks):
    for rank, seen in enumerate(ranks):
        model = network(rank % 2)
        assert_close(seen["closure"][0], in_memory(mean_error(model, problems.rows())["loss"], model))
    assert sum(seen["closure"][1] for seen in ranks[::2]) == sum(seen["closure"][1] for seen in ranks[1::2]) < 7


def test_a_world_size_that_cannot_be_served_is_refused(ranks):
    for seen in ranks:
        assert "world_size is 2, but FullBatch's group has 4" in seen["halves"]
        assert "do not make up the data. Build the dataset with group=" in seen["part"]
