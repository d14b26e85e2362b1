"""All ranks of a job in one process. Streaming needs no communication, so they behave as real ones do."""

import json
from itertools import chain, islice

from shardstore import ShardDataset
from tests.stores import ids_of

SHUFFLED = {"shuffle": True, "shuffle_window": "16kB"}  # several windows for each rank of the `rows` fixture


def ranks(store, world, state=None, **options):
    datasets = [ShardDataset(store, rank=rank, world_size=world, **options) for rank in range(world)]
    for data in datasets if state else ():
        data.load_state_dict(state)
    return datasets


def take(datasets, steps=None):
    """Return the ids of each rank's next batches."""
    return [ids_of(islice(data, steps)) for data in datasets]


def flat(shares):
    return sorted(chain.from_iterable(chain(*shares)))


def state_of(datasets):
    """Return the ranks' common state, as it comes back from a file."""
    (text,) = {json.dumps(data.state_dict()) for data in datasets}
    return json.loads(text)
