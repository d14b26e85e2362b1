"""Promise 13: the caller's stack, names and heap choose no result."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from shardstore import ShardDataset
from tests.stores import ids_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def among_a_loaders_names(work):
    class DataLoader:
        def __init__(self, possibly_batched_index=(None,)):
            self.dataset = self.fetch()

        def fetch(self):
            return work()

    return DataLoader().dataset


def without_the_collector(work):
    gc.disable()
    try:
        return work()
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_gives_the_same_wherever_it_is_written(rows, workers):
    def loop():
        data = ShardDataset(rows, batch_size=20, shuffle=True)
        loader = DataLoader(data, batch_size=None, num_workers=workers)
        return [ids_of(islice(loader, steps)) for steps in (1, 3, None)], ids_of(islice(data, 2)), data.state_dict()

    expected = loop()
    assert expected[2]["epoch"] == 2
    for place in (on_a_thread, among_a_loaders_names, without_the_collector):
        assert place(loop) == expected
