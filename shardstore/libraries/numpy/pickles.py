"""Constructors for numpy. Its own trust their state and can crash on it, so each part is checked here first."""

import math
import re
from functools import lru_cache
from typing import Any

import numpy as np

from ...base.limits import check_memory
from ...base.values import Array
from ...sources.failures import counts, damaged, exactly, needs_code, rejecting
from ...sources.unpickle.standins import Internal, Load, Maker, as_bytes, class_name, under
from ...sources.walk import check_fields
from . import parts as forms

_TYPE_CODE = re.compile(r"[<>|=]?[biufcmMSUVO]\d{0,10}")
_ALIGNED = 0x80
_SUBCLASSES = {
    **under("numpy", {"ndarray": None, "memmap": None, "matrix": "matrix", "recarray": "recarray"}),
    **under("numpy.core.memmap numpy._core.memmap", {"memmap": None}),
    **under("numpy.rec numpy.core.records", {"recarray": "recarray"}),
    "numpy.matrixlib.defmatrix.matrix": "matrix",
}


def dtype_of(value: Any) -> np.dtype[Any]:
    """Check a dtype argument."""
    if not isinstance(value, np.dtype):
        raise damaged(f"found {type(value).__name__} where a dtype belongs")
    return value


@lru_cache(maxsize=256)
def _simple_dtype(order: str, code: str) -> np.dtype[Any]:
    if order not in ("<", ">", "|", "=") or not _TYPE_CODE.fullmatch(code):
        raise damaged("a dtype is not one of numpy's")
    code = code.lstrip("<>|=")
    with rejecting("a dtype", TypeError):
        return np.dtype("O" if code[0] == "O" else order + code)


def _dtype(load: Load, code: Any, align: Any = False, copy: Any = True) -> Internal:
    if type(code) is not str:
        if class_name(code) not in ("numpy.record", "numpy.void"):
            raise needs_code(class_name(code))
        code = "V"
    return Internal("numpy.dtype", code, _finish_dtype)


def _finish_dtype(load: Load, pending: Internal, state: Any) -> np.dtype[Any]:
    _, order, subarray, names, fields, size, _, *rest = exactly(state, tuple)
    if subarray is not None:
        dtype = np.dtype((dtype_of(exactly(subarray, tuple)[0]), counts(subarray[1])))
    elif names is not None:
        dtype = _structured(names, exactly(fields, dict), size, bool(rest and exactly(rest[0], int) & _ALIGNED))
    else:
        dtype = _simple_dtype(exactly(order, str), pending.content)
        if dtype.kind in "mM":
            unit, multiple, *_ = exactly(exactly(rest[1], tuple)[1], tuple)
            text = f"{dtype.str}[{exactly(multiple, int)}{as_bytes(unit)[:8].decode()}]".replace("[1generic]", "")
            with rejecting("a dtype", TypeError):
                dtype = np.dtype(text)
    metadata = rest[1] if len(rest) > 1 else None
    if type(metadata) is tuple:  # a date's has its unit beside it
        metadata = metadata[0]
    if metadata is None or not exactly(metadata, dict):
        return dtype
    return np.dtype(dtype, metadata=metadata)


def _structured(names: Any, fields: dict[Any, Any], size: Any, aligned: bool) -> np.dtype[Any]:
    entries = [exactly(fields[exactly(name, str)], tuple) for name in exactly(names, tuple)]
    description: Any = {
        "names": names,
        "formats": [dtype_of(entry[0]) for entry in entries],
        "offsets": [exactly(entry[1], int) for entry in entries],
        "titles": [exactly(entry[2], str) if len(entry) > 2 else None for entry in entries],
        "itemsize": exactly(size, int),
    }
    with rejecting("a dtype", TypeError):
        dtype = np.dtype(description, align=aligned)
    check_fields(dtype)
    return dtype


def _string_dtype(load: Load, coerce: Any, *missing: Any) -> np.dtype[Any]:
    if missing and type(missing[0]) not in (type(None), float, str):
        raise needs_code("numpy.dtypes.StringDType with its own kind of missing value")
    return np.dtypes.StringDType(coerce=bool(coerce), **({"na_object": missing[0]} if missing else {}))


def from_bytes(data: bytes | bytearray, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool = False) -> Array:
    """Return a view of raw data as an array."""
    if dtype.hasobject or dtype.subdtype:
        raise damaged("an array of raw bytes claims to hold objects or subarrays")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise damaged("an array's shape does not match the size of its data")
    try:
        return np.ndarray(shape, dtype, data, order="F" if fortran else "C")
    except ValueError:  # it is empty, and its other axes overflow
        raise damaged("an array has an impossible shape") from None


def objects(items: list[Any]) -> Array:
    """Return a vector of objects, which numpy does not look into."""
    return np.fromiter(items, object, len(items))


