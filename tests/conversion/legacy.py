"""Small legacy folders, and a transform that logs its work and fails on demand. Nothing here imports torch."""

import os
import pickle
import signal
import time
from pathlib import Path

import numpy as np

ROWS = 50
SMALL = {"split": "rows", "shard_size": 3000}  # a task and a shard for each batch
SMALL_FLAGS = ["--split", "rows", "--shard-size", 3000]
WATCHED = ["--transform", "tests.conversion.legacy:watched"]


def batch(number, rows=ROWS):
    return {"id": np.arange(rows) + number * ROWS, "x": np.random.default_rng(number).random((rows, 4))}


def dump(path, *objects):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(pickle.dumps, objects)))
    return path


def batches(folder, numbers):
    for number in numbers:
        dump(folder / f"batch_{number}.pkl", batch(number))
    return folder


def ids(store):
    return [int(sample["id"]) for sample in store]


def rows_of(numbers):
    return [number * ROWS + row for number in numbers for row in range(ROWS)]


def files_of(folder):
    """Return the content of every file under a folder, by relative name."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def watched(value):
    """Log each batch in $LOG, and meet the $FAULT at batch $FAULT_AT."""
    number = int(value["id"][0]) // ROWS
    if os.environ.get("FAULT_AT") == str(number):
        fault = os.environ["FAULT"]
        if fault == "kill-self":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "kill-parent":
            os.kill(os.getppid(), signal.SIGKILL)
        elif fault == "ctrl-c":
            os.killpg(0, signal.SIGINT)  # tests.launch gives each command a session of its own
        time.sleep(600)
    with open(os.environ["LOG"], "a") as log:
        print(number, os.getpid(), file=log)
    return value


def logged(path):
    """Return the (batch, process) pairs in a log, and empty it."""
    pairs = [tuple(map(int, line.split())) for line in Path(path).read_text().splitlines()]
    Path(path).write_text("")
    return pairs
