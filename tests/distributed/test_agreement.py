"""Ranks that stream different orders are told, and those that only keep their own pace are not."""

import multiprocessing
import time
import warnings
from itertools import islice

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardstore
from shardstore import ShardDataset
from tests import launch
from tests.stores import numbered

CASES = {}


def case(*expected):
    """Register a program, with what each of three ranks is told: nothing, or a kind and some words."""
    return lambda program: CASES.setdefault(program.__name__, (program, expected * (3 // len(expected))))[0]


def new(store, **options):
    return ShardDataset(store, **{"batch_size": 4, "shuffle": True} | options)


def train(batches, every=1, group=None):
    for step, _ in enumerate(batches, 1):
        if step % every == 0:
            dist.all_reduce(torch.zeros(1), group=group)


def in_turn(work):
    """Rank 0 does all of its work before the next begins, with no collective. So none can have waited for another."""
    keys, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    while keys.add("turn", 0) % 3 != rank:
        time.sleep(0.01)
    try:
        work()
    finally:
        keys.add("turn", 1)


@case(("error", "seed is"))
def seeds_differ(store, rank):
    train(new(store, seed=rank))


@case(("error", "seed is"))
def seeds_differ_with_accumulation_and_the_jobs_own_ranks(store, rank):
    train(new(store, seed=rank, batch_size=1, rank=rank, world_size=3), every=5)


@case(("error", "seed is"))
def seeds_differ_behind_workers(store, rank):
    train(DataLoader(new(store, seed=rank), batch_size=None, num_workers=1))


@case(("error", "set_epoch"))
def one_rank_makes_a_pass_alone(store, rank):
    train(data := new(store))
    if rank == 0:
        list(data)
    train(data)


@case(("error", "load_state_dict"))
def one_rank_resumes_alone(store, rank):
    data = new(store)
    if rank == 0:
        list(islice(data, 2))
        data.load_state_dict(data.state_dict())
    train(data)


@case(("warning", "store is"))
def splits_differ(store, rank):
    train(new(store.random_split([0.9, 0.1], seed=rank)[0]))


@case(None, ("warning", "seed is"), ("warning", "seed is"))
def seeds_differ_with_no_collective(store, rank):
    in_turn(lambda: list(new(store, seed=rank)))


@case(None, ("warning", "set_epoch"), ("warning", "set_epoch"))
def epochs_differ_with_no_collective(store, rank):
    data = new(store)
    if rank == 0:
        list(data)
    dist.barrier()
    in_turn(lambda: list(data))


@case(None)
def ranks_keep_their_own_pace(store, rank):
    for epochs in (3, 12):
        data = new(store[:30])
        in_turn(lambda data=data, epochs=epochs: [list(data) for _ in range(epochs)])
        dist.barrier()


@case(None)
def two_views_and_looks_by_one_rank(store, rank):
    one, other = new(store, seed=1), new(store, seed=2)
    for _ in range(2):
        if rank == 0:
            next(iter(one)), next(iter(new(store, seed=3))), list(new(store[:20], shuffle=False))
        train(zip(one, other, strict=True))
        train(one, every=3)


@case(None)
def a_dozen_datasets_side_by_side(store, rank):
    train(zip(*(new(store[:72], seed=seed) for seed in range(12)), strict=True))


@case(None)
def an_order_that_has_no_seed_or_epoch(store, rank):
    data = new(store, shuffle=False, seed=rank)
    data.set_epoch(rank)
    train(data)


@case(None)
def shorter_shares_run_ahead(store, rank):
    data = new(store[:16], batch_size=1, tail="exact")
    train(islice((batch for _ in range(9) for batch in data), 40))


@case(None)
def ranks_that_do_not_share(store, rank):
    train(new(store, seed=rank, rank=0, world_size=1))
    train(new(store, seed=rank // 2, rank=rank % 2, world_size=2))


@case(None)
def a_group_leaves_the_others_out(store, rank):
    group = dist.new_group([1, 2])
    train(new(store, seed=1, group=group) if rank else new(store, rank=0, world_size=2))


@case(None, ("error", "ranks 1 and 2"), ("error", "ranks 2 and 1"))
def seeds_differ_within_a_group(store, rank):
    group = dist.new_group([1, 2])
    if rank:
        train(new(store, seed=10 + rank, group=group), group=group)


@case(None)
def a_forked_child_leaves_the_connection_alone(store, rank):
    def alone():
        warnings.simplefilter("error")
        list(new(store, seed=rank))

    def fork():
        (child := multiprocessing.get_context("fork").Process(target=alone)).start()
        child.join(60)
        assert child.exitcode == 0

    in_turn(fork)


def run_all(path):
    told = {}
    for number, (name, (program, _)) in enumerate(CASES.items()):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                program(shardstore.open(path)[number : number + 192], dist.get_rank())
                told[name] = [("warning", str(one.message)) for one in caught if "ranks" in str(one.message)]
            except RuntimeError as error:
                told[name] = [("error", str(error))]
        dist.barrier()  # which fails unless all ranks raised at the same step
    return told


def test_each_rank_is_told_what_it_can_know(tmp_path):
    numbered(tmp_path, 300)
    told = launch.torchrun(3, run_all, tmp_path, timeout=120, warm=launch.TORCH)
    for name, (_, expected) in CASES.items():
        for own, wanted in zip(told, expected, strict=True):
            said = [(kind, wanted and wanted[1] in text) for kind, text in own[name] if "of them repeat" not in text]
            assert said == ([(wanted[0], True)] if wanted else []), (name, own[name])
