"""The ranks that share a conversion: usually this process alone, which then needs no torch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

# One rank may convert for hours while another waits. A dead one is noticed at once all the same.
_PATIENCE = timedelta(days=7)
_CALLS = itertools.count()


@dataclass(frozen=True)
class ConversionGroup:
    """`together(work)` returns every rank's result, or raises on all."""

    rank: int = 0
    world: int = 1
    on_this_host: int = 1
    together: Callable[[Callable[[], Any]], list[Any]] = lambda work: [work()]

    def led(self, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0, and return its result on all."""
        return self.together(lambda: None if self.rank else work())[0]


@contextlib.contextmanager
def conversion_group(distributed: bool) -> Iterator[ConversionGroup]:
    """Yield the ranks of torch.distributed, which is started from torchrun's variables if need be."""
    if not distributed:
        yield ConversionGroup()
        return
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    from ..distributed.group import Group
    from ..distributed.rank import find_rank, group_rank, key_prefix, local_ranks

    if find_rank().world == 1:
        yield ConversionGroup()
        return
    if group_rank() is None:
        # Under a prefix of its own: torchrun's store outlives the group, and a group that the script starts later
        # would find this one's addresses in it.
        store, rank, world = next(rendezvous("env://"))
        store = dist.PrefixStore(f"{key_prefix()}/{next(_CALLS)}", store)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", timeout=_PATIENCE, store=store, rank=rank, world_size=world)
        group = None
    else:
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        ranks = Group(group, None)
        yield ConversionGroup(*ranks.rank, local_ranks(), ranks.together)
    finally:
        dist.destroy_process_group(group)
