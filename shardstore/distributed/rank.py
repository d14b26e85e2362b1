"""Which rank this process is, which ranks share its batches, and how many cores are its own."""

import contextlib
import os
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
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


def process_group(group: Any) -> Any:
    """Return the process group that a `group=` argument means. This process must be in it."""
    is_mesh = isinstance(group, DeviceMesh)
    if is_mesh and group.ndim != 1:
        raise ValueError(
            f"group is a DeviceMesh of {group.ndim} dimensions, {group.mesh_dim_names or tuple(group.shape)}. Pass the "
            'one along which ranks get different batches, as in mesh["dp"].'
        )
    if group.get_coordinate() is None if is_mesh else group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of the group that it passed")
    if not is_mesh and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or a one-dimensional DeviceMesh, not {group!r}")
    return group.get_group() if is_mesh else group


class Share(NamedTuple):
    """A place among the ranks that get different batches, and the process group of those ranks if it is known."""

    rank: Rank
    group: "weakref.ref[Any] | None" = None  # a group that outlives destroy_process_group() can hang the exit

    @classmethod
    def within(cls, group: Any) -> "Share":
        group = process_group(group)
        return cls(Rank(dist.get_rank(group), dist.get_world_size(group)), weakref.ref(group))

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, (self.rank,)  # a group cannot be copied


class Sharing:
    """Works out who shares a dataset's batches.

    The first that says so holds: the dataset's arguments, a framework, torch.distributed, torchrun's variables.
    """

    # A framework sets one of these: for one dataset, or while it runs for all, where it sees them too late.
    by_framework: Share | None = None
    by_running_framework: ClassVar[Share | None] = None

    def __init__(self, rank: int | None = None, world_size: int | None = None, group: Any = None) -> None:
        self._given: Share | None = None
        self._parent_share: Share | None = None  # a spawned loader worker has neither framework nor process group
        self._parent_rank: Rank | None = None
        if rank is None and world_size is None:
            self._given = None if group is None else Share.within(group)
        elif group is not None:
            raise ValueError("group does not go with rank and world_size: it gives both. Pass the one or the others.")
        elif world_size is None or (rank is None and world_size != 1):
            raise ValueError("rank and world_size go together: pass both or neither")
        else:
            self._given = Share(checked_rank(rank or 0, world_size))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parent_share": self._share(), "_parent_rank": group_rank() or self._parent_rank}

    def _share(self) -> Share | None:
        inherited = self._parent_share if get_worker_info() else None
        return self._given or self.by_framework or self.by_running_framework or inherited

    @property
    def chosen(self) -> Rank | None:
        """The rank that arguments or a framework chose. None means this process's among all of the job."""
        return share.rank if (share := self._share()) else None

    @property
    def group(self) -> Any:
        """The process group in which `chosen` is this rank, if there is one."""
        return share.group() if (share := self._share()) and share.group else None

    def rank(self) -> Rank:
        """Return whose batches this process gets now."""
        return self.chosen or find_rank(self._parent_rank)

    def is_alone(self) -> bool:
        """Whether no other process reads on. Those of world size 1 may share a model, and need the same batches."""
        job = group_rank() or self._parent_rank
        return self.rank().world == 1 and (job.world if job else variable("WORLD_SIZE") or 1) == 1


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


def job_store() -> Any:
    """Return the key-value store in which the job's ranks met."""
    return dist.distributed_c10d._get_default_store()


def key_prefix() -> str:
    """Return the start of our keys in that store. It changes with a restart, which torchrun's store outlasts."""
    return f"shardstore/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
