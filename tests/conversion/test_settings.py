"""A rerun or an append compares all settings of a function, and none of its state."""

import argparse
import functools
import logging
import re
import runpy
import shutil
import threading
import types
from pathlib import Path

import numpy as np
import pytest

from shardstore import ShardstoreError, convert
from tests.cli.run import run
from tests.launch import python

from .legacy import SMALL, batches, files_of, ids, logged, rows_of, watched


def unused(value, **_):
    return value


@functools.cache
def cached_square(number):
    return number**2


def closed_over(setting):
    return lambda value: unused(value, api_key=setting)


class Holder:
    def __init__(self, setting):
        self.under_another_name, self.calls, self.lock = setting, 0, threading.Lock()

    def __call__(self, value):
        self.calls += 1
        return value


def decorated(setting):
    @functools.wraps(unused)
    def wrapper(value):
        return unused(value, setting=setting)

    return wrapper


MAKERS = {
    "closure": closed_over,
    "object": Holder,
    "method": lambda setting: Holder(setting).__call__,
    "partial": lambda setting: functools.partial(unused, max_tokens=setting),
    "default": lambda setting: lambda value, setting=setting: value,
    "decorator": decorated,
    "nested": lambda setting: closed_over([Holder(0), closed_over(setting)]),
}
VALUES = {
    "long text": lambda n: f"{'a long name' * 9}{n}",
    "list": lambda n: [0.5, n],
    "dict": lambda n: {"limits": {"upper": n}},
    "table": lambda n: {str(key): key * n for key in range(500)},
    "view": lambda n: {"a": n}.items(),
    "read-only dict": lambda n: types.MappingProxyType({"a": n}),
    "set": lambda n: {"a", n},
    "array": lambda n: np.arange(500.0) * n,
    "small array": lambda n: np.float32([n, 1]),
    "scalar": np.int64,
    "path": lambda n: Path(f"means/{n}.npy"),
    "pattern": lambda n: re.compile("a" * n),
    "namespace": lambda n: argparse.Namespace(limit=n),
}


def check(sources, dest, make):
    """No value shows the change: the settings alone must."""
    convert(sources, dest, transform=make(1))
    convert(sources, dest, transform=make(1))
    with pytest.raises(ShardstoreError, match=r"other settings.*same_functions=True"):
        convert(sources, dest, transform=make(2))
    shutil.rmtree(sources)
    with pytest.raises(ShardstoreError, match=r"other settings.*same_functions=True"):
        convert(batches(sources, [6]), dest, transform=make(2), append=True)
    assert len(convert(sources, dest, transform=make(1), append=True)) == 7


@pytest.mark.parametrize("how", MAKERS)
def test_a_setting_counts_wherever_it_is_held(sources, dest, how):
    check(sources, dest, lambda n: MAKERS[how](str(n)))


@pytest.mark.parametrize("kind", VALUES)
def test_a_setting_counts_whatever_it_is(sources, dest, kind):
    check(sources, dest, lambda n: closed_over(VALUES[kind](n)))


def test_a_models_weights_count(sources, dest):
    import torch

    def make(seed):
        torch.manual_seed(seed)
        return closed_over(torch.nn.Sequential(torch.nn.Linear(20, 20).bfloat16(), torch.nn.ReLU()))

    check(sources, dest, make)


SCRIPT = """
import argparse
args, CONFIG, LIMIT, value = argparse.Namespace(top={top}, day={other}), dict(low={low}, day={other}), {limit}, {other}
def helper(x):
    return x.clip(CONFIG["low"], {literal})  # {other}
def transform(value):
    return helper(value["x"]).clip(-LIMIT, args.top)
"""


@pytest.mark.parametrize("edited", ["top", "low", "limit", "literal", "other"])
def test_what_a_function_names_counts_and_the_rest_of_its_script_does_not(sources, dest, tmp_path, edited):
    def load(name, **changes):
        (tmp_path / name).write_text(
            SCRIPT.format(**{"top": 5, "low": -5, "limit": 5, "literal": 5, "other": 5} | changes)
        )
        return runpy.run_path(str(tmp_path / name))["transform"]

    convert(sources, dest, transform=load("first.py"))
    if edited == "other":
        assert len(convert(sources, dest, transform=load("second.py", other=6))) == 6
        return
    with pytest.raises(ShardstoreError, match="other settings"):
        convert(sources, dest, transform=load("second.py", **{edited: -6 if edited == "low" else 6}))


HELPERS = {
    "empty literal": "def helper(): return {empty}",
    "special method": "LIMIT = {n}\nclass helper:\n    def __iter__(self): yield LIMIT",
    "cached property": "class helper:\n    @functools.cached_property\n    def limit(self): return {n}",
    "whole module": "helper = types.ModuleType('config'); helper.__file__, helper.LIMIT = __file__, {n}",
}


