"""Ranks, tails, epochs and the shuffle."""

import copy
import pickle
import sys
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardstore
from shardstore import ShardDataset
from tests.stores import ids_of, numbered
from tests.stream.jobs import SHUFFLED, flat, ranks, take


@pytest.mark.parametrize("options", [{}, SHUFFLED])
def test_101_samples_reach_2_ranks_in_equal_steps(rows, options):
    datasets = ranks(rows, 2, batch_size=16, **options)
    shares = take(datasets)
    assert flat(shares) == list(range(101))
    assert [[len(batch) for batch in share] for share in shares] == [[16, 16, 10, 9], [16, 16, 9, 9]]
    assert [(len(data), data.num_samples) for data in datasets] == [(4, 101)] * 2


@pytest.mark.parametrize("options", [{}, SHUFFLED])
def test_7_whole_batches_on_3_ranks(rows, options):
    datasets = ranks(rows[:7], 3, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shares, _ = take(datasets), take(datasets)
    assert [str(warning.message).count("2 of them repeat") for warning in caught] == [1] * 3
    assert caught[0].filename.endswith("stores.py")
    assert ([len(share) for share in shares], set(flat(shares))) == ([3, 3, 3], set(range(7)))
    exact = take(ranks(rows[:7], 3, tail="exact", **options))
    assert ([len(share) for share in exact], flat(exact)) == ([3, 2, 2], list(range(7)))
    assert [len(share) for share in take(ranks(rows[:7], 3, tail="drop", **options))] == [2, 2, 2]


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"batch_limit": {"bytes": 99}}, SHUFFLED])
def test_an_empty_store_has_empty_epochs(rows, options):
    data = ShardDataset(rows[:0], **options)
    assert (len(data), list(data), list(data), data.state_dict()["epoch"]) == (0, [], [], 1)


def test_what_is_dropped_changes_each_epoch(rows):
    datasets = ranks(rows, 3, batch_size=10, tail="drop", **SHUFFLED)
    dropped = [frozenset(range(101)) - set(flat(take(datasets))) for _ in range(6)]
    assert len(set(dropped)) == 6
    assert {len(samples) for samples in dropped} == {11}


def test_epochs_advance_at_the_last_batch_and_a_look_changes_nothing(rows):
    data, reference = (ShardDataset(rows, batch_size=40, **SHUFFLED) for _ in range(2))
    epochs = [ids_of(reference) for _ in range(4)]
    assert take([data], 1) == [epochs[0][:1]]
    assert take([data], 3) == [epochs[0]]  # never exhausted
    assert ids_of(data) == epochs[1]
    unstarted = iter(data)
    data.sampler.set_epoch(3)
    assert ids_of(unstarted) == epochs[3]
    running = iter(data)
    next(running)
    data.set_epoch(0)
    list(running)
    assert ids_of(data) == epochs[0]


def twins(rows, **options):
    """Return a dataset, and the first epochs of one like it."""
    data, reference = (ShardDataset(rows, **{"batch_size": 10} | SHUFFLED | options) for _ in range(2))
    return data, [ids_of(reference) for _ in range(5)]


@pytest.mark.parametrize(
    ("lengths", "wanted"),
    [
        ([3, 3, 3], [0, 1, 2]),
        ([1, 1, 1, 1], [0, 0, 1, 2]),
        ([1, 3, 1, 3, 1, None, 1, None], [0, 0, 1, 1, 2, 2, 3, 3]),
        ([0, 1, 0, None], [0, 0, 0, 0]),
    ],
)
def test_one_process_that_leaves_early_gets_new_orders(rows, lengths, wanted):
    (data, epochs), kept = twins(rows), []
    for length, epoch in zip(lengths, wanted):
        kept.append(iter(data))
        assert ids_of(islice(kept[-1], length)) == epochs[epoch][:length]


