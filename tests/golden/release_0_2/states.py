"""The datasets whose states are in files/states.json, and what follows a state."""

import hashlib
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import shardstore
from shardstore import Pad

FILES = Path(__file__).parent / "files"
SHUFFLED = {"shuffle": True, "seed": 7, "shuffle_window": "12KiB"}
WIDE_WINDOW = {"shuffle": True, "seed": 7}
BUCKETS = Pad(values=-1, multiple=4, masks={"mask": "tokens"}, bucket="tokens")


class Case(NamedTuple):
    store: str  # a key of VIEWS
    options: dict
    legs: tuple = ((2, 3, {}),)  # that were taken of epoch 1: the world size, the steps, and other options
    steps: int | None = None  # of each pass that follows, where the whole would take too long


VIEWS = {
    **{
        name: lambda get, name=name: get(name)
        for name in ("rows", "texts", "singles", "many", "heavy", "graphs", "tar")
    },
    "fields": lambda get: get("rows", fields=["x"]),
    "slice": lambda get: get("rows")[333:1777],
    "few": lambda get: get("rows")[5:28],
    "mask": lambda get: get("rows").subset(np.arange(2000) % 7 < 3),
    "unsorted": lambda get: get("rows").subset(np.arange(400) * 37 % 300),  # with repeats
    "split": lambda get: get("rows").random_split([0.6, 0.4], seed=2)[0],
    "split by": lambda get: get("rows").random_split([0.6, 0.4], seed=2, by="group")[0],
    "list": lambda get: [get("rows"), get("tar"), get("rows")[100:160]],
    "two texts": lambda get: [get("texts"), get("texts")[:90]],
    "two singles": lambda get: [get("singles"), get("singles")[:20]],
    "65,536 blocks": lambda get: [get("singles")] * 256,
}
BATCHED = {"batch_size": 96, **SHUFFLED}
GLOBAL = {"global_batch_size": 190, **SHUFFLED}
LIMITED = {"batch_limit": {"tokens": 900}, **SHUFFLED}
MIX = {"weights": [0.5, 0.3, 0.2], "epoch_size": 1500}
CASES = {
    "sequential": Case("rows", {"batch_size": 96}),
    "sequential, dropped": Case("tar", {"batch_size": 48, "tail": "drop"}),
    "sequential, single samples": Case("few", {"tail": "exact"}),
    "sequential, unsorted subset": Case("unsorted", {"batch_size": 32}),
    "sequential, list": Case("list", {"batch_size": 128}),
    "sequential, global": Case("rows", {"global_batch_size": 190}),
    "sequential, limited": Case("texts", {"batch_limit": {"tokens": 900}, "collate": list}),
    "sequential, padded": Case("texts", {"batch_size": 32, "collate": Pad(multiple=8)}),
    "shuffled": Case("rows", BATCHED),
    "shuffled, at the start": Case("rows", BATCHED, ((2, 0, {}),)),
    "shuffled, at the end": Case("rows", BATCHED, ((2, 11, {}),)),
    "shuffled, dropped": Case("rows", BATCHED | {"tail": "drop"}),
    "shuffled, exact": Case("rows", BATCHED | {"tail": "exact"}),
    "shuffled, three legs": Case("rows", BATCHED, ((1, 2, {}), (5, 3, {"batch_size": 9, "tail": "drop"}), (2, 1, {}))),
    "shuffled, tar": Case("tar", BATCHED | {"batch_size": 48}),
    "shuffled, fields": Case("fields", BATCHED),
    "shuffled, single samples": Case("few", SHUFFLED),
    "shuffled, one-sample blocks": Case("singles", {"batch_size": 16, **SHUFFLED}),
    "shuffled, feistel": Case("65,536 blocks", {"batch_size": 4, **SHUFFLED}, steps=2),
    "shuffled, riffle": Case("many", {"batch_size": 9000, **WIDE_WINDOW}),
    "shuffled, many windows": Case("many", {"batch_size": 9000, **SHUFFLED, "shuffle_window": "300kB"}),
    "shuffled, slice": Case("slice", BATCHED),
    "shuffled, mask": Case("mask", BATCHED),
    "shuffled, unsorted subset": Case("unsorted", BATCHED | {"batch_size": 32}),
    "shuffled, split": Case("split", BATCHED),
    "shuffled, split by a field": Case("split by", BATCHED),
    "shuffled, list": Case("list", BATCHED),
    "shuffled, ragged": Case("texts", {"batch_size": 32, "collate": list, **SHUFFLED}),
    "limited": Case("texts", LIMITED | {"collate": list}),
    "limited, capped": Case("texts", LIMITED | {"collate": list, "batch_size": 40}),
    "limited, two legs": Case(
        "texts", LIMITED | {"collate": list}, ((3, 1, {"batch_limit": {"tokens": 500}}), (2, 2, {}))
    ),
    "limited, bytes": Case("rows", {"batch_limit": {"bytes": 2000}, **SHUFFLED}),
    "limited, graphs": Case("graphs", {"batch_limit": {"nodes": 70, "edges": 80}, **SHUFFLED}),
    "limited, padded": Case("texts", LIMITED | {"collate": Pad(multiple=8)}),
    "buckets": Case("texts", {"batch_size": 32, "collate": BUCKETS, **SHUFFLED}),
    "buckets, limited": Case("texts", LIMITED | {"collate": BUCKETS}),
    "buckets, weights": Case("texts", LIMITED | {"collate": BUCKETS, "weights": np.arange(500) % 5}),
    "buckets, mix": Case("two texts", {"batch_size": 32, "collate": BUCKETS, "weights": [1, 2], **SHUFFLED}),
    "weights": Case("rows", BATCHED | {"weights": np.arange(2000) % 4}),
    "weights, skewed": Case("rows", BATCHED | {"weights": 1 / (1 + np.arange(2000)), "epoch_size": 2500}),
    "weights, subset": Case("unsorted", BATCHED | {"batch_size": 32, "weights": np.arange(400) % 3}),
    "weights, one-sample blocks": Case("singles", {"batch_size": 16, "weights": np.arange(256) % 3, **SHUFFLED}),
    "weights, riffle": Case("many", {"batch_size": 9000, "weights": np.arange(140_000) % 3, **WIDE_WINDOW}),
    "mix": Case("list", BATCHED | {"weights": MIX["weights"]}),
    "mix, epoch_size": Case("list", BATCHED | MIX),
    "mix, limited": Case("two texts", LIMITED | {"collate": list, "weights": [1, 2]}),
    "mix, one-sample blocks": Case("two singles", {"batch_size": 16, "weights": [3, 1], **SHUFFLED}),
    "epoch_size, short": Case("rows", BATCHED | {"epoch_size": 900}),
    "epoch_size, long": Case("tar", BATCHED | {"epoch_size": 1700}),
    "epoch_size, by blocks": Case(
        "heavy", {"batch_size": 32, "epoch_size": 400, **SHUFFLED, "shuffle_window": "400kB"}
    ),
    "global": Case("rows", GLOBAL),
    "global, dropped": Case("rows", GLOBAL | {"tail": "drop"}),
    "global, two legs": Case("rows", GLOBAL, ((1, 2, {}), (4, 2, {}))),
    "global, small steps": Case("few", GLOBAL | {"global_batch_size": 3}),
    "global, mix": Case("list", GLOBAL | MIX),
    "global, weights": Case("rows", GLOBAL | {"weights": np.arange(2000) % 4}),
}


