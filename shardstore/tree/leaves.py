"""The values at the ends of a tree, as typed bytes."""

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..base.values import NUMPY_HAS, TORCH_CARRIERS, Array, TensorData
from ..errors import SourceError
from .dtypes import dtype_text, parse_dtype
from .plain import READERS, SPELLINGS


class LeafType(NamedTuple):
    """All that is known of a leaf but its shape and its bytes.

    The family is one of:
      numpy, scalar   an array or a numpy scalar; `dtype` is a `dtype_text`
      torch           a tensor, followed by "+grad" and "+parameter" where they apply; `dtype` is torch's name
      python, list    a bool, int, float or complex, or a list of one of those types; `dtype` is a `dtype_text`
      list            also of strings ("str"), or of numbers of several types and None ("mixed")
      text            a string or another immutable value, as bytes; `dtype` names its spelling
    """

    family: str
    dtype: str
    ndim: int


class Leaf(NamedTuple):
    """A leaf's content. An array is borrowed, and may have any strides."""

    type: LeafType
    shape: tuple[int, ...]
    data: bytes | Array

    @property
    def nbytes(self) -> int:
        return len(self.data) if isinstance(self.data, bytes) else self.data.nbytes

    def raw(self) -> bytes | memoryview:
        """Return the bytes in C order, copying only if they are not laid out so."""
        if isinstance(self.data, bytes):
            return self.data
        if not self.data.nbytes:
            return b""
        # Copying a structured array by fields would leave the gaps between them undefined.
        data = self.data.view(f"V{self.data.itemsize}") if self.data.dtype.names else self.data
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


_NUMBERS: dict[type, str] = {bool: "|b1", int: "<i8", float: "<f8", complex: "<c16"}
_PACKERS = {bool: struct.Struct("?").pack, int: struct.Struct("<q").pack, float: struct.Struct("<d").pack}
_NUMBER_TYPES = {cls: LeafType("python", dtype, 0) for cls, dtype in _NUMBERS.items()}
_TEXT_TYPES = {cls: LeafType("text", spelling.name, 1) for cls, spelling in SPELLINGS.items()}

WORDS, MIXED = LeafType("list", "str", 1), LeafType("list", "mixed", 1)
# A frame's row has this entry for an unnamed index of integers. The dtype's metadata tells it from the user's own.
ROW_LABEL_DTYPE = np.dtype("<i8", metadata={"is": "row label"})
ROW_LABEL = LeafType("scalar", dtype_text(ROW_LABEL_DTYPE), 0)
MIXED_KINDS = {float: 0, int: 1, bool: 2, type(None): 3}
PLACE_DTYPES = {"b": "|b1", "i": "<i8", "f": "<f8"}  # for the letters of `widest_by_place`
MAX_PLACES = 4096  # later places of a mixed list are batched as floats
_MIXED_ITEM = np.dtype([("value", "<f8"), ("kind", "u1")])


@lru_cache(maxsize=1024)
def carrier(leaf_type: LeafType) -> np.dtype[Any]:
    """Return the dtype of a leaf's stored bytes. Numbers are little-endian whatever they were."""
    if leaf_type.family == "text" or leaf_type == WORDS:
        return np.dtype(np.uint8)
    if leaf_type == MIXED:
        return _MIXED_ITEM
    if leaf_type.family.startswith("torch"):
        return TORCH_CARRIERS[leaf_type.dtype]
    dtype = parse_dtype(leaf_type.dtype, metadata=False)
    return dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype


def is_numeric(leaf_type: LeafType) -> bool:
    """Whether torch has a dtype for this leaf."""
    return leaf_type.family != "text" and leaf_type != WORDS and _torch_has(carrier(leaf_type))


@lru_cache(maxsize=256)
def _torch_has(dtype: np.dtype[Any]) -> bool:
    return dtype.name in TORCH_CARRIERS


def _array_leaf(family: str, array: Array) -> Leaf:
    leaf_type = LeafType(family, dtype_text(array.dtype), array.ndim)
    if not array.itemsize:
        raise SourceError(
            f"the dtype {array.dtype} has no size and cannot be stored", advice="Give it one, or leave it out."
        )
    return Leaf(leaf_type, array.shape, array.astype(carrier(leaf_type)) if array.dtype.byteorder == ">" else array)