def test_one_of_several_ranks_stays_in_step_or_asks_for_set_epoch(rows, monkeypatch):
    data, epochs = twins(rows, rank=1, world_size=2)
    take([data], 1), take([data], 3)
    assert ids_of(data) == epochs[0]
    take([data], 3), take([data], 3)
    with pytest.raises(RuntimeError, match=r"leaving epoch 1 early.*set_epoch"):
        take([data], 3)
    for epoch in range(4):
        data.set_epoch(epoch)
        assert take([data], 3) == [epochs[epoch][:3]]
    unshuffled = ranks(rows, 2, batch_size=2)
    assert [take(unshuffled, 2)[0] for _ in range(5)] == [[[0, 1], [2, 3]]] * 5
    monkeypatch.setenv("WORLD_SIZE", "2")  # processes that share one model
    data, epochs = twins(rows, rank=0, world_size=1)
    take([data], 3)
    assert ids_of(data) == epochs[0]


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("choose", [False, True])
@pytest.mark.parametrize("left", [3, 1, 0])
def test_a_look_keeps_a_loaded_position(rows, world, choose, left):
    (data, epochs), (saved, _) = (twins(rows, rank=0, world_size=world) for _ in range(2))
    done = len(data) - left
    take([saved], done)
    data.load_state_dict(saved.state_dict())
    next(iter(data))
    if choose:
        data.set_epoch(0)
        assert data.state_dict() == saved.state_dict()
    if left or choose:
        assert ids_of(data) == epochs[0][done:]
    assert ids_of(data) == epochs[1]


@pytest.mark.parametrize("world", [1, 2])
def test_looks_from_inside_a_loop_change_neither_its_state_nor_its_epochs(rows, world):
    data, epochs = twins(rows, rank=0, world_size=world)
    for epoch in epochs[:2]:
        seen = []
        for batch in data:
            seen += ids_of([batch])
            if len(seen) < len(epoch):
                state = data.state_dict()
                next(iter(data))
                assert data.state_dict() == state
        assert seen == epoch


def test_an_old_iterator_that_ends_does_not_turn_the_epoch_back(rows):
    data, epochs = twins(rows)
    old = iter(data)
    next(old)
    assert [ids_of(data), ids_of(data), ids_of(old), ids_of(data)] == [*epochs[:2], epochs[0][1:], epochs[2]]


