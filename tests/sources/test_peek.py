import pickle
from types import SimpleNamespace

import numpy as np
import torch

from shardstore.sources.peek import peek

from .helpers import pickled, written


class Node:
    pass


def test_peek_shows_the_tree_the_globals_and_the_splits(tmp_path):
    torch.save(SimpleNamespace(x=torch.ones(5, 2), y=[1, 2, 3, 4, 5]), tmp_path / "a.pt")
    text = peek(tmp_path / "a.pt")
    for part in (
        "Kind: torch.save",
        "x: tensor float32 [5, 2]",
        "... 2 more",
        "  types.SimpleNamespace",
        'split="rows": 5',
    ):
        assert part in text
    assert "trust" not in text


def test_peek_sees_the_globals_of_later_pickles(tmp_path):
    text = peek(written(tmp_path, pickle.dumps(1) + b"cm\nmake\n(Vargument\ntR."))
    assert "2 objects" in text
    assert "which would run:\n  m.make" in text


def test_peek_is_short_and_printable_whatever_the_file_holds(tmp_path):
    value = {f"\x1b[2J\n{number}" * 99: None for number in range(50)}
    value = dict.fromkeys(value, dict.fromkeys(value, value))
    value["self"] = value
    text = peek(pickled(tmp_path, value))
    assert len(text.splitlines()) < 140
    assert "\x1b" not in text


def test_peek_does_not_spell_out_a_key(tmp_path):
    key = Node()
    for _ in range(60):
        key, inner = Node(), key
        key.a = key.b = inner
    assert "<Record>: int 1" in peek(pickled(tmp_path, {key: 1}))


def test_peek_does_not_load_a_large_array(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (2**30, 64))  # a sparse file
    assert "array float32 [1073741824, 64]" in peek(tmp_path)
    (tmp_path / "a.npy").unlink()
