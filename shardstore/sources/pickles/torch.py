"""Constructors for torch. A tensor becomes a numpy view of its storage's bytes."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...adapters import torch as forms
from ...values import TORCH_CARRIERS, Array, Foreign, TensorData
from ..failures import counts, damaged, exactly, needs_code
from .standins import Internal, Maker, as_bytes, class_name, under

if TYPE_CHECKING:
    from .builder import Builder

_STORAGE = "a torch storage outside any tensor"
_CARRIERS = {**TORCH_CARRIERS, **{name: np.dtype(carrier) for name, carrier in forms.QUANTIZED.items()}}
_STORAGE_DTYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "Untyped": "uint8",
}
_STORAGE_CLASSES = under(
    "torch torch.cuda torch.storage", {f"{kind}Storage": dtype for kind, dtype in _STORAGE_DTYPES.items()}
)

# What pickle.dump writes for a storage: a whole torch file, always with these five pickles before the bytes.
_NESTED_FILE = re.compile(
    rb"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19\.\x80\x02M\xe9\x03\.\x80\x02\}.{29}X\r\0\0\0little_endianq\x02\x88.{61}"
    rb"\x80\x02\(X\x07\0\0\0storageq\0c([a-z.]+)\n(\w+)\nq\x01X.\0\0\0\d+q\x02X.\0\0\0[a-z0-9:]+q\x03(?:K.|M..|J....)"
    rb"Ntq\x04Q\.\x80\x02\]q\0X.\0\0\0\d+q\x01a\.(.{8})",
    re.DOTALL,
).match


def storage_dtype(cls: Any) -> tuple[str, int]:
    """Return the dtype of a storage class, and the size of its items."""
    if class_name(cls) not in _STORAGE_CLASSES:
        raise needs_code(class_name(cls))
    dtype = _STORAGE_CLASSES[cls.stored_name]
    return dtype, _CARRIERS[dtype].itemsize


def storage(data: bytes | memoryview, dtype: str, big_endian: bool = False) -> Internal:
    """Return the stand-in for a storage."""
    return Internal(_STORAGE, (data, dtype, big_endian))


def _load_from_bytes(load: "Builder", data: Any) -> Internal:
    data = data if type(data) is bytes else bytes(as_bytes(data))
    if match := _NESTED_FILE(data):
        dtype = _STORAGE_CLASSES.get(f"{match[1].decode()}.{match[2].decode()}")
        if dtype and int.from_bytes(match[3], "little") * _CARRIERS[dtype].itemsize == len(data) - match.end():
            return Internal(_STORAGE, (memoryview(data)[match.end() :], dtype, False))
    from ..torchfile import load_nested_storage  # which needs the unpickler that needs this table

    load.spend(len(data))
    return load_nested_storage(data, load.job)


def _view(load: "Builder", source: Any, offset: Any, shape: Any, strides: Any, dtype: str | None) -> tuple[Array, str]:
    if type(source) is not Internal or source.name is not _STORAGE:
        raise damaged("a tensor has no storage")
    data, own_dtype, big_endian = source.content
    dtype = dtype or own_dtype
    carrier = _CARRIERS[dtype]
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
    if count * width > len(data):  # broadcast or overlapping
        load.budget.stored.expect(count * width)
    if not big_endian:
        return np.ndarray(shape, carrier, data, offset * width, steps), dtype
    load.spend(count * width)
    return np.ndarray(shape, carrier.newbyteorder(">"), data, offset * width, steps).astype(carrier), dtype


def _tensor(
    load: "Builder",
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
        load.spend(array.nbytes)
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


def _tensor_v3(load: "Builder", *args: Any) -> TensorData:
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


def _parameter(load: "Builder", tensor: Any, requires_grad: Any = True, hooks: Any = None, state: Any = None) -> Any:
    if type(tensor) is not TensorData:
        raise needs_code("torch.nn.Parameter of a tensor that is not dense")
    parameter = TensorData(tensor.array, tensor.dtype, _wants_grad(requires_grad, tensor.dtype), True)
    return _with_attributes(load, parameter, None, state)


def _with_attributes(load: "Builder", tensor: Any, name: str | None, state: Any) -> Any:
    if state and (type(state) is not dict or not all(type(key) is str for key in state)):
        raise needs_code(f"{name or 'torch.Tensor'}.__setstate__")
    load.spend(len(state or ()))
    return forms.subclass_form(tensor, name, state or {}) if name or state else tensor


def _from_type(load: "Builder", function: Any, cls: Any, args: Any, state: Any) -> Any:
    tensor, name = load.call(function, args), class_name(cls)
    if type(tensor) not in (TensorData, Foreign):
        raise needs_code(name)
    return _with_attributes(load, tensor, None if name == "torch.Tensor" else name, state)


def _from_device(load: "Builder", data: Any, dtype: Any, device: Any, requires_grad: Any) -> TensorData:
    """Tensors of devices without storages, such as XLA's, are saved by way of the CPU."""
    array, name = data.array if type(data) is TensorData else exactly(data, np.ndarray), _dtype_name(dtype)
    if array.dtype != TORCH_CARRIERS[name]:
        raise needs_code("torch._utils._rebuild_device_tensor_from_numpy")
    return TensorData(array, name, _wants_grad(requires_grad, name))


def _sparse(load: "Builder", layout: Any, parts: Any) -> Foreign:
    load.spend_on(exactly(parts, tuple))
    name = exactly(layout, Foreign).meta["name"]
    coalesced = None
    if name == "sparse_coo" and len(parts) == 4:
        *parts, coalesced = parts
    *tensors, shape = parts
    shape = counts(shape.parts["sizes"] if type(shape) is Foreign else shape)
    return forms.sparse_form(name, [exactly(tensor, TensorData) for tensor in tensors], shape, coalesced is True)


def _quantized(load: "Builder", source: Any, offset: Any, shape: Any, strides: Any, scheme: Any, *rest: Any) -> Foreign:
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


def _size(load: "Builder", sizes: Any = ()) -> Foreign:
    load.spend(len(sizes))
    return forms.size_form(tuple(exactly(size, int) for size in sizes))


def _device(load: "Builder", kind: Any, index: Any = None) -> Foreign:
    name = exactly(kind, str) if index is None else f"{exactly(kind, str)}:{exactly(index, int)}"
    if not re.fullmatch(r"[a-z]{1,20}(:\d{1,3})?", name):
        raise damaged("a device has no valid name")
    return forms.constant_form("device", name)


def _layout(load: "Builder", name: Any) -> Foreign:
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
            "_rebuild_device_tensor_from_numpy": _from_device,
            "_rebuild_device_tensor_from_cpu_tensor": _from_device,
        },
    ),
    **under("torch._tensor torch.tensor", {"_rebuild_from_type": _from_type, "_rebuild_from_type_v2": _from_type}),
    "torch.nn.parameter.Parameter": _parameter,
    "torch.storage._load_from_bytes": _load_from_bytes,
    "torch.serialization._get_layout": _layout,
    "torch.Size": _size,
    "torch.device": _device,
}
CONSTANTS: dict[str, Callable[[], Any]] = {
    f"torch.{name}": partial(forms.constant_form, "dtype", name) for name in _CARRIERS
}