def test_batches_of_a_sorted_table_are_mixed_in_every_window(tmp_path):
    store = numbered(tmp_path / "store", 200_000, shard_size="1MB")
    batches = ids_of(ShardDataset(store, batch_size=2000, shuffle=True, shuffle_window="2MB"))
    distances = [abs(np.bincount(np.array(ids) // 20_000, minlength=10) / 2000 - 0.1).sum() / 2 for ids in batches]
    assert np.mean(distances) < 0.045  # a full permutation gives 0.027, and independently drawn blocks 0.08


@pytest.mark.parametrize("options", [{}, SHUFFLED])
def test_subsets_and_lists_of_stores_stream_like_any_store(rows, tmp_path, options):
    train, test = rows.random_split([0.8, 0.2], seed=1)
    numbered(tmp_path / "a", 30, width=200)
    numbered(tmp_path / "b", 20, width=200, format="webdataset")
    both = shardstore.open([tmp_path / "a", tmp_path / "b"])
    for store in (train, test, train[5:40], rows[13:77], rows[::-1], rows.subset([5, 99, 5, 0, 5, 42, 7]), both):
        wanted = [int(sample["id"]) for sample in store]
        shares = take(ranks(store, 3, batch_size=4, **options))
        assert flat(shares) == sorted(wanted)
        assert len({len(share) for share in shares}) == 1
        assert options or [n for share in shares for batch in share for n in batch] == wanted


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_a_copy_goes_on_by_itself(rows, clone):
    data = ShardDataset(rows, batch_size=40, **SHUFFLED)
    list(data)
    twin = clone(data)
    second = ids_of(twin)
    twin.set_epoch(9)
    assert ids_of(data) == second


def test_ranks_are_looked_up_at_every_len_and_pass(rows, monkeypatch):
    data = ShardDataset(rows, batch_size=10)
    assert len(data) == 11
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="cannot tell its share"):
        len(data)
    monkeypatch.setenv("RANK", "3")
    assert (len(data), ids_of(data)[-1][-1]) == (3, 100)
    assert len(ShardDataset(rows, batch_size=10, rank=0, world_size=1)) == 11
    monkeypatch.setenv("RANK", "4")
    with pytest.raises(ValueError, match="below world_size"):
        next(iter(data))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2.5}, TypeError, "batch_size"),
        ({"tail": "pad"}, ValueError, "tail must be"),
        ({"tail": "drop", "batch_limit": {"x": 999}}, ValueError, "fixed batch_size"),
        ({"batch_limit": 5}, TypeError, "mapping"),
        ({"batch_limit": {}}, ValueError, "at least one"),
        ({"batch_limit": {"x": 0}}, ValueError, "at least 1"),
        ({"batch_limit": {"nodes": 9}}, ValueError, r"cannot count 'nodes'.*\['x'\]"),
        ({"batch_limit": {"id": 9}}, ValueError, "cannot count 'id'"),
        ({"rank": 1}, ValueError, "go together"),
        ({"rank": 2, "world_size": 2}, ValueError, "below world_size"),
        ({"seed": None}, TypeError, "seed"),
        ({"shuffle_window": "lots"}, ValueError, "shuffle_window"),
        ({"transform": "f"}, TypeError, "transform"),
        ({"collate": list}, ValueError, "collate needs"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"device": "abacus"}, ValueError, "not a torch device"),
    ],
)
def test_a_wrong_argument_is_named(rows, options, error, message):
    with pytest.raises(error, match=message):
        ShardDataset(rows, **options)


def test_ranks_that_all_stop_with_the_shortest_share_stay_in_step(rows):
    datasets, references = (ranks(rows, 2, batch_size=1, tail="exact", **SHUFFLED) for _ in range(2))
    assert [len(data) for data in datasets] == [51, 50]
    for _ in range(4):
        assert [ids_of(islice(data, 50)) for data in datasets] == [ids_of(data)[:50] for data in references]


def test_a_chosen_position_outlasts_a_few_looks_but_not_a_loop_of_them(rows):
    data, reference = (ShardDataset(rows, batch_size=8, shuffle=True) for _ in range(2))
    for each in (data, reference):
        each.set_epoch(4)
    for _ in range(3):
        next(iter(data))
    assert ids_of(data) == ids_of(reference)
    data.set_epoch(4)
    assert len({tuple(next(iter(data))["id"].tolist()) for _ in range(20)}) > 10


@pytest.mark.parametrize(("world", "inner"), [(1, [2]), (1, [3, 1, 2]), (1, [None, None]), (2, [2]), (2, [None])])
def test_an_inner_pass_gives_the_position_back_to_the_loop(rows, world, inner):
    data, epochs = twins(rows, rank=0, world_size=world)
    seen = []
    for batch in data:
        seen += ids_of([batch])
        state = data.state_dict()
        for steps in inner * (len(seen) > 1 or all(inner)):  # a whole pass at the first batch would warn
            ids_of(islice(data, steps))
            assert data.state_dict() == state
    assert (seen, data.state_dict()) == (epochs[0], state)


def test_an_inner_pass_has_the_position_while_it_is_open_and_set_epoch_may_surround_it(rows):
    data, _ = twins(rows)
    for _ in islice(data, 3):
        state = data.state_dict()
        data.set_epoch(9)
        next(inner := iter(data))
        assert data.state_dict()["epoch"] == 9
        inner.close()
        data.set_epoch(0)
        assert data.state_dict() == state
    assert data.state_dict() == state


