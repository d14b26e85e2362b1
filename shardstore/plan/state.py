"""A position as the small JSON that users save."""

from collections.abc import Mapping
from typing import Any

from ..base.sizes import whole_number
from .deal import TAILS
from .position import Batching, Leg, Position

VERSION = 1


def batching_to_json(batching: Batching) -> dict[str, Any]:
    """Return a batching as plain values."""
    world, size, limits, tail = batching
    return {"world_size": world, "batch_size": size, "batch_limit": dict(limits), "tail": tail}


def position_to_json(position: Position) -> dict[str, Any]:
    """Return a position as plain values."""
    legs = [batching_to_json(batching) | {"steps": steps} for batching, steps in position.legs]
    return {"epoch": position.epoch, "ended": position.ended, "legs": legs}


def position_from_json(fields: Mapping[str, Any]) -> Position:
    """Undo `position_to_json`."""
    legs = []
    for leg in fields["legs"]:
        limits = tuple(sorted((str(name), whole_number(limit, name, 1)) for name, limit in leg["batch_limit"].items()))
        world, size, steps = (whole_number(leg[name], name, 1) for name in ("world_size", "batch_size", "steps"))
        legs.append(Leg(Batching(world, size, limits, TAILS[TAILS.index(leg["tail"])]), steps))
    return Position(whole_number(fields["epoch"], "epoch", 0), tuple(legs), bool(fields["ended"]))


def encode_state(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state. `settings` are what the order depends on, besides the position."""
    return {"version": VERSION, **settings, **position_to_json(position)}


def differences(state: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Say which settings a state does not share."""
    return "; ".join(
        f"{name} is {state.get(name)!r} in the state and {value!r} here"
        for name, value in settings.items()
        if state.get(name) != value
    )


def decode_state(state: Any, settings: Mapping[str, Any]) -> Position:
    """Return a state's position, unless it was taken under other settings."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be what ShardDataset.state_dict() returned, not a {type(state).__name__}")
    try:
        version = whole_number(state["version"], "version", 1)
        position = position_from_json(state) if version <= VERSION else None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"this is not a state from ShardDataset.state_dict() ({error!r})") from error
    if position is None:
        raise ValueError(f"this state has version {version}, from a later release. Upgrade shardstore.")
    if not any(leg.batching.limits for leg in position.legs):  # only limits count what the chosen fields hold
        settings = {name: value for name, value in settings.items() if name != "fields"}
    if changed := differences(state, settings):
        raise ValueError(
            f"the state is of another order: {changed}. Build the dataset as it was, or leave the state and start an "
            f"epoch with set_epoch({position.epoch + position.ended})."
        )
    return position
