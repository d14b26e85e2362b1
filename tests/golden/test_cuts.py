"""Windows, patches and packed rows keep their numbers and their states, and a store in tiles opens.

To add a kind, run this file. It leaves what is there as it is.
"""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardstore
from tests.cut.stores import KINDS, cut_store
from tests.golden.test_orders import digest
from tests.stores import assert_same, write

FOLDER = Path(__file__).with_name("cuts_v1")
FILE = FOLDER / "cuts.json"
OPTIONS = {"batch_size": 7, "shuffle": True, "shuffle_window": "20kB", "seed": 3, "with_index": True}
SCANS = [{"x": np.arange(2 * rows * 7, dtype="i2").reshape(2, rows, 7), "id": rows} for rows in (5, 3)]


def numbered(store):
    return digest([store.indices.tolist(), *(store.column(name).tolist() for name in store.schema)])


def resumed(store, state):
    ranks = [shardstore.ShardDataset(store, rank=rank, world_size=3, **OPTIONS) for rank in range(3)]
    for data in ranks:
        data.load_state_dict(state)
    return digest([[index.tolist() for index, _ in data] for data in ranks])


@pytest.mark.parametrize("kind", KINDS)
def test_the_samples_and_a_state_are_as_they_were(kind):
    samples, state, rest = json.loads(FILE.read_text())[kind]
    store = cut_store(kind, FOLDER)
    assert (numbered(store), resumed(store, state)) == (samples, rest)


def test_tiles_read_as_they_did(engine):
    store = shardstore.open(FOLDER / "scans")
    store.verify()
    assert_same(list(store), SCANS)


if __name__ == "__main__":
    found = json.loads(FILE.read_text()) if FILE.exists() else {}
    if not (FOLDER / "scans").exists():
        write(FOLDER / "scans", SCANS, chunks={"x": (4, 3)})
    for kind in (kind for kind in KINDS if kind not in found):
        store = cut_store(kind, FOLDER)
        data = shardstore.ShardDataset(store, rank=0, world_size=2, **OPTIONS)
        data.set_epoch(1)
        list(islice(data, 3))
        found[kind] = numbered(store), data.state_dict(), resumed(store, data.state_dict())
    FILE.write_text(json.dumps(found, indent=1) + "\n")
