"""How 0.2.0 wrote files/, with `python -m tests.golden.release_0_2.write`. They are never written again."""

import contextlib
import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np

import shardstore
from tests.golden.release_0_2 import conversions, states, stores
from tests.golden.release_0_2.states import FILES
from tests.stores import write


def save_sources(number):
    """Add four rows to each folder of sources."""
    ids = np.arange(4) + 4 * number
    for folder in ("batches", "lists", "ids", "images"):
        Path(folder).mkdir(exist_ok=True)
    Path(f"batches/{number}.pkl").write_bytes(pickle.dumps({"id": ids, "x": ids.astype("f4")}))
    Path(f"lists/{number}.json").write_text(json.dumps(ids.tolist()))
    np.save(f"ids/id_{number}.npy", ids)
    np.save(f"images/image_{number}.npy", ids.astype("f4"))


def write_stores():
    for format, codecs in stores.CODECS.items():
        for codec in codecs:
            write(f"{format}-{codec.replace(':', '')}", stores.table(), format=format, codec=codec)
        for name, make in stores.ENCODINGS.items():
            write(f"{format}-{name}", make(), format=format)
        for make in stores.APPENDED:
            write(f"{format}-appended", make(), format=format, append=make is not stores.APPENDED[0])


def write_records():
    for number in range(2):  # the second is an append
        save_sources(number)
        for name, options in conversions.CONVERSIONS.items():
            shardstore.convert(dest=name, append=number > 0, workers=1, **options)
    shardstore.convert("function", "copy")
    shardstore.convert(shardstore.open("plain").subset([0, 1, 3, 6]), "subset")
    Path("batches/2.pkl").write_bytes(Path("batches/0.pkl").read_bytes()[:50])
    shardstore.convert(dest="skipped", on_error="skip", **conversions.ROWS)
    Path("batches/2.pkl").unlink()


def write_orders():
    def add(name, ids, **options):
        with shardstore.Writer(name, **options) as writer:
            writer.add_rows({"x": (ids[:, None] + np.arange(4)).astype(np.int32), "group": (ids // 9).astype(np.int16)})

    add("rows", np.arange(1700), shard_size="20kB")
    add("rows", np.arange(1700, 2000), append=True)
    add("tar", np.arange(2000, 2600), format="webdataset")
    lengths = [800 if n == 77 else 1 + n * n % 43 for n in range(500)]
    write("texts", [{"tokens": np.arange(n, n + length, dtype=np.int32)} for n, length in enumerate(lengths)])
    write("singles", [{"x": np.full(2100, n, np.int16)} for n in range(256)], codec="zstd", shard_size="600kB")
    write("heavy", [{"x": np.full(2100, n, np.int16)} for n in range(2100)], codec="zstd")
    write("graphs", stores.graphs(), codec="zstd")
    with shardstore.Writer("many", codec="zstd") as writer:
        writer.add_rows({"x": (np.arange(140_000) % 251).astype(np.uint8)})


def take_legs(case):
    state = None
    for world, steps, other in case.legs:
        data = states.dataset(states.view(case.store), case.options | other, 0, world)
        data.load_state_dict(state) if state else data.set_epoch(1)
        assert len(list(islice(data, steps))) == steps
        state = json.loads(json.dumps(data.state_dict()))
    return state


if __name__ == "__main__":
    for name, fill in {"stores": write_stores, "records": write_records, "orders": write_orders}.items():
        (FILES / name).mkdir(parents=True)
        with contextlib.chdir(FILES / name):
            fill()
    lines = []
    for name, case in states.CASES.items():
        state = take_legs(case)
        found = {"state": state, "sequels": {world: states.sequel(case, state, world) for world in (2, 3)}}
        lines.append(f"{json.dumps(name)}: {json.dumps(found)}")
    (FILES / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    found = {}
    for workers in (0, 2):
        loader = states.loader(workers)
        list(islice(loader, 3))
        state = json.loads(json.dumps(loader.state_dict()))
        found[workers] = {"state": state, "sequel": states.loader_sequel(state, workers)}
    (FILES / "loaders.json").write_text(json.dumps(found) + "\n")
