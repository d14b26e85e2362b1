"""Epochs of windows, patches, tiled scans and packed rows, and what each is compared with."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import shardstore

EPISODE, LENGTH, STRIDE = 2500, 120, 4
SCAN, PATCH, TILE = (160, 192, 192), (64, 64, 64), (32, 32, 32)
ROW = 2048
FIELDS = ("image", "mask")


class Writing:
    """Writes the stores of one workload into a folder."""

    def __init__(self, folder: str, scale: float) -> None:
        self._folder, self._scale, self._rng = Path(folder), scale, np.random.default_rng(0)

    def episodes(self) -> None:
        with shardstore.Writer(self._folder / "rows") as writer:
            for episode in range(max(2, round(1200 * self._scale))):
                values = self._rng.standard_normal((EPISODE, 14), np.float32).cumsum(axis=0)
                writer.add_rows({"x": values, "episode": np.full(EPISODE, episode)})

    def scans(self) -> None:
        with (
            shardstore.Writer(self._folder / "plain") as plain,
            shardstore.Writer(self._folder / "tiled", chunks=dict.fromkeys(FIELDS, TILE)) as tiled,
        ):
            for _ in range(max(1, round(16 * self._scale))):
                waves = (np.sin(np.arange(edge) / 20 + self._rng.random() * 6) for edge in SCAN)
                tissue = sum(np.ix_(*waves))
                image = np.rint(200 * tissue + self._rng.integers(-30, 30, SCAN)).astype(np.float32)
                for writer in (plain, tiled):
                    writer.add({"image": image, "mask": (tissue > 1.5).astype(np.uint8)})

    def documents(self) -> None:
        with shardstore.Writer(self._folder / "documents") as writer:
            for length in self._rng.lognormal(np.log(250), 1, round(100_000 * self._scale)).astype(int).clip(1, ROW):
                writer.add({"input_ids": (self._rng.zipf(1.2, length) % 50_000 + 1).astype(np.int32)})
        shardstore.convert(shardstore.open(self._folder / "documents").packed(ROW), self._folder / "packed", workers=0)


class Epochs:
    """Times epochs after the first. A subclass yields the batches of one."""

    def __init__(self, folder: str) -> None:
        self.figures: dict[str, float] = {}
        self.open(Path(folder))
        self.turn()

    def open(self, folder: Path) -> None:
        raise NotImplementedError

    def epoch(self) -> Iterator[Any]:
        return iter(self.data)

    def turn(self) -> dict[str, float]:
        started, cpu = time.perf_counter(), time.process_time()
        batches = sum(1 for _ in self.epoch())
        return {
            "later": time.perf_counter() - started,
            "cpu": time.process_time() - cpu,
            "batches": batches,
        } | self.figures


class Windows(Epochs):
    def open(self, folder: Path) -> None:
        windows = shardstore.open(folder / "rows").windows(LENGTH, stride=STRIDE, by="episode")
        self.data = shardstore.ShardDataset(windows, batch_size=256, shuffle=True)
        self.figures["episodes"] = float(np.median([len(batch["episode"][:, 0].unique()) for batch in self.data]))


class WindowsInRam(Epochs):
    def open(self, folder: Path) -> None:
        store = shardstore.open(folder / "rows")
        self.views = {name: sliding_window_view(store.column(name), LENGTH, axis=0) for name in store.schema}
        self.views = {name: np.moveaxis(view, -1, 1) for name, view in self.views.items()}
        self.starts = (np.arange(0, len(store), EPISODE)[:, None] + np.arange(0, EPISODE - LENGTH + 1, STRIDE)).ravel()

    def epoch(self) -> Iterator[Any]:
        starts = np.random.default_rng().permutation(self.starts)
        for first in range(0, len(starts), 256):
            yield {name: view[starts[first : first + 256]] for name, view in self.views.items()}


class Patches(Epochs):
    def open(self, folder: Path) -> None:
        self.grid = shardstore.open(folder / "tiled").patches(PATCH, of=FIELDS, stride=1)
        self.size = 32 * len(shardstore.open(folder / "tiled"))
        self.data = shardstore.ShardDataset(
            self.grid, batch_size=16, shuffle=True, epoch_size=self.size, memory="96MiB"
        )


class PatchesByTensorStore(Patches):
    """It reads the store's own tiles. All reads of a batch are issued together."""

    def open(self, folder: Path) -> None:
        import tensorstore

        super().open(folder)
        self.arrays = {
            name: [
                tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path.parent)}}).result()
                for path in sorted((folder / "tiled").glob(f"shards/*/{name}/*/zarr.json"))
            ]
            for name in FIELDS
        }

    def epoch(self) -> Iterator[Any]:
        rng = np.random.default_rng()
        for _ in range(self.size // 16):
            scans, corners = (
                rng.integers(len(self.arrays["mask"]), size=16),
                rng.integers(np.subtract(SCAN, PATCH) + 1, size=(16, 3)),
            )
            boxes = [tuple(map(slice, corner.tolist(), (corner + PATCH).tolist())) for corner in corners]
            reads = {name: [own[n][box].read() for n, box in zip(scans, boxes)] for name, own in self.arrays.items()}
            yield {name: np.stack([read.result() for read in own]) for name, own in reads.items()}


class TiledScans(Epochs):
    STORE, BATCH = "tiled", 1

    def open(self, folder: Path) -> None:
        self.data = shardstore.ShardDataset(folder / self.STORE, batch_size=self.BATCH, shuffle=True)


class PlainScans(TiledScans):
    STORE = "plain"


class StoredRows(TiledScans):
    STORE, BATCH = "packed", 8


class PackedRows(Epochs):
    def open(self, folder: Path) -> None:
        documents = shardstore.open(folder / "documents")
        rows = documents.packed(ROW)
        self.data = shardstore.ShardDataset(rows, batch_size=8, shuffle=True)
        self.figures["full"] = 100 * int(documents.sizes("input_ids").sum()) / (ROW * len(rows))
