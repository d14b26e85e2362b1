"""Lance, shuffled with `take`: list columns for graphs, and otherwise a binary column for each array."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from ..collate import graph_batch
from ..samples import Flat, pack, unpack
from .base import Peer


def _graph_columns(graphs: list[Flat]) -> dict[str, pa.Array]:
    return {
        "x": pa.array([graph["x"].ravel() for graph in graphs]),
        "source": pa.array([graph["edge_index"][0] for graph in graphs]),
        "target": pa.array([graph["edge_index"][1] for graph in graphs]),
        "y": pa.array([graph["y"] for graph in graphs]),
        "nodes": pa.array([len(graph["x"]) for graph in graphs]),
    }


def _graph_batch(rows: pa.Table) -> Any:
    x, source, target, y = (rows[name].combine_chunks() for name in ("x", "source", "target", "y"))
    nodes, edges = rows["nodes"].to_numpy(), source.value_lengths().to_numpy()
    links = np.stack([source.flatten().to_numpy(), target.flatten().to_numpy()])
    return graph_batch(x.flatten().to_numpy().reshape(nodes.sum(), -1), links, y.flatten().to_numpy(), nodes, edges)


class Lance(Peer):
    BLOCK = 4_000

    def write(self, files: list[Path], folder: Path) -> None:
        batches = map(self._record_batch, files)
        first = next(batches)
        # Version 2.2 stores a page that holds one large value as a constant: uncompressed, and cached in RAM.
        version = "2.1" if self.workload in ("fingerprints", "volumes") else None
        lance.write_dataset(chain([first], batches), str(folder), schema=first.schema, data_storage_version=version)

    def _record_batch(self, path: Path) -> pa.RecordBatch:
        samples, metadata = list(self.samples(path)), None
        if self.workload == "graphs":
            columns, metadata = _graph_columns(samples), {"lance-encoding:compression": "zstd"}
        else:  # it compresses large binary values unasked
            rows = list(map(pack, samples))
            columns = {name: pa.array([row[name] for row in rows], pa.large_binary()) for name in rows[0]}
        schema = pa.schema(pa.field(name, column.type, metadata=metadata) for name, column in columns.items())
        return pa.record_batch(list(columns.values()), schema=schema)

    def open(self, folder: Path, scratch: Path) -> None:
        self.loader = lance.dataset(str(folder))

    def epoch(self) -> Iterator[Any]:
        for rows in map(self.loader.take, self.shuffled(self.loader.count_rows(), self.group)):
            if self.workload == "graphs":
                yield _graph_batch(rows)
            else:
                columns = {name: [value.as_buffer() for value in rows[name]] for name in rows.column_names}
                yield self.collate([unpack(dict(zip(columns, row))) for row in zip(*columns.values())])
