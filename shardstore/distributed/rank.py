"""Which rank this process is, and how many cores are its own."""

import contextlib
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..base.machine import usable_cores
from ..base.sizes import whole_number


class Rank(NamedTuple):
    """One process of `world`."""

    number: int
    world: int


def checked_rank(rank: int, world: int) -> Rank:
    checked = Rank(whole_number(rank, "rank", 0), whole_number(world, "world_size", 1))
    if checked.number >= checked.world:
        raise ValueError(f"rank must be below world_size, but they are {rank} and {world}")
    return checked


def group_rank() -> Rank | None:
    """Return this process's rank in torch.distributed, if that has been started."""
    return Rank(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def variable(name: str) -> int | None:
    """Return a launcher's numeric variable, if it is set."""
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"the variable {name} must be a number, not {text!r}")
    return int(text) if text else None


def find_rank(inherited: Rank | None = None) -> Rank:
    """Ask torch.distributed, then torchrun's variables. A spawned loader worker has only what it `inherited`."""
    known = group_rank() or (inherited if get_worker_info() else None)
    if known is not None:
        return known
    rank, world = variable("RANK"), variable("WORLD_SIZE")
    if (rank is None and (world or 1) > 1) or (rank and world is None):
        raise ValueError(
            f"WORLD_SIZE is {world} and RANK is {rank}, so this process cannot tell its share. Call "
            "torch.distributed.init_process_group() first, set both variables, or pass rank= and world_size=."
        )
    return checked_rank(rank or 0, world or 1)


def resolve_device(device: torch.device) -> torch.device:
    """Give a bare "cuda" its number: the current device's, or the local rank's if CUDA has not been touched."""
    if device.type != "cuda" or device.index is not None:
        return device
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", (variable("LOCAL_RANK") or 0) % max(1, torch.cuda.device_count()))


def local_ranks() -> int:
    """Return how many ranks share this host."""
    if neighbours := variable("LOCAL_WORLD_SIZE"):
        return neighbours
    # Without a launcher's word, all ranks may be here, or one for each GPU.
    known = group_rank()
    world = known.world if known else variable("WORLD_SIZE") or 1
    return min(world, torch.cuda.device_count()) if world > 1 and torch.cuda.device_count() > 1 else world


def decode_threads() -> int:
    """Return this process's share of the host's cores."""
    worker, own = get_worker_info(), usable_cores()
    # Ranks divide their launcher's cores. Where it has bound each to its part, that is not to be divided again.
    pool = own
    with contextlib.suppress(OSError):
        pool = max(own, usable_cores(os.getppid())) if local_ranks() > 1 else own
    return max(1, min(own, pool // local_ranks()) // (worker.num_workers if worker else 1))
