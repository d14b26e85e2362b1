"""Following the loop over a torch DataLoader. Its workers read ahead, so they cannot tell how far that has come."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from .misuse import callers


class Loader(NamedTuple):
    """A DataLoader's iterator."""

    seed: int
    launch: int  # of its first worker
    workers: int
    batch_size: int
    drops_last: bool

    def batches(self, steps: int) -> int:
        """Return how many batches its loop gets for a dataset's steps. Each worker joins its own."""
        spare = 0 if self.drops_last else self.batch_size - 1
        return sum((len(range(first, steps, self.workers)) + spare) // self.batch_size for first in range(self.workers))


def watch_loader(is_ours: Callable[[Any], bool], launch: int, on_next: Callable[[Loader, bool], None]) -> bool:
    """Return whether a DataLoader of our dataset is starting a worker right now, and can be followed.

    `on_next` then hears of each batch that its loop takes, and with True of its end.
    """
    selves = (frame.f_locals.get("self") for frame in callers() if frame.f_code.co_name == "__init__")
    iterator: Any = next((one for one in selves if isinstance(one, _BaseDataLoaderIter)), None)
    if not (is_ours(getattr(iterator, "_dataset", None)) and hasattr(iterator, "_next_data")):
        return False
    if "_next_data" not in vars(iterator):
        reference = weakref.ref(iterator)  # a cycle would keep its workers running

        def next_data() -> Any:
            itself: Any = reference()
            sampler = itself._index_sampler
            batching = getattr(sampler, "batch_size", 1), getattr(sampler, "drop_last", False)
            loader = Loader(itself._base_seed, launch, itself._num_workers, *batching)
            try:
                batch = type(itself)._next_data(itself)
            except StopIteration:
                on_next(loader, True)
                raise
            on_next(loader, False)
            return batch

        iterator._next_data = next_data
    return True
