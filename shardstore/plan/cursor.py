"""Where a dataset's next pass starts, and where its last batch left it."""

from dataclasses import dataclass, field

from .position import Position


@dataclass
class Cursor:
    """`reported` is what a saved state holds. `upcoming` is where the next pass starts."""

    reported: Position = field(default=Position(0))
    upcoming: Position = field(default=Position(0))
    loaded: Position | None = None  # until a pass takes it
    asked: int | None = None  # the epoch of a set_epoch that no pass has taken yet
    moves: int = 0  # by the user: a pass that began before one no longer steers the cursor

    def set_epoch(self, epoch: int) -> None:
        self.asked = epoch
        if self.loaded is not None and self.loaded.epoch == epoch:
            self.upcoming = self.loaded  # even an epoch's end: the pass is then empty, rather than a replay
        elif self.upcoming != Position(epoch):
            self._move(Position(epoch), None)
        elif self.reported.epoch != epoch:
            self.reported, self.loaded = self.upcoming, None

    def load(self, position: Position) -> None:
        self._move(position, position)
        # A StatefulDataLoader loads after the loop's set_epoch, which must mean the same in either order.
        if position.ended and position.epoch != self.asked:
            self.upcoming = Position(position.epoch + 1)
        self.asked = None

    def _move(self, position: Position, loaded: Position | None) -> None:
        self.reported = self.upcoming = position
        self.loaded = loaded
        self.moves += 1

    def begin(self) -> None:
        """Start a pass. If it is abandoned, the next one starts its epoch afresh."""
        self.reported, self.upcoming = self.upcoming, Position(self.upcoming.epoch)
        self.loaded = self.asked = None

    def advance(self, moves: int, position: Position, last: bool) -> None:
        """Note a batch of the pass that began at `moves`."""
        if moves == self.moves:
            self.reported = position
            if last:
                self.upcoming = Position(position.epoch + 1)
