"""Hypothesis strategies for samples."""

from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from shardstore.base.values import TORCH_CARRIERS


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclass
class Box:
    content: Any


CLASSES = [Pair, Box, SimpleNamespace]

shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
dtypes = st.sampled_from(
    [
        *"?bBhilLefdgFD",
        ">i4",
        ">f8",
        ">c8",
        "S3",
        "U2",
        ">U1",
        "V5",
        "M8[ns]",
        "m8[D]",
        [("a", "<i2"), ("b", ">f4", (2,))],
    ]
).map(np.dtype)


@st.composite
def arrays(draw, dtypes=dtypes, shapes=shapes):
    """Arrays of arbitrary bits, NaN payloads included, in any layout."""
    dtype, shape = draw(dtypes), draw(shapes)
    raw = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    raw &= {"b": 1, "U": 0}.get(dtype.kind, 255)
    array = np.ndarray(shape, dtype, raw.reshape(-1).copy())
    return draw(st.sampled_from([array, np.asfortranarray(array), array[::-1]])) if shape else array


@st.composite
def tensors(draw):
    name = draw(
        st.sampled_from(["float32", "float64", "bfloat16", "int64", "uint16", "bool", "complex64", "float8_e5m2"])
    )
    tensor = torch.from_numpy(draw(arrays(st.just(TORCH_CARRIERS[name]))).copy()).view(getattr(torch, name))
    grad = tensor.is_floating_point() and draw(st.booleans())
    return torch.nn.Parameter(tensor, grad) if draw(st.integers(0, 5)) == 0 else tensor.requires_grad_(grad)


texts = st.text(st.characters(), max_size=6)
hashables = st.one_of(
    texts,
    st.sampled_from(["x", "y", "X", "", ".", "..", "a/b", "zarr.json", "_pool", "_extents", "__key__", "1", 1, None]),
    st.integers(),
    st.binary(max_size=4),
    st.booleans(),
    st.floats(allow_nan=False),
    st.tuples(st.integers(0, 3), texts),
    st.frozensets(st.integers(0, 9), max_size=3),
)
plain = st.one_of(
    hashables,
    st.floats(),
    st.complex_numbers(),
    st.datetimes(timezones=st.none() | st.timezones()),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.uuids(),
    st.sampled_from([Path("a/b"), PureWindowsPath("C:/a"), range(1, 9, 2), slice(None, 3), ..., bytearray(b"a"), list]),
    st.sets(hashables, max_size=3),
    st.lists(st.integers(-9, 9), max_size=5),
    st.lists(st.floats(), max_size=5),
)
leaves = st.one_of(arrays(), tensors(), arrays(shapes=st.just(())).map(lambda array: array[()]), plain)


def _object_array(items):
    array = np.empty(len(items), object)
    for position, item in enumerate(items):
        array[position] = item
    return array


def _containers(children):
    lists, dicts = st.lists(children, max_size=3), st.dictionaries(hashables, children, max_size=4)
    return st.one_of(
        dicts,
        lists,
        lists.map(tuple),
        lists.map(deque),
        lists.map(_object_array),
        dicts.map(OrderedDict),
        dicts.map(lambda items: defaultdict(list, items)),
        st.lists(hashables, max_size=3).map(Counter),
        st.builds(Pair, children, children),
        st.builds(Box, children),
        st.builds(SimpleNamespace, a=children, b=children),
        children.map(lambda child: [child, {"again": child}]),
    )


trees = st.recursive(leaves, _containers, max_leaves=10)
