"""Padding from columns, against padding by hand."""

import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from shardstore import Pad, ShardDataset, gather
from shardstore.columns import unpack
from shardstore.stream.batch import padding
from tests.stores import assert_same, write
from tests.stream.jobs import ranks
from tests.tree.test_choices import calls_of


@pytest.mark.parametrize("through", ["columns", "sample_transform", "call"])
@pytest.mark.parametrize("spell", [list, np.array, torch.tensor])
def test_batches_are_those_padded_by_hand(tmp_path, format, spell, through):
    lists = [list(range(1, n + 1)) for n in (3, 5, 2, 2, 1, 9)]
    rows = [
        {"t": spell(one), "y": spell(one), "f": np.ones((len(one), 3), "f4"), "k": np.arange(3), "s": "a"}
        for one in lists
    ]
    store, pad = write(tmp_path, rows, format=format), Pad(values={"y": -100}, multiple=4, masks={"m": "t", "n": "f"})
    data = ShardDataset(
        store, batch_size=2, collate=pad, sample_transform=dict if through == "sample_transform" else None
    )
    batches = [pad(rows[n : n + 2]) for n in (0, 2, 4)] if through == "call" else data
    for step, (batch, width) in enumerate(zip(batches, (8, 4, 12), strict=True)):
        t = pad_sequence([*map(torch.tensor, lists[2 * step : 2 * step + 2]), torch.zeros(width)], True)[:2]
        f, k = (t > 0)[..., None].repeat(1, 1, 3).float(), torch.arange(3).repeat(2, 1)
        assert_same(batch, {"t": t, "y": t.where(t > 0, -100), "f": f, "k": k, "s": ["a", "a"], "m": t > 0, "n": t > 0})


def test_empty_and_mixed_lists_and_two_ragged_axes(tmp_path):
    store = write(
        tmp_path, [{"v": v, "a": np.ones(s)} for v, s in zip([[], [], [1, 0.5], [2], [], [3]], [(1, 2), (2, 1)] * 3)]
    )
    batches = list(ShardDataset(store, batch_size=2, collate=Pad(masks={"m": "a"})))
    assert_same(
        [b["v"] for b in batches], [torch.tensor(v).double() for v in ([[], []], [[1, 0.5], [2, 0]], [[0], [3]])]
    )
    assert batches[0]["a"].tolist() == batches[0]["m"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]


@pytest.mark.parametrize(
    ("pad", "cause"),
    [
        (Pad(values={"u": 1}), "names 'u'"),
        (Pad(bucket="u"), "names 'u'"),
        (Pad(masks={"t": "t"}), "have that key"),
        (Pad(values=-1), "it is uint8"),
        (Pad(values=0.5), "it is uint8"),
    ],
)
def test_a_pad_that_does_not_fit_is_refused_at_once(tmp_path, pad, cause):
    with pytest.raises(ValueError, match=cause):
        ShardDataset(write(tmp_path, [{"t": np.ones(n, "u1")} for n in (1, 2)]), batch_size=2, collate=pad)


@pytest.mark.parametrize("cut", [{"batch_limit": {"tokens": 4096}}, {"batch_size": 32}])
def test_buckets_pad_little_and_come_in_random_order(tmp_path, monkeypatch, cut):
    lengths = np.random.default_rng(0).lognormal(np.log(100), 0.9, 12_000).clip(1, 2000).astype(int)
    store = write(tmp_path, [{"tokens": np.full(n, at, np.int32)} for at, n in enumerate(lengths)])
    pad, built = Pad(multiple=8, masks={"mask": "tokens"}, bucket="tokens"), calls_of(monkeypatch, unpack, "build")
    shares = ranks(store, 2, shuffle=True, collate=pad, shuffle_window="2MB", **cut)
    for _ in range(2):
        epochs = [list(data) for data in shares]
        assert {len(one) for one in (*epochs, *shares)} == {len(shares[0])}
        batches = [*epochs[0], *epochs[1]]
        assert sorted(at for batch in batches for at in batch["tokens"][:, 0].tolist()) == list(range(12_000))
        sizes, widths = np.array([(batch["mask"].numel(), batch["mask"].shape[1]) for batch in batches]).T
        assert lengths.sum() > (0.85 if "batch_size" in cut else 0.9) * sizes.sum()
        assert "batch_size" in cut or sizes.max() <= 4096
        assert 0.35 < (np.diff(widths) > 0).mean() < 0.65
    assert not built
    assert gather(lambda batch: batch["mask"].sum(1), shares[0]).tolist() == lengths.tolist()


