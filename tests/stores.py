"""Small stores, and exact comparison of what comes out of them."""

import struct
from collections import deque
from datetime import datetime, time
from decimal import Decimal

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
    if got is expected:
        return
    if describe := _description_for(expected):
        got_facts, facts = describe(got), describe(expected)
        assert list(got_facts) == list(facts), f"{path}: {list(got_facts)} is not {list(facts)}"
        for name, fact in facts.items():
            assert_same(got_facts[name], fact, f"{path}.{name}")
    elif _is_from(expected, "pandas"):
        _assert_same_pandas(got, expected, path)
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", expected.real, expected.imag), path
    elif (parts := _parts(expected)) is None:
        assert got == expected, f"{path}: {got!r} is not {expected!r}"
        if isinstance(expected, Decimal | datetime | time):  # these are equal with other digits, or in another zone
            assert repr(got) == repr(expected), path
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


def _parts(value):
    attributes = [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).items())
    if isinstance(value, dict):
        return [*value.items(), *attributes]
    if isinstance(value, list | tuple | deque | np.ndarray):
        return list(enumerate(value.flat if isinstance(value, np.ndarray) else value))
    return attributes or None


def _is_from(value, package):
    """Told by name, since importing these libraries would slow every test that does without them."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


def _description_for(value):
    """Return the function that gives a library's object as a dict of simpler values, or None."""
    if isinstance(value, torch.Tensor):
        return _describe_tensor
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind != "O"):
        return _describe_array
    if _is_from(value, "scipy"):
        return lambda matrix: {"dense": matrix.toarray(), "nnz": matrix.nnz, "indices": vars(matrix).get("indices")}
    if _is_from(value, "torch_geometric") and hasattr(value, "stores"):
        return _describe_pyg
    return _describe_dgl if _is_from(value, "dgl") else None


def _describe_tensor(tensor):
    facts = {name: getattr(tensor, name) for name in ("dtype", "shape", "layout", "requires_grad", "__dict__")}
    tensor = tensor.detach()
    if tensor.is_quantized:
        return facts | {"integers": tensor.int_repr(), "values": tensor.dequantize()}
    if tensor.layout != torch.strided:
        return facts | {"dense": tensor.to_dense(), "nnz": tensor._nnz()}
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1))
    return facts | {"bytes": flat.view(torch.uint8).numpy().tobytes()}


def _describe_array(array):
    facts = {"dtype": array.dtype, "shape": array.shape}
    if isinstance(array, np.ma.MaskedArray):
        return facts | {"data": array.data, "mask": np.ma.getmaskarray(array), "fill": array.fill_value}
    if array.dtype.names:  # there may be padding between the fields
        return facts | {f"[{name}]": array[name] for name in array.dtype.names}
    if array.dtype.char in "gG":  # and in long doubles
        return facts | {"values": [repr(value) for value in np.ravel(array)]}
    return facts | {"values": array.tolist() if array.dtype.hasobject else array.tobytes()}


def _describe_pyg(graph):
    assert all(store._parent() is graph for store in graph.stores)
    stores = [[(name, part) for name, part in sorted(vars(one).items()) if name != "_parent"] for one in graph.stores]
    return {f"stores[{number}].{name}": part for number, store in enumerate(stores) for name, part in store}


def _describe_dgl(graph):
    return {
        "types": repr([graph.srctypes, graph.dsttypes, graph.canonical_etypes]),
        "nodes": [graph._graph.num_nodes(number) for number in range(len(graph.ntypes))],
        "edges": [graph.formats("coo").edges(etype=etype) for etype in graph.canonical_etypes],
        "features": [dict(sorted(frame.items())) for frame in graph._node_frames + graph._edge_frames],
        "sizes": [graph.batch_num_edges(etype).tolist() for etype in graph.canonical_etypes],
    }


def _assert_same_pandas(got, expected, path):
    import pandas as pd

    if isinstance(expected, pd.DataFrame | pd.Series):
        compare = pd.testing.assert_frame_equal if expected.ndim == 2 else pd.testing.assert_series_equal
        compare(got, expected, check_exact=True, check_index_type=True)
        assert_same([got.attrs, *got.axes], [expected.attrs, *expected.axes], path)
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(got, expected, exact=True)
        assert getattr(got, "freq", None) == getattr(expected, "freq", None), path
    elif isinstance(expected, pd.api.extensions.ExtensionArray):
        pd.testing.assert_extension_array_equal(got, expected)
    else:
        assert repr(got) == repr(expected), path
