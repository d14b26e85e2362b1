"""The orders that came after 0.1.0. `python -m tests.golden.test_orders` adds the cases that orders.json lacks."""

import hashlib
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardstore
from shardstore.base.selection import Run
from shardstore.plan.orders.order import Part
from shardstore.plan.position import Batching, Position
from tests.golden import content
from tests.plan.synthetic import entry, planner

FILE, SHUFFLED = Path(__file__).parent / "orders.json", {"shuffle": True, "seed": 5, "shuffle_window": 9000}
STATES = {
    "weights": {"batch_size": 7, "weights": np.arange(content.ROWS) % 4},
    "mix": {"batch_size": 7, "weights": [0.7, 0.3], "epoch_size": 300},
    "global": {"global_batch_size": 13},
}
ENTRIES = [entry(300_000, 5000, 40), entry(900, 30, 3000, [(7, 10**6)])]
MIX = tuple(Part([one], Run(0, one.samples), weight) for one, weight in zip(ENTRIES, (1, 0.01)))
PLANS = {  # of stores too large to keep
    "large weights": {"weights": (np.arange(300_900) % 7) / 6},
    "large mix": {"mix": MIX, "epoch_size": 400_000},
    "large global mix": {"mix": MIX, "global_size": 100},
    "large buckets": {"padding": 1, "bucket": "n"},
}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def store_for(name):
    store = shardstore.open(FILE.with_name("v1") / "zarr")[: content.ROWS]
    return shardstore.open([store, store[:50]]) if name == "mix" else store


def resumed(name, state):
    return digest(content.order(store_for(name), state, world=3, **SHUFFLED, **STATES[name]))


def planned(name):
    plans = planner(ENTRIES, window=8 << 20, sizes={"n": np.arange(300_900) * 7 % 101}, **PLANS[name])
    limits = (("n", 5000),) * ("bucket" in name)
    schedule = plans.schedule(Position(2), Batching(2, 1 if limits else 100, limits, "even"), 1)
    return digest([schedule.steps, *(span.labels().tolist() for span in schedule.spans(0, schedule.steps))])


@pytest.mark.parametrize("name", STATES)
def test_a_state_goes_on_as_it_did(name, engine):
    state, expected = json.loads(FILE.read_text())[name]
    assert resumed(name, state) == expected


@pytest.mark.parametrize("name", PLANS)
def test_a_large_plan_is_as_it_was(name):
    assert planned(name) == json.loads(FILE.read_text())[name]


if __name__ == "__main__":
    found = {name: planned(name) for name in PLANS}
    for name, options in STATES.items():
        data = shardstore.ShardDataset(store_for(name), rank=0, world_size=2, **SHUFFLED, **options)
        data.set_epoch(1)
        list(islice(data, 3))
        found[name] = data.state_dict(), resumed(name, data.state_dict())
    FILE.write_text(json.dumps(found | (json.loads(FILE.read_text()) if FILE.exists() else {}), indent=1) + "\n")
