"""How far a dataset has come: in the process that owns it, and in each worker of a torch DataLoader."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..plan.cursor import Cursor
from ..plan.planner import Schedule
from ..plan.position import Batching, Position
from ..plan.state import batching_to_json, differences
from .board import EPOCH_REPEATS, Board

Plan = Callable[[Position], Schedule]


class Pass(NamedTuple):
    """One iteration of a dataset. Stages read ahead, so only what is reported here counts as done."""

    schedule: Schedule
    steps: range
    hand_out: Callable[[int], None]  # before a step's yield: a caller that knows the length never comes back
    end: Callable[[], None]  # when the caller has asked for more and there is none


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
        steps, moves = range(schedule.first, schedule.steps), self._cursor.moves
        return Pass(schedule, steps, partial(self._hand_out, schedule, moves), partial(self._end, schedule, moves))

    def _hand_out(self, schedule: Schedule, moves: int, step: int) -> None:
        last = step + 1 >= schedule.steps
        self._cursor.advance(moves, schedule.position(step + 1), last)
        if last:
            self._post()

    def _end(self, schedule: Schedule, moves: int) -> None:
        # A rank with one step less reports the epoch's end only now, when the others have taken their last.
        if self._cursor.reported == schedule.position(schedule.steps) or schedule.first >= schedule.steps:
            self._hand_out(schedule, moves, schedule.deal.steps - 1)

    def _post(self, lost: bool = False) -> None:
        self.board.post(self._cursor.upcoming)
        self._lost = lost


class _Mark(NamedTuple):
    start: Position  # of a pass
    step: int | None = None  # a worker's next, if not its first


class WorkerProgress:
    """The position of one DataLoader worker's copy. Worker i of n makes the steps i, i + n and so on of a pass."""

    def __init__(self, board: Board, number: int, workers: int, batching: Batching) -> None:
        self._board, self._number, self._workers = board, number, workers
        self._setting = {"worker": number, "num_workers": workers, **batching_to_json(batching)}
        self._chosen: dict[int, Position] = {}  # by set_epoch in this worker; it holds until the next posting
        self._loaded: _Mark | None = None
        self._reached: _Mark | None = None

    def state(self) -> tuple[Position, dict[str, Any]]:
        """Return where the pass started, and this worker's own part of a state."""
        start, step = self._loaded or self._reached or self._fresh()
        return start, self._setting | {"step": step}

    def set_epoch(self, epoch: int) -> None:
        self._chosen = {self._board.read()[1]: Position(epoch)}  # not posted: workers run at their own pace

    def load(self, position: Position, own: Mapping[str, Any]) -> None:
        if changed := differences(own, self._setting):
            raise ValueError(
                f"a state from a DataLoader's worker resumes only as it was taken, but {changed}. "
                "To resume on other ranks or batches, iterate the ShardDataset directly (it has num_workers= too)."
            )
        self._loaded = _Mark(position, own["step"])

    def rewind(self) -> None:
        """Forget the last pass, of which a persistent worker would otherwise report until its first batch."""
        self._reached, self._loaded = self._loaded, None

    def _fresh(self) -> _Mark:
        position, posting = self._board.read()
        return _Mark(self._chosen.get(posting, Position(position.epoch) if self._board.spent else position))

    def begin(self, plan: Plan, shuffled: bool) -> Pass:
        board, posting = self._board, self._board.read()[1]
        repeated = shuffled and board.spent and posting not in self._chosen
        if repeated and not self._number and board.first_time(EPOCH_REPEATS):
            warnings.warn(
                "this shuffled epoch repeats the last one: inside a DataLoader with workers, call "
                "dataset.set_epoch(epoch) before each pass, or iterate the ShardDataset directly.",
                stacklevel=3,
            )
        start, first = self._reached = self._reached or self._fresh()
        schedule = plan(start)
        steps = range(schedule.first + self._number if first is None else first, schedule.steps, self._workers)
        board.note_begun(posting)
        end = partial(board.note_finished, posting, self._number, self._workers)
        return Pass(schedule, steps, partial(self._hand_out, start, steps, end), end)

    def _hand_out(self, start: Position, steps: range, end: Callable[[], None], step: int) -> None:
        self._reached = _Mark(start, step + self._workers)
        if step == steps[-1]:
            end()
