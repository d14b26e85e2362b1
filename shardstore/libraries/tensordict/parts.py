"""A TensorDict's state, from a pickle or from the object, to plain containers."""

from typing import Any

from ...base.values import Undivided
from ...errors import SourceError
from ...sources.failures import exactly
from ...tree.objects import lighten


def from_state(state: dict[str, Any]) -> Any:
    """Return a dict of entries, a list for a lazy stack, the value of a NonTensorData, or None for anything else."""
    if "_tensordict" in state and "_batch_size" in state:
        return dict(exactly(state["_tensordict"], dict))
    if "tensordicts" in state:
        if state.get("stack_dim") != 0:
            raise SourceError(
                "it holds TensorDicts that are stacked lazily along a later axis",
                advice="With trust=True (--trust), call contiguous() on them in transform= (--transform).",
            )
        return list(exactly(state["tensordicts"], list))
    plain = state.get("non_tensordict")
    return Undivided(plain["data"]) if type(plain) is dict and "data" in plain and "_is_non_tensor" in plain else None


def take_apart(value: Any) -> Any:
    if not type(value).__module__.startswith("tensordict."):
        return None
    light = from_state(vars(value) | {"non_tensordict": getattr(value, "_non_tensordict", None)})
    return lighten(light) if type(light) is Undivided else light
