"""Passes, breaks, set_epoch, saves, loads and changes of world size in any order, against a simple model."""

from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from tests.stores import ids_of
from tests.stream.jobs import SHUFFLED, flat, ranks, state_of, take

SAMPLES = 37


class Point(NamedTuple):
    """The model's position: the world size of each step taken in an epoch, and the samples that they gave."""

    epoch: int
    worlds: tuple[int, ...] = ()
    seen: frozenset[int] = frozenset()
    ended: bool = False


class Job(RuleBasedStateMachine):
    def __init__(self, store, options):
        super().__init__()
        self.store, self.options = store, options
        self.saves, self.known = [], {}

    @initialize(world=st.integers(1, 4))
    def start(self, world):
        self.datasets = ranks(self.store, world, **self.options)
        self.last = self.next = Point(0)
        self.loaded = self.asked = None
        self.looked, self.left, self.free = False, 0, 0

    @rule(steps=st.none() | st.integers(1, 4))
    def run(self, steps):
        if self.left == 2:  # several ranks that keep leaving early may be asked for it
            self.set_epoch(self.next.epoch)
        point, world, shares = self.next, len(self.datasets), take(self.datasets, steps)
        for step in range(max(map(len, shares))):
            batches = [share[step] for share in shares if step < len(share)]
            assert len(batches) == world or self.options["tail"] == "exact"
            worlds, new = (*point.worlds, world), flat([batches])
            assert self.known.setdefault((point.epoch, worlds), batches) == batches
            seen = point.seen | set(new)
            repeats = len(point.seen) + len(new) - len(seen)
            assert not repeats or (self.options["tail"] == "even" and len(seen) == SAMPLES and repeats < world)
            point = Point(point.epoch, worlds, seen)
        left = SAMPLES - len(point.seen)
        done = self.next.ended or left < (world * self.options["batch_size"] if self.options["tail"] == "drop" else 1)
        assert done or {len(share) for share in shares} == {steps}
        assert not (self.next.ended and any(shares))
        one = steps == 1 and any(shares)  # it was not asked for a second batch, so it may have been a look
        self.last = point._replace(ended=done)
        if done and not one:
            self.next, self.loaded, self.asked, self.left = Point(point.epoch + 1), None, None, 0
        elif one and self.free:
            pass
        elif (self.looked or not one) and world > 1:
            self.left += 1
        elif self.looked or not one:
            self.next, self.asked = Point(point.epoch + 1), None
            if self.loaded and point.epoch > self.loaded.epoch + self.loaded.ended:
                self.loaded = None
        self.looked, self.free = one, max(0, self.free - 1) * one
        state = self.datasets[0].state_dict()
        assert (state["epoch"], state["ended"]) == (point.epoch, done)
        # A rank with a step less moves on at its own last batch, while the others may yet break before theirs.
        if self.options["tail"] == "exact" and left < world and steps:
            self.set_epoch(point.epoch + 3)

    @rule()
    def make_an_iterator_and_drop_it(self):
        for data in self.datasets:
            iter(data)

    @rule(epoch=st.integers(0, 2))
    def set_epoch(self, epoch):
        for data in self.datasets:
            data.set_epoch(epoch)
        self.asked, self.looked, self.left, self.free = epoch, False, 0, 8
        if self.loaded and self.loaded.epoch == epoch:
            self.next = self.loaded
        else:
            self.next, self.loaded = Point(epoch), None
        self.last = self.next

    @precondition(lambda self: self.last)
    @rule()
    def save(self):
        self.saves.append((state_of(self.datasets), self.last))

    @precondition(lambda self: self.saves)
    @rule(back=st.integers(0, 3), world=st.none() | st.integers(1, 5))
    def load(self, back, world):
        state, point = self.saves[-1 - back % len(self.saves)]
        if world:
            self.datasets, self.asked = ranks(self.store, world, **self.options), None
        for data in self.datasets:
            data.load_state_dict(state)
        self.last = self.loaded = point
        self.next = Point(point.epoch + 1) if point.ended and point.epoch != self.asked else point
        self.asked, self.looked, self.left, self.free = None, False, 0, 8

    @precondition(lambda self: self.last)
    @rule(world=st.integers(1, 5), steps=st.integers(1, 2))
    def restart(self, world, steps):
        self.save()
        self.load(0, world)
        self.run(steps)


@pytest.mark.filterwarnings("ignore:.*of them repeat")
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "tail": "even"},
        {"batch_size": 3, "tail": "even", **SHUFFLED},
        {"batch_size": 2, "tail": "exact", **SHUFFLED},
        {"batch_size": 3, "tail": "drop", **SHUFFLED},
        {"batch_limit": {"x": 700}, "tail": "even", **SHUFFLED},
    ],
)
def test_a_job_agrees_with_the_model(rows, options):
    limits = settings(max_examples=25, stateful_step_count=20)
    run_state_machine_as_test(lambda: Job(rows[:SAMPLES], options), settings=limits)


def test_a_rank_with_a_step_less_stays_in_the_epoch_that_the_others_abandon(rows):
    datasets, reference = (ranks(rows[:7], 3, tail="exact", **SHUFFLED) for _ in range(2))
    take(datasets, 2)
    for data in datasets:
        data.set_epoch(0)
    assert [ids_of(data) for data in datasets] == take(reference)