@pytest.mark.parametrize("kind", HELPERS)
def test_all_of_a_helper_counts(sources, dest, tmp_path, kind):
    def make(n):
        text = HELPERS[kind].format(n=n, empty=[None, 0][n - 1])
        (tmp_path / f"job{n}.py").write_text(f"import functools, types\n{text}\n")
        return closed_over(runpy.run_path(str(tmp_path / f"job{n}.py"))["helper"])

    check(sources, dest, make)


@pytest.mark.parametrize("workers", [1, 2])
def test_what_changes_while_it_runs_is_no_setting(sources, dest, workers):
    def make(limit):
        seen, config, logger, count = [], {"limit": limit, "calls": 0}, logging.getLogger("x"), 0
        generator, square = np.random.default_rng(), cached_square

        def transform(value):
            nonlocal count
            count += 1
            [seen.append(int(number)) for number in value["id"][:1]]
            config.update(calls=config["calls"] + 1)
            return unused(value, others=(logger, generator, square(count)))

        return transform

    transform = make(1)
    for one in (transform, transform, transform, make(1)):
        assert len(convert(sources, dest, transform=one, workers=workers, **SMALL)) == 300
    with pytest.raises(ShardstoreError, match="other settings"):
        convert(sources, dest, transform=make(2), **SMALL)


def test_another_process_has_the_same_settings(sources, dest, tmp_path):
    (tmp_path / "job.py").write_text(
        "import dataclasses, enum, random, sys, shardstore\n"
        "class Mode(enum.Enum): A = 1\n"
        "@dataclasses.dataclass\n"
        "class Job:\n"
        "    words: frozenset = frozenset('abcdefgh')\n"
        "    mode: Mode = Mode.A\n"
        "    def __call__(self, value): return value if (TABLE, RNG, MARK, sys.stderr) else None\n"
        "TABLE, RNG, MARK = {word: 1 for word in Job.words}, random.Random(), object()\n"
        "shardstore.convert(*sys.argv[1:], transform=Job())\n"
    )
    for seed in "12":
        python(tmp_path / "job.py", sources, dest, env={"PYTHONHASHSEED": seed})


def test_a_readers_settings_count(sources, dest):
    def make(limit):
        return lambda path: [[0, 1][:limit]]

    convert(sources, dest, reader=make(5))
    with pytest.raises(ShardstoreError, match="its reader had other settings"):
        convert(sources, dest, reader=make(6))


def test_same_functions_waives_the_functions_and_nothing_else(sources, dest):
    convert(sources, dest, transform=closed_over("hunter2"), **SMALL)
    assert not any(b"hunter2" in data or b'setting"' in data for data in files_of(dest).values())
    assert len(convert(sources, dest, transform=closed_over("hunter3"), same_functions=True, **SMALL)) == 300
    for options in ({"transform": None}, {"transform": unused, "split": None}):
        with pytest.raises(ShardstoreError, match="it was made with") as caught:
            convert(sources, dest, append=True, same_functions=True, **SMALL | options)
        assert "same_functions=" not in str(caught.value)
    command = ["convert", batches(sources, [6]), dest, "--append", "--split", "rows", "--transform", "builtins:dict"]
    assert "--same-functions" in run(*command, status=1)
    run(*command, "--same-functions")
    assert ids(convert(batches(sources, [7]), dest, transform=dict, append=True, **SMALL)) == rows_of(range(8))


@pytest.mark.parametrize(("limit", "same", "again"), [(1, False, [0, 5]), (2, False, [0, *range(6)]), (2, True, [5])])
def test_an_interrupted_run_is_done_again_under_another_setting(sources, dest, log, limit, same, again):
    def make(limit):
        calls = []
        return lambda value: calls.append(limit) or watched(value)

    (sources / "batch_5.pkl").write_bytes(bytes(3000))
    with pytest.raises(ShardstoreError, match="are kept"):
        convert(sources, dest, transform=make(1), **SMALL)
    logged(log)
    convert(batches(sources, [5]), dest, transform=make(limit), same_functions=same, **SMALL)
    assert [number for number, _ in logged(log)] == again


def total(value):
    return value | {"total": value["x"].sum()}


def test_single_samples_are_not_whole_files(tmp_path):
    old, new = batches(tmp_path / "old", [0]), batches(tmp_path / "new", [1])
    rows, new_rows = (convert(one, one.with_suffix(".rows"), split="rows") for one in (old, new))
    convert(convert(rows, tmp_path / "of rows", transform=total), tmp_path / "copy")
    convert(old, tmp_path / "of files", transform=total)
    whole = convert(new, tmp_path / "whole")
    for source, dest, split in [
        *((new, dest, split) for dest in ("of rows", "copy") for split in (None, "rows")),
        (whole, "of rows", None),
        (new_rows, "of files", None),
    ]:
        with pytest.raises(ShardstoreError, match=r"single samples of a store|split="):
            convert(source, tmp_path / dest, transform=total, split=split, append=True, same_functions=True)
    assert ids(convert(new_rows, tmp_path / "copy", transform=total, append=True)) == rows_of([0, 1])
    assert len(convert(whole, tmp_path / "of files", transform=total, append=True)) == 2
