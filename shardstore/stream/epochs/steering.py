"""What a trainer that counts epochs and steps itself needs of a dataset, beyond its public methods."""

from typing import Any

from ...plan.position import Batching, Position
from ...plan.state import encode_state
from ..dataset import ShardDataset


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
    dataset._progress.tell(dataset._progress.on_forget_loaded)


def coming_epoch(dataset: ShardDataset) -> int:
    """Return the epoch of a dataset's next pass."""
    return dataset._progress.upcoming().epoch
