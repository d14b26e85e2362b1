"""Small stores, and exact comparison of what comes out of them."""

import struct
from collections import deque

import numpy as np
import torch

import shardstore


def write(path, samples, **options):
    """Store these samples, and open the store."""
    with shardstore.Writer(path, **options) as writer:
        for sample in samples:
            writer.add(sample)
    return shardstore.open(path)


def numbered(path, count, width=8, **options):
    """Store rows that can be told apart: "id" is the row's number, and "x" is `width` copies of it."""
    ids = np.arange(count)
    with shardstore.Writer(path, **options) as writer:
        writer.add_rows({"id": ids, "x": np.repeat(ids.astype(np.float32)[:, None], width, axis=1)})
    return shardstore.open(path)


def ids_of(batches):
    """Return the "id" values of each batch or sample of a `numbered` store, as lists."""
    return [batch["id"].reshape(-1).tolist() for batch in batches]


def assert_same(got, expected, path="sample", seen=None):
    """Check types, order, dtypes, shapes, bits and the pattern of cycles."""
    seen = {} if seen is None else seen
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        facts = [(t.dtype, t.shape, t.requires_grad, _tensor_bytes(t)) for t in (got, expected)]
        assert facts[0] == facts[1], f"{path}: {got} is not {expected}"
    elif isinstance(expected, np.ndarray | np.generic) and not expected.dtype.hasobject:
        facts = [(a.dtype, a.shape, a.tobytes()) for a in (got, expected)]
        assert facts[0] == facts[1], f"{path}: {got!r} is not {expected!r}"
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", expected.real, expected.imag), path
    elif (parts := _parts(expected)) is None:
        assert got == expected, f"{path}: {got!r} is not {expected!r}"
    elif id(expected) in seen:
        assert got is seen[id(expected)][0], f"{path} was shared, and is not any more"
    else:
        if parts or not isinstance(expected, tuple):
            seen[id(expected)] = (got, expected)
        assert getattr(got, "shape", None) == getattr(expected, "shape", None), path
        assert len(_parts(got)) == len(parts), f"{path}: {got!r} is not {expected!r}"
        for (got_key, got_part), (key, part) in zip(_parts(got), parts):
            assert_same(got_key, key, f"a key of {path}", seen)
            assert_same(got_part, part, f"{path}[{key!r}]", seen)


def _tensor_bytes(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().reshape(-1)).view(torch.uint8).numpy().tobytes()


def _parts(value):
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | deque | np.ndarray):
        return list(enumerate(value.flat if isinstance(value, np.ndarray) else value))
    return list(vars(value).items()) if getattr(value, "__dict__", None) and not isinstance(value, type) else None
