"""Datasets that take each route to a device. The CPU's stand-in for CUDA and real GPUs are tested on the same."""

from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

import shardstore
from shardstore import Pad
from tests.cut.stores import cut_store
from tests.stores import write

_DTYPES = ("bool", "uint16", "bfloat16", "float8_e5m2", "complex128")


@dataclass
class Pair:
    left: torch.Tensor
    name: str


def _rows(path, count=70_000):
    with shardstore.Writer(path) as writer:
        values = np.arange(count)
        odd = {"flag": values % 3 == 0, "u": values.astype("u2"), "day": values.astype("M8[D]")}
        writer.add_rows({"id": values, "x": np.random.default_rng(0).random((count, 7), np.float32), **odd})
    return shardstore.open(path)


def _texts(path):
    lengths = np.random.default_rng(0).integers(0, 300, 900).tolist()
    samples = [
        {
            "t": np.arange(n, dtype="i4"),
            "image": np.full((n % 7, 1 + n % 5, 3), n % 256, "u1"),
            "l": [n, 1],
            "s": str(n),
        }
        for n in lengths
    ]
    return write(path, samples)


def _graph(n):
    links = torch.randint(n, (2, 3 * n))
    return Data(x=torch.randn(n, 11), edge_index=links, y=n / 2, pos=torch.randn(n, 3).bfloat16(), name=str(n))


def _hetero(n):
    graph = HeteroData()
    graph["a"].x, graph["b"].num_nodes = torch.randn(n, 2, requires_grad=True), n + 1
    graph["a", "to", "b"].edge_index = torch.randint(n, (2, n - 1))
    return graph


def _large(n):
    parts = {"H": torch.randn(n % 3 * 9000, 5, dtype=torch.float64, requires_grad=True), "day": np.full(2, n, "M8[s]")}
    odd = [torch.rand(7) > 0.5, torch.tensor(n), torch.nn.Parameter(torch.ones(2))]
    odd += [torch.eye(2).to_sparse()] * (n % 2)  # with one in the first sample, all would be built on the host
    return {"big": np.full(70_000, n, "f4"), "parts": parts, "odd": odd, "pair": (Pair(torch.randn(2), "a"), None)}


def _pre_made(n):
    rows = n * 7 % 40
    every = {name: torch.full((n % 3, 16), n % 2, dtype=torch.uint8).view(getattr(torch, name)) for name in _DTYPES}
    extra = None if n % 4 == 0 else torch.nn.Parameter(torch.randn(2))
    return {"x": torch.randn(rows, 6, requires_grad=True), "y": np.arange(rows), "n": n, "extra": extra, **every}


def _untidy(n):
    return {"v": None if n % 5 == 0 else n if n % 2 else n / 2, "list": [n, 0.5], "set": {n}}


STORES = {
    "rows": _rows,
    "texts": _texts,
    "graphs": lambda path: write(path, [_graph(1 + n * 7 % 60) for n in range(500)]),
    "hetero": lambda path: write(path, [_hetero(1 + n % 9) for n in range(60)]),
    "large": lambda path: write(path, map(_large, range(9))),
    "volumes": lambda path: write(path, [{"image": np.full((70, 1000), n, "f4"), "label": n} for n in range(11)]),
    "odd bytes": lambda path: write(
        path, [np.arange(h * w, dtype="u1").reshape(h, w) for h, w in [(1, 3), (2, 3), (1, 8), (2, 8)]]
    ),
    "pre-made": lambda path: write(path, map(_pre_made, range(400))),
    "untidy": lambda path: write(path, map(_untidy, range(300))),
}
_WINDOWS = {"shuffle": True, "shuffle_window": "200kB"}
CASES = {
    "riffled rows": ("rows", {"batch_size": 9000, "shuffle": True}),
    "small batches of rows": ("rows", {"batch_size": 300, "with_index": True, **_WINDOWS}),
    "rows in order": ("rows", {"batch_size": 999}),
    "weighted rows": ("rows", {"batch_size": 999, "weights": np.arange(70_000) % 3, **_WINDOWS}),
    "a transform": ("rows", {"batch_size": 9000, "transform": lambda batch: batch["x"].T * torch.rand(1)}),
    "workers": ("rows", {"batch_size": 30_000, "num_workers": 2}),
    "padding": ("texts", {"batch_size": 32, "collate": Pad(multiple=8, masks={"m": "t", "n": "image"}), **_WINDOWS}),
    "padded tokens": ("texts", {"batch_limit": {"t": 2000}, "collate": Pad(values={"t": -1}), **_WINDOWS}),
    "padded bytes at odd places": ("odd bytes", {"batch_size": 2, "collate": Pad()}),
    "a result of torch's": ("rows", {"batch_size": 9000, "transform": lambda batch: batch["x"].topk(2)}),
    "small samples": ("texts", {"epoch_size": 50, **_WINDOWS}),
    "pre-made batches": ("pre-made", _WINDOWS),
    "pre-made batches in order": ("pre-made", {"with_index": True}),
    "single graphs": ("hetero", {"shuffle": True}),
    "single windows": ("windows", _WINDOWS),
    "single packed rows": ("cut rows", {}),
    "graphs": ("graphs", {"batch_size": 25, **_WINDOWS}),
    "heterogeneous graphs": ("hetero", {"batch_size": 7, "shuffle": True}),
    "large samples": ("large", {"shuffle": True, "with_index": True}),
    "a load for each sample": ("large", {"shuffle": True, "memory": "6MiB"}),
    "batches of large samples": ("volumes", {"batch_size": 2, "shuffle": True, "memory": "4MiB"}),
    "one load at a time": ("volumes", {"batch_size": 4, "memory": "2MiB"}),
    "windows": ("windows", {"batch_size": 40, **_WINDOWS}),
    "patches": ("patches", {"batch_size": 40, **_WINDOWS}),
    "packed rows": ("cut rows", {"batch_size": 40, **_WINDOWS}),
    "added fields": ("added", {"batch_size": 3000, **_WINDOWS}),
    "untidy samples": ("untidy", {"batch_size": 16, "shuffle": True}),
}


def stores_in(folder):
    torch.manual_seed(0)
    for name, make in STORES.items():
        make(folder / name)
    opened = {name: shardstore.open(folder / name, classes=[Pair]) for name in STORES}
    opened |= {kind: cut_store(kind, folder) for kind in ("windows", "patches", "cut rows")}
    opened["added"] = opened["rows"][5:].with_fields({"x": torch.rand(69_995, 3), "w": [None, 0.5, 1.5, 2, 3] * 13_999})
    return opened | {"tokens": shardstore.open(folder / "texts", fields=["t"])}


def dataset(stores, case, **more):
    name, options = CASES[case]
    return shardstore.ShardDataset(stores["tokens" if case == "padded tokens" else name], **options, **more)


def plain(batch):
    """Return a batch with each graph as all that it holds."""
    if hasattr(batch, "stores"):
        shared = vars(batch.stores[0])
        return [store.to_dict() for store in batch.stores], shared.get("_slice_dict"), shared.get("_inc_dict")
    return batch
