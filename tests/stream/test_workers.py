"""num_workers, and what a pass leaves behind."""

import gc
import multiprocessing
import os
import random
import re
import signal
import threading
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardstore
from shardstore import ShardDataset
from tests import launch
from tests.stores import assert_same, numbered
from tests.stream.jobs import SHUFFLED, ranks

linux = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="looks at /proc")


@pytest.mark.parametrize("options", [{}, {"batch_size": 7}, {"batch_size": 7, "collate": tuple}, SHUFFLED])
def test_workers_change_neither_batches_nor_state(rows, options):
    def run(workers):
        data = ShardDataset(rows, num_workers=workers, transform=lambda batch: (batch, "seen"), **options)
        return [(batch, data.state_dict()) for _ in range(2) for batch in data]

    assert_same(run(3), run(0))


def test_tensors_from_a_worker_are_whole_and_the_callers_own(rows):
    def transform(batch):
        x = batch["x"]
        return [x.T, x.bfloat16(), x.clone().requires_grad_(), x[:0], x[0, 0], x > 3, x.to_sparse()]

    got, expected = (list(ShardDataset(rows, batch_size=9, transform=transform, num_workers=n)) for n in (2, 0))
    for batch, reference in zip(got, expected, strict=True):
        assert torch.equal(batch.pop().to_dense(), reference.pop().to_dense())
        assert_same(batch, reference)
        batch[0].zero_()


def test_a_tensor_from_a_worker_keeps_its_attributes(rows):
    def transform(batch):
        batch["x"].unit = "m"
        return batch["x"]

    assert next(iter(ShardDataset(rows, batch_size=9, transform=transform, num_workers=1))).unit == "m"


SCRIPT = """
import gc, multiprocessing, sys
import numpy as np, shardstore

class Sample:
    def __init__(self, n):
        self.x = np.full(3, n)

class Wrapped:
    def __init__(self, batch):
        self.batch = batch

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[2])
    with shardstore.Writer(sys.argv[1]) as writer:
        for n in range(20):
            writer.add(Sample(n))
    store = shardstore.open(sys.argv[1], classes=[Sample])
    expected = [batch.x.tolist() for batch in shardstore.ShardDataset(store, batch_size=3, shuffle=True)]
    data = shardstore.ShardDataset(store, batch_size=3, shuffle=True, transform=lambda b: Wrapped(b), num_workers=2)
    got = list(data)
    assert [each.batch.x.tolist() for each in got] == expected
    assert all(type(each) is Wrapped and type(each.batch) is Sample for each in got)
    del data
    gc.collect()
    assert not multiprocessing.active_children()
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_script_gets_its_own_classes_back_after_the_parent_has_read(tmp_path, method):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch.python(tmp_path / "script.py", tmp_path / "store", method)


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("workers", "error", "arrives"),
    [
        (0, KeyError("k"), KeyError),
        (2, KeyError("k"), KeyError),
        (2, TwoArguments(1, 2), RuntimeError),
        (0, StopIteration(), RuntimeError),
        (2, StopIteration(), RuntimeError),
    ],
)
def test_an_error_arrives_in_its_turn_with_its_traceback(rows, workers, error, arrives):
    def fussy_transform(batch):
        if batch["id"][0] == 30:
            raise error

    got = []
    with pytest.raises(arrives) as caught:
        got.extend(ShardDataset(rows, batch_size=10, transform=fussy_transform, num_workers=workers))
    assert len(got) == 3
    assert "in fussy_transform" in "".join(traceback.format_exception(caught.value))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_on_a_reading_thread_reaches_the_caller(tmp_path, workers):
    store = numbered(tmp_path / "store", 500, shard_size="5kB")
    max((tmp_path / "store" / "shards").glob("*.index")).unlink()
    with pytest.raises(shardstore.CorruptStoreError, match="missing") as caught:
        list(ShardDataset(store, batch_size=10, num_workers=workers))
    assert "in load_runs" in "".join(traceback.format_exception(caught.value))


@pytest.mark.timeout(120)
def test_a_killed_worker_raises_and_the_next_pass_works(rows):
    data = ShardDataset(rows, batch_size=5, num_workers=2, transform=lambda batch: torch.zeros(500_000))
    batches = iter(data)
    next(batches)
    os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="died with exit code -9"):
        list(batches)
    assert sum(1 for _ in data) == 21


@linux
@pytest.mark.timeout(200)
def test_workers_end_when_their_parent_is_killed(tmp_path):
    numbered(tmp_path / "store", 50)
    program = f"""
