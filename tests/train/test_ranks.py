"""FullBatch and gather on real ranks. Each launch runs many scenes, and the tests look at what they returned."""

import copy
import os
import pickle
import shutil
import sys
from collections import namedtuple
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional

import shardstore
from shardstore import FullBatch, ShardDataset, gather
from shardstore.distributed.rank import decode_threads
from tests import launch
from tests.stores import numbered, write
from tools.workloads import force_field, force_field_loss

from . import problems
from .problems import assert_close, decay, flat, in_memory, mean_closure, mean_error, network, outcome

ORDERS = [
    {"batch_size": 7},
    {"batch_size": 7, "shuffle": True, "tail": "drop"},
    {"batch_size": 500},
    {"batch_limit": {"x": 40}, "shuffle": True},
    {},
]
PICKED = np.random.default_rng(0).permutation(50)[:29].tolist()


def _write_stores(folder):
    for count in (2, 7):
        write(folder / f"batches{count}", problems.force_field_batches(count))
    problems.write_rows(folder / "rows")
    write(folder / "premade", [{name: one[n::4] for name, one in problems.rows().items()} for n in range(4)])
    lengths = np.random.default_rng(0).integers(1, 30, 50)
    write(folder / "ragged", [{"id": n, "x": np.zeros(length)} for n, length in enumerate(lengths)], shard_size=2000)
    return folder


def _fit(path, group=None):
    model = force_field(seed=dist.get_rank(group))  # all but rank 0's must be replaced
    data = ShardDataset(path)
    closure = FullBatch(model, lambda batch: force_field_loss(model, batch), data, reduction="sum", group=group)
    first = outcome(closure, model)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for _ in range(2):
        optimizer.step(closure)
    return first, closure.evaluate(), flat(model.parameters()).numpy().tobytes()


def _check_fits(fits, count):
    model = force_field()
    loss = sum(force_field_loss(model, batch)["loss"] for batch in problems.force_field_batches(count))
    assert_close(fits[0][0], in_memory(loss, model))
    assert fits[0][1]["loss"] < 0.9 * fits[0][0][0]
    for first, *rest in fits[1:]:
        assert_close(first, fits[0][0], tolerance=0)
        assert rest == list(fits[0][1:])


