"""Where a dataset's next pass starts, and where its last batch left it."""

import copy
from dataclasses import dataclass

from ...plan.position import Position

_MOST_LEFT = 2  # one may have been a long look by this rank alone
_FREE_LOOKS = 8  # at a position that the user chose. More are a loop over next(iter(data)), which must move on.


@dataclass(eq=False)
class Pass:
    """One iteration of a dataset."""

    start: Position
    alone: bool  # no other process has to keep in step with this one
    stuck: bool  # passes from this start keep being left early, and this rank cannot move on by itself
    moves: int
    reached: Position | None = None  # None where a DataLoader's workers make the batches
    batches: int = 0
    running: bool = True
    ends_a_share: bool = False  # it has come as far as the rank with the fewest steps can
    outer: "Pass | None" = None  # the one that was running at this one's first batch


class Cursor:
    """A pass that is left after its first batch is a look, and the next starts where it did. Longer or repeated ones
    are left early: a process that is alone goes on to the next epoch, and one of several stays with the others.

    An iterator may be kept for long after its loop, so a pass is judged when the next begins.
    """

    def __init__(self) -> None:
        self.reported: Position | None = Position(0)  # what a saved state holds
        self.loaded: Position | None = None
        self._asked: int | None = None  # the epoch of a set_epoch that no pass has taken yet
        self._moves = 0  # by the user: a pass that began before one no longer steers the cursor
        self._reporter: Pass | None = None
        self.begun = 0  # passes
        self.go_to(Position(0))

    def go_to(self, position: Position) -> None:
        """Start the next pass here, whatever became of the earlier ones."""
        self._upcoming, self._first_open_epoch = position, position.epoch
        self._newest: Pass | None = None
        self._looked, self._left, self._free_looks = False, 0, 0

    def set_epoch(self, epoch: int) -> None:
        self._asked = epoch
        if self.loaded is not None and self.loaded.epoch != epoch:
            self.loaded = None
        self.go_to(self.loaded or Position(epoch))  # even an epoch's end: the pass is then empty, and not a replay
        self._free_looks = _FREE_LOOKS
        current = self._reporter
        if current is None or not current.running or current.start.epoch != epoch:
            self._move(self._upcoming)
        elif self.reported is None:
            self._moves += 1  # workers that still read ahead for a look must not end the epoch

    def load(self, position: Position) -> None:
        # A StatefulDataLoader loads after the loop's set_epoch, which must mean the same in either order.
        over = position.ended and position.epoch != self._asked
        self.go_to(Position(position.epoch + 1) if over else position)
        self.loaded, self._asked, self._free_looks = position, None, _FREE_LOOKS
        self._move(position)

    def _move(self, position: Position) -> None:
        self.reported, self._reporter = position, None
        self._moves += 1

    def upcoming(self) -> Position:
        """Return where a pass would start."""
        return copy.copy(self).begin(alone=True).start

    def begin(self, alone: bool, made_at: int | None = None) -> Pass:
        """`made_at` is what `begun` was when the iterator was made."""
        self.begun += 1
        if (last := self._newest) is not None and last.batches:
            if made_at is not None and made_at < self.begun - 1 and last.running and last.batches == 1:
                # Both were made before either began, as by zip(data, data), so the first is no look.
                self._upcoming, self._looked, self._free_looks = Position(last.start.epoch + 1), False, 0
            elif last.batches == 1 and self._free_looks:
                self._free_looks -= 1
                self._looked = True
            else:
                if self._looked or last.batches > 1:
                    self._leave(last)
                self._looked, self._free_looks = last.batches == 1, 0
        self._newest = Pass(self._upcoming, alone, self._left >= _MOST_LEFT, self._moves)
        return self._newest

    def _leave(self, left: Pass) -> None:
        if left.alone or (left.ends_a_share and left.batches > 1):
            self._upcoming = Position(left.start.epoch + 1)
            self._outgrow_loaded(left)
            self._left = 0
        else:
            self._left += 1

    def _outgrow_loaded(self, by: Pass) -> None:
        self._asked = None
        if self.loaded is not None and by.start.epoch > self.loaded.epoch + self.loaded.ended:
            self.loaded = None

    def is_doubtful(self, current: Pass) -> bool:
        """Whether another batch of this pass would change how it, or looks from inside its loop, are judged."""
        return current.batches < 2 or (current is not self._newest and self._left > 0)

    def advance(self, current: Pass, reached: Position | None) -> None:
        """Note a batch."""
        current.reached = reached
        current.batches += 1
        if current.moves == self._moves:
            if current is not self._reporter:
                current.outer = self._reporter if current.batches == 1 and reached and self.reported else None
            if current is not self._newest:  # the newer ones were looks from inside this one's loop
                self._left = 0
            self.reported, self._reporter = reached, current

    def finish(self, current: Pass, reached: Position | None, taken: bool = True) -> None:
        """Note that a pass has made all its batches. Unless they were `taken`, workers may only have read ahead."""
        current.running, epoch = False, current.start.epoch
        if current.moves != self._moves:
            return
        self.reported, self._reporter = reached, current
        if epoch >= self._first_open_epoch:
            newest = self._newest
            self.go_to(Position(epoch + 1))
            if newest is not None and newest.batches > 1 and newest.start.epoch > epoch:
                self._newest = newest
            self._outgrow_loaded(current)
            if taken:
                self.loaded = None

    def close(self, current: Pass) -> None:
        """Note that a pass's iterator is gone. A look from inside a loop gives the position back to that loop."""
        outer, current.outer = current.outer, None
        if current is self._reporter and current.running and current.batches == 1 and outer and outer.running:
            self.reported, self._reporter = outer.reached, outer
        current.running = False
