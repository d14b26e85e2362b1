"""Packed rows against the rules of docs/order.md, in plain Python."""

import numpy as np
import pytest
import torch

import shardstore
from shardstore import ShardDataset
from tests.stores import write


def documents(lengths):
    """Every token is another number above 0."""
    return [np.arange(end - length, end, dtype=np.int32) + 1 for end, length in zip(np.cumsum(lengths), lengths)]


def fitted(tokens, length):
    groups, before = {}, 0
    for document in filter(len, tokens):
        groups.setdefault(before // (64 * length - length // 2), []).append(document)
        before += len(document)
    for group in groups.values():
        rows = []
        for at in sorted(range(len(group)), key=lambda at: -len(group[at])):
            row = next((row for row in rows if sum(len(group[n]) for n in [*row, at]) <= length), None)
            rows.append([at]) if row is None else row.append(at)
        yield from ([group[at] for at in sorted(row)] for row in rows)


def joined(tokens, length):
    rows = {}
    for place, (number, token) in enumerate((n, token) for n, document in enumerate(tokens) for token in document):
        rows.setdefault(place // length, {}).setdefault(number, []).append(token)
    return [list(row.values()) for row in rows.values()]


def as_row(pieces, length):
    tokens = [int(token) for piece in pieces for token in piece]
    padding = length - len(tokens)
    return {
        "input_ids": tokens + [0] * padding,
        "position_ids": [at for size in (*map(len, pieces), padding) for at in range(size)],
        "labels": [int(label) for piece in pieces for label in (-100, *piece[1:])] + [-100] * padding,
    }


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_rows_follow_the_specification(tmp_path, format, engine, cut, seed):
    rng = np.random.default_rng(seed)
    length = (16, 31, 7)[seed]
    tokens = documents(rng.integers(0, 4 * length if cut else length + 1, 150 if cut else 400))
    kinds = [np.asarray, np.ndarray.tolist, torch.from_numpy, lambda ids: ids.astype(np.uint16)]
    samples = [{"input_ids": kinds[(seed + n // 100) % 4](ids)} for n, ids in enumerate(tokens)]
    kept = [np.arange(len(tokens)), np.flatnonzero(rng.random(len(tokens)) < 0.8), rng.permutation(len(tokens))][seed]
    packed = write(tmp_path, samples, format=format, shard_size=6000).subset(kept).packed(length, cut=cut)
    rows = [as_row(row, length) for row in (joined if cut else fitted)([tokens[at] for at in kept], length)]
    assert [{key: value.tolist() for key, value in row.items()} for row in packed] == rows
    assert all(row["input_ids"][0] in tokens[at] for row, at in zip(rows, packed.indices, strict=True))
    batches = list(ShardDataset(packed, batch_size=5, shuffle=True, shuffle_window=30_000, with_index=True))
    assert sorted(torch.cat([index for index, _ in batches]).tolist()) == list(range(len(rows)))
    for index, batch in batches:
        assert {value.dtype for value in batch.values()} == {torch.int64}
        assert {key: value.tolist() for key, value in batch.items()} == {
            key: [rows[at][key] for at in index] for key in batch
        }


def test_every_field_is_packed_alike(tmp_path):
    samples = [
        {
            "ids": ids,
            "attention_mask": [1] * len(ids),
            "labels": -ids,
            "position_ids": ids,
            "w": np.ones((len(ids), 2), "f2"),
        }
        for ids in documents([3, 2])
    ]
    store = write(tmp_path, samples)
    (row,) = store.packed(6, of="ids")
    assert {key: value.tolist() for key, value in row.items()} == {
        "ids": [1, 2, 3, 4, 5, 0],
        "labels": [-100, -2, -3, -100, -5, -100],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "w": [[1, 1]] * 5 + [[0, 0]],
    }
    assert row["w"].dtype == np.float16
    assert store.packed(6, of="ids", labels=None)[0]["labels"].tolist() == [-1, -2, -3, -4, -5, 0]
    assert list(shardstore.open(store, fields=["ids"]).packed(6, of="ids", labels=None)[0]) == ["ids", "position_ids"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"input_ids": [1] * 9}, r"1 documents are longer than 8 tokens, up to 9. Pass cut=True"),
        ({"input_ids": [1], "source": "web"}, r"'source' has not one number for each token.*fields="),
        ({"input_ids": [1], "more": [1, 2]}, r"'more' has not one number for each token of sample 0"),
        ({"input_ids": [1.5]}, "tokens and labels are integers"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "sample 0 has zeros in its 'attention_mask'"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "sample 0 has 'position_ids' that restart"),
        ({"input_ids": np.ones((1, 5), int)}, r"\[1, 5\], so each document would be one token"),
        ({"text": "a"}, "has no field 'input_ids'"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, second, message):
    with pytest.raises(ValueError, match=message):
        list(write(tmp_path, [second]).packed(8))


def test_documents_in_another_order_give_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("shardstore.store.cut.rows._LOAD_BLOCKS", 1)
    store = write(tmp_path, ({"input_ids": np.ones(100, int)} for _ in range(200)), shard_size=16_000)
    store[::2].packed(128)
    with pytest.warns(UserWarning, match="indices are not sorted"):
        store.subset(np.random.default_rng(0).permutation(200)).packed(128)


def test_rows_are_nearly_full(tmp_path):
    lengths = np.random.default_rng(0).lognormal(np.log(250), 1, 3000).astype(int).clip(1, 2048)
    rows = write(tmp_path, ({"input_ids": np.ones(n, np.uint8)} for n in lengths)).packed(2048)
    assert lengths.sum() / 2048 / len(rows) > 0.98


@pytest.mark.parametrize("chunks", [None, {"input_ids": 3000}])
def test_a_row_reads_little_of_a_long_document(tmp_path, chunks):
    tokens = np.random.default_rng(0).integers(0, 2**31, 4_000_000, np.int32)
    rows = write(tmp_path, [{"input_ids": tokens}], chunks=chunks).packed(1000, cut=True)
    data = ShardDataset(rows[2000:2004], batch_size=4, memory="12MiB")
    (batch,) = data
    assert np.array_equal(batch["input_ids"].ravel(), tokens[2_000_000:2_004_000])
    assert data.stats["bytes_read"] < tokens.nbytes / 10
