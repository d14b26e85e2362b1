"""A position as the small JSON that users save."""

from collections.abc import Callable, Mapping
from typing import Any

from ..base.sizes import whole_number
from .position import TAILS, Batching, Position, Segment

VERSION = 2
OPTIONAL_SETTINGS = ("weights", "epoch_size", "global_batch_size", "pad_multiple", "bucket")  # only in version 2
_LEG = ("world_size", "batch_size", "batch_limit", "tail", "steps")


def batching_to_json(batching: Batching) -> dict[str, Any]:
    """Return a batching as plain values."""
    world, size, limits, tail = batching
    return {"world_size": world, "batch_size": size, "batch_limit": dict(limits), "tail": tail}


def _with_optional(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, **{name: settings.get(name) for name in OPTIONAL_SETTINGS}}


def encode_state(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state. `settings` are what the order depends on, besides the position.

    torch's checkpoints flatten every dict, and load only the keys that a new dataset's state has. So a leg is a list,
    and the version shows a dataset without the optional settings that a state had them.
    """
    legs = [
        [world, size, list(map(list, limits)), tail, steps] for (world, size, limits, tail), steps in position.segments
    ]
    if is_plain := settings.keys().isdisjoint(OPTIONAL_SETTINGS):
        settings = {name: value for name, value in settings.items() if name != "order"}
    else:
        settings = _with_optional(settings)
    return {"version": 1 if is_plain else 2, **settings, "epoch": position.epoch, "ended": position.ended, "legs": legs}


def legs_of(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a state's legs with their fields by name, as 0.1.0 wrote them."""
    named = (leg if isinstance(leg, Mapping) else dict(zip(_LEG, leg, strict=True)) for leg in state["legs"])
    return [{**leg, "batch_limit": dict(leg["batch_limit"])} for leg in named]


def _segment(fields: Mapping[str, Any]) -> Segment:
    limits = tuple(sorted((str(name), whole_number(limit, name, 1)) for name, limit in fields["batch_limit"].items()))
    world, size, steps = (whole_number(fields[name], name, 1) for name in ("world_size", "batch_size", "steps"))
    return Segment(Batching(world, size, limits, TAILS[TAILS.index(fields["tail"])]), steps)


def differences(state: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Say which settings a state does not share."""
    return "; ".join(
        f"{name} is {state.get(name)!r} in the state and {value!r} here"
        for name, value in settings.items()
        if state.get(name) != value
    )


def decode_state(
    state: Any, settings: Mapping[str, Any], earlier: Callable[[str], str | None] = lambda _: None
) -> Position:
    """Return a state's position, unless it was taken under other settings.

    `earlier` gives the version, if there is one, in which the store had the samples of an identity.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be what ShardDataset.state_dict() returned, not a {type(state).__name__}")
    try:
        if (version := whole_number(state["version"], "version", 1)) <= VERSION:
            epoch = whole_number(state["epoch"], "epoch", 0)
            position = Position(epoch, tuple(map(_segment, legs_of(state))), bool(state["ended"]))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"this is not a state from ShardDataset.state_dict() ({error!r})") from error
    if version > VERSION:
        raise ValueError(f"this state has version {version}, from a later release. Upgrade shardstore.")
    settings = _with_optional(settings)
    if not any(segment.batching.limits for segment in position.segments):  # only limits count what the fields hold
        settings = {name: value for name, value in settings.items() if name not in ("fields", "pad_multiple")}
    has_grown = isinstance(state.get("samples"), int) and state["samples"] < settings["samples"]  # as by an append
    if has_grown and (position.ended or not position.segments):  # between epochs there is no place to lose
        settings = {name: value for name, value in settings.items() if name not in ("store", "samples", "weights")}
    plain = "block_shuffle" if state.get("shuffle") else "sequential"
    unnamed = {"order": plain if version == 1 else f"one with any of {', '.join(OPTIONAL_SETTINGS)}"}
    if changed := differences({**unnamed, **state}, settings):
        advice = "Build the dataset as it was"
        if before := "store" in settings and earlier(str(state.get("store"))):
            advice = f'The store has been appended to since. Open it as it was, with open(..., version="{before}")'
        raise ValueError(
            f"the state is of another order: {changed}. {advice}, or leave the state and start an epoch with "
            f"set_epoch({position.epoch + position.ended})."
        )
    return position
