"""What the golden stores hold. `python -m tests.golden.content FOLDER` writes them for a new format version."""

import datetime
import json
import sys
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import shardstore

ROWS = 1500
SHUFFLED = {"shuffle": True, "seed": 3, "shuffle_window": "16KiB"}
ORDERS = {
    "in order": {"batch_size": 400},
    "shuffled": {"batch_size": 64, **SHUFFLED},
    "dropped": {"batch_size": 100, "tail": "drop", **SHUFFLED},
    "limited": {"batch_limit": {"bytes": 3000}, **SHUFFLED},
}


def rows():
    ids = np.arange(ROWS)
    return {"id": ids, "x": (ids[:, None] % np.arange(1, 7)).astype(np.float32)}


def samples():
    cycle = {"name": "loop"}
    cycle["self"] = cycle
    ragged = [{"x": torch.arange(3.0 * n).reshape(n, 3).requires_grad_(), "text": "é" * n} for n in (2, 0, 5)]
    odd = SimpleNamespace(
        half=torch.tensor([1.5, -0.0]).bfloat16(),
        big=np.array([1, 2], ">i4"),
        table=np.array([(1, b"a")], [("n", "<i2"), ("s", "S2")]),
        plain=[None, 2**70, 1j, b"\0", datetime.date(2020, 2, 29), {3, 4}, np.float16(2)],
        keys=OrderedDict([((1, "a"), [1.0, 2.0]), (5, ())]),
    )
    return [*ragged, odd, cycle]


def library_samples():
    import pandas as pd
    import scipy.sparse
    from torch_geometric.data import Data

    graph = Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]]), name="g")
    return [graph, pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}, index=[7, 9]), scipy.sparse.csr_array(np.eye(3))]


def order(store, state=None, epoch=1, world=2, **options):
    """Return each rank's batches of ids."""
    shares = [shardstore.ShardDataset(store, rank=rank, world_size=world, **options) for rank in range(world)]
    for share in shares:
        share.load_state_dict(state) if state else share.set_epoch(epoch)
    return [[batch["id"].tolist() for batch in share] for share in shares]


def write(folder):
    for format in ("zarr", "webdataset"):
        with shardstore.Writer(folder / format, format=format, shard_size="30kB") as writer:
            writer.add_rows(rows())
        for part in (samples(), library_samples()):
            with shardstore.Writer(folder / format, append=True) as writer:
                for sample in part:
                    writer.add(sample)
    store = shardstore.open(folder / "zarr")[:ROWS]
    data = shardstore.ShardDataset(store, rank=0, world_size=2, **ORDERS["shuffled"])
    for _ in zip(range(5), data):
        pass
    expected = {name: order(store, **options) for name, options in ORDERS.items()}
    expected["resumed"] = order(store, data.state_dict(), world=3, **ORDERS["shuffled"])
    expected["split"] = [int(row["id"]) for row in store.random_split([0.98, 0.02], seed=1)[1]]
    (folder / "state.json").write_text(json.dumps(data.state_dict(), indent=1) + "\n")
    (folder / "orders.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