import multiprocessing, os, shardstore
batches = iter(shardstore.ShardDataset({str(tmp_path / "store")!r}, num_workers=2, transform=lambda _: bytes(10**7)))
next(batches)
os.kill(os.getpid(), 9)
"""
    launch.python("-c", program, status=-9)  # it returns once no worker holds the output pipes open


def test_random_transforms_differ_across_ranks_steps_and_epochs_but_not_worker_counts(rows):
    def draws(workers):
        torch.manual_seed(0)
        options = {"transform": lambda _: (random.random(), np.random.rand(), torch.rand((), dtype=float).item())}
        datasets = ranks(rows, 2, batch_size=17, num_workers=workers, **options)
        return [number for _ in range(2) for data in datasets for batch in data for number in batch]

    numbers = draws(2)
    assert len(set(numbers)) == len(numbers) == 36
    assert draws(1) == numbers


GLOBAL = np.random.default_rng(0)


class Holder:
    shared = random.Random(0)

    def __init__(self):
        self.parts = {"deep": [np.random.RandomState(0), np.random.RandomState(np.random.PCG64(2))]}

    def draw(self):
        return [self.shared.random(), GLOBAL.random(), *(part.rand() for part in self.parts["deep"])]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("loader", [None, {}, {"persistent_workers": True}])
def test_a_transforms_own_generators_differ_across_workers_epochs_and_ranks(rows, loader):
    from monai.transforms import Compose, RandGaussianNoise

    noises = [RandGaussianNoise(prob=1.0, dtype=np.float64), Compose([RandGaussianNoise(prob=1.0, dtype=np.float64)])]
    holder, generator, pair = Holder(), torch.Generator(), [np.random.default_rng(5) for _ in range(2)]

    def transform(_, draw=np.random.default_rng(1).random):  # noqa: B008
        if pair[0].random() != pair[1].random():
            return []
        own = [*holder.draw(), draw(), torch.rand((), generator=generator, dtype=float).item()]
        return [*own, *(noise(torch.zeros(1, 1, dtype=float)).item() for noise in noises), random.random()]

    def draws(workers):
        numbers = []
        for data in ranks(rows, 2, batch_size=13, transform=transform, num_workers=workers if loader is None else 0):
            torch.manual_seed(0)
            source = data if loader is None else DataLoader(data, batch_size=None, num_workers=workers, **loader)
            numbers += [number for _ in range(2) for batch in source for number in batch]
        return numbers

    transform(None)  # or each worker would import what MONAI imports late
    numbers = draws(2)
    assert len(set(numbers)) == len(numbers) == 2 * 2 * 4 * 9
    assert loader is not None or draws(1) == numbers


def test_workers_that_cannot_start_name_the_argument_and_the_cause(rows, monkeypatch):
    def refused(cause, transform=None):
        with pytest.raises(RuntimeError, match=f"num_workers cannot start.*{cause}.*num_workers=0"):
            list(ShardDataset(rows, num_workers=2, transform=transform))
        assert not multiprocessing.active_children()

    def no_fork():
        raise BlockingIOError(11, "Resource temporarily unavailable")

    with monkeypatch.context() as patch:
        patch.setattr(multiprocessing.current_process(), "daemon", True)
        refused("daemonic")
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    refused("pickle.*lock", partial(print, threading.Lock()))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "fork")
    monkeypatch.setattr(os, "fork", no_fork)
    refused("temporarily unavailable")


@linux
def test_datasets_hold_no_descriptors_even_after_a_fork(rows):
    def one_more():
        list(DataLoader(data := ShardDataset(rows[:2]), batch_size=None, num_workers=1))
        return [data, *(ShardDataset(rows[:2]) for _ in range(20))]

    kept = one_more()
    before = len(os.listdir("/proc/self/fd"))
    kept += one_more() + one_more()
    assert len(os.listdir("/proc/self/fd")) < before + 10  # the loader's queues close in their own time


def resources():
    shared = sum(line.split()[1].endswith("s") for line in Path("/proc/self/maps").read_text().splitlines())
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("shardstore")]
    return len(threads), len(os.listdir("/proc/self/fd")), shared, len(multiprocessing.active_children())


@linux
@pytest.mark.parametrize(("workers", "breaks"), [(0, 1000), (1, 25)])
def test_breaking_out_of_loops_leaks_nothing_even_without_the_collector(rows, workers, breaks):
    def break_out():
        for _ in ShardDataset(rows[:9], batch_size=2, num_workers=workers, **SHUFFLED):
            break

    break_out()
    gc.collect()
    gc.disable()
    try:
        before = resources()
        for _ in range(breaks):
            break_out()
        assert resources() == before
    finally:
        gc.enable()


def test_the_last_batch_ends_the_workers(rows):
    batches = iter(ShardDataset(rows, batch_size=60, num_workers=2))
    next(batches), next(batches)
    assert not multiprocessing.active_children()


@pytest.mark.timeout(120)
def test_a_program_may_end_in_the_middle_of_a_pass(tmp_path):
    numbered(tmp_path / "store", 50)
    program = "import shardstore, sys; b = iter(shardstore.ShardDataset(sys.argv[1], num_workers=2)); next(b)"
    assert not launch.python("-c", program, tmp_path / "store").stderr


class Lazy:
    """It makes its generators on first use."""

    generators = None

    def __call__(self, _):
        self.generators = self.generators or [np.random.default_rng(0), np.random.default_rng(0)]
        image, mask = (generator.random() for generator in self.generators)
        assert image == mask
        return image


@pytest.mark.parametrize("make", [Lazy, lambda: partial(lambda g, _: g.spawn(1)[0].random(), np.random.default_rng(0))])
def test_generators_that_a_transform_makes_do_not_repeat(rows, make):
    draws = [list(ShardDataset(rows, batch_size=13, transform=make(), num_workers=n)) for n in (0, 1, 3)]
    assert draws[0] == draws[1] == draws[2]
    assert len(set(draws[0])) == 8


def test_draws_follow_the_seed_and_each_gather_is_an_epoch(rows):
    def dataset(**options):
        return ShardDataset(rows, batch_size=26, transform=lambda _: torch.rand(1), **options)

    torch.manual_seed(1)
    before, alone = torch.get_rng_state(), torch.cat(list(dataset()))
    assert before.equal(torch.get_rng_state())
    torch.manual_seed(2)
    assert alone.equal(torch.cat(list(dataset(num_workers=2))))
    other = dataset(seed=1)
    assert len(torch.cat([alone, *(shardstore.gather(abs, other) for _ in range(2))]).unique()) == 12


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["sample_transform", "collate", "transform"])
def test_an_error_names_the_samples(rows, name, workers):
    def fail(value):
        ids = [one["id"] for one in value] if name == "collate" else value["id"].reshape(-1)
        if 77 in ids:
            raise OSError("a bad sample")
        return value

    with pytest.raises(OSError, match="a bad sample") as caught:
        list(ShardDataset(rows, batch_size=8, shuffle=True, num_workers=workers, **{name: fail}))
    assert "77" in re.split("[ ,]", caught.value.__notes__[-1])
    assert ("at position 77." in "".join(caught.value.__notes__)) == (name == "sample_transform")


def test_a_gradient_is_never_lost_in_a_worker(rows):
    scale = torch.ones((), requires_grad=True)

    def linked(batch):
        x = batch["x"].float().requires_grad_()
        return x, x.square()

    for transform in (lambda batch: batch["x"] * scale, lambda batch: (batch, scale), linked):
        with pytest.raises(RuntimeError, match=r"requires a gradient.*num_workers=0"):
            next(iter(ShardDataset(rows, batch_size=8, transform=transform, num_workers=1)))
    own = ShardDataset(rows, batch_size=8, transform=lambda batch: linked(batch)[1], num_workers=1)
    assert next(iter(own)).requires_grad


def test_a_spawned_worker_that_dies_before_it_has_a_large_transform_is_an_error(tmp_path):
    numbered(tmp_path / "s", 4)
    script = tmp_path / "unguarded.py"
    script.write_text(f"""