def view(name):
    return VIEWS[name](lambda store, **options: shardstore.open(FILES / "orders" / store, **options))


def dataset(store, options, rank, world):
    return shardstore.ShardDataset(store, rank=rank, world_size=world, with_index=True, **options)


def sequel(case, state, world):
    """Return digests of the indices and batches that all ranks get: in the rest of the epoch, and in the next."""
    store, indices, batches = view(case.store), hashlib.sha256(), hashlib.sha256()
    for rank in range(world):
        data = dataset(store, case.options, rank, world)
        data.load_state_dict(state)
        for epoch in (1, 2):
            data.set_epoch(epoch)
            indices.update(b"pass")
            for index, batch in islice(data, case.steps):
                _add(indices, index)
                _add(batches, batch)
    return {"indices": indices.hexdigest()[:16], "batches": batches.hexdigest()[:16]}


def loader(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset(view("rows"), BATCHED, 1, 2), batch_size=None, num_workers=workers)


def loader_sequel(state, workers):
    """Return a digest of what a StatefulDataLoader gives in the rest of the epoch."""
    resumed, digest = loader(workers), hashlib.sha256()
    resumed.load_state_dict(state)
    _add(digest, [list(pair) for pair in resumed])
    return digest.hexdigest()[:16]


def _add(digest, value):
    if isinstance(value, torch.Tensor):
        digest.update(f"{value.dtype} {list(value.shape)}".encode() + value.numpy().tobytes())
    elif isinstance(value, int | str):
        digest.update(repr(value).encode())
    elif isinstance(value, list):
        for part in value:
            _add(digest, part)
    else:
        for key in sorted(value.keys()):
            _add(digest, [key, value[key]])