def _list_leaf(values: list[Any]) -> Leaf | None:
    types = set(map(type, values))
    if types == {str}:
        text = "\0".join(values)
        data = text.encode("utf-8", "surrogatepass")
        return Leaf(WORDS, (len(data),), data) if text.count("\0") < len(values) else None
    with suppress(OverflowError):
        if len(types) == 1 and (dtype := _NUMBERS.get(type(values[0]))):
            return Leaf(LeafType("list", dtype, 1), (len(values),), np.array(values, dtype))
        if len(types) > 1 and types <= MIXED_KINDS.keys():
            items = np.empty(len(values), _MIXED_ITEM)
            items["value"], items["kind"] = values, list(map(MIXED_KINDS.__getitem__, map(type, values)))
            if not (np.abs(items["value"][items["kind"] == 1]) >= 2**53).any():
                return Leaf(MIXED, items.shape, items)
    return None


def _mixed_list(items: Array) -> list[Any]:
    values, kinds = items["value"].astype(object), items["kind"]
    for kind, dtype in ((1, np.int64), (2, bool)):
        values[kinds == kind] = items["value"][kinds == kind].astype(dtype)
    values[kinds == 3] = None
    return list(values.tolist())


def encode(value: Any) -> Leaf | None:
    """Return a value as a leaf, or None if it has parts."""
    cls = type(value)
    if cls is np.ndarray or cls is np.memmap:
        return None if value.dtype.hasobject else _array_leaf("numpy", np.asarray(value))
    if cls is TensorData:
        family = "torch" + "+grad" * value.requires_grad + "+parameter" * value.parameter
        return Leaf(LeafType(family, value.dtype, value.array.ndim), value.array.shape, value.array)
    if cls in _NUMBERS and (cls is not int or -(2**63) <= value < 2**63):
        data = struct.pack("<dd", value.real, value.imag) if cls is complex else _PACKERS[cls](value)
        return Leaf(_NUMBER_TYPES[cls], (), data)
    if cls in SPELLINGS:
        data = SPELLINGS[cls].write(value)
        return Leaf(_TEXT_TYPES[cls], (len(data),), data)
    if cls is list and value and (type(value[0]) in _NUMBERS or type(value[0]) is str or value[0] is None):
        return _list_leaf(value)
    if isinstance(value, np.generic):
        return _array_leaf("scalar", np.asarray(value))
    return None


def as_array(leaf_type: LeafType, shape: tuple[int, ...], data: Array) -> Array:
    """View a leaf's bytes as an array of its carrier dtype."""
    dtype = carrier(leaf_type)
    return data.view(dtype).reshape(shape) if math.prod(shape) else np.empty(shape, dtype)


def to_tensor(array: Array, dtype: str, requires_grad: bool = False, parameter: bool = False) -> Any:
    """Return a tensor over a writable array's memory."""
    import torch

    tensor = torch.from_numpy(array)
    if dtype not in NUMPY_HAS:
        tensor = tensor.view(getattr(torch, dtype))
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def decode(leaf_type: LeafType, array: Array) -> Any:
    """Undo `encode`, sharing the writable array's memory."""
    return decoder(leaf_type)(array)


@lru_cache(maxsize=1024)
def decoder(leaf_type: LeafType, tensors: bool = False) -> Callable[[Array], Any]:
    """Return what decodes the leaves of a type. With `tensors`, numpy's numbers become tensors."""
    family, name, _ = leaf_type
    if family == "text":
        return lambda array: READERS[name](array.tobytes())
    if leaf_type == WORDS:
        return lambda array: array.tobytes().decode("utf-8", "surrogatepass").split("\0")
    if leaf_type == MIXED:
        return _mixed_list
    if family in ("python", "list"):
        return np.ndarray.tolist
    if family.startswith("torch") and (family != "torch" or name not in NUMPY_HAS):
        return partial(to_tensor, dtype=name, requires_grad="+grad" in family, parameter="+parameter" in family)
    if family == "torch" or (tensors and _torch_has(carrier(leaf_type))):
        import torch

        return torch.from_numpy
    return partial(_as_numpy, parse_dtype(name), family == "scalar")


def _as_numpy(dtype: np.dtype[Any], is_scalar: bool, array: Array) -> Any:
    if dtype.byteorder == ">":
        array = array.astype(dtype)
    elif dtype.metadata or dtype.names:
        array = array.view(dtype)
    return array[()] if is_scalar else array


def widest_by_place(items: Array, lengths: Array) -> str:
    """For mixed lists end to end: "b", "i" or "f" for each place, by the widest type of number that it has."""
    places = np.arange(len(items)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    widest = np.full(min(int(lengths.max(initial=0)), MAX_PLACES), "b")
    for cls, letter in ((int, "i"), (float, "f")):
        widest[places[(items["kind"] == MIXED_KINDS[cls]) & (places < MAX_PLACES)]] = letter
    return "".join(widest)


def widest_of(*places: str) -> str:
    """Join such results.

    >>> widest_of("bif", "ib")
    'iif'
    """
    return "".join(max(letters, key="bif".index) for letters in zip_longest(*places, fillvalue="b"))
