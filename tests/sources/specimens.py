"""Values of every kind that the decoders and the adapters know, made with the real libraries."""

import datetime as dt
import re
import uuid
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from functools import cache
from pathlib import Path, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch_geometric.data import Batch, Data, HeteroData, TemporalData

from shardstore.libraries.dgl.parts import import_dgl


def plain():
    return {
        "numbers": [0, -1, 255, 256, 70_000, -(2**31), 2**64, -(2**900), True, None, 1.5, -0.0, 2j, ...],
        "floats": [n / 7 for n in range(2500)],
        "text": ["", "é😀\n\\", "\udce9", "x" * 300, b"", b"\xff\n", b"y" * 70_000, bytearray(b"ab"), bytearray()],
        "containers": [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {1, 2}, frozenset("ab"), {(1, (2, "a")): 3, 2.5: 1}],
        "collections": [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), Counter("abb"), deque([1, 2], 5)],
        "times": [
            dt.date(2020, 2, 29),
            dt.time(1, 2, 3, tzinfo=dt.UTC),
            dt.datetime(2021, 3, 4, 5, 6, 7, 8, dt.timezone(dt.timedelta(hours=2), "X")),
            dt.datetime(2021, 7, 1, tzinfo=ZoneInfo("Europe/Paris")),
            dt.timedelta(-1, 2, 3),
        ],
        "others": [Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=7), re.compile("a+", re.I), range(1, 9, 2), slice(3)],
        "paths": [Path("a/b"), PureWindowsPath("c:/d")],
        "classes": [int, dict, np.float32],
    }


def arrays():
    cube = np.arange(24.0).reshape(2, 3, 4)
    fields = np.array([(1, [2, 3], "ab")], np.dtype([("a", "u1"), ("b", "f4", 2), ("c", "U2")], align=True))
    ragged = np.empty((2, 1), object)
    ragged[:, 0] = [np.ones(2), {"a": [1]}]
    return {
        "layouts": [cube, cube.T, cube.transpose(1, 0, 2), cube[:, ::2], np.array(3), np.ones((0, 3))],
        "dtypes": [np.ones(2, code) for code in ("?", "i1", "u8", "f2", "g", "c8", "S3", "U3", "M8[2s]", "m8[ns]")],
        "unitless": np.array(["NaT"], "M8"),
        "scalars": [np.float32(1), np.bool_(True), np.str_("é"), np.str_(""), np.bytes_(b""), np.datetime64("2020")],
        "fields": [fields, fields[0], fields.view(np.recarray), np.zeros(2, [("a", [("b", "i2")])])],
        "objects": [ragged, np.array([(1.5, "x", [1, 2])], [("a", "f4"), ("b", "O"), ("c", "i2", 2)])],
        "strings": [np.array([["a", "é"]], "T"), np.array(["a", None], np.dtypes.StringDType(na_object=None))],
        "masked": [np.ma.array([1, 2], mask=[0, 1], fill_value=7), np.ma.array(cube.T, mask=cube.T > 5), np.ma.masked],
        "matrix": np.ones((2, 2)).view(np.matrix),
        "as_values": [np.dtype("f4"), np.dtype("O"), np.dtype("U"), fields.dtype],
    }


def tensors():
    base = torch.arange(24.0).reshape(4, 6)
    noted = torch.ones(2)
    noted.unit = "eV"
    return {
        "dtypes": [base.to(dtype) for dtype in (torch.bool, torch.int8, torch.half, torch.bfloat16, torch.cdouble)],
        "views": [base.T, base[1:, ::2], base[2, 3], base[:0], torch.ones(1).expand(3, 4), base[0].unfold(0, 3, 1)],
        "lazy": [(base + 1j).conj(), (base + 1j).conj().imag],
        "grads": [base.clone().requires_grad_(), torch.nn.Parameter(base), torch.nn.Parameter(base, False)],
        "sparse": [
            base.to_sparse(),
            base.to_sparse(1),
            torch.sparse_coo_tensor([[0, 0]], [1, 2], (3,), check_invariants=True),
            base.to_sparse_csr(),
            base.to_sparse_csc(),
            base.to_sparse_bsr((2, 3)),
            torch.ones(2, 2, 3).to_sparse_csr(),
        ],
        "quantized": [
            torch.quantize_per_tensor(base, 0.5, 3, torch.quint8),
            torch.quantize_per_channel(base, torch.ones(4), torch.zeros(4).long(), 0, torch.qint8),
        ],
        "small": [torch.Size([2, 3]), torch.float16, torch.device("cuda:1"), torch.sparse_coo, torch.Tensor],
        "noted": noted,
        "state": torch.nn.BatchNorm1d(2).state_dict(),
    }


