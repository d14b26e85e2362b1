"""Ways to make and to read a new field, each inside a process of its own. Each imports only its own library."""

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from . import system
from .samples import BATCH_SIZES, legacy_files, unpickle


def cheap(batch: Any) -> dict[str, np.ndarray]:
    x = np.asarray(batch["x"])
    return {"z": x[:, 0] * x[:, 1]}


class Mapping:
    """Writes `cheap` of each row of the table."""

    def __init__(self, source: str, scratch: str) -> None:
        import shardstore

        self._data = shardstore.ShardDataset(source, batch_size=BATCH_SIZES["table"])
        self._dest, self._map, self._open = Path(scratch, "result"), shardstore.map, shardstore.open

    def write(self) -> None:
        self._map(cheap, self._data, self._dest, progress=False)

    def result(self) -> np.ndarray:
        return self._open(self._dest).column("z")

    def turn(self) -> dict[str, float]:
        shutil.rmtree(self._dest, ignore_errors=True)
        started, cpu = time.perf_counter(), system.cpu_seconds()
        self.write()
        figures = {"seconds": time.perf_counter() - started, "cpu": system.cpu_seconds() - cpu}
        values = self.result()
        check = float(values.astype(np.float64) @ np.linspace(1, 2, len(values)))
        return figures | {"disk": system.disk_bytes(self._dest), "field": values.nbytes, "check": check}


class Writing(Mapping):
    def write(self) -> None:
        from shardstore import Writer

        with Writer(self._dest) as writer:
            for batch in self._data:
                writer.add_rows(cheap(batch))


def _cheap_in_arrow(batch: Any) -> Any:
    x = batch["x"].combine_chunks().flatten().to_numpy().reshape(len(batch), -1)
    return type(batch).from_pydict(cheap({"x": x}))


class Datasets(Mapping):
    """Reads its own Arrow file in a `format`, and writes only the new column."""

    def __init__(self, legacy: str, scratch: str, format: str) -> None:
        import datasets
        import pyarrow as pa

        def table(path: Path) -> pa.Table:
            columns = unpickle(path).items()
            return pa.table({key: pa.FixedSizeListArray.from_arrays(one.ravel(), one.shape[1]) for key, one in columns})

        datasets.disable_progress_bars()
        datasets.Dataset(pa.concat_tables(map(table, legacy_files(legacy)))).save_to_disk(Path(scratch, "source"))
        self._data = datasets.load_from_disk(Path(scratch, "source")).with_format(format)
        self._dest, self._fn = Path(scratch, "result"), _cheap_in_arrow if format == "arrow" else cheap

    def write(self) -> None:
        self._dest.mkdir()
        size, file = BATCH_SIZES["table"], str(self._dest / "z.arrow")
        options = {"batch_size": size, "writer_batch_size": size, "remove_columns": self._data.column_names}
        self._mapped = self._data.map(self._fn, batched=True, cache_file_name=file, **options)

    def result(self) -> np.ndarray:
        return self._mapped.data.column("z").to_numpy()


class Epochs:
    """Shuffled epochs of the images with an embedding, which is `joined` or in one store with them."""

    def __init__(self, source: str, scratch: str, joined: bool) -> None:
        import shardstore

        def embed(batch: Any) -> dict[str, Any]:
            return {"embedding": (batch["image"].flatten(1)[:, :768] / 255).sin()}

        store, size = shardstore.open(source), BATCH_SIZES["images"]
        store = store.with_fields(
            shardstore.map(embed, shardstore.ShardDataset(store, batch_size=size), f"{scratch}/a")
        )
        store = store if joined else shardstore.convert(store, f"{scratch}/both", workers=1)
        self._data = shardstore.ShardDataset(store, batch_size=size, shuffle=True)
        self.turn()

    def turn(self) -> dict[str, float]:
        started, cpu = time.perf_counter(), system.cpu_seconds()
        firsts = [batch["embedding"][:, 0].double().sum().item() for batch in self._data]
        return {"seconds": time.perf_counter() - started, "cpu": system.cpu_seconds() - cpu, "check": sum(firsts)}


class Indices:
    """`data.indices` of a new dataset, at the step that is some `way` through a shuffled epoch of many rows."""

    def __init__(self, source: str, rows: int, way: float) -> None:
        import shardstore

        if not Path(source).exists():
            with shardstore.Writer(source) as writer:
                for start in range(0, rows, 1 << 22):
                    writer.add_rows({"x": np.zeros((min(1 << 22, rows - start), 8), np.uint8)})
        self._make, self._way = lambda: shardstore.ShardDataset(source, batch_size=1024, shuffle=True), way

    def turn(self) -> dict[str, float]:
        data = self._make()
        step, started, cpu = int(self._way * len(data)), time.perf_counter(), system.cpu_seconds()
        data.indices(step)
        return {"seconds": time.perf_counter() - started, "cpu": system.cpu_seconds() - cpu}
