"""A ShardDataset inside torch's DataLoader."""

import copy
import multiprocessing
import time
import warnings
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstore import ShardDataset
from tests import launch
from tests.stores import ids_of, numbered
from tests.stream.jobs import SHUFFLED, ranks, take

pytestmark = [pytest.mark.filterwarnings("ignore:This DataLoader will create"), pytest.mark.timeout(200)]


def strict(_):
    warnings.simplefilter("error", UserWarning)


def pair(rows, **options):
    """Return a dataset, and the first three epochs of one like it."""
    data, reference = (ShardDataset(rows, rank=1, world_size=2, **SHUFFLED | options) for _ in range(2))
    return data, [ids_of(reference) for _ in range(3)]


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ({"num_workers": 0}, {"batch_size": 8}),
        ({"num_workers": 3}, {"batch_size": 8}),
        ({"num_workers": 3}, {"batch_size": 40, "num_workers": 2}),
        ({"num_workers": 2}, {"shuffle": False, "tail": "exact"}),
        ({"num_workers": 2, "persistent_workers": True}, {"batch_limit": {"x": 1500}}),
        ({"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}, {"batch_size": 8}),
    ],
)
def test_the_batches_are_the_same_and_set_epoch_reaches_the_workers(rows, loader, options):
    data, epochs = pair(rows, **options)
    loader = DataLoader(data, batch_size=None, **loader)
    for epoch in (2, 0, 1):
        data.set_epoch(epoch)
        next(iter(loader))
        data.set_epoch(epoch)
        assert ids_of(loader) == epochs[epoch]
        assert len(loader) == len(epochs[epoch])
    assert ids_of(loader) == epochs[2]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaded_position_serves_one_pass_of_any_number_of_workers(rows, persistent):
    (data, epochs), (saved, _) = pair(rows, batch_size=4), pair(rows, batch_size=4)
    take([saved], 3)
    data.load_state_dict(saved.state_dict())
    data.set_epoch(0)
    loader = DataLoader(data, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert ids_of(islice(loader, 1)) == epochs[0][3:4]
    assert ids_of(loader) == epochs[0][3:]
    assert ids_of(DataLoader(data, batch_size=None, num_workers=3)) == epochs[1]
    assert ids_of(data) == epochs[2]


def test_the_parent_gives_no_wrong_position(rows):
    data, _ = pair(rows, batch_size=8)
    next(iter(DataLoader(data, batch_size=None, num_workers=1)))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot know its position"):
            data.state_dict()
        data.set_epoch(0)
    data.set_epoch(1)
    assert data.state_dict()["epoch"] == 1


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}])
def test_epochs_advance_through_workers_and_a_look_changes_nothing(rows, options):
    data, reference = (ShardDataset(rows, rank=1, world_size=2, batch_size=3, **SHUFFLED) for _ in range(2))
    loader = DataLoader(data, batch_size=None, num_workers=2, **options)
    for source in (loader, loader, data, loader):
        torch.manual_seed(0)  # so the loader's own seed cannot tell its passes apart
        kept = iter(source)
        next(kept)
        torch.manual_seed(0)
        assert ids_of(islice(source, len(data))) == ids_of(reference)
    assert ids_of(copy.deepcopy(data)) == ids_of(reference)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loop_that_keeps_leaving_workers_early_gets_new_orders_or_an_error(rows, persistent):
    data, reference = (ShardDataset(rows, batch_size=2, **SHUFFLED) for _ in range(2))
    firsts = [ids_of(reference)[:5] for _ in range(3)]
    loader = DataLoader(data, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert [ids_of(islice(loader, 5)) for _ in range(3)] == firsts
    data, _ = pair(rows, batch_size=2)
    loader = DataLoader(data, batch_size=None, num_workers=1, persistent_workers=persistent)
    with pytest.raises(RuntimeError, match="set_epoch"):
        [next(iter(loader)) for _ in range(4)]


@pytest.mark.filterwarnings("ignore:Length of IterableDataset", "ignore:.set_vital")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [3, 13, 14])  # 13 is the last batch, and 14 the loop's end
def test_a_stateful_loader_resumes_and_goes_on_to_the_next_epochs(rows, workers, done):
    def new():
        return StatefulDataLoader(pair(rows, batch_size=4)[0], batch_size=None, num_workers=workers)

    (_, epochs), first, second = pair(rows, batch_size=4), new(), new()
    list(first)
    list(islice(first, done))
    second.load_state_dict(first.state_dict())
    if done == 3:
        next(iter(second))
    rest = ids_of(second)
    while len(rest) < 13:
        rest += ids_of(second)
    assert rest == epochs[1][done:] + epochs[2]


def test_a_wrapper_that_starts_over_gets_the_next_epochs(rows):
    data, epochs = pair(rows, batch_size=9)

    class Thrice(IterableDataset):
        def __iter__(self):
            return chain(data, data, data)

    assert ids_of(DataLoader(Thrice(), batch_size=None, num_workers=2)) == list(chain(*epochs))


@pytest.mark.parametrize("built_in_worker", [False, True])
def test_a_wrapper_may_choose_the_epochs_inside_the_workers(rows, built_in_worker):
    data, epochs = pair(rows, batch_size=9)

    class Epochs(IterableDataset):
        def __iter__(self):
            inner = ranks(rows, 2, batch_size=9, **SHUFFLED)[1] if built_in_worker else data
            for epoch in range(3):
                inner.set_epoch(epoch)
                yield from inner

    loader = DataLoader(Epochs(), batch_size=None, num_workers=2, worker_init_fn=strict)
    assert ids_of(loader) == [ids for epoch in epochs for ids in epoch]