def sparse():
    dense = np.array([[0, 1.5, 0, 0], [2, 0, 0, 3]])
    formats = ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
    wide = sp.csr_matrix(dense)
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    made = [getattr(sp, f"{form}_{kind}")(dense) for form in formats for kind in ("matrix", "array")]
    return [*made, wide, sp.coo_array(dense[1]), sp.csr_array(dense[1]), sp.csr_matrix((3, 0))]


def frames():
    times = pd.date_range("2020-03-28", periods=3, tz="Europe/Paris")
    frame = pd.DataFrame(
        {
            "f": [1.5, np.nan, 3],
            "text": ["a", None, "é"],
            "g": [4.0, 5, 6],
            "na_text": pd.array(["a", None, "c"], "string[python]"),
            "objects": pd.Series(["a", "b", "c"], dtype=object),
            "cells": [[1], {"a": 2}, None],
            "int": pd.array([1, None, 3], "Int16"),
            "bool": pd.array([True, None, False], "boolean"),
            "kind": pd.Categorical(["b", None, "a"], ["b", "a"], ordered=True),
            "bins": pd.cut([1, 5, 9], 2),
            "naive": times.tz_localize(None),
            "zoned": times,
            "took": times - times[0],
            "month": pd.period_range("2020-01", periods=3, freq="M"),
        }
    )
    noted = frame[["f"]].copy()
    noted.attrs = {"unit": "eV"}
    return {
        "frames": [frame, frame[1:], frame.iloc[[2, 0]], frame[:0], frame[[]], noted, pd.DataFrame()],
        "indexed": [frame.set_index(keys) for keys in ("text", "kind", "month", ["f", "zoned"])],
        "labels": [
            pd.DataFrame(np.eye(2), columns=labels)
            for labels in (None, [5, 3], ["a", "a"], ["__index__", "b"], pd.MultiIndex.from_tuples(["ab", "ac"]))
        ],
        "series": [frame[name] for name in frame] + [pd.Series([1, 2, 3], times), pd.Series([1], [(1, 2)])],
        "indexes": [times, pd.bdate_range("2020", periods=2), pd.RangeIndex(2, 9, 3), pd.interval_range(0, 2)],
        "arrays": [frame["kind"].array, frame["naive"].array, frame["f"].array],
        "scalars": [times[0], pd.Timestamp(1), pd.Timedelta(5, "s"), pd.NA, pd.NaT, pd.Interval(0, 1)],
    }


def pyg_graph(size, **attributes):
    edges = torch.arange(2 * (size - 1)).reshape(2, -1) % size
    return Data(x=torch.rand(size, 3), edge_index=edges, y=torch.tensor([size]), **attributes)


def pyg_hetero(size):
    graph = HeteroData(label=torch.tensor([size]))
    graph["paper"].x = torch.rand(size, 2)
    graph["author"].age = torch.rand(size + 1)
    graph["author"].num_nodes = size + 1
    graph["author", "writes", "paper"].edge_index = torch.arange(2 * size).reshape(2, -1) % size
    return graph


def pyg():
    private = pyg_graph(2, num_nodes=2)
    private._cache = [1]
    return {
        "data": [pyg_graph(3, name="a", extra={"k": np.ones(2)}), Data(), private],
        "hetero": pyg_hetero(2),
        "temporal": TemporalData(src=torch.arange(2), dst=torch.arange(2), t=torch.arange(2)),
        "batches": [
            Batch.from_data_list([pyg_graph(n, name=str(n), num_nodes=n) for n in (2, 3)]),
            Batch.from_data_list([pyg_hetero(n) for n in (2, 3)]),
        ],
        "class": Data,
    }


def dgl_graph(size):
    graph = import_dgl().graph((torch.arange(size).flip(0), torch.arange(size) // 2), num_nodes=size + 1)
    graph.ndata["h"], graph.edata["w"] = torch.rand(size + 1, 2), torch.rand(size)
    return graph


def dgl_hetero(size):
    edges = {("user", "plays", "game"): ([0, size], [1, 0]), ("user", "knows", "user"): ([1], [0])}
    graph = import_dgl().heterograph(edges, idtype=torch.int32)
    graph.nodes["game"].data["h"] = torch.rand(2, 3)
    return graph


def dgl():
    library = import_dgl()
    batches = [library.batch([make(2), make(3)]) for make in (dgl_graph, dgl_hetero)]
    block = library.to_block(dgl_graph(4), [0, 1])
    return [dgl_graph(3), dgl_graph(0), dgl_graph(4).formats("csr"), dgl_hetero(2), block, *batches]


KINDS = {make.__name__: make for make in (plain, arrays, tensors, sparse, frames, pyg, dgl)}


@cache
def specimen(kind):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # about beta and deprecated tensors
        return KINDS[kind]()
