"""Seeded fuzzing of the manifest, record and index readers, under a cap on memory and time.

python -m tests.formats.fuzz FOLDER ROUNDS [SEED]    prints each outcome that is neither data nor a ShardstoreError
"""

import collections
import contextlib
import copy
import datetime
import itertools
import json
import random
import resource
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

import shardstore
from shardstore.cli.info import describe, render
from tests.conversion.legacy import dump, files_of

from . import reseal

VALUES = [
    *(None, True, -1, 0, 1, 2, 7, 65, 2**20, 2**31, 2**40, 2**46, 2**63, 10**30, 1.5, float("inf"), float("nan")),
    *("", "x", "../x", "/etc", "O", "<f4", "V0", "U999999999", "leaf", "tuple", "object", "text", "pool", "\ud800"),
    *([], [[]], [0], [-1], [2**40], [2**40, 0], [0] * 70, {}, {"a": 1}),
]


def places(value):
    for key in range(len(value)) if isinstance(value, list) else list(value) if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def mutate(fields, rng):
    """Change one value, anywhere in some JSON."""
    everywhere = list(places(fields))
    holder, key = rng.choice(everywhere)
    how = rng.random()
    if how < 0.1:
        del holder[key]
    elif how < 0.25:
        other, other_key = rng.choice(everywhere)
        holder[key] = copy.deepcopy(other[other_key])
    elif how < 0.5 and type(holder[key]) is int:
        holder[key] += rng.choice([-1, 1, holder[key]])
    else:
        holder[key] = copy.deepcopy(rng.choice(VALUES))
    return fields


def damage(path, rng):
    """Change a store. Returns whether its checksums were made right again."""
    target = rng.choice(["bytes", "manifest", "manifest", "record", "header", "header", "form", "page"])
    header, pages = reseal.read_index(path)
    if target == "bytes":
        file = rng.choice([path / "manifest.json", *path.glob("shards/*.index")])
        data = bytearray(file.read_bytes())
        start = rng.randrange(len(data))
        data[start : start + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
        file.write_bytes(data)
    elif target == "manifest":
        reseal.write_manifest(path, mutate(reseal.read_manifest(path), rng))
    elif target == "record":
        reseal.write_record(path, mutate(json.loads((path / "sources/0001.json").read_bytes()), rng))
    elif target == "page":
        number = rng.choice([-1, 0, 1, 8, 2**24, 2**40, 2**62])
        reseal.edit_page(path, rng.choice, lambda numbers: numbers.put(rng.randrange(len(numbers)), number))
    elif target == "form" and header["form"]:
        reseal.write_index(path, header | {"form": json.dumps(mutate(json.loads(header["form"]), rng))}, pages)
    else:
        reseal.write_index(path, mutate(header, rng), pages)
    return target != "bytes"


def use(path):
    """Return the first samples as text, after every other way of reading. None if they are refused."""
    with contextlib.suppress(shardstore.ShardstoreError):
        store = shardstore.open(path)
        for read in (
            lambda: render(describe(store)),
            lambda: store.skipped,
            store.verify,
            lambda: store[len(store) - 1],
        ):
            with contextlib.suppress(shardstore.ShardstoreError):
                len(store) and read()
        return list(itertools.islice(store, 10))
    return None


def stores(folder):
    point = {"x": np.arange(3.0), (1, "k"): collections.deque([datetime.date.min]), "at": Path("a"), "n": [1, 2]}
    shapes = [
        [point | {"ragged": np.ones((n, 2), ">i2"), "object": Item()} for n in range(4)],
        [{"x": np.arange(3), "text": "é"} | ({"rare": np.ones(n)} if n % 2 else {}) for n in range(4)],
    ]
    for number, (samples, format) in enumerate(itertools.product(shapes, ("zarr", "webdataset"))):
        shardstore.convert(dump(folder / f"{number}.pkl", *samples), folder / str(number), format=format)
        yield folder / str(number)


class Item:
    def __init__(self):
        self.weight = 1.5


def too_slow(*_):
    raise SystemExit("".join(traceback.format_stack()[-4:]))


def main(folder, rounds, seed=0):
    paths = {path: (files_of(path), repr(use(path))) for path in stores(Path(folder))}
    if sys.platform == "linux":
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (512 << 20),) * 2)
    signal.signal(signal.SIGPROF, too_slow)
    failures = {}
    for number in range(seed, seed + rounds):
        rng = random.Random(number)
        path = rng.choice(list(paths))
        files, right = paths[path]
        resealed = damage(path, rng)
        signal.setitimer(signal.ITIMER_PROF, 10)  # of processor time, so a busy machine does not matter
        try:
            outcome = use(path)
            assert resealed or outcome is None or repr(outcome) == right, "wrong data"
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            failures.setdefault(f"{frame.filename}:{frame.lineno}", f"seed {number}: {error!r:.300}")
        for name, data in files.items():
            if name.endswith((".index", "0001.json", "manifest.json")):
                (path / name).write_bytes(data)
    for place, failure in sorted(failures.items()):
        print(place, failure)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
