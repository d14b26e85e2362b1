"""Noticing that a torch DataLoader starts a worker. Until one does, nothing else for such workers is loaded or made.

A DataLoader tells its dataset nothing. All that can be seen is a fork or a pickle, with the loader's iterator on the
stack.
"""

import itertools
import os
import weakref
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import IterableDataset

from ..guards import callers

if TYPE_CHECKING:
    from .channel import Channel

_NEEDED = ("_dataset", "_reset", "_next_index")  # private to torch, so a loader that lacks one is not followed
_numbers = itertools.count()
datasets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Link(NamedTuple):
    """What a dataset's copy has of the process that it came from: its number there, and a way to reach it."""

    number: int
    channel: "Channel | None"


def register(dataset: Any) -> int:
    """Return a dataset's number in this process. Any may be inside the dataset that a loader was given."""
    datasets[number := next(_numbers)] = dataset
    return number


def link_for_pickle(number: int) -> Link | None:
    return None if get_spawning_popen() is None else Link(number, _follow_loader())


def _starting_loader() -> Any:
    for frame in callers() if datasets else ():
        found: Any = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if all(hasattr(type(found), name) or name in getattr(found, "__dict__", ()) for name in _NEEDED):
            return found if isinstance(found._dataset, IterableDataset) else None
    return None


def _follow_loader() -> "Channel | None":
    if (iterator := _starting_loader()) is None:
        return None
    from .loader import follow

    return follow(iterator)


def _link_after_fork() -> None:
    follower = getattr(_starting_loader(), "shardstore_follower", None)
    for number, dataset in datasets.items():
        dataset._link = Link(number, follower and follower.channel)


os.register_at_fork(before=_follow_loader, after_in_child=_link_after_fork)