def test_fields_that_a_transform_makes_are_padded_alike(tmp_path):
    store, pad = write(tmp_path, [{"t": np.arange(n)} for n in (4, 12)]), Pad(multiple=8, masks={"m": "x"})
    data = ShardDataset(
        store, batch_size=1, collate=pad, sample_transform=lambda s: {"x": s["t"][:-1], "y": s["t"][1:]}
    )
    assert [[one.shape[1] for one in batch.values()] for batch in data] == [[8] * 3, [16] * 3]


@pytest.mark.parametrize(("lengths", "width"), [((12, 12), 12), ((13, 20), 16)])
@pytest.mark.parametrize("stored", [{}, {"y": 1}])
def test_labels_that_a_transform_makes_are_as_wide_as_their_tokens(tmp_path, lengths, width, stored):
    store, pad = write(tmp_path, [{"t": np.arange(n), **stored} for n in lengths]), Pad(values={"y": -1}, multiple=8)
    data = ShardDataset(store, batch_size=2, collate=pad, sample_transform=lambda s: dict.fromkeys("ty", s["t"][:12]))
    assert [one.shape[1] for one in next(iter(data)).values()] == [width] * 2


def test_buckets_keep_a_samples_copies_apart(tmp_path):
    store = write(tmp_path, [{"t": np.arange(n)} for n in range(1, 201)])
    data = ShardDataset(store, batch_size=32, shuffle=True, epoch_size=8000, collate=Pad(bucket="t"), with_index=True)
    assert np.median([len(indices.unique()) for indices, _ in data]) > 16


def test_a_bucket_along_another_axis_is_refused(tmp_path):
    with pytest.raises(ValueError, match="first axis"):
        ShardDataset(write(tmp_path, [{"m": np.ones((8, n))} for n in (1, 2)]), batch_size=2, collate=Pad(bucket="m"))


def test_what_is_not_ragged_is_never_padded(tmp_path):
    store = write(tmp_path, [{"t": np.arange(12), "y": np.arange(12)}] * 4)
    (batch,) = ShardDataset(store, batch_size=4, collate=Pad(values={"y": -100}, multiple=8, masks={"m": "t"}))
    assert_same(
        batch, {"t": torch.arange(12).repeat(4, 1), "y": torch.arange(12).repeat(4, 1), "m": torch.ones(4, 12) > 0}
    )


@pytest.mark.parametrize("spell", [list, np.array])
def test_a_field_of_one_length_is_ragged_only_with_an_empty_list_in_view(tmp_path, spell):
    store = write(tmp_path, [{"e": one} for one in (None, spell([1, 2, 3]), spell([4, 5, 6]), [])])
    widths = [
        [b["e"].shape[1] for b in ShardDataset(store[1:n], batch_size=1, collate=Pad(multiple=2))] for n in (3, 4)
    ]
    assert widths == [[3, 3], [4, 4, 0]]


def test_a_transforms_field_of_one_length_has_it_in_every_batch(tmp_path):
    store = write(tmp_path, [{"t": np.arange(n)} for n in (3, 3, 5, 2)])
    data = ShardDataset(store, batch_size=2, collate=Pad(multiple=8), sample_transform=lambda s: s | {"y": np.ones(3)})
    assert [(batch["t"].shape[1], batch["y"].shape[1]) for batch in data] == [(8, 3), (8, 3)]


@pytest.mark.parametrize("spell", [list, lambda one: list(np.array(one, np.int32))], ids=["Python's", "numpy's"])
def test_one_list_under_two_names_is_padded_like_two(tmp_path, spell):
    store = write(tmp_path, [dict.fromkeys("xy", spell(one)) for one in ([5, 6, 7], [8], [])])
    (batch,) = ShardDataset(store, batch_size=3, collate=Pad(values={"y": -1}))
    assert batch["x"].tolist() == [[5, 6, 7], [8, 0, 0], [0, 0, 0]]
    assert batch["y"].tolist() == [[5, 6, 7], [8, -1, -1], [-1, -1, -1]]


@pytest.mark.parametrize("sample_transform", [None, dict])
@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_list_of_an_arrays_items_is_a_list_of_numbers(tmp_path, arange, sample_transform):
    store = write(tmp_path, [{"t": list(arange(1, n))} for n in (3, 3, 2, 4)])
    data = ShardDataset(store, batch_size=2, collate=Pad(), sample_transform=sample_transform)
    assert [batch["t"].tolist() for batch in data] == [[[1, 2], [1, 2]], [[1, 0, 0], [1, 2, 3]]]


def test_the_class_is_no_collate(tmp_path):
    with pytest.raises(TypeError, match=r"pass Pad\(\)"):
        ShardDataset(write(tmp_path, [[1]]), batch_size=2, collate=Pad)


def test_a_float_far_down_a_list_of_ints_is_kept(tmp_path):
    waves = [[0] * 5000 + [0.25], [1, 2.0, None]]
    (batch,) = ShardDataset(write(tmp_path, waves), batch_size=2, collate=Pad())
    assert batch[0].tolist() == waves[0]
    assert batch[1, :4].isnan().tolist() == [False, False, True, False]


