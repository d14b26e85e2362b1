"""Refusing what was meant for a DataLoader, and loaders that would spoil a dataset's batches.

Those leave no mark on the dataset, so only the stack can tell. It is asked only whether to refuse.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from types import FrameType
from typing import ParamSpec

from torch.utils.data import default_collate

from ..distributed.rank import Rank

P = ParamSpec("P")

_OWN_ORDER = "it divides and orders the samples itself: see shuffle=, weights=, batch_limit= and store.subset()"
_INSTEAD = {
    "dataset": "pass the store as the first argument",
    "collate_fn": "use collate=",
    "drop_last": 'use tail="drop"',
    "pin_memory": 'use device="cuda", which copies through pinned memory',
    "pin_memory_device": "use device=",
    "sampler": _OWN_ORDER,
    "batch_sampler": _OWN_ORDER,
    "generator": "use seed=",
    "prefetch_factor": "memory= decides how far it reads ahead",
    "persistent_workers": "leave it out: workers that are slow to start are kept by themselves",
    "worker_init_fn": "leave it out: the generators are seeded for each batch",
    "multiprocessing_context": "workers start by multiprocessing's start method",
    "timeout": "leave it out: a worker that dies is an error at once",
    "in_order": "leave it out: batches always come in order",
    "num_replicas": "use world_size=",
}


def explains_loader_arguments(function: Callable[P, None]) -> Callable[P, None]:
    @wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> None:
        if len(arguments) > 2:
            raise TypeError("ShardDataset takes all but the store by name, as in ShardDataset(store, batch_size=32)")
        for name in options.keys() & _INSTEAD.keys():
            raise TypeError(f"unlike a DataLoader, ShardDataset takes no {name}=: {_INSTEAD[name]}")
        function(*arguments, **options)

    return checked


def callers(module: str | None = None) -> Iterator[FrameType]:
    """Yield the frames on the stack, or those of one module."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if module in (None, frame.f_globals.get("__name__")):
            yield frame


def refuse_second_sharding(rank: Rank | None) -> None:
    if rank and rank.world > 1 and any(callers("accelerate.data_loader")):
        raise ValueError(
            "Accelerate is dividing a ShardDataset among ranks that has divided itself already, which would lose "
            "most of the data. Do not pass its DataLoader to accelerator.prepare(): iterate the dataset directly. "
            "Where that is not up to you, pass rank=0, world_size=1, and leave the dividing to Accelerate."
        )


def refuse_batches_of_one_batch(dataset: object) -> None:
    for frame in callers("torch.utils.data._utils.fetch"):
        fetcher, indices = frame.f_locals.get("self"), frame.f_locals.get("possibly_batched_index")
        collate, given = getattr(fetcher, "collate_fn", None), getattr(fetcher, "dataset", None)
        collator = getattr(collate, "data_collator", collate)  # the Trainer wraps it, and Accelerate the dataset
        by_trainer = str(getattr(collator, "__module__", "")).startswith("transformers.") and isinstance(indices, list)
        if by_trainer and (given is dataset or getattr(given, "__dict__", {}).get("dataset") is dataset):
            raise ValueError(
                "this ShardDataset yields whole batches, which transformers would batch again. Use "
                "`class Trainer(shardstore.TrainerMixin, transformers.Trainer)`, with the mixin first."
            )
        if collate is default_collate and indices == [None] and given is dataset:
            raise ValueError(
                "this ShardDataset yields whole batches, and a DataLoader's default batch_size=1 would add an axis "
                "to each. Use DataLoader(data, batch_size=None), or iterate the dataset directly."
            )


def refuse_skipping() -> None:
    if any(frame.f_code.co_name == "skip_first_batches" for frame in callers("accelerate.data_loader")):
        raise ValueError(
            "skip_first_batches would build another loader, with another order. A ShardDataset resumes by itself, and "
            "reads nothing twice: use data.load_state_dict(state) or accelerator.register_for_checkpointing(data). "
            "For transformers' Trainer, use shardstore.TrainerMixin."
        )
