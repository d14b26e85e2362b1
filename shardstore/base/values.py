"""Light forms of library objects, so that converting imports none of their libraries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .sizes import MIB

Array = NDArray[Any]
Path = tuple[str, ...]  # the labels that lead from a sample to one of its values
Fields = Sequence[str]
array_over: Callable[..., Array] = np.ndarray  # takes a shape, a dtype, bytes, and perhaps an offset

PIECE_BYTES = 32 * MIB  # of a dataset object's samples, that are gathered at a time

# Finds the class that the user gave for a stored name; None if there is none.
FindClass = Callable[[str], Any]

# The numpy dtype that carries the bits of each torch dtype.
TORCH_CARRIERS: dict[str, np.dtype[Any]] = {
    name: np.dtype(carrier)
    for name, carrier in {
        **{name: name for name in ("bool", "float16", "float32", "float64", "complex64", "complex128")},
        **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
        **{f"float8_{kind}": "uint8" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
        "float4_e2m1fn_x2": "uint8",
        "bfloat16": "uint16",
        "complex32": "uint32",
    }.items()
}
NUMPY_HAS = {name for name, carrier in TORCH_CARRIERS.items() if carrier.name == name}  # those that carry themselves


@dataclass(eq=False, slots=True)
class TensorData:
    """A dense torch tensor."""

    array: Array  # of any strides, with the dtype TORCH_CARRIERS[dtype]
    dtype: str
    requires_grad: bool = False
    parameter: bool = False

    def with_array(self, array: Array) -> "TensorData":
        """Return a tensor of the same type with other values, such as some of this one's rows."""
        return TensorData(array, self.dtype, self.requires_grad)


def unwrapped(light: Any) -> Any:
    """Return a light tensor's array, and any other value as it is."""
    return light.array if type(light) is TensorData else light


@dataclass(eq=False, slots=True)
class Foreign:
    """An object that its library's folder builds from plain parts.

    Stores keep `kind`, `parts` and `meta`, so they describe the data and not a library's internals.
    """

    kind: str  # "<folder>.<what>", such as "torch.sparse"
    parts: dict[Any, Any]  # trees; at the top of a sample, these are its fields
    meta: dict[str, Any] = field(default_factory=dict)  # JSON; the same for samples that are alike


def is_bookkeeping(part: Any) -> bool:
    """Whether a part of a Foreign is no field, so that choosing fields must keep it."""
    return isinstance(part, str) and part.startswith("__") and part.endswith("__")


@dataclass(frozen=True)
class WithGaps:
    """For split="rows": a light form whose parts are columns. The rows that are not `present` are None."""

    value: Any
    present: Any


@dataclass(eq=False, slots=True)
class Undivided:
    """What an array without axes held. It has no rows, whatever is in it, and is stored as its content."""

    content: Any


class Items(NamedTuple):
    """A number of samples, and how to get each."""

    size: int
    get: Callable[[int], Any]


class Dataset(NamedTuple):
    """A number of samples, and how to get those at some positions.

    They come as a list, or as columns: an array with a row for each, or a tuple or dict of such.
    """

    size: int
    take: Callable[[Array], Any]
    sample_bytes: float  # on average
    computed: bool = False  # by the user's __getitem__, so that their size is not known

    def pieces(self) -> Iterator[Any]:
        """Yield all samples in order, some at a time."""
        step = 1 if self.computed else max(1, int(PIECE_BYTES / max(8, self.sample_bytes)))
        return (self.take(np.arange(start, min(start + step, self.size))) for start in range(0, self.size, step))
