"""Lightning's count of a DataLoader's batches."""

from typing import NamedTuple

from .loader import loader_batches


class Loader(NamedTuple):
    seed: int
    launch: int
    workers: int
    batch_size: int
    drops_last: bool

    def batches(self, steps: int) -> int:
        return loader_batches(self.workers, self.batch_size, self.drops_last, steps)
