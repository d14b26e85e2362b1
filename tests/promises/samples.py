"""Samples that are awkward to store."""

import collections
import datetime

import numpy as np
import torch

DTYPES = [
    *("?", "i1", "u2", ">i4", "u8", "f2", "f4", ">f8", "c8", ">c16", "g", "M8[ns]", ">m8[s]", "S3", "U2", ">U2", "V5"),
    [("a", "<i2"), ("b", ">f4", (2,))],
    np.dtype([("a", "u1"), ("größe", "f8")], align=True),
    {"names": ["late", "early"], "formats": ["u1", "u2"], "offsets": [4, 0]},
]
NAMES = [
    *("", ".", "..", "../../escape", "/tmp/escape", "a/b", "a\\b", "a.b", "a b ", "zarr.json", "__key__", "_pool"),
    *("_extents", "field-0", "X", "x", "é", "e\u0301", "\0", "\x1b[2J", "\ud800", "n" * 300, "x.pkl", "pickle", "c"),
    *("a%2Fb", "[1]", "{a,b}", 1, "1", b"raw", ("t", 2), None),
]


class Molecule:
    def __init__(self, **attributes):
        vars(self).update(attributes)


Point = collections.namedtuple("Point", "x y")


def noise(rng, dtype, shape):
    """Return any bits at all, NaN payloads included."""
    dtype = np.dtype(dtype)
    if dtype.kind in "bU":
        return rng.integers(0, 2, shape).astype(dtype)
    return np.frombuffer(bytearray(rng.bytes(int(np.prod(shape)) * dtype.itemsize)), dtype).reshape(shape)


def kinds():
    """Return lists of samples by name. Each list takes another path through the formats."""
    rng = np.random.default_rng(0)
    return {
        "tiny rows": [{"x": noise(rng, "f4", 3), "n": n, "name": "é" * (n % 4)} for n in range(700)],
        "odd dtypes": [{f"d{i}": noise(rng, dtype, (2, 40)) for i, dtype in enumerate(DTYPES)} for _ in range(3)],
        "ragged dtypes": [{f"d{i}": noise(rng, dtype, (n, 2)) for i, dtype in enumerate(DTYPES)} for n in (3, 0, 1)],
        "odd names": [{name: noise(rng, "i4", 2) for name in NAMES} for _ in range(2)],
        "tensors": [
            {str(t): torch.randn(n, 3).to(t) for t in (torch.bfloat16, torch.float8_e4m3fn, torch.complex64)}
            | {"grad": torch.randn(3, 2).T.requires_grad_()}
            for n in (2, 5)
        ],
        "odd shapes": [{"0-d": np.array(n), "empty": np.zeros((2, 0)), "zeros": np.zeros(9)} for n in range(2)],
        "several chunks": [{"x": noise(rng, "u2", (3, 100_001)), "r": noise(rng, "u1", n)} for n in (600_000, 5)],
        "many leaves": [{"deep": [noise(rng, "f4", (n % 3 + 1,)) for n in range(200)]} for _ in range(2)],
        "mixed": [{"x": noise(rng, "f8", (2, 2))}, {"x": noise(rng, "i1", 3), "y": "text"}, noise(rng, "f4", 5), None],
    }


def python_values():
    """Return samples with containers, objects, cycles and plain values."""
    loop = Molecule(atoms=np.arange(3))
    loop.parent = [loop]
    return [
        collections.OrderedDict(b=(1, [2.5, -0.0]), a=collections.deque([b"\xff", "\ud800"], 4)),
        [2**80, float("nan"), 1j, True, {1}, datetime.date(2020, 2, 29), np.float32(1.5)],
        loop,
        Point(np.ones((3, 2), order="F"), {}),
    ]