def _from_items(items: list[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if len(items) != math.prod(shape):
        raise damaged("an array's shape does not match the number of its items")
    check_memory(len(items) * dtype.itemsize)
    if dtype.kind == "O":
        return objects(items).reshape(shape).view(dtype) if dtype.metadata else objects(items).reshape(shape)
    if dtype.kind == "T":
        if not {str, float, type(None)}.issuperset(map(type, items)):
            raise damaged("an array of strings holds something else")
        return forms.take_apart(np.array(items, dtype).reshape(shape))
    if dtype.metadata:  # which cannot be stored, and a transform needs the array in order to leave it out
        raise needs_code("numpy.ndarray.__setstate__ for fields of objects with metadata")
    if dtype.names is None:
        raise damaged("an array of subarrays has no fields")
    array = np.zeros(len(items), dtype)
    for position, name in enumerate(dtype.names):
        cells = objects([exactly(item, tuple)[position] for item in items])
        if dtype[name].kind == "O":
            array[name] = cells
        elif dtype[name].base.names or dtype[name].hasobject:
            raise needs_code("numpy.ndarray.__setstate__ for nested fields beside objects")
        else:
            for row, cell in enumerate(cells):
                if type(cell) in (list, tuple) or (type(cell) is np.ndarray and cell.dtype.hasobject):
                    raise damaged("a field of numbers holds a container")
                with rejecting("a field of numbers", TypeError):
                    array[name][row] = cell
    return forms.take_apart(array.reshape(shape))


def _from_state(shape: Any, dtype: Any, fortran: Any, data: Any) -> Any:
    if dtype_of(dtype).hasobject:
        return _from_items(exactly(data, list), dtype, counts(shape))
    return from_bytes(as_bytes(data), dtype, counts(shape), bool(fortran))


def as_class(name: str, array: Any) -> Any:
    """Return the light form of an array of this class."""
    if name not in _SUBCLASSES:
        raise needs_code(name)
    subclass = _SUBCLASSES[name]
    return forms.subclass_form(subclass, array) if subclass else array


def _reconstruct(load: Load, cls: Any, shape: Any, code: Any) -> Internal:
    return Internal("numpy.ndarray", class_name(cls), _finish_array)


def _finish_array(load: Load, pending: Internal, state: Any) -> Any:
    if pending.content not in _SUBCLASSES:
        raise needs_code(pending.content)
    *_, shape, dtype, fortran, data = exactly(state, tuple)
    return as_class(pending.content, _from_state(shape, dtype, fortran, data))


def _from_buffer(load: Load, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Array:
    array = from_bytes(as_bytes(data), dtype_of(dtype), counts(shape), exactly(order, str) == "F")
    return array if axes is None else array.transpose(counts(axes))


def _scalar(load: Load, dtype: Any, data: Any) -> Any:
    if dtype_of(dtype).kind == "O":
        return data
    if dtype.hasobject:
        raise needs_code("numpy.void with objects in it")
    raw = as_bytes(data)
    if dtype.kind == "U":
        return np.str_(
            raw[: dtype.itemsize].decode("utf-32-be" if dtype.byteorder == ">" else "utf-32-le", "surrogatepass")
        )
    return np.bytes_(raw[: dtype.itemsize]) if dtype.kind == "S" else from_bytes(bytes(raw), dtype, ())[()]


def _masked(load: Load, cls: Any, base: Any, shape: Any, code: Any) -> Internal:
    if class_name(cls) not in ("numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray"):
        raise needs_code(class_name(cls))
    return Internal("numpy.ma.MaskedArray", class_name(base), _finish_masked)


def _finish_masked(load: Load, pending: Internal, state: Any) -> Any:
    _, shape, dtype, fortran, data, mask, fill = exactly(state, tuple)
    values = as_class(pending.content, _from_state(shape, dtype, fortran, data))
    if fill is not None and (exactly(fill, np.ndarray).shape or fill.dtype.names != dtype.names):
        raise damaged("a masked array's fill value is not one value of its type")
    return forms.masked_form(values, _from_state(shape, np.ma.make_mask_descr(dtype), fortran, mask), fill)


def _dill_array(load: Load, function: Any, args: Any, state: Any, attributes: Any = None) -> Any:
    array = load.build(load.call(function, args), state)
    if attributes and type(array) is np.ndarray:
        raise needs_code("dill._dill._create_array")
    return array


def _generator(name: str) -> Maker:
    """Random generators become Records that hold their state."""
    return lambda load, *args: load.record(name, "call", tuple(arg for arg in args[:1] if type(arg) is not str))


def _bit_generator(load: Load, kind: Any = "MT19937") -> Any:
    return load.record(f"numpy.random.{kind}" if type(kind) is str else class_name(kind), "call", ())


MAKERS: dict[str, Maker] = {
    "numpy.dtype": _dtype,
    **under("numpy.core.multiarray numpy._core.multiarray", {"_reconstruct": _reconstruct, "scalar": _scalar}),
    **under("numpy.core.numeric numpy._core.numeric", {"_frombuffer": _from_buffer}),
    "numpy._core._internal._convert_to_stringdtype_kwargs": _string_dtype,
    "numpy.ma.core._mareconstruct": _masked,
    "numpy.ma.core.MaskedConstant": lambda load: forms.take_apart(np.ma.masked),
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": _generator("numpy.random.Generator"),
    "numpy.random._pickle.__randomstate_ctor": _generator("numpy.random.RandomState"),
    **under("dill._dill dill.dill", {"_create_array": _dill_array}),
}
