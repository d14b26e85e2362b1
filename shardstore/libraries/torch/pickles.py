"""Constructors for torch. A tensor becomes a numpy view of its storage's bytes."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...base.limits import check_memory
from ...base.values import TORCH_CARRIERS, Array, Foreign, TensorData, unwrapped
from ...sources.failures import counts, damaged, exactly, members, needs_code
from ...sources.unpickle.standins import Internal, Load, Maker, class_name, under
from . import parts as forms
from .storages import CARRIERS, STORAGE, load_from_bytes


def _view(load: Load, source: Any, offset: Any, shape: Any, strides: Any, dtype: str | None) -> tuple[Array, str]:
    if type(source) is not Internal or source.name is not STORAGE:
        raise damaged("a tensor has no storage")
    data, own_dtype, big_endian = source.content
    dtype = dtype or own_dtype
    carrier = CARRIERS[dtype]
    width = carrier.itemsize
    if type(shape) is Foreign:  # a torch.Size
        shape = shape.parts.get("sizes")
    if type(offset) is not int or type(shape) is not tuple or type(strides) is not tuple or len(shape) != len(strides):
        raise damaged("a tensor's offset, shape and strides do not fit together")
    count, last, steps = 1, offset, []
    for length, stride in zip(shape[:65], strides):
        if type(length) is not int or type(stride) is not int or not (0 <= length < 2**63 and 0 <= stride < 2**63):
            raise damaged("a tensor's shape or strides hold something other than sizes")
        count *= length
        last += (length - 1) * stride
        steps.append(stride * width if length > 1 else 0)
    if not count:
        return np.empty(shape, carrier), dtype
    if offset < 0 or (last + 1) * width > len(data):
        raise damaged("a tensor reaches outside its storage")
    if not big_endian:
        return np.ndarray(shape, carrier, data, offset * width, steps), dtype
    check_memory(count * width)
    return np.ndarray(shape, carrier.newbyteorder(">"), data, offset * width, steps).astype(carrier), dtype


def _tensor(
    load: Load,
    source: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    flags: Any = None,
    *,
    dtype: str | None = None,
) -> TensorData:
    array, dtype = _view(load, source, offset, shape, strides, dtype)
    if dtype not in TORCH_CARRIERS:
        raise damaged("a plain tensor has a quantized storage")
    if flags:  # a lazy conjugate or negative: the storage does not hold the tensor's values
        if not {"conj", "neg"}.issuperset(exactly(flags, dict)) or array.dtype.name != dtype:
            raise needs_code("torch._utils.set_tensor_metadata")
        check_memory(array.nbytes)
        array = np.asarray(np.conj(array) if flags.get("conj") else array)
        array = np.asarray(-array if flags.get("neg") else array)
    return TensorData(array, dtype, _wants_grad(requires_grad, dtype))


def _wants_grad(flag: Any, dtype: str) -> bool:
    if flag is not False and (flag is not True or not dtype.startswith(("float", "bfloat", "complex"))):
        raise damaged("a tensor that cannot have a gradient asks for one")
    return flag


def _dtype_name(dtype: Any) -> str:
    if type(dtype) is not Foreign:
        raise needs_code(class_name(dtype))
    if dtype.kind != "torch.dtype":
        raise damaged("a tensor has no dtype")
    return dtype.meta["name"]


def _tensor_v3(load: Load, *args: Any) -> TensorData:
    source, offset, shape, strides, requires_grad, hooks, dtype, *flags = args
    return _tensor(
        load,
        source,
        offset,
        shape,
        strides,
        requires_grad,
        hooks,
        flags[0] if flags else None,
        dtype=_dtype_name(dtype),
    )


def _parameter(load: Load, tensor: Any, requires_grad: Any = True, hooks: Any = None, state: Any = None) -> Any:
    if type(tensor) is not TensorData:
        raise needs_code("torch.nn.Parameter of a tensor that is not dense")
    parameter = TensorData(tensor.array, tensor.dtype, _wants_grad(requires_grad, tensor.dtype), True)
    return _with_attributes(load, parameter, None, state)


def _with_attributes(load: Load, tensor: Any, name: str | None, state: Any) -> Any:
    if state and (type(state) is not dict or not all(type(key) is str for key in state)):
        raise needs_code(f"{name or 'torch.Tensor'}.__setstate__")
    return forms.subclass_form(tensor, name, state or {}) if name or state else tensor


def _from_type(load: Load, function: Any, cls: Any, args: Any, state: Any) -> Any:
    tensor, name = load.call(function, args), class_name(cls)
    if type(tensor) not in (TensorData, Foreign):
        raise needs_code(name)
    if type(tensor) is Foreign and tensor.kind == "torch.nested":  # its state is the same values again, and caches
        return tensor
    return _with_attributes(load, tensor, None if name == "torch.Tensor" else name, state)


def _from_device(load: Load, data: Any, dtype: Any, device: Any, requires_grad: Any) -> TensorData:
    """Tensors of devices without storages, such as XLA's, are saved by way of the CPU."""
    array, name = exactly(unwrapped(data), np.ndarray), _dtype_name(dtype)
    if array.dtype != TORCH_CARRIERS[name]:
        raise needs_code("torch._utils._rebuild_device_tensor_from_numpy")
    return TensorData(array, name, _wants_grad(requires_grad, name))


