"""Wide tables, appends, subsets and splits cost what their bytes cost. Reads and chunks are counted, never timed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardstore
from shardstore import ShardDataset
from shardstore.base.permutations import derive_key, permutation
from shardstore.base.selection import Bitset, set_bits
from shardstore.plan.partition import CountedShares
from shardstore.read import load
from shardstore.store.store import view_of
from tests.stores import ids_of, numbered
from tests.tree.test_choices import calls_of, size_of
from tools.bench.plan import counting_reads


@pytest.fixture
def reads():
    with counting_reads() as found:
        yield found


def table(path, columns, rows, parts=1, **options):
    values = np.random.default_rng(0).random((columns, rows), np.float32)
    for number, part in enumerate(np.split(values, parts, axis=1)):
        with shardstore.Writer(path, append=number > 0, **options) as writer:
            writer.add_rows({f"c{n}": column for n, column in enumerate(part)})
    return shardstore.open(path)


def test_a_wide_table_is_about_the_size_of_its_values_and_is_read_once(tmp_path, reads, format):
    store = table(tmp_path, 600, 300, format=format)
    assert size_of(tmp_path) < 2 * 600 * 300 * 4
    assert sum(len(batch["c0"]) for batch in ShardDataset(store, batch_size=64, shuffle=True)) == 300
    assert sum(size for _, size in reads) < 1.1 * size_of(tmp_path)


@pytest.mark.parametrize("columns", [1, 30])
def test_appends_add_few_ranges_to_read(tmp_path, monkeypatch, columns):
    store = table(tmp_path, columns, 1_200_000 // columns, parts=20)
    ranges, plan = [], load.plan_reads
    monkeypatch.setattr(load, "plan_reads", lambda *given: ranges.extend(given[1].starts) or plan(*given))
    assert sum(len(batch["c0"]) for batch in ShardDataset(store, batch_size=999, shuffle=True)) == len(store)
    assert len(ranges) < 8 * 20 * columns


@pytest.mark.parametrize("lengths", [[0.9, 0.1], [0, 69_999, 1, 0], [0.01] * 100])
def test_a_split_is_that_of_the_whole_permutation(tmp_path, lengths):
    store = numbered(tmp_path, 70_007, width=1)[7:]
    parts = store.random_split(lengths, seed=5)
    order = permutation(len(store), derive_key("split", 5))
    for part, own in zip(parts, np.split(order, np.cumsum([len(part) for part in parts])), strict=False):
        plain = store.subset(np.sort(own))
        assert view_of(part).identity == view_of(plain).identity  # which saved states hold
    plain, part = store.subset(np.sort(order[: len(parts[0])])), parts[0]
    for options in ({"shuffle": True, "shuffle_window": "100kB"}, {}):
        assert ids_of(ShardDataset(part, batch_size=999, **options)) == ids_of(
            ShardDataset(plain, batch_size=999, **options)
        )
    halves = [[view_of(half).identity for half in whole.random_split([0.5, 0.5])] for whole in (part, plain)]
    assert halves[0] == halves[1]


@given(st.sets(st.integers(0, 300), min_size=1), st.integers(0, 40), st.integers(0, 40))
def test_a_bitset_is_like_its_array(numbers, start, stop):
    array, words = np.array(sorted(numbers)), np.zeros(5, "<u8")
    set_bits(words, array)
    bits, positions = Bitset(words), np.arange(len(array))[::-1]
    assert (len(bits), bits.numbers(start, stop).tolist()) == (len(array), array[start:stop].tolist())
    assert bits.at(positions).tolist() == array[positions].tolist()
    assert bits.count_below(np.arange(-1, 400)).tolist() == array.searchsorted(np.arange(-1, 400)).tolist()


def test_each_resume_adds_the_same_work(tmp_path, monkeypatch):
    store, starts, work = numbered(tmp_path, 300_000, width=1), calls_of(monkeypatch, CountedShares, "start"), []
    leg = {"batch_size": 1, "batch_limit": {}, "tail": "even", "steps": 1}
    for resumes in (10, 100):
        data = ShardDataset(store, batch_size=2, shuffle=True, rank=3, world_size=128)
        data.load_state_dict(data.state_dict() | {"legs": [leg | {"world_size": 128 - n % 7} for n in range(resumes)]})
        starts.clear()
        next(iter(data))
        work.append(len(starts))
    assert work[1] < 11 * work[0]
