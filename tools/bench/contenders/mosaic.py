"""Mosaic's streaming with zstd and hashes. It unpacks each shard on first use, so later epochs read raw data."""

import multiprocessing
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from ..samples import pack, unpack
from ..system import CORES
from .base import Peer

_UNNEEDED = (
    "torchvision.datasets",
    "torchvision.transforms.functional",
    "transformers.models.auto.tokenization_auto",
    "transformers.feature_extraction_utils",
    "transformers.tokenization_utils_base",
)


def _import_streaming() -> ModuleType:
    """Import it with stubs for the large libraries that it names and we do not use."""
    for module in _UNNEEDED:
        sys.modules[module] = ModuleType(module)
        for name in ("VisionDataset", "to_tensor", "AutoTokenizer", "BatchFeature", "BatchEncoding"):
            setattr(sys.modules[module], name, type(name, (), {}))
    import streaming.base.util

    for module in _UNNEEDED:
        del sys.modules[module]
    return streaming


streaming = _import_streaming()


class Mosaic(Peer):
    @property
    def _packed(self) -> bool:
        return self.workload == "fingerprints"  # its ndarray columns refuse empty arrays

    def write(self, files: list[Path], folder: Path) -> None:
        # Its writer has no workers. The documented way to have some is a writer in each process, and then a merge.
        shares = [(files[number::CORES], folder / str(number)) for number in range(min(CORES, len(files)))]
        with multiprocessing.get_context("fork").Pool(len(shares)) as pool:
            pool.starmap(self._write_share, shares)
        streaming.base.util.merge_index(str(folder), keep_local=True)

    def _write_share(self, files: list[Path], folder: Path) -> None:
        samples = (pack(sample) if self._packed else sample for path in files for sample in self.samples(path))
        first = next(samples)
        columns = dict.fromkeys(first, "bytes" if self._packed else "ndarray")
        with streaming.MDSWriter(out=str(folder), columns=columns, compression="zstd", hashes=["xxh64"]) as writer:
            writer.write(first)
            for sample in samples:
                writer.write(sample)

    def open(self, folder: Path, scratch: Path) -> None:
        shutil.copytree(folder, scratch, copy_function=os.link)  # it unpacks in place, and links spare it a download
        dataset = streaming.StreamingDataset(
            local=str(scratch), shuffle=True, batch_size=self.group, validate_hash="xxh64"
        )
        self.loader = DataLoader(dataset, self.group, collate_fn=self._batch)

    def _batch(self, samples: list[Any]) -> Any:
        return self.collate(list(map(unpack, samples)) if self._packed else samples)