def test_a_field_that_the_schema_has_no_room_for_is_padded_by_the_same_rule(tmp_path):
    wide = {f"c{n}": np.ones(40) for n in range(501)}
    store = write(tmp_path, [{"t": np.ones((1 + n // 64, 2), "u1"), **wide} for n in range(128)])
    assert [batch["t"].shape[1:] for batch in ShardDataset(store, batch_size=64, collate=Pad(multiple=4))] == [
        (4, 2)
    ] * 2


@settings(max_examples=40)
@given(st.data(), st.integers(1, 3), st.integers(1, 9), st.sampled_from([1, 4]), st.sampled_from(["u1", "i2", "f8"]))
def test_any_ragged_axes_are_padded_as_by_hand(tmp_path_factory, data, rank, size, multiple, dtype):
    lengths = [data.draw(st.sampled_from([st.just(2), st.integers(0, 5)])) for _ in range(rank)]
    shapes = data.draw(st.lists(st.tuples(*lengths), min_size=1, max_size=20))
    arrays = [np.arange(n, n + math.prod(shape)).astype(dtype).reshape(shape) for n, shape in enumerate(shapes)]
    store, ragged = write(tmp_path_factory.mktemp("pad"), [{"a": one} for one in arrays]), np.ptp(shapes, axis=0) > 0
    pad, depth = Pad(values=9, multiple=multiple, masks={"m": "a"}), max(np.flatnonzero(ragged), default=0) + 1
    with mock.patch.object(padding, "_MOST_ROWS", data.draw(st.sampled_from([0, 1000]))):
        batches = list(ShardDataset(store, batch_size=size, collate=pad, shuffle=True, with_index=True))
    for indices, batch in batches:
        longest = np.max([shapes[n] for n in indices], axis=0)
        values = np.full((len(indices), *(longest + ragged * (-longest % multiple))), 9, dtype)
        mask = np.zeros(values.shape[: depth + 1], bool)
        for row, n in enumerate(indices):
            place = (row, *map(slice, shapes[n]))
            values[place], mask[place[: depth + 1]] = arrays[n], True
        assert_same(batch, {"a": torch.from_numpy(values), "m": torch.from_numpy(mask)})


@pytest.mark.parametrize("size", [2, 3])
def test_a_shuffled_batch_of_one_width_is_right_among_other_widths(tmp_path, size):
    shapes = np.random.default_rng(0).integers([0, 2], [5, 4], (60, 2))
    arrays = [torch.arange(n, n + h * w).view(h, w) for n, (h, w) in enumerate(shapes.tolist())]
    data = ShardDataset(write(tmp_path, arrays), batch_size=size, collate=Pad(), shuffle=True, with_index=True)
    for indices, batch in data:
        for n, padded in zip(indices, batch):
            assert padded[: shapes[n, 0], : shapes[n, 1]].equal(arrays[n])
            assert padded.sum() == arrays[n].sum()


def test_short_rows_are_padded_without_an_index_of_them(tmp_path):
    store = write(tmp_path, [{"image": np.ones((500, 500 - n, 3 + n % 2), "u1")} for n in range(4)])
    data = ShardDataset(store, batch_size=4, collate=Pad(masks={"m": "image"}))
    tracemalloc.start()
    (batch,) = data
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < batch["image"].nbytes
    assert batch["image"].bool().equal(batch["m"])
    assert batch["m"].sum((1, 2, 3)).tolist() == [500 * (500 - n) * (3 + n % 2) for n in range(4)]


def test_one_list_is_measured_under_each_of_its_names(tmp_path):
    store = write(tmp_path, [{"x": (ones := [1] * n), "y": ones if n > 1 else [2]} for n in (1, 2, 3)])
    assert store.sizes("y").tolist() == store.shapes("y")[:, 0].tolist() == [1, 2, 3]
    assert list(map(list, store.column("y"))) == [[2], [1, 1], [1, 1, 1]]
    assert [batch["y"].shape for batch in ShardDataset(store, batch_limit={"y": 4}, collate=Pad())] == [(2, 2), (1, 3)]


@pytest.mark.parametrize("number", [float, np.float64])
def test_a_batch_of_only_empty_lists_or_gaps_is_padded_too(tmp_path, number):
    store = write(tmp_path, [{"t": one, "s": [None]} for one in ([], [], [None], [None] * 2, [number(1)], [])])
    batches = list(ShardDataset(store, batch_size=2, collate=Pad()))
    assert [one["t"].nan_to_num(9).tolist() for one in batches] == [[[], []], [[9, 0], [9, 9]], [[1], [0]]]
    assert [one["s"] for one in batches] == [[None]] * 3
