"""webdataset: plain tar files with one zstd member for each sample, which is faster than .tar.gz."""

import pickle
from pathlib import Path
from typing import Any

import webdataset
import zstd
from torch.utils.data import DataLoader

from ..samples import Flat
from .base import Peer


def _decode(sample: dict[str, Any]) -> Flat:
    return pickle.loads(zstd.decompress(sample["zst"]))


class Webdataset(Peer):
    def write(self, files: list[Path], folder: Path) -> None:
        folder.mkdir()
        for path in files:
            with webdataset.TarWriter(str(folder / f"{path.stem}.tar"), encoder=False) as writer:
                for number, sample in enumerate(self.samples(path)):
                    writer.write({"__key__": str(number), "zst": zstd.compress(pickle.dumps(sample, 5))})

    def open(self, folder: Path, scratch: Path) -> None:
        shards = sorted(map(str, folder.glob("*.tar")))
        dataset = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).map(_decode)
        workers = 2 if self.workload == "graphs" else 0  # large batches cost more to send than workers save
        self.loader = DataLoader(dataset, self.group, collate_fn=self.collate, num_workers=workers)
