"""Light forms of library objects, so that converting imports none of their libraries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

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


@dataclass(eq=False, slots=True)
class TensorData:
    """A dense torch tensor."""

    array: Array  # of any strides, with the dtype TORCH_CARRIERS[dtype]
    dtype: str
    requires_grad: bool = False
    parameter: bool = False


@dataclass(eq=False, slots=True)
class Foreign:
    """An object that an adapter builds from plain parts.

    Stores keep `kind`, `parts` and `meta`, so they describe the data and not a library's internals.
    """

    kind: str  # "<adapter module>.<what>", such as "pyg.data"
    parts: dict[Any, Any]  # trees; at the top of a sample, these are its fields
    meta: dict[str, Any] = field(default_factory=dict)  # JSON; the same for samples that are alike


@dataclass(eq=False, slots=True)
class Undivided:
    """What an array without axes held. It has no rows, whatever is in it, and is stored as its content."""

    content: Any