def _failure(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def _shared_decay(model):
    """Both its forward and its backward communicate."""
    return torch.distributed.nn.functional.all_reduce(decay(model) / dist.get_world_size())


def _out_of_step(model, closure, rank):
    """Rank 1's step ends after one evaluation, as a near tie could make it, and it begins the next."""

    class Uneven(torch.optim.SGD):
        def step(self, closure):
            return [closure() for _ in range(1 + (rank != 1))]

    for _ in range(2):
        Uneven(model.parameters()).step(closure)


def _failures(folder, rank):
    model, data = network(), ShardDataset(folder / "rows", batch_size=8)
    closure = mean_closure(model, folder / "rows")

    def faulty(*batch):
        return mean_error(model, *batch)["loss"] * (1 / (rank - 1)) if batch else 1 / (rank - 1) > 5

    def freezing(*layers):
        twins = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)).double()
        for layer in layers:
            twins[layer].requires_grad_(False)
        return mean_closure(twins, folder / "rows")

    mine = torch.ones(1 + rank, requires_grad=True)
    unlike = torch.nn.Parameter(torch.tensor(float(rank)))
    points = torch.tensor(float(rank), requires_grad=True)
    calls = {
        "frozen": freezing(rank % 2),
        "all frozen": freezing(0, 1) if rank == 1 else freezing(),
        "frozen minimize": freezing(*range(rank)).minimize,
        "closure": FullBatch(model, faulty, data, reduction="sum"),
        "minimize": FullBatch(model, faulty, data, reduction="sum").minimize,
        "until": lambda: closure.minimize(until=lambda _: faulty()),
        "gather": lambda: gather(faulty, data),
        "damage": lambda: gather(lambda batch: batch["id"], ShardDataset(folder / "damaged", batch_size=100)),
        "stores": lambda: mean_closure(model, shardstore.open(folder / "rows").subset(range(rank, 101, 3))),
        "batch sizes": lambda: mean_closure(model, folder / "rows", 8 + rank),
        "models": lambda: mean_closure(torch.nn.Linear(3, 1 + rank), folder / "rows"),
        "methods": closure.evaluate if rank else closure,
        "penalty": FullBatch(model, faulty, data, reduction="sum", penalty=lambda: _shared_decay(model)),
        "start": FullBatch(model, lambda b: model(b["x"]).sum() / (rank - 1), data, reduction="sum").minimize,
        "outside": FullBatch(model, lambda b: model(b["x"]).sum() * mine.sum(), data, reduction="sum"),
        "points": FullBatch(model, lambda b: model(b["x"]).sum() * points, data, reduction="sum"),
        "unlike": FullBatch(model, lambda b: model(b["x"]).sum() * unlike, data, reduction="sum").evaluate,
        "settings": lambda: torch.optim.LBFGS(model.parameters(), max_iter=1 + rank).step(closure),
        "out of step": lambda: _out_of_step(model, closure, rank),
        "lockstep": lambda: gather(len, data, lockstep=rank == 1),
        "synced": FullBatch(torch.nn.SyncBatchNorm(3), len, ShardDataset(folder / "batches2"), reduction="sum"),
        "one norm": mean_closure(torch.nn.BatchNorm1d(3).train(rank == 1), folder / "rows"),
        "ddp": lambda: mean_closure(torch.nn.parallel.DistributedDataParallel(model), folder / "rows"),
    }
    failures = {name: _failure(call) for name, call in calls.items()}
    torch.optim.SGD(model.parameters(), 0).step(calls["points"])  # it says that they are each rank's own data
    assert (points, points.grad) == (rank, None)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setitem(sys.modules, "scipy.optimize", None)
        failures["no scipy"] = _failure(closure.minimize)
    with mock.patch("scipy.optimize.minimize", side_effect=MemoryError("no room")):
        return failures | {"scipy": _failure(closure.minimize)}


def _ids(store, options):
    collate = {"collate": lambda samples: {"id": torch.tensor([s["id"] for s in samples])}} if options else {}
    return gather(lambda batch: batch["id"], ShardDataset(store, **options, **collate)).tolist()


def _scores(model, batch):
    return model(batch["x"])[:, 0], batch["y"][:, 0] > 0


def _rare_unknowns(model, unknowns, batch):
    """Only the last rank meets the first unknown, and only the first rank the second. Their shapes are alike."""
    error = model(batch["x"].clone().requires_grad_()) - batch["y"]
    for unknown, wanted in zip(unknowns, (batch["id"] == 100, batch["id"] < 20)):
        error = error + unknown * wanted[:, None] if wanted.any() else error
    return error.square().mean()


def _unknowns(rank):
    return torch.nn.Parameter(torch.tensor(1.0 + rank).double()), torch.tensor(2.0).double().requires_grad_()


def _resumed(folder, rank):
    """Return the loss of an unbroken run of LBFGS, and of one whose checkpoint only rank 0 loads."""
    saved, losses = None, []
    for _ in range(2):
        closure = mean_closure(model := network(), folder / "rows", 40)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, max_eval=9, line_search_fn="strong_wolfe")
        if saved is None:
            optimizer.step(closure)
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        elif rank == 0:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        optimizer.step(closure)
        losses.append((closure.evaluate(), flat(model.parameters()).tolist()))
    return losses


