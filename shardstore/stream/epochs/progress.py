"""How far a dataset has come, as the process that owns it and a torch DataLoader's workers all see it."""

import contextlib
import os
import secrets
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ...plan.position import Position
from ...plan.schedule import Schedule
from .cursor import Cursor, Pass
from .journal import Journal, journal_of
from .watching import Loader, watch_loader

Plan = Callable[[Position], Schedule]
PassId = tuple[int, int, int]  # a DataLoader's seed, its first worker's launch, and how often they were iterated
_REMEMBERED = 16  # passes whose workers may still report


class Steps(NamedTuple):
    """What one iterator is to yield. Stages read ahead, so only what is reported here counts as done."""

    schedule: Schedule
    numbers: range
    stuck: bool
    hand_out: Callable[[int], None]  # before a step's yield: a caller that knows the length never comes back
    end: Callable[[], None]  # when the caller has asked for more and there is none
    close: Callable[[], None] = lambda: None


@dataclass
class _SharedPass:
    """A pass that a DataLoader's workers make together."""

    whole: Pass
    watched: bool  # the owner tells how far the loop has come
    finished: set[int] = field(default_factory=set)
    steps: tuple[int, int] = (0, 0)  # of this rank, and of the rank with the fewest
    taken: int = 0  # only the owner counts
    made_at: int = -1  # how many passes had given a batch when its iterator was made

    def is_zipped_with(self, other: "_SharedPass") -> bool:
        return other.taken == 1 and other.made_at == self.made_at >= 0 and other.whole.start == self.whole.start


