"""Passes, breaks, set_epoch, saves, loads and changes of world size in any order, against the manual's two tables."""

import re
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


def times_left_early(story):
    """Count in a story, whose letters are: c for set_epoch or a load, 1 for a pass of one batch, n for a longer one."""
    # "After set_epoch or load_state_dict, up to eight looks in a row change nothing." Later, only the first does not.
    harmless = "^c1{0,8}|(?<!1)1"
    return len(re.sub(harmless, "", story))


class Job(RuleBasedStateMachine):
    """The next pass follows from `anchor`, the last choice or epoch's end, and from the story of the passes since."""

    def __init__(self, store, options):
        super().__init__()
        self.store, self.options = store, options
        self.saves, self.known = [], {}

    @initialize(world=st.integers(1, 4))
    def start(self, world):
        self.datasets = ranks(self.store, world, **self.options)
        self.anchor = self.last = Point(0)
        self.story, self.loaded, self.chosen = "", None, None

    def expected_start(self):
        left = times_left_early(self.story)
        return Point(self.anchor.epoch + left) if left and len(self.datasets) == 1 else self.anchor

    @rule(steps=st.none() | st.integers(1, 4))
    def run(self, steps):
        start, world = self.expected_start(), len(self.datasets)
        if world > 1 and times_left_early(self.story) >= 2:
            for data in self.datasets if "shuffle" in self.options else ():
                with pytest.raises(RuntimeError, match="set_epoch"):
                    next(iter(data))
            self.set_epoch(start.epoch + 3)
            return
        shares = take(self.datasets, steps)
        point = self.follow(start, shares)
        rest = SAMPLES - len(point.seen)
        done = start.ended or rest < (world * self.options["batch_size"] if self.options["tail"] == "drop" else 1)
        assert done or {len(share) for share in shares} == {steps}
        self.last = point._replace(ended=done)
        state = self.datasets[0].state_dict()
        assert (state["epoch"], state["ended"]) == (point.epoch, done)
        if steps == 1 and any(shares):
            self.story += "1"
        elif done:
            self.anchor, self.story = Point(point.epoch + 1), ""
        else:
            self.story += "n"
        # A rank with a step less moves on at its own last batch, while the others may yet break before theirs.
        if self.options["tail"] == "exact" and rest < world and steps:
            self.set_epoch(point.epoch + 3)

    def follow(self, point, shares):
        """Check that the same history gave the same batches, and that no sample repeats beyond what the tail allows."""
        world = len(shares)
        assert not (point.ended and any(shares))
        for step in range(max(map(len, shares))):
            batches = [share[step] for share in shares if step < len(share)]
            assert len(batches) == world or self.options["tail"] == "exact"
            worlds, new = (*point.worlds, world), flat([batches])
            assert self.known.setdefault((point.epoch, worlds), batches) == batches
            seen = point.seen | set(new)
            repeats = len(point.seen) + len(new) - len(seen)
            assert not repeats or (self.options["tail"] == "even" and len(seen) == SAMPLES and repeats < world)
            point = Point(point.epoch, worlds, seen)
        return point

    @rule()
    def make_an_iterator_and_drop_it(self):
        for data in self.datasets:
            iter(data)

    @rule(epoch=st.integers(0, 2))
    def set_epoch(self, epoch):
        keeps = self.loaded is not None and self.loaded.epoch == epoch
        if keeps and not re.fullmatch("c1{0,8}", self.story):  # the manual does not say how long a state is kept
            epoch, keeps = epoch + 1, False
        for data in self.datasets:
            data.set_epoch(epoch)
        self.anchor = self.last = self.loaded if keeps else Point(epoch)
        self.story, self.loaded, self.chosen = "c", self.loaded if keeps else None, epoch

    @rule()
    def save(self):
        self.saves.append((state_of(self.datasets), self.last))

    @precondition(lambda self: self.saves)
    @rule(back=st.integers(0, 3), world=st.none() | st.integers(1, 5))
    def load(self, back, world):
        state, point = self.saves[-1 - back % len(self.saves)]
        if world or (point.ended and point.epoch == self.chosen):  # nor what a set_epoch before the load means
            self.datasets, self.chosen = ranks(self.store, world or len(self.datasets), **self.options), None
        for data in self.datasets:
            data.load_state_dict(state)
        self.anchor = Point(point.epoch + 1) if point.ended else point
        self.story, self.loaded, self.last = "c", point, point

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
