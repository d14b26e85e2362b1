"""Where a dataset's next pass starts, and which pass its state is that of. These are the manual's rules for epochs."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

from ...plan.position import Position
from ...plan.schedule import Schedule

_MOST_LEFT = 2  # one may have been a long look by this rank alone
_FREE_LOOKS = 8  # at a position that the user chose. More are a loop over next(iter(data)), which must move on.
_LONG = 100  # batches


@dataclass(eq=False, slots=True)
class Pass:
    """One iteration of a dataset. Whoever hands out its batches counts them in `taken`."""

    start: Position
    alone: bool  # no other process has to keep in step with this one
    choice: int  # the cursor's `choices` when it began: a later choice sets it aside
    stuck: bool = False  # passes from this start keep being left early, and this rank cannot move on by itself
    taken: int = 0
    fewest: float = float("inf")  # the batches of the rank that has the fewest
    finished: bool = False
    outrun: int = 0  # by so many long passes since its last batch
    schedule: Schedule | None = None  # only while it is open, since a plan can be large
    reached: Position | None = None  # after that. A pass through a DataLoader's workers has neither.

    @property
    def is_idle(self) -> bool:
        """Whether it is more like an iterator that someone has kept than like a loop around other passes."""
        return self.outrun >= (1 if self.taken == 1 else 3)

    def position(self) -> Position | None:
        return self.reached if self.schedule is None else self.schedule.position(self.schedule.first + self.taken)

    def __getstate__(self) -> Any:
        plain = {name: getattr(self, name) for name in self.__slots__}
        return None, plain | {"schedule": None, "reached": self.position()}


class Cursor:
    """A pass that is left after its first batch is a look, and the next starts where it did. Longer or repeated ones
    are left early: a process that is alone goes on to the next epoch, and one of several stays with the others.

    An iterator may be kept for long after its loop, so a pass is judged when the next begins.
    """

    def __init__(self) -> None:
        self.begun = self.choices = 0  # passes; calls of set_epoch and load
        self.loaded: Position | None = None
        self.current: Pass | None = None  # the open pass that handed out the last batch
        self._open: list[Pass] = []  # in the order of their last batches
        self._asked: int | None = None  # the epoch of a set_epoch that no pass has taken yet
        self._chosen = Position(0)
        self._closed: Pass | None = None  # the last since that choice
        self.go_to(Position(0))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"current": None, "_open": [], "_closed": self._leading()}  # iterators are not copied

    def go_to(self, position: Position) -> None:
        """Start the next pass here, whatever became of the earlier ones."""
        self._upcoming, self._first_open_epoch = position, position.epoch
        self._newest: Pass | None = None
        self._looked, self._left, self._free_looks = False, 0, 0

    def set_epoch(self, epoch: int) -> None:
        if self.loaded is not None and self.loaded.epoch != epoch:
            self.loaded = None
        within = [one for one in (*self._open, self._closed) if one and one.start.epoch == epoch and not one.finished]
        # Where a DataLoader's workers have begun this epoch, the position stays unknown.
        unknown = self._closed if self._closed in within and self._closed.reached is None else None
        self._choose(self.loaded or Position(epoch))  # even an epoch's end: the pass is then empty, and not a replay
        self._asked, self._closed = epoch, unknown
        for one in within:
            one.choice = self.choices

    def load(self, position: Position) -> None:
        self._choose(position)
        # A StatefulDataLoader loads after the loop's set_epoch, which must mean the same in either order.
        if position.ended and position.epoch != self._asked:
            self._upcoming = Position(position.epoch + 1)
            self._first_open_epoch += 1
        self.loaded, self._asked, self._open = position, None, []

    def _choose(self, position: Position) -> None:
        self.go_to(position)
        self.choices += 1
        self._chosen, self._free_looks, self.current, self._closed = position, _FREE_LOOKS, None, None

    def upcoming(self) -> Position:
        """Return where a pass would start."""
        return copy.copy(self).begin(alone=True).start

    def epoch(self) -> int:
        """Return the epoch of the pass that is under way or was left early, or else that of the next."""
        own = self._leading()
        return own.start.epoch if own and (own is self.current or not own.finished) else self.upcoming().epoch

    def is_zipped(self, made_at: int) -> bool:
        """Whether the last pass is no look, as in zip(data, data). `made_at` is `begun` when an iterator was made."""
        return made_at < self.begun and self._newest in self._open and self._newest.taken == 1

    def begin(self, alone: bool, made_at: int | None = None) -> Pass:
        """Judge the last pass, and return the next."""
        if (last := self._newest) is not None and last.taken:
            if made_at is not None and self.is_zipped(made_at):
                self._upcoming, self._looked, self._free_looks = Position(last.start.epoch + 1), False, 0
            elif last.taken == 1 and self._free_looks:
                self._looked, self._free_looks = True, self._free_looks - 1
            else:
                if self._looked or last.taken > 1:
                    self._leave(last)
                self._looked, self._free_looks = last.taken == 1, 0
        self.begun += 1
        self._newest = Pass(self._upcoming, alone, self.choices, self._left >= _MOST_LEFT)
        return self._newest

    def _leave(self, left: Pass) -> None:
        if not left.alone and left.taken < max(2, left.fewest):
            self._left += 1
            return
        self._upcoming, self._left, self._asked = Position(left.start.epoch + 1), 0, None
        if self.loaded is not None and left.start.epoch > self.loaded.epoch + self.loaded.ended:
            self.loaded = None

    def switch_to(self, current: Pass) -> None:
        """Make this the current pass, as it hands out a batch."""
        current.outrun = 0
        self.current, self._open = current, [*(one for one in self._open if one is not current), current]
        if current is not self._newest and current.choice == self.choices:  # the newer ones were inside its loop
            self._left = 0

    def finish(self, current: Pass) -> None:
        """Note that a pass has handed out all its batches."""
        epoch, newest = current.start.epoch, self._newest
        if not current.finished and current.choice == self.choices and epoch >= self._first_open_epoch:
            self.go_to(Position(epoch + 1))
            self.loaded = self._asked = None
            if newest is not None and newest.taken > 1 and newest.start.epoch > epoch:
                self._newest = newest
        current.finished = True

    def close(self, current: Pass) -> None:
        """Note that a pass has ended, failed or been dropped. It gives the position back to the loop around it."""
        current.reached, current.schedule = current.position(), None
        if current not in self._open:
            return
        self.current, self._open = None, [one for one in self._open if one is not current]
        if current.choice == self.choices and not current.is_idle:
            self._closed = current
        if current.finished or current.taken > _LONG:
            for outer in self._open[:]:
                outer.outrun += 1
                # One at its first batch may be a look whose iterator is kept. Once a later epoch is over, it was one.
                is_past = outer.schedule is None or (current.finished and outer.start.epoch < current.start.epoch)
                if outer.taken == 1 and is_past:
                    self._open.remove(outer)

    def _leading(self) -> Pass | None:
        return self.current or next((one for one in self._open[::-1] if one.choice == self.choices), self._closed)

    def position(self) -> Position:
        """Return what a saved state holds."""
        if (leading := self._leading()) is None:
            return self._chosen
        if (position := leading.position()) is None:
            raise RuntimeError(
                "a DataLoader's workers iterate copies of this ShardDataset, so it cannot know its position. Iterate "
                "it directly (it has num_workers= too), or use torchdata's StatefulDataLoader."
            )
        if leading.is_idle:
            warnings.warn(
                f"this is the state of an iterator that is still open at its batch {leading.taken}, and not that of "
                "the passes since. If you are done with it, close() or drop it. To look, use next(iter(data)).",
                stacklevel=3,
            )
        return position
