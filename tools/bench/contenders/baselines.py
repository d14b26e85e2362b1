"""What people do today: hold everything in RAM, or unpickle the files again in each epoch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from ..collate import collate
from ..samples import flatten, legacy_files, unpickle
from ..system import CORES
from .base import Contender

torch.set_num_threads(CORES)


class IndexSelect(Contender):
    KEEPS_MEMORY = True

    def preload(self, folder: Path) -> None:
        parts = [unpickle(path) for path in legacy_files(folder)]
        self.columns = {name: torch.cat([torch.from_numpy(part[name]) for part in parts]) for name in parts[0]}

    def epoch(self) -> Iterator[Any]:
        order = torch.randperm(self.count())
        for start in range(0, len(order), self.batch_size):
            rows = order[start : start + self.batch_size]
            yield {name: column.index_select(0, rows) for name, column in self.columns.items()}

    def count(self) -> int:
        return len(next(iter(self.columns.values())))


class PerRow(IndexSelect):
    def epoch(self) -> Iterator[Any]:
        for batch in DataLoader(TensorDataset(*self.columns.values()), self.batch_size, shuffle=True):
            yield dict(zip(self.columns, batch))


class PygLoader(Contender):
    def preload(self, folder: Path) -> None:
        self._graphs = [graph for path in legacy_files(folder) for graph in unpickle(path)]

    def open(self, folder: Path, scratch: Path) -> None:
        from torch_geometric.loader import DataLoader

        self.loader = DataLoader(self._graphs, self.batch_size, shuffle=True)


class Pickles(Contender):
    def open(self, folder: Path, scratch: Path) -> None:
        self._files = legacy_files(folder)

    def epoch(self) -> Iterator[Any]:
        for numbers in self.shuffled(len(self._files), self.batch_size or 1):
            loaded = [unpickle(self._files[number]) for number in numbers]
            yield collate(self.workload, list(map(flatten, loaded))) if self.batch_size else loaded[0]


class PicklesInKeptMemory(Pickles):
    """Most of pickle's time is page faults, which a process that has trained for a while may no longer have."""

    KEEPS_MEMORY = True
