"""One dtype for values of several."""

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from ..base.values import NUMPY_HAS, TORCH_CARRIERS, Array, Path
from ..base.workspace import PLAIN, Workspace
from ..errors import printable
from ..tree.leaves import MIXED, MIXED_KINDS, LeafType, carrier, is_numeric, to_tensor
from ..tree.nodes import path_text
from .assemble import Unfit
from .column import Column
from .field import Field, merged

_FILL_ADVICE = (
    " Only floats have NaN for a missing value. Fill the gaps with store.column() and store.with_fields(), as "
    '"Filling missing integers" in docs/fields.md shows, or make them floats.'
)

_CAST_AT_ONCE = 1 << 15  # numbers, which keeps the temporaries small, and torch on one thread


def ragged(path: Path, cause: str, advice: str = "") -> ValueError:
    """Return the error for samples that do not fit together."""
    return Unfit(
        f"{printable(path_text(path))} cannot be stacked into a batch: {printable(cause)}.{advice} Pass collate= to "
        "batch such samples your own way, leave the field out with open(fields=), or use batch_size=None for samples "
        "that are batches already."
    )


def has_gaps(path: Path, cause: str) -> ValueError:
    """Return the error for whole numbers of which some are None."""
    return ragged(path, cause, _FILL_ADVICE)


@cache
def dtype_name(leaf_type: LeafType) -> str:
    """Return torch's name of a number's dtype, and the stored name of any other."""
    return carrier(leaf_type).name if is_numeric(leaf_type) and "torch" not in leaf_type.family else leaf_type.dtype


def common_dtype(names: Iterable[str]) -> str:
    if len(names := sorted(set(names))) == 1:
        return names[0]
    import torch

    try:
        return str(reduce(torch.promote_types, (getattr(torch, name) for name in names))).removeprefix("torch.")
    except RuntimeError:  # torch has no rule for its wide unsigned and its 8-bit float types
        return np.result_type(*(name if name in NUMPY_HAS else "float32" for name in names)).name


def has_nan(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex")) and not dtype.startswith("float4")


def number_bytes(number: Any, dtype: str) -> bytes:
    """Return a number as a tensor of a dtype holds it."""
    if dtype.startswith(("int", "uint", "bool")):
        return np.array(int(number), dtype).tobytes()
    import torch

    return torch.tensor([float(number)], dtype=getattr(torch, dtype), device="cpu").view(torch.uint8).numpy().tobytes()


def cast(field: Field, leaf_type: LeafType, path: Path, space: Workspace = PLAIN) -> Field:
    """Return a field in another type, unless that would change a value. None becomes NaN."""
    if field.type is None:
        nan = np.frombuffer(bytearray(number_bytes(np.nan, dtype_name(leaf_type))), np.uint8)
        return Field(leaf_type, Column(nan, len(nan), 1, ()), np.zeros(field.length, np.int64), field.samples)
    if field.type != MIXED and dtype_name(field.type) == dtype_name(leaf_type):
        return field
    column, dtype = field.compact(space), carrier(leaf_type)
    own, own_type = column.data.view(field.dtype), field.type
    if own_type == MIXED:
        if not has_nan(dtype_name(leaf_type)) and (own["kind"] == MIXED_KINDS[type(None)]).any():
            raise has_gaps(path, "some of its items are None")
        with np.errstate(invalid="ignore"):
            values = np.ascontiguousarray(own["value"], dtype)
        changed = own[(values != own["value"]) & (own["value"] == own["value"])]
    elif is_numeric(own_type):
        values, changed = _cast_numbers(own, dtype_name(own_type), dtype_name(leaf_type), space)
    else:  # strings of several widths, or dates of several units
        try:
            values = own.astype(dtype)
        except OverflowError:
            raise ragged(
                path, f"its dtypes differ between samples, and their common one cannot hold {own.max()}"
            ) from None
        changed = own[(values.astype(own.dtype) != own) & (own == own)]  # NaT equals nothing
    if len(changed):
        raise ragged(path, f"its dtypes differ between samples, and their common one cannot hold {changed[0]}")
    return Field.of(leaf_type, values, column, field.samples)


def _cast_numbers(array: Array, stored: str, common: str, space: Workspace) -> tuple[Array, Array]:
    """Return values in the carrier of another dtype, and some that this has changed, if there are any."""
    values = space.allocate(len(array) * TORCH_CARRIERS[common].itemsize).view(TORCH_CARRIERS[common])
    for start in range(0, len(array), _CAST_AT_ONCE):
        part = slice(start, start + _CAST_AT_ONCE)
        own, wider = to_tensor(array[part], stored), to_tensor(values[part], common)
        wider.copy_(own)
        if not (own.is_floating_point() or own.is_complex()):  # promotion never narrows the others
            changed = ((wider.real.to(own.dtype) != own) | wider.real.float().isinf()).numpy()
            if changed.any():
                return values, array[part][changed]
    return values, array[:0]


def unified(fields: Sequence[Field], leaf_type: LeafType, path: Path, space: Workspace = PLAIN) -> Field:
    """Return fields as one, of this type."""
    if not fields[1:]:
        return cast(fields[0], leaf_type, path, space)
    return merged([cast(field, leaf_type, path, space) for field in fields], space)
