"""Promise 12: the right result, or a refusal with the way out. Ranks that disagree are in tests/distributed."""

import pytest
from torch.utils.data import DataLoader

from shardstore import ShardDataset
from tests.stores import ids_of
from tests.stream.jobs import SHUFFLED

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def test_dropping_a_whole_epoch_is_refused(rows, monkeypatch):
    for options in ({"batch_size": 102}, {"batch_size": 51, "rank": 0, "world_size": 2}):
        with pytest.raises(ValueError, match="101 samples, and one step takes 102"):
            ShardDataset(rows, tail="drop", **options)
    data = ShardDataset(rows, batch_size=101, tail="drop")
    assert len(list(data)) == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    for use in (len, lambda data: next(iter(data))):
        with pytest.raises(ValueError, match="every epoch empty"):
            use(data)


def test_a_dataset_zipped_with_itself_gives_two_orders(rows):
    data, reference = (ShardDataset(rows, batch_size=8, **SHUFFLED) for _ in range(2))
    for _ in range(2):
        assert list(map(ids_of, zip(*zip(data, data)))) == [ids_of(reference), ids_of(reference)]


def test_a_loader_that_would_add_an_axis_is_refused(rows):
    with pytest.raises(ValueError, match="batch_size=None"):
        next(iter(DataLoader(ShardDataset(rows, batch_size=4))))
    assert next(iter(DataLoader(ShardDataset(rows))))["id"].shape == (1,)
    assert len(next(iter(DataLoader(ShardDataset(rows, batch_size=4), collate_fn=list)))) == 1


def test_zipped_loaders_are_refused_since_they_would_pair_each_batch_with_itself(rows):
    loader = DataLoader(ShardDataset(rows, batch_size=8, **SHUFFLED), batch_size=None, num_workers=1)
    with pytest.raises(RuntimeError, match="made together"):
        list(zip(loader, loader))
