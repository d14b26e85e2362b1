"""Finding a function's generators, and leaving them as they were."""

import functools
import random
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from shardstore.base.generators import Generators


def nested(value, wrap, times):
    return functools.reduce(lambda inner, _: wrap(inner), range(times), value)


def module_with(**names):
    module = ModuleType("helpers")
    vars(module).update(names)
    return module


def in_a_thread_local(generator):
    local = threading.local()
    local.generator = generator
    return local


def beside_a_lists_items(generator):
    steps = type("Steps", (list,), {})()
    steps.generator = generator
    return steps


def through_modules(generator):
    first = nested(module_with(draw=lambda: generator), lambda inner: module_with(inner=inner), 9)
    first.again = first
    return eval("lambda: first.again.inner.draw()", {"first": first})


def in_a_held_module(generator):
    helpers = module_with(draw=lambda: generator)
    return lambda: helpers.draw()


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.PCG64, torch.Generator])
@pytest.mark.parametrize(
    "hide",
    [
        lambda one: [*range(5000), one],
        lambda one: {n: {"name": "x", "parts": [one if n == 2500 else n]} for n in range(5000)},
        lambda one: nested(one, lambda inner: [inner], 3000),
        lambda one: [nested(one, lambda inner: (inner,), 30), *range(2000)],
        lambda one: nested(one, lambda inner: SimpleNamespace(inner=inner), 300),
        lambda one: np.array([None, one], object),
        lambda one: {one},
        lambda one: {one: 0.5},
        in_a_thread_local,
        beside_a_lists_items,
        through_modules,
        in_a_held_module,
    ],
)
def test_a_generator_is_found_at_any_depth_and_in_any_container(make, hide):
    held = hide(generator := make())
    assert Generators(lambda: held).own == [generator]


def test_the_walk_imports_nothing_and_runs_no_method_of_a_container(tmp_path, monkeypatch):
    class Lazy(dict):
        def values(self):
            raise AssertionError

    def transform(lazy=Lazy()):  # noqa: B008
        from late_helpers import draw

        return draw()

    (tmp_path / "late_helpers.py").write_text("import random\nrng = random.Random(0)\ndef draw(): return rng.random()")
    monkeypatch.syspath_prepend(tmp_path)
    generators = Generators(transform)
    assert ("late_helpers" in sys.modules, generators.own) == (False, [])
    transform()
    assert generators.adopt_late()
    assert generators.own == Generators(transform).own == [sys.modules.pop("late_helpers").rng]


@pytest.mark.parametrize("normals", [0, 1, 2])  # numpy keeps the second of each pair
@pytest.mark.parametrize("inside", [0, 1, 700])
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_kept_generators_go_on_as_if_nothing_had_happened(normals, inside, bits):
    def draws(meanwhile):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        own, modern = np.random.RandomState(bits(1)), np.random.Generator(bits(1))

        def draw(count):
            numbers = [one.standard_normal(count).tolist() for one in (np.random, own, modern)]
            return numbers, [random.gauss(0, 1) for _ in range(count)], torch.randn(count).tolist()

        draw(normals)
        with (generators := Generators(draw)).kept() if meanwhile else torch.no_grad():
            if meanwhile == "seeded":
                generators.seed((5, 6, 7, 8, 9))
            seen = draw(inside if meanwhile else 0)
        return draw(701), seen

    plain = draws(None)[0]
    assert draws("seeded")[0] == plain
    after, seen = draws("unseeded")
    assert (after, seen[0]) == (plain, [numbers[:inside] for numbers in plain[0]])