def test_a_kept_look_is_told_of_and_does_not_hold_the_state_for_good(rows):
    data, _ = twins(rows)
    next(kept := iter(data))
    first = data.state_dict()
    list(data)
    with pytest.warns(UserWarning, match="still open at its batch 1"):
        assert data.state_dict() == first
    list(data)
    assert (data.state_dict()["epoch"], data.state_dict()["ended"]) == (1, True)
    next(kept := iter(data))
    list(data)
    del kept
    assert (data.state_dict()["epoch"], data.state_dict()["ended"]) == (2, True)


def test_an_iterator_that_stands_still_through_three_epochs_is_told_of(rows):
    data, _ = twins(rows)
    list(islice(kept := iter(data), 2))
    take([data] * 3)
    with pytest.warns(UserWarning, match="still open at its batch 2"):
        assert data.state_dict()["epoch"] == 0
    kept.close()
    assert data.state_dict()["epoch"] == 3


def failing_at(steps, epoch, error):
    """Return a transform that raises once for each of these steps."""
    firsts = {epoch[step][0] for step in steps}

    def transform(batch):
        if (first := int(batch["id"][0])) in firsts:
            firsts.remove(first)
            raise error
        return batch

    return transform


@pytest.mark.parametrize(("workers", "error"), [(0, OSError), (0, StopIteration), (1, OSError), (0, KeyboardInterrupt)])
def test_an_iterator_goes_on_after_an_error_and_repeats_what_was_interrupted(rows, workers, error):
    epochs, bad = twins(rows)[1], [0, 4, 5, 10]
    data = ShardDataset(
        rows, batch_size=10, num_workers=workers, transform=failing_at(bad, epochs[0], error), **SHUFFLED
    )
    batches, seen, errors = iter(data), [], 0
    while True:
        before = data.state_dict()
        try:
            seen += ids_of([next(batches)])
        except StopIteration:
            break
        except (OSError, RuntimeError, KeyboardInterrupt):
            errors += 1
            assert data.state_dict() == before
    lost = [] if error is KeyboardInterrupt else bad
    assert (seen, errors) == ([ids for step, ids in enumerate(epochs[0]) if step not in lost], 4)
    assert (data.stats["batches"], data.stats["samples"]) == (len(seen), sum(map(len, seen)))
    assert (next(batches, None), ids_of(islice(data, 1))) == (None, epochs[1][:1])


def test_an_iterator_that_cannot_begin_raises_again(rows, monkeypatch):
    batches = iter(ShardDataset(rows, batch_size=10))
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "4")
        for _ in range(2):
            with pytest.raises(ValueError, match="cannot tell its share"):
                next(batches)
    assert flat([ids_of(batches)]) == list(range(101))


@pytest.mark.filterwarnings("ignore:.*of them repeat")
@pytest.mark.parametrize("options", [{}, {"batch_size": 7}, {"global_batch_size": 10}, {"batch_limit": {"x": 900}}])
def test_samples_are_counted_at_every_step(rows, options):
    (*_, data), seen = ranks(rows, 3, **SHUFFLED | options), 0
    for batch in data:
        seen += batch["id"].numel()
        assert data.stats["samples"] == seen
    assert data.stats["samples"] == seen


def test_the_iterator_makes_four_calls_for_a_batch(rows):
    batches, calls = iter(ShardDataset(rows, batch_size=2, shuffle=True)), []
    next(batches)
    files = ("epochs", "dataset.py", "stats.py", "agreement.py")

    def count(frame, event, _):
        if event in ("call", "c_call") and set(files) & set(Path(frame.f_code.co_filename).parts[-2:]):
            calls.append(frame.f_code.co_name)

    sys.setprofile(count)
    try:
        list(islice(batches, 40))
    finally:
        sys.setprofile(None)
    assert 40 <= len([name for name in calls if name not in ("count_read", "__iter__")]) <= 4 * 40