def _like_one_process(folder, rank):
    seen, data = {"resumed": _resumed(folder, rank)}, ShardDataset(folder / "rows", batch_size=8)
    model, unknowns = network(), _unknowns(rank)
    closure = FullBatch(model, lambda batch: _rare_unknowns(model, unknowns, batch), data, reduction="mean")
    torch.optim.SGD([*model.parameters(), *unknowns], 0).step(closure)  # from now on it knows them
    seen["unknowns"] = float(closure()), flat(each.grad for each in (*model.parameters(), *unknowns))

    closure = mean_closure(model, folder / "rows", penalty=lambda: _shared_decay(model))
    model.load_state_dict(network(5 + rank).state_dict())
    seen["loaded"] = outcome(closure, model)

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.2), torch.nn.Linear(3, 1)).double()
    torch.manual_seed(rank)
    premade = FullBatch(model, lambda b: mean_error(model, b), ShardDataset(folder / "premade"), reduction="sum")
    torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe").step(premade)
    seen["normed"] = flat(model.state_dict().values()).tolist()

    model, closure = problems.logarithm(folder / "rows")
    torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe").step(closure)
    model, other = problems.logarithm(folder / "rows")
    seen["backed off"] = closure.evaluate()["loss"], other.minimize().fun, other.evaluate()["loss"]

    with (
        mock.patch("shardstore.distributed.group._MESSAGE_BYTES", 3000),
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as sent,
    ):
        seen["pieces"] = gather(lambda batch: batch["x"].repeat(1, 10), data)
    seen["largest"] = max(len(pickle.dumps(call.args[1])) for call in sent.call_args_list)
    return seen


def _check_like_one_process(seen, first):
    model, unknowns, rows = network(), _unknowns(0), problems.rows()
    loss = _rare_unknowns(model, unknowns, rows)
    assert_close(seen["unknowns"], (loss.item(), flat(torch.autograd.grad(loss, [*model.parameters(), *unknowns]))))
    model = network(5)
    assert_close(seen["loaded"], in_memory(mean_error(model, rows)["loss"] + decay(model), model))
    assert seen["resumed"][0] == seen["resumed"][1]
    assert seen["normed"] == first["normed"]
    assert max(seen["backed off"]) < 1e-6
    assert torch.equal(seen["pieces"], rows["x"].repeat(1, 10))
    assert seen["largest"] < 1100


def on_three_ranks(folder):
    rank = dist.get_rank()
    seen = {"failures": _failures(folder, rank)}  # first, so that all the rest shows the group to be usable
    seen["fit"] = _fit(folder / "batches7")
    seen["like one"] = _like_one_process(folder, rank)
    model = network(rank)
    model.register_buffer("flags", torch.full((3, 2), rank > 0).T)
    model.register_buffer("adjacency", torch.eye(3).triu(rank).to_sparse())
    closure = mean_closure(model, folder / "rows", penalty=lambda: decay(model))
    seen["buffers"] = bool(model.flags.any()), model.adjacency.to_dense().tolist()
    seen["mean"] = outcome(closure, model)
    seen["auc"] = problems.auc(*gather(lambda b: _scores(model, b), ShardDataset(folder / "rows", batch_size=8)))
    result = closure.minimize(until=lambda metrics: rank == 2 and metrics["loss"] < 0.35)
    seen["minimize"] = result.success, result.nit, closure.metrics, flat(model.parameters()).tolist()
    store = shardstore.open(folder / "ragged")
    seen["orders"] = [[_ids(part, options) for options in ORDERS] for part in (store, store.subset(PICKED))]
    local = namedtuple("Local", "ids")
    few = gather(lambda sample: local(sample["id"]), ShardDataset(store.subset([4, 9])))
    seen["few"] = few.ids.tolist()
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return _write_stores(tmp_path_factory.mktemp("stores"))


