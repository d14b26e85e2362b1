"""What a trainer that counts epochs and steps itself needs of a dataset, beyond its public methods."""

from typing import Any

from ..distributed.rank import Rank
from ..plan.position import Batching, Position
from ..plan.state import batching_to_json, encode_state
from .dataset import ShardDataset
from .options import Options


def state_after(dataset: ShardDataset, epoch: int, steps: int) -> dict[str, Any]:
    """Return the state after some steps of an epoch."""
    return encode_state(dataset._plan(dataset._rank())(Position(epoch)).position(steps), dataset._settings)


def batching_of(dataset: ShardDataset) -> Batching:
    """Return how a dataset deals its samples on the present ranks."""
    return dataset._options.batching(dataset._rank().world)


def settle_epoch(dataset: ShardDataset, epoch: int) -> None:
    """Keep the position through the trainer's next `sampler.set_epoch(epoch)`: a cycled dataset is ahead of it."""
    dataset._settled_epoch = epoch


def forget_loaded(dataset: ShardDataset) -> None:
    """Let `set_epoch` start the epoch of a loaded state afresh, when the trainer's own count gets there."""
    dataset._cursor.loaded = None


def coming_epoch(dataset: ShardDataset) -> int:
    """Return the epoch of a dataset's next pass."""
    return dataset._cursor.upcoming().epoch


def options_of(dataset: ShardDataset) -> Options:
    return dataset._options


def rank_of(dataset: ShardDataset) -> Rank:
    return dataset._rank()


def steps_vary(dataset: ShardDataset) -> bool:
    """Return whether epochs or ranks may differ in their number of steps."""
    schedule = dataset._plan(dataset._rank())(Position(0))
    return (
        bool(dataset._options.limits and schedule.order.order.resamples)
        or schedule.fewest_steps < schedule.partition.steps
    )


def step_settings(dataset: ShardDataset) -> dict[str, Any]:
    """Return all that decides which samples a step of an epoch has."""
    batching = batching_to_json(batching_of(dataset))
    return dataset._settings | batching | ({"world_size": None} if dataset._options.global_size else {})