def _sparse(load: Load, layout: Any, parts: Any) -> Foreign:
    parts = exactly(parts, tuple)
    name = exactly(layout, Foreign).meta["name"]
    coalesced = None
    if name == "sparse_coo" and len(parts) == 4:
        *parts, coalesced = parts
    *tensors, shape = parts
    shape = counts(shape.parts["sizes"] if type(shape) is Foreign else shape)
    return forms.sparse_form(name, [exactly(tensor, TensorData) for tensor in tensors], shape, coalesced is True)


def _quantized(load: Load, source: Any, offset: Any, shape: Any, strides: Any, scheme: Any, *rest: Any) -> Foreign:
    array, dtype = _view(load, source, offset, shape, strides, None)
    kind, scale, zero_point, *axis = exactly(scheme, tuple)
    if class_name(kind) not in ("torch.per_tensor_affine", "torch.per_channel_affine") or dtype not in forms.QUANTIZED:
        raise needs_code(class_name(kind))
    if not axis:
        return forms.quantized_form(array, dtype, exactly(scale, float), exactly(zero_point, int), None)
    for part in (scale, zero_point):
        if exactly(part, TensorData).array.shape != (array.shape[exactly(axis[0], int)],):
            raise damaged("a quantized tensor has the wrong number of scales")
    return forms.quantized_form(array, dtype, scale, zero_point, axis[0])


def _dense(tensor: Any) -> TensorData:
    """torch.compile leaves its marks on the parts of a nested tensor."""
    marked = type(tensor) is Foreign and tensor.kind == "torch.subclass"
    return exactly(tensor.parts["tensor"] if marked else tensor, TensorData)


def _integers(tensor: Any, ndim: int) -> list[Any]:
    array = _dense(tensor).array
    check_memory(100 * array.size)
    if array.ndim != ndim or array.dtype.kind != "i" or (array < 0).any():
        raise damaged("a nested tensor's sizes are not sizes")
    return list(array.tolist())


def _jagged(load: Load, state: Any) -> Foreign:
    values, axis = _dense(exactly(state, dict)["values"]), exactly(state["_ragged_idx"], int)
    offsets = _integers(state["offsets"], 1)
    lengths = np.diff(offsets).tolist() if state.get("lengths") is None else _integers(state["lengths"], 1)
    bounds = [(start, start + length) for start, length in zip(offsets, lengths)]
    if not 0 < axis <= values.array.ndim or any(not a <= b <= values.array.shape[axis - 1] for a, b in bounds):
        raise damaged("a jagged tensor's offsets do not fit its values")
    values = TensorData(values.array, values.dtype, values.requires_grad or state.get("requires_grad") is True)
    before = (slice(None),) * (axis - 1)
    return forms.nested_form([values.with_array(values.array[*before, a:b]) for a, b in bounds], axis)


def _nested(load: Load, buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Foreign:
    flat = _dense(buffer)
    storage = Internal(STORAGE, (np.ascontiguousarray(flat.array).reshape(-1).view(np.uint8), flat.dtype, False))
    rows = zip(_integers(offsets, 1), _integers(sizes, 2), _integers(strides, 2), strict=True)
    return forms.nested_form([_tensor(load, storage, at, tuple(size), tuple(steps)) for at, size, steps in rows], None)


def _size(load: Load, sizes: Any = ()) -> Foreign:
    return forms.size_form(tuple(exactly(size, int) for size in members(sizes)))


def _device(load: Load, kind: Any, index: Any = None) -> Foreign:
    name = exactly(kind, str) if index is None else f"{exactly(kind, str)}:{exactly(index, int)}"
    if not re.fullmatch(r"[a-z]{1,20}(:\d{1,3})?", name):
        raise damaged("a device has no valid name")
    return forms.constant_form("device", name)


def _layout(load: Load, name: Any) -> Foreign:
    if exactly(name, str).removeprefix("torch.") not in ("strided", *forms.SPARSE_PARTS):
        raise needs_code(name)
    return forms.constant_form("layout", name)


MAKERS: dict[str, Maker] = {
    **under(
        "torch._utils",
        {
            "_rebuild_tensor": _tensor,
            "_rebuild_tensor_v2": _tensor,
            "_rebuild_tensor_v3": _tensor_v3,
            "_rebuild_parameter": _parameter,
            "_rebuild_parameter_with_state": _parameter,
            "_rebuild_sparse_tensor": _sparse,
            "_rebuild_sparse_csr_tensor": _sparse,
            "_rebuild_qtensor": _quantized,
            "_rebuild_nested_tensor": _nested,
            "_rebuild_device_tensor_from_numpy": _from_device,
            "_rebuild_device_tensor_from_cpu_tensor": _from_device,
        },
    ),
    **under("torch._tensor torch.tensor", {"_rebuild_from_type": _from_type, "_rebuild_from_type_v2": _from_type}),
    "torch.nn.parameter.Parameter": _parameter,
    "torch.storage._load_from_bytes": load_from_bytes,
    "torch.serialization._get_layout": _layout,
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
    "torch.return_types.*": lambda load, name, values, hidden=None: forms.result_form(name, exactly(values, tuple)),
    "torch.Size": _size,
    "torch.device": _device,
}
CONSTANTS: dict[str, Callable[[], Any]] = {
    f"torch.{name}": partial(forms.constant_form, "dtype", name) for name in CARRIERS
}
