"""torch tensors."""

from typing import Any

from ..errors import SourceError
from ..values import TORCH_CARRIERS, Array, TensorData


def take_apart(value: Any) -> Any:
    import torch

    if not isinstance(value, torch.Tensor):
        return None
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in TORCH_CARRIERS or value.layout != torch.strided:
        raise SourceError(f"a {value.layout} tensor of {dtype} cannot be stored. Turn it into a plain tensor first.")
    plain = value.detach().cpu().resolve_conj().resolve_neg()
    array = plain.view(getattr(torch, TORCH_CARRIERS[dtype].name)).numpy()
    return TensorData(array, dtype, value.requires_grad, isinstance(value, torch.nn.Parameter))


def to_tensor(array: Array, dtype: str, requires_grad: bool = False, parameter: bool = False) -> Any:
    """Return a tensor over a writable array's memory."""
    import torch

    tensor = torch.from_numpy(array)
    if TORCH_CARRIERS[dtype].name != dtype:
        tensor = tensor.view(getattr(torch, dtype))
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor
