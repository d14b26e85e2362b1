"""The values at the ends of a tree, as typed bytes."""

import math
import struct
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..base.values import TORCH_CARRIERS, Array, TensorData
from ..errors import SourceError
from .dtypes import dtype_text, parse_dtype
from .plain import READERS, SPELLINGS


class LeafType(NamedTuple):
    """All that is known of a leaf but its shape and its bytes.

    The family is one of:
      numpy, scalar   an array or a numpy scalar; `dtype` is a `dtype_text`
      torch           a tensor, followed by "+grad" and "+parameter" where they apply; `dtype` is torch's name
      python, list    a bool, int, float or complex, or a list of one of those types; `dtype` is a `dtype_text`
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


@lru_cache(maxsize=1024)
def carrier(leaf_type: LeafType) -> np.dtype[Any]:
    """Return the dtype of a leaf's stored bytes. Numbers are little-endian whatever they were."""
    if leaf_type.family == "text":
        return np.dtype(np.uint8)
    if leaf_type.family.startswith("torch"):
        return TORCH_CARRIERS[leaf_type.dtype]
    dtype = parse_dtype(leaf_type.dtype, metadata=False)
    return dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype


def is_numeric(leaf_type: LeafType) -> bool:
    """Whether torch has a dtype for this leaf."""
    return leaf_type.family != "text" and _torch_has(carrier(leaf_type))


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
    if cls is list and value and type(value[0]) in _NUMBERS and len(set(map(type, value))) == 1:
        dtype = _NUMBERS[type(value[0])]
        try:
            return Leaf(LeafType("list", dtype, 1), (len(value),), np.array(value, dtype))
        except OverflowError:
            return None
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
    if TORCH_CARRIERS[dtype].name != dtype:
        tensor = tensor.view(getattr(torch, dtype))
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def decode(leaf_type: LeafType, array: Array, tensors: bool = False) -> Any:
    """Undo `encode`, sharing the writable array's memory. With `tensors`, numpy's numbers become tensors."""
    family = leaf_type.family
    if family.startswith("torch"):
        return to_tensor(array, leaf_type.dtype, "+grad" in family, "+parameter" in family)
    if family == "text":
        return READERS[leaf_type.dtype](array.tobytes())
    if family in ("python", "list"):
        return array.tolist()
    if tensors and _torch_has(array.dtype):
        return to_tensor(array, array.dtype.name)
    dtype = parse_dtype(leaf_type.dtype)
    if dtype.byteorder == ">":
        array = array.astype(dtype)
    elif dtype.metadata or dtype.names:
        array = array.view(dtype)
    return array[()] if family == "scalar" else array
