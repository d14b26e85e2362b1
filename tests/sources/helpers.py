"""Reading sources as a store would give them back, and comparing the result."""

import pickle
from collections import deque

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch_geometric.data.data import BaseData

from shardstore.record import Record
from shardstore.sources.find import find_sources
from shardstore.sources.read import read_objects
from shardstore.tree.objects import Classes
from shardstore.tree.rebuild import materialize


def light(path, **options):
    """The objects of a file or folder, as the decoders give them."""
    return [obj for source in find_sources(path).sources for obj in read_objects(source, **options)]


def read(path, classes=(), **options):
    """The objects of a file or folder, as a store gives them back."""
    return [materialize(obj, Classes(classes)) for obj in light(path, **options)]


def written(folder, content, name="data.pkl"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def pickled(folder, value, protocol=4, name="data.pkl"):
    return written(folder, pickle.dumps(value, protocol), name)


def _assert_same_tensor(a, b):
    assert (a.dtype, a.shape, a.layout, a.requires_grad) == (b.dtype, b.shape, b.layout, b.requires_grad)
    assert_same(vars(a), vars(b))
    a, b = a.detach(), b.detach()
    if a.is_quantized:
        assert torch.equal(a, b)
    elif a.layout != torch.strided:
        assert torch.equal(a.to_dense(), b.to_dense())
        assert a._nnz() == b._nnz()
    else:
        first, second = (x.new_empty(x.numel()).copy_(x.reshape(-1)).view(torch.uint8) for x in (a, b))
        assert torch.equal(first, second)


def _assert_same_array(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    if isinstance(a, np.ma.MaskedArray):
        assert_same([a.data, np.ma.getmaskarray(a)], [b.data, np.ma.getmaskarray(b)])
        assert a is np.ma.masked or a.fill_value == b.fill_value
    elif a.dtype.names:
        assert_same([a[name] for name in a.dtype.names], [b[name] for name in a.dtype.names])
    elif a.dtype.hasobject or a.dtype.char in "gG":  # long doubles have padding
        assert_same(a.tolist(), b.tolist())
    else:
        assert a.tobytes() == b.tobytes()


def _assert_same_pyg(a, b):
    assert [store._key for store in a.stores] == [store._key for store in b.stores]
    for first, second in zip(a.stores, b.stores):
        assert first._parent() is a
        assert_same(*({k: v for k, v in sorted(vars(s).items()) if k != "_parent"} for s in (first, second)))


def _dgl_parts(graph):
    frames = [dict(sorted(frame.items())) for frame in graph._node_frames + graph._edge_frames]
    edges = [graph.formats("coo").edges(etype=etype) for etype in graph.canonical_etypes]
    nodes = [graph._graph.num_nodes(number) for number in range(len(graph.ntypes))]
    sizes = [graph.batch_num_edges(etype).tolist() for etype in graph.canonical_etypes]
    return [graph.srctypes, graph.dsttypes, graph.canonical_etypes, nodes, edges, frames, sizes]


def assert_same(a, b):
    """Types, order and bits."""
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        _assert_same_tensor(a, b)
    elif isinstance(a, np.ndarray):
        _assert_same_array(a, b)
    elif isinstance(a, pd.DataFrame | pd.Series):
        compare = pd.testing.assert_frame_equal if a.ndim == 2 else pd.testing.assert_series_equal
        compare(a, b, check_exact=True, check_index_type=True)
        assert_same([a.attrs, *a.axes], [b.attrs, *b.axes])
    elif isinstance(a, pd.Index):
        pd.testing.assert_index_equal(a, b, exact=True)
        assert getattr(a, "freq", None) == getattr(b, "freq", None)
    elif isinstance(a, pd.api.extensions.ExtensionArray):
        pd.testing.assert_extension_array_equal(a, b)
    elif scipy.sparse.issparse(a):
        assert_same(a.toarray(), b.toarray())
        assert a.nnz == b.nnz
        assert_same(getattr(a, "indices", None), getattr(b, "indices", None))
    elif isinstance(a, BaseData):
        _assert_same_pyg(a, b)
    elif hasattr(a, "canonical_etypes"):
        assert_same(_dgl_parts(a), _dgl_parts(b))
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
        assert getattr(a, "__dict__", None) == getattr(b, "__dict__", None)
    elif isinstance(a, list | tuple | deque):
        assert len(a) == len(b)
        for first, second in zip(a, b):
            assert_same(first, second)
    elif isinstance(a, Record):
        assert_same(vars(a), vars(b))
    elif isinstance(a, set | frozenset):
        assert a == b
    else:
        assert repr(a) == repr(b)
