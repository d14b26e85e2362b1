"""The workloads' legacy files, and their samples as the flat dicts of arrays that the peers store."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Flat = dict[str, np.ndarray]

BATCH_SIZES = {
    "table": 128_000,
    "fingerprints": None,
    "graphs": 250,
    "volumes": 2,
    "tokens": 64,
    "images": 256,
    "molecules": 250,
}
OF_GRAPHS = ("graphs", "molecules")
SPLITS = dict.fromkeys(("table", "tokens", "images"), "rows") | dict.fromkeys(OF_GRAPHS, "items")


def legacy_files(folder: Path | str) -> list[Path]:
    return sorted(Path(folder).glob("*.pckl"), key=lambda path: int(path.stem.rpartition("_")[2]))


def unpickle(path: Path | str) -> Any:
    with open(path, "rb") as file:
        return pickle.load(file)


def flatten(value: Any, prefix: str = "") -> Flat:
    """Return the numbers of a sample or a batch as arrays, without a copy.

    Text and None are left out, and scalars become vectors.
    """
    if hasattr(value, "edge_index"):  # every PyG graph has this, if only as None
        value = value.to_dict()
    flat = {}
    for name, item in (value if isinstance(value, dict) else vars(value)).items():
        if isinstance(item, dict):
            flat |= flatten(item, f"{prefix}{name}_")
        elif hasattr(item, "detach"):
            flat[prefix + name] = item.detach().numpy()
        elif isinstance(item, np.ndarray | int):
            flat[prefix + name] = np.atleast_1d(item)
    return flat


def flat_samples(workload: str, block: int, path: Path | str) -> Iterator[Flat]:
    """Yield one file's samples. Single rows are far too slow in the peers, so the table comes in blocks of rows."""
    loaded = unpickle(path)
    if workload == "table":
        for start in range(0, len(loaded["x"]), block):
            yield {name: column[start : start + block] for name, column in loaded.items()}
    else:
        yield from map(flatten, loaded if workload in OF_GRAPHS else [loaded])


def pack(sample: Flat) -> dict[str, bytes]:
    """Return each array's bytes, for formats that cannot hold arrays that are empty or differ in rank."""
    layout = {name: (array.dtype.str, array.shape) for name, array in sample.items()}
    return {name: array.tobytes() for name, array in sample.items()} | {"layout": json.dumps(layout).encode()}


def unpack(packed: dict[str, Any]) -> Flat:
    layout = json.loads(bytes(packed["layout"]))
    return {name: np.frombuffer(packed[name], dtype).reshape(shape) for name, (dtype, shape) in layout.items()}
