"""Promise 6: the same batches follow a state, and on other ranks no sample is skipped or repeated."""

import json

import pytest

import shardstore
from shardstore import ShardDataset
from tests.stores import ids_of, numbered
from tests.stream.jobs import SHUFFLED, flat, ranks, state_of, take

OPTIONS = [
    {"batch_size": 8},
    {"batch_size": 8, **SHUFFLED},
    {"batch_size": 8, "tail": "drop", **SHUFFLED},
    {"batch_limit": {"x": 1700}, **SHUFFLED},
    {"batch_size": 16, "num_workers": 2, **SHUFFLED},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_the_same_batches_follow_from_every_step(rows, options):
    (_, data), batches, states = ranks(rows, 2, **options), [], []
    states.append(data.state_dict())
    for _ in range(2):
        for batch in data:
            batches += ids_of([batch])
            states.append(data.state_dict())
    for done, state in enumerate(states[: len(data) + 2]):
        _, resumed = ranks(rows, 2, state, **options)
        assert resumed.state_dict() == state
        rest = ids_of(resumed)
        assert rest + (ids_of(resumed) if done < len(data) else []) == batches[done:]


@pytest.mark.parametrize("options", [options for options in OPTIONS if "tail" not in options])
def test_an_epoch_is_finished_on_3_then_5_then_1_then_2_ranks(rows, options):
    options = options | {"batch_size": 4}
    state, shares = None, []
    for world, steps in ((3, 2), (5, 1), (1, 3), (2, None)):
        datasets = ranks(rows, world, state, **options)
        shares += take(datasets, steps)
        state = state_of(datasets)
        assert len(json.dumps(state)) < 600
    assert flat(shares) == list(range(101))
    assert len(shares[-1]) == len(shares[-2])
    assert flat(take(datasets)) == list(range(101))


def test_reading_ahead_for_a_device_does_not_count(rows):
    plain, moved = (ShardDataset(rows, batch_size=30, device=device) for device in (None, "meta"))
    assert [moved.state_dict() for _ in moved] == [plain.state_dict() for _ in plain]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_failed_does_not_count(rows, workers):
    data = ShardDataset(rows, batch_size=10, num_workers=workers, transform=lambda b: 1 // int(b["id"][0] - 30))
    with pytest.raises(ZeroDivisionError):
        list(data)
    (resumed,) = ranks(rows, 1, data.state_dict(), batch_size=10)
    assert ids_of(resumed)[0][0] == 30


def test_a_loop_with_set_epoch_neither_replays_nor_loses_an_epoch(rows):
    def run(data, first):
        for epoch in range(first, 3):
            data.set_epoch(epoch)
            for batch in data:
                yield epoch, ids_of([batch]), data.state_dict()

    whole = list(run(ShardDataset(rows, batch_size=40, **SHUFFLED), 0))
    for done, (epoch, _, state) in enumerate(whole, 1):
        for first in (epoch, epoch + 1) if done % 3 == 0 else (epoch,):
            assert list(run(*ranks(rows, 1, state, batch_size=40, **SHUFFLED), first)) == whole[done:]


def test_a_rank_with_a_step_less_has_the_same_state(rows):
    datasets = ranks(rows[:7], 3, tail="exact")
    take(datasets, 2)
    resumed = ranks(rows[:7], 3, state_of(datasets), tail="exact")
    assert take(resumed) == [[[2]], [], []]
    assert state_of(resumed)["ended"]
    assert flat(take(resumed)) == list(range(7))


def test_a_state_of_another_order_is_refused_with_what_differs(rows, tmp_path):
    state = ShardDataset(rows, **SHUFFLED).state_dict()
    for store, changes, message in [
        (rows, {"seed": 1}, "seed is 0 in the state and 1 here"),
        (rows, {"shuffle": False}, "shuffle is True in the state and False here"),
        (rows, {"shuffle_window": 99}, "shuffle_window is 16000"),
        (rows[::-1], {}, "store is"),
        (numbered(tmp_path / "other", 101), {}, "store is"),
    ]:
        with pytest.raises(ValueError, match=message):
            ShardDataset(store, **SHUFFLED | changes).load_state_dict(state)


def test_other_fields_are_refused_only_where_they_change_the_batches(tmp_path):
    numbered(tmp_path / "store", 50)
    narrow = shardstore.open(tmp_path / "store", fields=["id"])
    counted, limited = (ShardDataset(tmp_path / "store", batch_size=9, batch_limit=b) for b in (None, {"bytes": 200}))
    take([counted, limited], 1)
    assert take(ranks(narrow, 1, counted.state_dict(), batch_size=9), 1) == [[list(range(9, 18))]]
    with pytest.raises(ValueError, match=r"fields is None in the state and \['id'\] here"):
        ranks(narrow, 1, limited.state_dict(), batch_size=9, batch_limit={"bytes": 200})


def test_what_is_not_a_state_is_refused(rows):
    data = ShardDataset(rows)
    state = data.state_dict()
    with pytest.raises(TypeError, match="not a str"):
        data.load_state_dict(json.dumps(state))
    with pytest.raises(ValueError, match="Upgrade"):
        data.load_state_dict({"version": 3})
    for wrong in ({}, {"data": state}, state | {"epoch": -1}, state | {"legs": [{}]}, state | {"legs": 3}):
        with pytest.raises(ValueError, match="not a state"):
            data.load_state_dict(wrong)
