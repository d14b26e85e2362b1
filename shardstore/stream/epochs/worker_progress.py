"""How far a dataset's copy in one worker of a torch DataLoader has come."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...plan.position import Batching, Position
from ...plan.schedule import Schedule
from ...plan.state import batching_to_json, differences
from .progress import PassId, Plan, Progress, Steps


class _Mark(NamedTuple):
    start: Position  # of a pass
    step: int | None = None  # a worker's next, if not its first


class WorkerProgress:
    """Worker i of n makes the steps i, i + n and so on of a pass. `wrapped`: another dataset iterates this one."""

    def __init__(self, progress: Progress, info: Any, batching: Batching, wrapped: bool) -> None:
        self._progress, self._wrapped = progress, wrapped
        self._number, self._workers = info.id, info.num_workers
        self._name: PassId = (info.seed - info.id, progress.launch - info.id, 0)
        self._setting = {"worker": info.id, "num_workers": info.num_workers, **batching_to_json(batching)}
        # Both hold until the owner's next choice: a set_epoch in this worker, and where a wrapper starts over.
        self._chosen: dict[int, Position] = {}
        self._following: dict[int, Position] = {}
        self._loaded: _Mark | None = None
        self._reached: _Mark | None = None

    def state(self) -> tuple[Position, dict[str, Any]]:
        """Return where the pass started, and this worker's own part of a state."""
        start, step = self._loaded or self._reached or self._fresh()
        return start, self._setting | {"step": step}

    def _fresh(self) -> _Mark:
        progress = self._progress
        progress.catch_up()
        shared = progress.shared.get(self._name)
        return _Mark(
            self._chosen.get(progress.choices) or (shared.whole.start if shared else progress.cursor.upcoming())
        )

    def set_epoch(self, epoch: int) -> None:
        self._progress.catch_up()
        self._chosen = {self._progress.choices: Position(epoch)}  # not told: workers run at their own pace

    def load(self, position: Position, own: Mapping[str, Any], plan: Plan) -> None:
        if changed := differences(own, self._setting):
            raise ValueError(
                f"a state from a DataLoader's worker resumes only as it was taken, but {changed}. "
                "To resume on other ranks or batches, iterate the ShardDataset directly (it has num_workers= too)."
            )
        self._loaded, schedule = _Mark(position, own["step"]), plan(position)
        step = self._numbers(schedule, own["step"]).start
        reached = schedule.position(step) if step < schedule.steps else schedule.end
        self._progress.tell(self._progress.on_worker_load, self._number, self._workers, step, reached)

    def rewind(self) -> None:
        """Forget the last pass, of which a persistent worker would otherwise report until its first batch."""
        self._reached, self._loaded = self._loaded, None
        self._name = (*self._name[:2], self._name[2] + 1)

    def _numbers(self, schedule: Schedule, first: int | None) -> range:
        return range(schedule.first + self._number if first is None else first, schedule.steps, self._workers)

    def begin(self, plan: Plan, alone: bool) -> Steps:
        progress, name, mark, stuck = self._progress, self._name, self._reached, False
        progress.catch_up()
        chosen, following = self._chosen.get(progress.choices), self._following.pop(progress.choices, None)
        # A resumed pass of which nothing is left must not count as the next epoch's.
        if mark is None or not (progress.cursor.loaded and progress.cursor.loaded.ended):
            progress.tell(progress.on_worker_begin, name, alone, chosen or following, progress.watched)
            shared = progress.shared.get(name)  # faster workers of a wrapper can have pushed it out already
            mark = mark or _Mark(chosen or (shared and shared.whole.start) or following or progress.cursor.upcoming())
            stuck = shared is not None and shared.whole.stuck
        self._reached = mark
        schedule = plan(mark.start)
        if (shared := progress.shared.get(name)) and shared.watched:
            rest = schedule if shared.whole.start == mark.start else plan(shared.whole.start)
            progress.tell(progress.on_worker_plan, name, rest.steps - rest.first, rest.fewest_steps - rest.first)
        numbers = self._numbers(schedule, mark.step)
        needed = max(1, min(self._workers, schedule.steps - schedule.first))  # the others may never be asked
        finish = partial(progress.tell, progress.on_worker_finish, name, self._number, needed)
        if not numbers:
            finish()
        end = partial(self._end, mark.start, progress.choices)
        return Steps(schedule, numbers, stuck, partial(self._hand_out, mark.start, numbers, finish), end)

    def _hand_out(self, start: Position, numbers: range, finish: Callable[[], None], step: int) -> None:
        self._reached = _Mark(start, step + self._workers)
        if step == numbers[-1]:
            finish()

    def _end(self, start: Position, choices: int) -> None:
        if self._wrapped:  # a wrapper may start over at once, while other workers are still in this epoch
            self._chosen, self._following = {}, {choices: Position(start.epoch + 1)}
