"""Constructors for tensordict."""

from typing import Any

from ...sources.failures import exactly, needs_code
from ...sources.unpickle.standins import Finisher, Load, Maker, under
from .parts import from_state


def _make(load: Load, cls: Any, state: Any) -> Any:
    if (light := from_state(exactly(state, dict))) is None:
        raise needs_code("tensordict._reductions._make_td")
    return light


MAKERS: dict[str, Maker] = {"tensordict._reductions._make_td": _make}
FINISHERS: dict[str, Finisher] = under(
    "tensordict.tensordict tensordict._td tensordict._lazy tensordict.tensorclass",
    dict.fromkeys(("TensorDict", "LazyStackedTensorDict", "NonTensorData", "NonTensorStack"), _make),
)
