"""A transform is known by its name, its text and what it makes. A random one draws anew for each source."""

import dataclasses
import functools
import random
import shutil

import numpy as np
import pytest

from shardstore import ShardstoreError, convert, open
from shardstore.conversion.verify import Comparison

from .legacy import ROWS, SMALL, batch, batches, dump, files_of, ids, rows_of

SETTINGS = {}


def scaled(value, by=None):
    return value | {"x": value["x"] * (by or SETTINGS["scale"])}


def noisy(value):
    return scaled(value) | {"noise": np.random.default_rng().random(ROWS)}


@dataclasses.dataclass
class Scale:
    by: float

    def __call__(self, value):
        return scaled(value, self.by)


@pytest.fixture(autouse=True)
def settings():
    SETTINGS["scale"] = 2


@pytest.mark.parametrize("transform", [scaled, noisy])
def test_an_edit_outside_of_the_transform_is_noticed(sources, dest, tmp_path, transform):
    for _ in range(2):
        convert(sources, dest, transform=transform, **SMALL)
    before, SETTINGS["scale"] = files_of(dest), 3
    later = batches(tmp_path / "later", [6])  # the stored sources are found beside it
    for given, append in ((sources, False), (sources, True), (later, True)):
        with pytest.raises(ShardstoreError, match="its transform gave other values"):
            convert(given, dest, transform=transform, append=append, **SMALL)
    assert files_of(dest) == before


@pytest.mark.parametrize(
    ("first", "other"),
    [
        (scaled, None),
        (None, scaled),
        (scaled, noisy),
        (functools.partial(scaled, by=2), functools.partial(scaled, by=3)),
        (lambda value: scaled(value, 2), lambda value: scaled(value, 3)),
    ],
)
def test_without_the_old_sources_the_name_and_the_text_decide(sources, dest, first, other):
    convert(sources, dest, transform=first, **SMALL)
    shutil.rmtree(sources)
    with pytest.raises(ShardstoreError, match="transform"):
        convert(batches(sources, [6]), dest, transform=other, append=True, **SMALL)
    assert ids(convert(sources, dest, transform=first, append=True, **SMALL)) == rows_of(range(7))


def test_a_lambda_is_known_apart_from_its_line_and_a_function_without_text_by_its_name(sources, dest, tmp_path):
    convert(sources, dest, transform=lambda value: value["x"] + 1)
    assert len(convert(batches(sources, [6]), dest, append=True, transform=lambda value: value["x"] + 1)) == 7
    for _ in range(2):
        assert len(convert(sources, tmp_path / "typed", transform=eval("lambda value: value"))) == 7


def test_an_object_is_known_by_what_it_makes_but_for_the_last_bits(sources, dest):
    for by in (2, 2 + 1e-15):
        convert(sources, dest, transform=Scale(by))
    with pytest.raises(ShardstoreError, match="transform"):
        convert(sources, dest, transform=Scale(2.000001))


def test_raw_samples_do_not_get_in_through_a_store(sources, dest, tmp_path):
    convert(sources, dest, transform=scaled, **SMALL)
    convert(batches(tmp_path / "later", [6]), tmp_path / "raw", **SMALL)
    with pytest.raises(ShardstoreError, match="transform scaled"):
        convert(tmp_path / "raw", dest, append=True)


def drawing():
    """Return a transform that draws from every kind of generator that can be seeded."""
    random.seed(0)
    np.random.seed(0)
    own = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
    return lambda value: [one.random() for one in (random, np.random, *own)]


def test_draws_differ_between_sources_and_calls_and_not_with_the_workers(sources, tmp_path):
    stores = [convert(sources, tmp_path / str(n), transform=drawing(), workers=n, shard_size=3000) for n in (1, 2)]
    assert files_of(tmp_path / "1") == files_of(tmp_path / "2")
    transform = drawing()
    first, second = (convert(sources, tmp_path / name, transform=transform) for name in "ab")
    assert list(first) == list(stores[0])
    third = convert(batches(sources, [6]), tmp_path / "a", transform=drawing(), append=True)
    assert [len(set(column)) for column in zip(*second, *third)] == [13] * 5
    assert not list(Comparison(third, transform, False).problems(sources))