class Progress:
    """A dataset's cursor. Its copies in a DataLoader's workers stay equal to it by applying the same events."""

    def __init__(self, shuffled: bool) -> None:
        self.cursor, self._shuffled, self._started = Cursor(), shuffled, 0
        self.shared: dict[PassId, _SharedPass] = {}
        self.shared_passes = 0
        self.choices = 0  # how often the owner has chosen the next pass
        self.launch = 0  # a DataLoader's workers are started in a row by one thread, so they get consecutive numbers
        self.watched = False  # whether the latest launch was by a DataLoader whose loop the owner can follow
        self._launches: Counter[int] = Counter()
        self._resumed: dict[int, tuple[int, Position]] = {}
        self._detach()
        _everyone.add(self)

    def _detach(self) -> None:
        self._journal: Journal | None = None
        self._owner, self._topic, self._offset = os.getpid(), secrets.randbits(64), 0

    def _claim(self) -> None:
        """Part from the launcher in a rank that got the dataset from it, or all ranks would share one epoch."""
        if self._owner != os.getpid() and get_worker_info() is None:
            if self._journal is not None:
                self._read(self._journal, self._journal.inherited)
            self._detach()

    def share(self) -> None:
        """Get ready for a new process. This reads no events: all of a DataLoader's workers must start alike."""
        self._claim()
        if self._owner == os.getpid():
            self._launches[threading.get_ident()] += 1
            self.launch = self._launches[threading.get_ident()]
            self.watched = watch_loader(self._is_of, self.launch, partial(self._note_next, self._started))
        if self._journal is None:
            self._journal = journal_of(os.getpid())
            self._offset = self._journal.size()

    def _is_of(self, dataset: Any) -> bool:
        return getattr(dataset, "__dict__", {}).get("_progress") is self

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            self.share()
            return vars(self)
        self.catch_up()
        return vars(self) | {"_journal": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._journal is None:
            self._detach()
        _everyone.add(self)

    def catch_up(self) -> None:
        self._claim()
        if self._journal is not None:
            self._read(self._journal, self._journal.size())

    def _read(self, journal: Journal, stop: int) -> None:
        for end, event in journal.read(self._topic, self._offset, max(stop, self._offset)):
            self._offset = end
            if event is not None:
                getattr(self, event[0])(*event[1:])

    def tell(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Call one of the `on_` methods here and in every copy."""
        self._claim()
        if self._journal is None:
            handler(*arguments)
        else:
            self._journal.append(self._topic, (handler.__name__, *arguments))
            self.catch_up()

    def on_set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)
        self.choices += 1

    def on_load(self, position: Position) -> None:
        self.cursor.load(position)
        self.choices += 1

    def on_forget_loaded(self) -> None:
        self.cursor.loaded = None

    def on_owner_moved(self, upcoming: Position) -> None:
        if self._owner != os.getpid():
            self.cursor.go_to(upcoming)
        self.choices += 1

    def on_worker_load(self, worker: int, workers: int, step: int, position: Position) -> None:
        self._resumed[worker] = step, position
        if len(self._resumed) == workers:  # batches are taken in turn, so the earliest of their steps is the next
            self.cursor.load(min(self._resumed.values())[1])
            self._resumed.clear()

    def on_worker_begin(self, name: PassId, alone: bool, chosen: Position | None, watched: bool) -> None:
        if name not in self.shared:
            if chosen is not None:
                self.cursor.go_to(chosen)
            whole = self.cursor.begin(alone)
            if not watched:  # workers read ahead, so they cannot tell a look from a longer pass
                self.cursor.advance(whole, None)
            self.shared = dict([*self.shared.items(), (name, _SharedPass(whole, watched))][-_REMEMBERED:])
            self.shared_passes += 1

    def on_worker_plan(self, name: PassId, steps: int, fewest: int) -> None:
        if name in self.shared:
            self.shared[name].steps = steps, fewest

    def on_worker_finish(self, name: PassId, worker: int, workers: int) -> None:
        if (shared := self.shared.get(name)) is not None and worker < workers and not shared.watched:
            shared.finished.add(worker)
            if len(shared.finished) == workers:
                self.cursor.finish(shared.whole, None, taken=False)

    def on_taken(self, name: PassId, is_last: bool, ends_a_share: bool) -> None:
        if (shared := self.shared.get(name)) is not None:
            shared.whole.ends_a_share = ends_a_share
            self.cursor.advance(shared.whole, None)
            if is_last:
                self.cursor.finish(shared.whole, None)

    def _note_next(self, made_at: int, loader: Loader, is_over: bool) -> None:
        """Tell the workers what the loop over their DataLoader has taken, where that makes a difference."""
        self.catch_up()
        name = max((name for name in self.shared if name[:2] == loader[:2]), default=None)
        if name is None or not (shared := self.shared[name]).whole.running:
            return
        shared.taken += 1
        if shared.taken == 1:
            self._started, shared.made_at = self._started + 1, made_at if name[2] <= 1 else -1
        elif shared.taken == 2 and self._shuffled and any(map(shared.is_zipped_with, self.shared.values())):
            raise RuntimeError(
                "two DataLoader iterators over this ShardDataset were made together, as by zip(loader, loader), and "
                "their workers give the same batches. Make a second ShardDataset with another seed=, or iterate this "
                "one directly (it has num_workers= too)."
            )
        steps, fewest = map(loader.batches, shared.steps)
        is_last = is_over or shared.taken == steps > 1  # an only batch may be a look
        if is_last or shared.taken == fewest or self.cursor.is_doubtful(shared.whole):
            self.tell(self.on_taken, name, is_last, shared.taken >= fewest)

    def position(self) -> Position:
        self.catch_up()
        if self.cursor.reported is None:
            raise RuntimeError(
                "a DataLoader's workers iterate copies of this ShardDataset, so it cannot know its position. Iterate "
                "it directly (it has num_workers= too), or use torchdata's StatefulDataLoader."
            )
        return self.cursor.reported

    def upcoming(self) -> Position:
        self.catch_up()
        return self.cursor.upcoming()

    def set_epoch(self, epoch: int) -> None:
        self.tell(self.on_set_epoch, epoch)

    def load(self, position: Position) -> None:
        self.tell(self.on_load, position)

    def begin(self, plan: Plan, alone: bool, made_at: int) -> Steps:
        self.catch_up()
        current = self.cursor.begin(alone, made_at)
        schedule = plan(current.start)
        hand_out, end = partial(self._hand_out, current, schedule), partial(self._end, current, schedule)
        numbers = range(schedule.first, schedule.steps)
        return Steps(schedule, numbers, current.stuck, hand_out, end, partial(self.cursor.close, current))

    def _hand_out(self, current: Pass, schedule: Schedule, step: int) -> None:
        reached = schedule.position(step + 1)
        current.ends_a_share = step + 1 >= schedule.fewest_steps
        self.cursor.advance(current, reached)
        if step + 1 == schedule.steps and current.batches > 1:  # an only batch may be a look
            self.cursor.finish(current, reached)
        if current.batches <= 2 or not current.running:
            self._tell_persistent_workers()

    def _end(self, current: Pass, schedule: Schedule) -> None:
        # A rank with one step less reports the epoch's end only now, when the others have taken their last.
        if current.running or self.cursor.reported == current.reached:
            self.cursor.finish(current, schedule.end)
            self._tell_persistent_workers()

    def _tell_persistent_workers(self) -> None:
        if self.shared:
            self.tell(self.on_owner_moved, self.cursor.upcoming())


def _share_all() -> None:
    with contextlib.suppress(OSError):  # with no temporary folder there can be no DataLoader workers either
        for progress in list(_everyone):
            progress.share()
        if _everyone:
            journal = journal_of(os.getpid())
            journal.inherited = journal.size()


_everyone: weakref.WeakSet[Progress] = weakref.WeakSet()
os.register_at_fork(before=_share_all)
