"""torch: dense, sparse and quantized tensors, and the small values that go with them."""

import io
from collections.abc import Callable
from functools import cache
from types import MemberDescriptorType
from typing import Any

import numpy as np

from ...base.values import TORCH_CARRIERS, Array, FindClass, Foreign, TensorData, Undivided
from ...errors import SourceError
from ...record import Origin, Record, new_record

QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
SPARSE_PARTS = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"), ("bounds", "indices", "values")),
}

_CLASSES = {
    "Tensor",
    "Size",
    *(f"{kind}Tensor" for kind in ["Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double"]),
}
_WITH_INDICES = {"topk", "sort", "max", "min", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"}
_OF_EACH_IMAGE = {"_meta", "_applied_operations"}  # in a batch of MONAI's
_CONSTANTS = {"strided", *SPARSE_PARTS, *QUANTIZED, *TORCH_CARRIERS}


def constant_form(what: str, name: str) -> Foreign:
    """Return the light form of a "dtype", a "layout" or a "device"."""
    return Foreign(f"torch.{what}", {}, {"name": name.removeprefix("torch.")})


def size_form(sizes: tuple[int, ...]) -> Foreign:
    """Return the light form of a torch.Size."""
    return Foreign("torch.size", {"sizes": sizes})


def subclass_form(tensor: Any, name: str | None, attributes: dict[str, Any]) -> Foreign:
    """Return the light form of a tensor that has a class or attributes of its own."""
    return Foreign(
        "torch.subclass", {"tensor": tensor, "attributes": dict(attributes)}, {"class": name} if name else {}
    )


def nested_form(tensors: list[Any], ragged_axis: int | None) -> Foreign:
    """Return the light form of a nested tensor. Only the jagged layout has one axis that varies."""
    if not tensors:
        raise SourceError("a nested tensor without rows cannot be stored", advice="Leave it out.")
    return Foreign("torch.nested", {"tensors": tensors}, {"jagged": ragged_axis})


def result_form(name: str, values: tuple[Any, ...]) -> Record:
    """Return one of torch.return_types as the named tuple that it is."""
    short = name.rpartition(".")[2]
    names = ("values", "indices") if short in _WITH_INDICES else ("min", "max") if short == "aminmax" else ()
    return new_record(Origin(name, args=values, arg_names=names if len(names) == len(values) else ()))


def columns(foreign: Foreign) -> Any:
    """A subclass's attributes go with every row, unless MONAI has marked them as those of a batch."""
    if foreign.kind == "torch.nested":
        return foreign.parts["tensors"]
    if foreign.kind != "torch.subclass":
        return None
    own = foreign.parts["attributes"]
    if own.get("_is_batch") is True:
        own = {name: one if name in _OF_EACH_IMAGE else Undivided(one) for name, one in own.items()}
        own["_is_batch"] = False
    else:
        own = Undivided(own)
    return Foreign(foreign.kind, foreign.parts | {"attributes": own}, foreign.meta)


def quantized_form(integers: Array, dtype: str, scale: Any, zero_point: Any, axis: int | None) -> Foreign:
    """Return the light form of a quantized tensor. With an axis, there is a scale for each position along it."""
    parts = {"integers": TensorData(integers, QUANTIZED[dtype]), "scale": scale, "zero_point": zero_point}
    return Foreign("torch.quantized", parts, {"axis": axis})


def _fits(layout: str, arrays: list[Array], shape: tuple[int, ...]) -> bool:
    *structure, values = arrays
    indices = structure[-1]
    if any(array.dtype not in (np.int32, np.int64) or not array.ndim for array in structure):
        return False
    if layout == "sparse_coo":
        if indices.ndim != 2 or len(indices) > len(shape) or indices.dtype != np.int64:
            return False
        limits = np.array(shape[: len(indices)], np.int64)[:, None]
        return values.shape == (indices.shape[1], *shape[len(indices) :]) and bool(
            ((indices >= 0) & (indices < limits)).all()
        )
    bounds, batch = structure[0], indices.ndim - 1
    block = values.shape[batch + 1 : batch + 3] if layout in ("sparse_bsr", "sparse_bsc") else ()
    if len(shape) < batch + 2 or 0 in block or values.shape != (*indices.shape, *block, *shape[batch + 2 :]):
        return False
    grid = [length // edge for length, edge in zip(shape[batch:], block or (1, 1))]
    major, minor = grid if layout.endswith("r") else grid[::-1]
    return bool(
        bounds.shape == (*shape[:batch], major + 1)
        and indices.shape[:-1] == shape[:batch]
        and bounds.dtype == indices.dtype
        and (bounds[..., 0] == 0).all()
        and (bounds[..., -1] == indices.shape[-1]).all()
        and (bounds[..., 1:] >= bounds[..., :-1]).all()
        and ((indices >= 0) & (indices < minor)).all()
    )


def sparse_form(layout: str, tensors: list[TensorData], shape: tuple[int, ...], coalesced: bool) -> Foreign:
    """Return the light form of a sparse tensor. torch's kernels do not check indices, so they are checked here."""
    names = SPARSE_PARTS[layout]
    if len(tensors) != len(names) or not _fits(layout, [tensor.array for tensor in tensors], shape):
        raise SourceError("a sparse tensor's indices do not fit its shape, so it is damaged", advice="Make it again.")
    return Foreign(
        "torch.sparse", {**dict(zip(names, tensors)), "shape": shape}, {"layout": layout, "coalesced": coalesced}
    )


def take_apart(value: Any) -> Any:
    import torch

    if not isinstance(value, torch.Tensor):
        if isinstance(value, torch.dtype | torch.layout | torch.device):
            return constant_form(type(value).__name__, str(value))
        if type(value).__module__ == "torch.return_types":
            return result_form(f"torch.return_types.{type(value).__name__}", tuple(value))
        return size_form(tuple(value)) if isinstance(value, torch.Size) else None
    if value.is_nested:
        return nested_form([_tensor_form(row) for row in value.unbind()], getattr(value, "_ragged_idx", None))
    cls, attributes = type(value), vars(value)
    stock = cls in (torch.Tensor, torch.nn.Parameter)
    if stock and not attributes:
        return _tensor_form(value)
    if not stock and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise SourceError(
            f"a {cls.__name__} wraps other tensors, and cannot be stored", advice="Turn it into a plain tensor first."
        )
    if not stock:
        attributes = _state_of(value)
    with torch._C.DisableTorchFunctionSubclass():
        tensor = _tensor_form(value)
    name = _absent_classes().get(value) if stock else f"{cls.__module__}.{cls.__qualname__}"
    return subclass_form(tensor, name, attributes)


@cache
def _absent_classes() -> Any:
    """The stored class of each tensor that was built without it, which it keeps if it is stored again."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def _state_of(value: Any) -> dict[str, Any]:
    """Return what pickle would save of a subclass's instance: its attributes and slots, or what it says itself."""
    state = value.__getstate__() or {}
    if type(state) is tuple and len(state) == 2 and not _sets_own_state(type(value)):
        state = {**(state[0] or {}), **state[1]}
    if type(state) is not dict or not all(type(name) is str for name in state):
        raise SourceError(
            f"the state of a {type(value).__name__} cannot be stored", advice="Turn it into a plain tensor first."
        )
    return state


def _sets_own_state(cls: Any) -> bool:
    import torch

    return cls.__setstate__ is not torch.Tensor.__setstate__


def _tensor_form(value: Any) -> TensorData | Foreign:
    import torch

    dtype, layout = str(value.dtype).removeprefix("torch."), str(value.layout).removeprefix("torch.")
    if value.is_meta:
        raise SourceError("a tensor on the meta device has no values", advice="Leave it out.")
    plain = value.detach().cpu()
    if any(getattr(plain, "names", ())):  # torch had named tensors up to some release
        raise SourceError("the names of a tensor's axes cannot be stored", advice="Leave them out with rename(None).")
    if dtype in TORCH_CARRIERS and layout == "strided":
        array = plain.resolve_conj().resolve_neg().view(getattr(torch, TORCH_CARRIERS[dtype].name)).numpy()
        return TensorData(array, dtype, value.requires_grad, isinstance(value, torch.nn.Parameter))
    if dtype in TORCH_CARRIERS and layout in SPARSE_PARTS:
        if layout == "sparse_coo":
            parts = [plain._indices(), plain._values()]
        elif layout.endswith("r"):
            parts = [plain.crow_indices(), plain.col_indices(), plain.values()]
        else:
            parts = [plain.ccol_indices(), plain.row_indices(), plain.values()]
        tensors = [take_apart(part) for part in parts]
        tensors[-1].requires_grad = value.requires_grad
        tensors[-1].parameter = isinstance(value, torch.nn.Parameter)
        return sparse_form(layout, tensors, tuple(value.shape), layout == "sparse_coo" and plain.is_coalesced())
    if dtype in QUANTIZED and plain.qscheme() == torch.per_tensor_affine:
        return quantized_form(plain.int_repr().numpy(), dtype, plain.q_scale(), plain.q_zero_point(), None)
    if dtype in QUANTIZED and plain.qscheme() == torch.per_channel_affine:
        scales, zero_points = take_apart(plain.q_per_channel_scales()), take_apart(plain.q_per_channel_zero_points())
        return quantized_form(plain.int_repr().numpy(), dtype, scales, zero_points, plain.q_per_channel_axis())
    raise SourceError(f"a {layout} tensor of {dtype} cannot be stored", advice="Turn it into a plain tensor first.")


def _build_sparse(parts: dict[str, Any], meta: dict[str, Any]) -> Any:
    import torch

    values, shape = parts["values"], parts["shape"]
    if meta["layout"] == "sparse_coo":
        tensor = torch.sparse_coo_tensor(
            parts["indices"], values.detach(), shape, is_coalesced=meta["coalesced"], check_invariants=False
        )
    else:
        layout = find_value(f"torch.{meta['layout']}")
        tensor = torch.sparse_compressed_tensor(
            parts["bounds"], parts["indices"], values.detach(), shape, layout=layout, check_invariants=False
        )
    if isinstance(values, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, values.requires_grad)
    return tensor.requires_grad_(values.requires_grad)


def _build_nested(rows: list[Any], axis: int | None) -> Any:
    import torch

    grad = rows[0].requires_grad
    if axis is None:
        return torch.nested.nested_tensor(rows, requires_grad=grad)
    offsets = torch.tensor([0, *(row.shape[axis - 1] for row in rows)]).cumsum(0)
    values = torch.cat(rows, axis - 1).detach()
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=axis).requires_grad_(grad)


def build(foreign: Foreign, find_class: FindClass) -> Any:
    import torch

    parts, meta = foreign.parts, foreign.meta
    match foreign.kind:
        case "torch.size":
            return torch.Size(parts["sizes"])
        case "torch.device":
            return torch.device(meta["name"])
        case "torch.dtype" | "torch.layout":
            return find_value(f"torch.{meta['name']}")
        case "torch.sparse":
            return _build_sparse(parts, meta)
        case "torch.nested":
            return _build_nested(parts["tensors"], meta["jagged"])
        case "torch.quantized":
            arguments = parts["integers"], parts["scale"], parts["zero_point"]
            if meta["axis"] is None:
                return torch._make_per_tensor_quantized_tensor(*arguments)
            return torch._make_per_channel_quantized_tensor(*arguments, meta["axis"])
        case "torch.subclass":
            tensor, cls = parts["tensor"], find_class(meta["class"]) if "class" in meta else None
            if cls is not None:
                tensor = torch.Tensor._make_subclass(cls, tensor.detach(), tensor.requires_grad)
            elif "class" in meta:
                _absent_classes()[tensor] = meta["class"]
            if _sets_own_state(type(tensor)):
                tensor.__setstate__(parts["attributes"])
                return tensor
            for name, value in parts["attributes"].items():
                if isinstance(getattr(cls, name, None), MemberDescriptorType):
                    object.__setattr__(tensor, name, value)
                else:
                    vars(tensor)[name] = value
            return tensor
    return None


def find_value(name: str) -> Any:
    """Return one of torch's tensor classes, dtypes or layouts, or None."""
    if (short := name.removeprefix("torch.")) not in _CLASSES | _CONSTANTS:
        return None
    import torch

    return getattr(torch, short, None)


def move(value: Any, to: Callable[[Any], Any], visit: Callable[[Any], Any]) -> Any:
    """Tensor.to drops a tensor's attributes."""
    if type(value).__module__ != "torch" or not getattr(value, "__dict__", None):
        return None
    moved = to(value)
    vars(moved).update(vars(value))
    return moved


def torch_load(file: Any) -> Any:
    """Load what torch.save wrote, with the file's own code."""
    import torch

    return torch.load(file, map_location="cpu", weights_only=False, encoding="latin-1")


def trusted(name: str) -> Any:
    """A pickled storage would ask for the GPU that it was saved on."""
    return (lambda data: torch_load(io.BytesIO(data))) if name == "torch.storage._load_from_bytes" else None