def test_forked_ranks_do_not_share_an_epoch(rows):
    (data,) = ranks(rows, 1, batch_size=8, **SHUFFLED)

    def rank(epoch):
        if epoch:
            data.set_epoch(epoch)
        list(DataLoader(data, batch_size=None, num_workers=1))

    for epoch in (0, 5):
        process = multiprocessing.get_context("fork").Process(target=rank, args=(epoch,))
        process.start()
        process.join(60)
        assert process.exitcode == 0
    assert data.state_dict()["epoch"] == 0


@pytest.mark.filterwarnings("ignore:.set_vital")
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_look_changes_nothing_though_the_workers_read_the_whole_epoch_for_it(rows, kind, persistent):
    (data, epochs), (saved, _) = pair(rows, batch_size=13), pair(rows, batch_size=13)
    take([saved], 1)
    data.load_state_dict(saved.state_dict())
    loader = kind(data, batch_size=None, num_workers=2, persistent_workers=persistent, prefetch_factor=4)
    for expected in (epochs[0][1:], epochs[1]):
        kept = iter(loader)
        next(kept)
        time.sleep(0.2)
        assert ids_of(loader) == expected


def test_looks_from_inside_a_loop_over_workers_change_nothing(rows):
    data, epochs = pair(rows, batch_size=8)
    loader = DataLoader(data, batch_size=None, num_workers=2)
    for expected in epochs[:2]:
        assert ids_of(batch for batch in loader if next(iter(data))) == expected


def test_a_loader_that_joins_samples_ends_its_epoch_at_its_last_batch(rows):
    data, epochs = pair(rows, tail="exact")
    loader = DataLoader(data, batch_size=8, num_workers=2)
    assert sum(len(batch["id"]) for batch in islice(loader, 8)) == len(data)
    assert ids_of(data) == epochs[1]


class Wrapper(IterableDataset):
    def __init__(self, *parts, delay=0):
        self.parts, self.delay = parts, delay

    def __iter__(self):
        time.sleep(self.delay * get_worker_info().id)
        for part in self.parts:
            yield from part


@pytest.mark.parametrize("persistent", [False, True])
def test_datasets_inside_another_move_on_together_though_a_worker_is_late(rows, persistent):
    (one, epochs), (other, others) = pair(rows, batch_size=9), pair(rows, batch_size=26, seed=1)
    wrapper = Wrapper(one, other, delay=0.1)  # the second worker begins a look when the loop has left it
    loader = DataLoader(wrapper, batch_size=None, num_workers=2, persistent_workers=persistent)
    for epoch in range(2):
        next(iter(loader))
        assert ids_of(islice(loader, len(one) + len(other))) == epochs[epoch] + others[epoch]
    one.set_epoch(0)
    assert ids_of(loader) == epochs[0] + others[2]


@pytest.mark.filterwarnings("ignore:.set_vital")
def test_a_wrapper_that_passes_states_on_resumes_before_each_persistent_worker_has_given_a_batch(rows):
    def new():
        wrapper = Wrapper(data := pair(rows, batch_size=9)[0])
        wrapper.state_dict, wrapper.load_state_dict = data.state_dict, data.load_state_dict
        return StatefulDataLoader(wrapper, batch_size=None, num_workers=2, persistent_workers=True)

    (_, epochs), first, second = pair(rows, batch_size=9), new(), new()
    list(first), next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [ids_of(second), ids_of(second)] == [epochs[1][1:], epochs[2]]


def test_a_worker_goes_on_after_an_error(rows):
    data = ShardDataset(rows, batch_size=20, transform=lambda batch: int(batch["id"][0]) // bool(batch["id"][0] - 20))
    batches = iter(DataLoader(data, batch_size=None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [40, 60, 80, 91]


def test_a_look_from_inside_a_loop_over_workers_gives_no_position(rows):
    data, _ = pair(rows, batch_size=8)
    for _ in islice(DataLoader(data, batch_size=None, num_workers=1), 3):
        next(iter(data))
        with pytest.raises(RuntimeError, match="cannot know its position"):
            data.state_dict()


WITHOUT_PRIVATE_NAMES = """
import sys
from torch.utils.data import DataLoader, dataloader

base = dataloader._BaseDataLoaderIter
del dataloader._BaseDataLoaderIter
import shardstore

def ids(batches):
    return [batch["id"].tolist() for batch in batches]

data = shardstore.ShardDataset(sys.argv[1], batch_size=30, shuffle=True, num_workers=1)
epochs = [ids(data), ids(data)]
print([name for name in sys.modules if name.endswith(("epochs.channel", "epochs.loader", "epochs.worker"))])

base.__getattr__ = lambda self, name: renamed.__get__(self) if name == "_next_index" else super(base, self).name
renamed = base._next_index
del base._next_index
loader = DataLoader(data := shardstore.ShardDataset(sys.argv[1], batch_size=30, shuffle=True), None, num_workers=1)
assert ids(loader) == epochs[0]
data.set_epoch(1)
assert ids(loader) == epochs[1]
"""


def test_nothing_is_loaded_for_workers_until_there_are_any_and_another_torch_needs_only_set_epoch(tmp_path):
    numbered(tmp_path, 101)
    done = launch.python("-c", WITHOUT_PRIVATE_NAMES, tmp_path, warm=launch.TORCH)
    assert (done.stdout, done.stderr.count("stays in one epoch")) == ("[]\n", 1)
