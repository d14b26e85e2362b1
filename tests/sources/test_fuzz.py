"""Whatever is done to a file, reading it gives data that can be stored, or a ShardstoreError."""

import contextlib
import io
import os
import pickle
import random
import warnings

import dill
import joblib
import numpy as np
import pytest
import torch
import zarr

from shardstore.errors import ShardstoreError, SourceError
from shardstore.libraries.dgl.parts import import_dgl
from shardstore.sources.peek import peek
from shardstore.sources.split import fitting_splits, items
from shardstore.tree.flatten import flatten
from shardstore.tree.rebuild import materialize

from .helpers import light, written
from .specimens import KINDS, dgl_graph, dgl_hetero, specimen
from .test_containers import ARCHIVERS, COMPRESSORS, tar_of
from .test_trust import npy_of, saved

ROUNDS = int(os.environ.get("SHARDSTORE_FUZZ_ROUNDS", "100"))
SMALL = {"x": np.arange(6.0).reshape(2, 3), "t": torch.arange(4), "s": ["a", 1.5, (None, b"b")]}


def pieces(kind):
    """Small files, since a change to a large one would mostly hit what has been hit already."""
    value = specimen(kind)
    parts = [
        part
        for group in (value.values() if isinstance(value, dict) else [value])
        for part in (group if isinstance(group, list) else [group])
    ]
    return [content for part in parts for protocol in (2, 5) if len(content := pickle.dumps(part, protocol)) < 20_000]


def dgl_file(folder):
    import_dgl().save_graphs(str(folder / "graphs"), [dgl_graph(3).formats("csr"), dgl_hetero(2)], {"y": torch.ones(2)})
    return [(folder / "graphs").read_bytes()]


def npz_file():
    file = io.BytesIO()
    np.savez(file, x=np.ones(3), y=np.array([None]))
    return file.getvalue()


SEEDS = {
    **{kind: lambda folder, kind=kind: pieces(kind) for kind in KINDS},
    "old protocols": lambda folder: [pickle.dumps(SMALL, protocol) for protocol in (0, 1)],
    "torch": lambda folder: [
        saved(torch.save, SMALL, _use_new_zipfile_serialization=zipped) for zipped in (True, False)
    ],
    "joblib and dill": lambda folder: [saved(joblib.dump, SMALL), dill.dumps([SMALL, type("Local", (), {})()])],
    "npy": lambda folder: [saved(lambda value, file: np.save(file, value), SMALL["x"]), npy_of([1, "a"]), npz_file()],
    "compressed": lambda folder: [compress(pickle.dumps(SMALL)) for compress in COMPRESSORS.values()],
    "archives": lambda folder: [pack([(f"{n}.pkl", b"K\1.") for n in "ab"]) for pack in ARCHIVERS.values()],
    "webdataset": lambda folder: [tar_of([("a.json", b'{"a":[1]}'), ("a.cls", b"1"), ("a.npy", npy_of([1]))])[:4096]],
    "dgl file": dgl_file,
}


def mutate(content, rng):
    data = bytearray(content)
    places = [at for at, byte in enumerate(data) if byte or any(data[max(0, at - 8) : at])]  # not in padding
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, other, size = rng.choice(places), rng.choice(places), rng.randint(1, 8)
        data[at : at + rng.choice([1, 1, 1, 1, 0, size])] = rng.choice(
            [
                rng.randbytes(1),
                bytes([content[at] ^ 1 << rng.randrange(8)]),
                content[other : other + size],
                b"\xff" * size,
                b"",
            ]
        )
    return bytes(data)


def use(path):
    with warnings.catch_warnings(action="ignore"):
        with contextlib.suppress(ShardstoreError):
            peek(path)
        with contextlib.suppress(ShardstoreError):
            for value in light(path):
                materialize(value)
                if "items" in fitting_splits(value):
                    for item in items(value):
                        flatten(item)


@pytest.mark.parametrize("name", SEEDS)
def test_a_mutated_file_gives_data_or_a_refusal(tmp_path, name):
    rng, seeds = random.Random(name), SEEDS[name](tmp_path)
    for _ in range(ROUNDS):
        use(written(tmp_path, mutate(rng.choice(seeds), rng)))


def test_mutated_zarr_gives_data_or_a_refusal(tmp_path):
    zarr.open_group(tmp_path).create_array("x", data=SMALL["x"], chunks=(1, 3))
    rng, files = random.Random(0), sorted(path for path in tmp_path.rglob("*") if path.is_file())
    for _ in range(ROUNDS // 2):
        path = rng.choice(files)
        content = path.read_bytes()
        path.write_bytes(mutate(content, rng))
        use(tmp_path)
        path.write_bytes(content)


@pytest.mark.parametrize("name", ["old protocols", "torch", "joblib and dill", "npy", "compressed", "dgl file"])
def test_no_truncated_file_passes_for_whole(tmp_path, name):
    rng = random.Random(name)
    for content in SEEDS[name](tmp_path):
        for size in [len(content) - 1, *rng.sample(range(len(content)), 40)]:
            with pytest.raises(SourceError):
                light(written(tmp_path, content[:size]))