import functools, multiprocessing, shardstore
multiprocessing.set_start_method("spawn", force=True)
transform = functools.partial(lambda table, batch: batch, bytes(10**7))
list(shardstore.ShardDataset({str(tmp_path / "s")!r}, transform=transform, num_workers=1))
""")
    assert "needs `if __name__" in launch.python(script, status=1, timeout=60, warm=launch.TORCH).stderr


def test_spawned_workers_serve_the_next_pass_with_the_transform_as_it_is_then(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    added = [0]
    data = shardstore.ShardDataset(
        numbered(tmp_path, 4),
        batch_size=2,
        num_workers=1,
        transform=lambda _: (os.getpid(), added[0], os.getenv("MARK")),
    )
    first, added[0] = list(data), 1
    assert list(data) == [(first[0][0], 1, None)] * 2
    monkeypatch.setenv("MARK", "new")
    assert [mark for _, _, mark in data] == ["new"] * 2
    assert len(multiprocessing.active_children()) == 1
    del data
    gc.collect()
    assert not multiprocessing.active_children()


KEPT = """
import multiprocessing, sys, shardstore, drawing

class Scale:
    extra = 1

    def __call__(self, batch):
        return getattr(self, "extra", 0), drawing.draw()

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    data, resumed = (shardstore.ShardDataset(sys.argv[1], batch_size=2, num_workers=1, transform=Scale()) for _ in "ab")
    first = list(data)
    del Scale.extra
    resumed.load_state_dict(data.state_dict())
    second = list(data)
    assert second == list(resumed), second
    assert [extra for extra, _ in first + second] == [1, 1, 0, 0]
    print(len({number for _, pair in first + second for number in pair}))
"""
DRAWING = """
import numpy as np

early, late = np.random.default_rng(0), None

def draw():
    global late
    late = late or np.random.default_rng(1)
    return early.random(), late.random()
"""


def test_a_kept_worker_gives_what_a_new_one_would(tmp_path):
    numbered(tmp_path / "store", 4)
    (tmp_path / "job.py").write_text(KEPT)
    (tmp_path / "drawing.py").write_text(DRAWING)
    assert launch.python(tmp_path / "job.py", tmp_path / "store").stdout.split() == ["8"]
