"""What the runner asks of a contender."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..samples import BATCH_SIZES, OF_GRAPHS, flat_samples
from ..system import CORES


def ahead(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Yield `work(item)` in order, while a thread for each core works on the next ones."""
    with ThreadPoolExecutor(CORES) as threads:
        waiting: deque[Any] = deque()
        for item in items:
            waiting.append(threads.submit(work, item))
            if len(waiting) > CORES:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


class Contender:
    """By default `open` sets `loader`, and each pass over that is an epoch in a new order."""

    KEEPS_MEMORY = False  # whether malloc is told to keep freed memory while this reads

    def __init__(self, workload: str, batch_size: int | None = None) -> None:
        self.workload, self.batch_size = workload, batch_size or BATCH_SIZES[workload]
        self.random = np.random.default_rng(0)
        self.loader: Any = None

    def write(self, files: list[Path], folder: Path) -> None:
        """Convert legacy files to a new folder."""
        raise NotImplementedError

    def preload(self, folder: Path) -> None:
        """Do what is not timed."""

    def open(self, folder: Path, scratch: Path) -> None:
        """Get ready for the first epoch. Whatever is written must go under `scratch`."""

    def epoch(self) -> Iterable[Any]:
        return self.loader

    def count(self) -> int:
        """Return the samples in an epoch, if it is to be extrapolated."""
        return len(self.loader.dataset)

    def close(self) -> None:
        self.loader = None

    def shuffled(self, count: int, size: int) -> list[list[int]]:
        """Return the numbers below `count` in a new order, in groups that are each sorted."""
        order = self.random.permutation(count).tolist()
        return [sorted(order[start : start + size]) for start in range(0, count, size)]


class Peer(Contender):
    """Stores flat dicts of arrays. `group` of them make a batch, and `samples(path)` yields those of one file."""

    KEEPS_MEMORY = True
    BLOCK = BATCH_SIZES["table"]

    def __init__(self, workload: str) -> None:
        from ..collate import collate  # the floor and the converter do without torch

        if workload in OF_GRAPHS:
            import torch_geometric  # noqa: F401  (before the clock starts)
        super().__init__(workload)
        self.group = self.batch_size // self.BLOCK if workload == "table" else self.batch_size or 1
        self.samples = partial(flat_samples, workload, self.BLOCK)
        self.collate = partial(collate, workload)
