"""What code that was written for a DataLoader passes, and what to do here in its place."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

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
    "worker_init_fn": "leave it out: workers' generators are seeded for each batch",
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