def _check_failures(failures, rank):
    relayed = "" if rank == 1 else "RuntimeError: rank 1 failed: "
    for name in ("closure", "minimize", "until", "gather", "penalty"):
        assert failures[name].startswith(f"{relayed}ZeroDivisionError"), name
    assert failures["damage"].startswith("CorruptStoreError")
    assert failures["scipy"].endswith("MemoryError: no room")
    assert "different datasets" in failures["stores"]
    assert "different datasets" in failures["batch sizes"]
    assert "different models" in failures["models"]
    assert "which method they called" in failures["methods"]
    assert "which parameters require a gradient" in failures["frozen"]
    assert "no parameter that requires a gradient" in failures["all frozen"]
    assert "different frozen parameters" in failures["frozen minimize"]
    assert failures["no scipy"].startswith("MissingExtraError")
    assert failures["start"].startswith("FloatingPointError")
    assert "cannot tell which of them are the same" in failures["points"]
    assert "cannot tell which of them are the same" in failures["outside"]
    assert "values differ between ranks" in failures["unlike"]
    assert "settings of the LBFGS optimizer" in failures["settings"]
    assert "how often their optimizer did" in failures["out of step"]
    assert "values of lockstep" in failures["lockstep"]
    assert "SyncBatchNorm" in failures["synced"]
    assert "BatchNorm1d" in failures["one norm"]
    assert failures["ddp"].startswith("TypeError")
    assert "model.module" in failures["ddp"]


def test_three_ranks_under_torchrun(folder):
    numbered(folder / "damaged", 3000, shard_size=20_000)
    shutil.rmtree(max(path.parent for path in (folder / "damaged").rglob("id") if path.is_dir()) / "id")
    ranks = launch.torchrun(3, on_three_ranks, folder, warm=())  # each with a hash seed of its own
    _check_fits([seen["fit"] for seen in ranks], 7)
    model, rows = network(), problems.rows()
    for rank, seen in enumerate(ranks):
        _check_failures(seen["failures"], rank)
        _check_like_one_process(seen["like one"], ranks[0]["like one"])
        assert seen["buffers"] == (False, torch.eye(3).tolist())
        assert_close(seen["mean"], in_memory(mean_error(model, rows)["loss"] + decay(model), model))
        assert seen["auc"] == problems.auc(*_scores(model, rows))
        assert seen["minimize"] == ranks[0]["minimize"]
        assert seen["orders"] == [[list(range(50))] * len(ORDERS), [PICKED] * len(ORDERS)]
        assert seen["few"] == [4, 9]
    success, iterations, metrics, _ = ranks[0]["minimize"]
    assert success
    assert iterations > 0
    assert metrics["loss"] < 0.35


def _on_four_ranks(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=4)
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    mine, data = groups[rank % 2], ShardDataset(folder / "rows", batch_size=8)
    seen = {
        "all": _fit(folder / "batches2"),
        "pair": _fit(folder / ("batches7" if rank % 2 else "batches2"), mine),
        "workers": gather(lambda batch: batch["id"] * 0 + rank, data, group=mine).unique().tolist(),
        "ids": gather(lambda batch: batch["id"], data, group=mine).tolist(),
        "threads": decode_threads(),
        "outsider": _failure(lambda: gather(len, data, group=groups[1 - rank % 2])),
    }
    (folder / f"seen{rank}").write_bytes(pickle.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


def start_four_ranks(folder):
    torch.multiprocessing.start_processes(_on_four_ranks, (Path(folder),), nprocs=4, start_method="fork")


def test_four_ranks_and_their_pairs_under_torch_multiprocessing(folder):
    program = f"from tests.train.test_ranks import start_four_ranks; start_four_ranks({str(folder)!r})"
    launch.python("-c", program, warm=launch.OPTIMIZERS)
    ranks = [pickle.loads((folder / f"seen{rank}").read_bytes()) for rank in range(4)]
    _check_fits([seen["all"] for seen in ranks], 2)
    _check_fits([seen["pair"] for seen in ranks[0::2]], 2)
    _check_fits([seen["pair"] for seen in ranks[1::2]], 7)
    for rank, seen in enumerate(ranks):
        assert seen["workers"] == [rank % 2, rank % 2 + 2]
        assert seen["ids"] == list(range(problems.ROWS))
        assert seen["threads"] <= max(1, os.cpu_count() // 4)
        assert "not a member" in seen["outsider"]
