"""What the stores under files/stores hold."""

import collections
import datetime
import decimal
import fractions
import pathlib
import re
import uuid
from types import SimpleNamespace

import numpy as np
import torch

CODECS = {"zarr": ["lz4", "zstd", "lz4hc", "zlib", "blosclz", "none", "zstd:9"], "webdataset": ["gzip", "none"]}


def table():
    return [{"x": np.arange(40, dtype=np.float32) % (n + 1)} for n in range(60)]


def fields():
    """Rows so small that a tar has a member for each block."""
    return [{"id": n, "at": {"x": torch.full((2, 3), n / 2)}, "text": "é" * (n % 3)} for n in range(40)]


def ragged():
    """Samples so large that a tar has members for each."""
    return [{"x": np.arange(n * 300, dtype=np.int16).reshape(n, 300) % 7, "text": f"no. {n}"} for n in (9, 0, 4)]


def choices():
    samples = [{"label": None if n % 3 else "cat", "x": np.full(2, n, np.float32)} for n in range(12)]
    samples[4]["note"], samples[7]["x"] = {"by": 7}, None
    del samples[9]["label"]
    return samples


def lists():
    return [{"words": ["a", "", "é"][: n + 1], "mixed": [n, 0.5, None, True], "ints": [n] * (n + 1)} for n in range(3)]


def pool():
    """Keys that are data, so each sample carries its own structure."""
    return [{"id": n, "counts": {f"{n}/{key}": np.arange(key % 3) for key in range(40)}} for n in range(9)]


def minor():
    """Labels that are one chunk for all blocks."""
    return [{"image": (np.arange(3000, dtype=np.uint32) + n) ** 3 * 2654435761, "label": n} for n in range(3)]


def huge():
    """Values of several chunks."""
    return [{"x": np.repeat(np.arange(4, dtype=np.uint8), length)} for length in (600_000, 3)]


def leaves():
    shared, cycle = [1, "a"], {}
    cycle["self"] = cycle
    zone = datetime.timezone(datetime.timedelta(hours=2), "east")
    values = [
        [None, True, 1j, 2**70, -0.0, b"\0", bytearray(b"a"), "\ud800", range(1, 9, 2), ..., slice(1, None)],
        [fractions.Fraction(1, 3), decimal.Decimal("1.10"), uuid.UUID(int=5), re.compile("a+", re.IGNORECASE)],
        [datetime.date(2020, 2, 29), datetime.datetime(2020, 1, 1, tzinfo=zone), datetime.time(1, 2, fold=1)],
        [datetime.timedelta(1, 2, 3), zone, pathlib.PurePosixPath("a/b"), pathlib.PureWindowsPath("c:/a")],
        [np.float16(2), np.str_("a"), np.array([1, 2], ">i4"), np.array(["2020-01"], "M8[M]"), np.array(["ab", "c"])],
        [np.array([(1, b"a")], [("n", "<i2"), ("s", "S2")]), np.array([None, "a"], object)],
        [torch.tensor([1.5, -0.0]).bfloat16(), torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(1))],
        [collections.OrderedDict([((1, "a"), 2)]), collections.Counter("aab"), collections.deque([1, "a"], 3)],
        [{3, 4}, frozenset("a"), (), shared, shared, cycle, SimpleNamespace(a=1)],
    ]
    return [tuple(some) for some in values]


def libraries():
    import pandas as pd
    import scipy.sparse
    from torch_geometric.data import Batch, HeteroData

    hetero = HeteroData()
    hetero["a"].x, hetero["a", "to", "a"].edge_index = torch.ones(2, 1), torch.tensor([[0], [1]])
    columns = {
        "kind": pd.Categorical(["a", "b"]),
        "count": pd.array([1, None], "Int64"),
        "month": pd.period_range("2020-01", periods=2, freq="M"),
        "span": pd.interval_range(0, 2),
    }
    return [
        hetero,
        Batch.from_data_list(graphs()[:2]),
        pd.DataFrame(columns, index=pd.date_range("2020", periods=2, tz="UTC", unit="ns")),
        pd.Series([0.5, 1.5], pd.MultiIndex.from_tuples([(1, 2), (1, 3)]), name="s"),
        scipy.sparse.csr_array(np.eye(3)),
        np.ma.array([1, 2], mask=[True, False]),
        (torch.eye(2).to_sparse(), torch.Size([2, 3]), torch.float16),
        *leaves(),  # so that they go into a pool, and not into a file each
    ]


def graphs():
    from torch_geometric.data import Data

    rings = [torch.arange(1 + n * n % 11) for n in range(150)]
    return [
        Data(x=ring[:, None] + float(n), edge_index=torch.stack([ring, ring.roll(1)])) for n, ring in enumerate(rings)
    ]


ENCODINGS = {make.__name__: make for make in (fields, ragged, choices, lists, pool, minor, huge, leaves, libraries)}
APPENDED = [fields, choices, lists]  # a commit for each
