"""How far a dataset has come: in the process that owns it, and in each worker of a torch DataLoader."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ..plan.cursor import Cursor
from ..plan.planner import Schedule
from ..plan.position import Batching, Position
from ..plan.state import batching_to_json, differences
from .board import EPOCH_REPEATS, Board

Plan = Callable[[Position], Schedule]


class Pass(Protocol):
    """One iteration of a dataset. Stages read ahead, so only what is reported here counts as done."""

    schedule: Schedule
    steps: range

    def hand_out(self, step: int) -> None:
        """Note a batch, before it is yielded: a caller that knows the length never comes back after the last."""

    def end(self) -> None:
        """Note that the caller has asked for more and there is none."""


class Progress:
    """The position of a dataset in its own process. It is posted for DataLoader workers, whose own it cannot know."""

    def __init__(self) -> None:
        self._cursor = Cursor()
        self.board = Board(self._cursor.upcoming)
        self._lost = False  # workers have taken batches of this epoch under an earlier posting

    def position(self) -> Position:
        if self._lost or self.board.begun:
            raise RuntimeError(
                "a DataLoader's workers iterate copies of this ShardDataset, so it cannot know its position. Iterate "
                "it directly (it has num_workers= too), or use torchdata's StatefulDataLoader."
            )
        return self._cursor.reported

    def set_epoch(self, epoch: int) -> None:
        if self.board.spent:  # a loaded position is good for one pass
            self._cursor.begin()
        lost = (self._lost or self.board.begun) and epoch == self._cursor.upcoming.epoch
        self._cursor.set_epoch(epoch)
        self._post(lost)

    def load(self, position: Position) -> None:
        self._cursor.load(position)
        self._post()

    def begin(self, plan: Plan) -> Pass:
        if self.board.spent:
            self._cursor.begin()
        schedule = plan(self._cursor.upcoming)
        self._cursor.begin()
        self._post()
        return _OwnPass(schedule, range(schedule.first, schedule.steps), self._cursor, self._cursor.moves, self._post)

    def _post(self, lost: bool = False) -> None:
        self.board.post(self._cursor.upcoming)
        self._lost = lost


@dataclass
class _OwnPass:
    schedule: Schedule
    steps: range
    cursor: Cursor
    moves: int
    post: Callable[[], None]

    def hand_out(self, step: int) -> None:
        self._reach(step + 1)

    def end(self) -> None:
        # A rank with one step less reports the epoch's end only now, when the others have taken their last.
        if not self.steps or self.cursor.reported == self.schedule.position(self.schedule.steps):
            self._reach(self.schedule.deal.steps)

    def _reach(self, steps: int) -> None:
        last = steps >= self.schedule.steps
        self.cursor.advance(self.moves, self.schedule.position(steps), last)
        if last:
            self.post()


class WorkerProgress:
    """The position of one DataLoader worker's copy. Worker i of n makes the steps i, i + n and so on of a pass."""

    def __init__(self, board: Board, number: int, workers: int, batching: Batching) -> None:
        self._board, self._number, self._workers = board, number, workers
        self._setting = {"worker": number, "num_workers": workers, **batching_to_json(batching)}
        self._loaded: tuple[Position, int | None] | None = None
        self._reached = self._loaded  # where the pass started, and this worker's next step

    def state(self) -> tuple[Position, dict[str, Any]]:
        """Return where the pass started, and this worker's own part of a state."""
        position, step = self._loaded or self._reached or (self._posted(), None)
        return position, self._setting | {"step": step}

    def load(self, position: Position, own: Mapping[str, Any]) -> None:
        if changed := differences(own, self._setting):
            raise ValueError(
                f"a state from a DataLoader's worker resumes only as it was taken, but {changed}. "
                "To resume on other ranks or batches, iterate the ShardDataset directly (it has num_workers= too)."
            )
        self._loaded = (position, own["step"])

    def rewind(self) -> None:
        """Forget the last pass, of which a persistent worker would otherwise report until its first batch."""
        self._reached, self._loaded = self._loaded, None

    def _posted(self) -> Position:
        position = self._board.read()[0]
        return Position(position.epoch) if self._board.spent else position

    def begin(self, plan: Plan, shuffled: bool) -> Pass:
        board, posting = self._board, self._board.read()[1]
        if shuffled and board.spent and not self._number and board.first_time(EPOCH_REPEATS):
            warnings.warn(
                "this shuffled epoch repeats the last one: inside a DataLoader with workers, call "
                "dataset.set_epoch(epoch) before each pass, or iterate the ShardDataset directly.",
                stacklevel=3,
            )
        self._start, first = self._reached or (self._posted(), None)
        self._posting, self.schedule = posting, plan(self._start)
        first = self.schedule.first + self._number if first is None else first
        self.steps = range(first, self.schedule.steps, self._workers)
        self._reached = (self._start, first)
        board.note_begun(posting)
        return self

    def hand_out(self, step: int) -> None:
        self._reached = (self._start, step + self._workers)
        if step == self.steps[-1]:
            self.end()

    def end(self) -> None:
        self._board.note_finished(self._posting, self._number, self._workers)
