"""atompack-db, read with `get_molecules_flat`. It gives joined arrays, and is spared making a PyG Batch of them."""

from collections.abc import Iterator
from pathlib import Path

import atompack
import numpy as np

from ..samples import Flat, flat_samples
from .base import Contender

_FILE = "molecules.atp"


def _molecule(sample: Flat) -> atompack.Molecule:
    molecule = atompack.Molecule.from_arrays(sample["pos"], sample["z"])
    molecule.energy, molecule.forces = sample["energy"].item(), sample["forces"]
    return molecule


class Atompack(Contender):
    KEEPS_MEMORY = True
    COMPRESSION = "none"  # its default. zstd saves 3% of the size here, and takes about ten times as long.

    def write(self, files: list[Path], folder: Path) -> None:
        folder.mkdir()
        database = atompack.Database(str(folder / _FILE), compression=self.COMPRESSION)
        for path in files:
            database.add_molecules(list(map(_molecule, flat_samples(self.workload, 1, path))))
        database.flush()

    def open(self, folder: Path, scratch: Path) -> None:
        self.loader = atompack.Database.open(str(folder / _FILE), populate=True)

    def epoch(self) -> Iterator[Flat]:
        order = self.random.permutation(len(self.loader))
        return map(self._batch, np.split(order, range(self.batch_size, len(order), self.batch_size)))

    def _batch(self, numbers: np.ndarray) -> Flat:
        flat = self.loader.get_molecules_flat(np.sort(numbers).tolist())
        return {
            "pos": flat["positions"],
            "z": flat["atomic_numbers"],
            "forces": flat["forces"],
            "energy": flat["energy"],
            "batch": np.arange(len(numbers)).repeat(flat["n_atoms"]),
            "ptr": np.concatenate([[0], flat["n_atoms"].cumsum(dtype=np.int64)]),
        }


class AtompackLz4(Atompack):
    COMPRESSION = "lz4"