def test_torchs_generators_follow_the_users_seed(sources, tmp_path):
    import torch

    def draws(name, seed):
        torch.manual_seed(seed)
        own = torch.Generator().manual_seed(seed)
        store = convert(sources, tmp_path / name, transform=lambda _: torch.rand(1) + torch.rand(1, generator=own))
        return [float(value) for value in store]

    assert draws("a", 0) == draws("b", 0)
    assert len({*draws("c", 0), *draws("d", 1)}) == 12


def test_a_transform_that_does_not_draw_leaves_the_generators_alone(sources, dest):
    random.seed(0)
    convert(sources, dest, transform=scaled)
    assert random.random() == random.Random(0).random()


@pytest.mark.parametrize("generator", [np.random.default_rng, lambda: np.random])
def test_a_resumed_shuffle_gives_each_row_once(tmp_path, dest, generator):
    stop = [KeyboardInterrupt]

    def shuffled(value):
        if value["id"][0] and stop:
            raise stop.pop()
        return {"id": generator().permutation(value["id"])}

    source = dump(tmp_path / "a.pkl", batch(0), batch(1))
    with pytest.raises(KeyboardInterrupt):
        convert(source, dest, transform=shuffled, split="rows", shard_size=160)
    assert list(dest.glob("shards/*.index"))
    np.random.seed()  # as in a new process
    for _ in range(2):
        assert sorted(ids(convert(source, dest, transform=shuffled, split="rows", shard_size=160))) == rows_of([0, 1])


def test_a_resume_keeps_nothing_of_a_transform_that_has_changed(sources, dest):
    (sources / "batch_5.pkl").write_bytes(b"")
    with pytest.raises(ShardstoreError, match="are kept"):
        convert(sources, dest, transform=scaled, **SMALL)
    SETTINGS["scale"] = 3
    convert(batches(sources, [5]), dest, transform=scaled, **SMALL)
    assert [open(dest)[n * ROWS]["x"][0] for n in range(6)] == [3 * batch(n)["x"][0, 0] for n in range(6)]


def test_a_generator_in_a_module_that_the_transform_imports_is_seeded_too(sources, tmp_path, monkeypatch):
    (tmp_path / "augmenting.py").write_text("import random\nrng = random.Random(0)\ndef draw(): return rng.random()")
    monkeypatch.syspath_prepend(tmp_path)

    def transform(_):
        from augmenting import draw

        return draw()

    assert len(set(convert(sources, tmp_path / "s", transform=transform, workers=2, shard_size=3000))) == 6


class Lazy:
    generator = None

    def __call__(self, _):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_generator_that_is_made_on_first_use_does_not_repeat(sources, dest, workers):
    for _ in range(2):
        store = convert(sources, dest, transform=Lazy(), workers=workers, shard_size=5000)
    assert len(set(store)) == 6
    assert not list(Comparison(store, Lazy(), False).problems(sources))


def test_half_precision_hides_no_edit(sources, dest):
    def half(value):
        return (value["x"] / SETTINGS["scale"]).astype(np.float16)

    SETTINGS["scale"] = 255
    convert(sources, dest, transform=half)
    SETTINGS["scale"] = 256
    with pytest.raises(ShardstoreError, match="other values"):
        convert(sources, dest, transform=half)


def closed_over(by):
    return lambda value: scaled(value, by)


@pytest.mark.parametrize("make", [Scale, closed_over, lambda by: functools.partial(scaled, by=(by,))])
def test_without_the_old_sources_the_settings_count(sources, dest, make):
    convert(sources, dest, transform=make(1))
    shutil.rmtree(sources)
    with pytest.raises(ShardstoreError, match="other settings"):
        convert(batches(sources, [6]), dest, transform=make(100), append=True)
    assert len(convert(sources, dest, transform=make(1), append=True)) == 7
