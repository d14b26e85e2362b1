"""A dataset's copy in one worker of a DataLoader."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...plan.position import Batching, Position
from ...plan.schedule import Schedule
from ...plan.state import batching_to_json, differences
from .cursor import Cursor, Pass
from .launch import Link


class Worker:
    """Worker i of n makes the steps i, i + n and so on of a pass. Each pass of the loader brings a new cursor."""

    def __init__(self, cursor: Cursor, link: Link | None, info: Any, batching: Batching) -> None:
        self._cursor, self._link, self._channel = cursor, link, link.channel if link else None
        self.number, self._workers = info.id, info.num_workers
        self._setting = {"worker": info.id, "num_workers": info.num_workers, **batching_to_json(batching)}
        self._loaded: tuple[Position, int | None] | None = None  # the start of a pass, and this worker's next step
        self.current: tuple[Pass, range] | None = None

    @property
    def cursor(self) -> Cursor:
        if self._link and (channel := self._channel):
            for kind, *parts in channel.receive():
                if kind == "start":
                    channel.cursors, channel.is_asking = parts[0], False
                elif kind == "ask":
                    channel.is_asking = True
            if (sent := channel.cursors.pop(self._link.number, None)) is not None:
                self._cursor, self._loaded, self.current = sent, None, None
        return self._cursor

    def _tell(self, kind: str, *parts: Any) -> None:
        if self._link and self._channel:
            self._channel.send(kind, self._link.number, *parts)

    def state(self) -> tuple[Position, dict[str, Any]]:
        """Return where the pass started, and this worker's own part of a state."""
        upcoming = self.cursor.upcoming()
        if self._loaded is None and self.current is not None:
            own, steps = self.current
            return own.start, self._setting | {"step": steps.start + own.taken * steps.step}
        start, step = self._loaded or (upcoming, None)
        return start, self._setting | {"step": step}

    def load(self, position: Position, own: Mapping[str, Any], schedule: Schedule) -> None:
        if changed := differences(own, self._setting):
            raise ValueError(
                f"a state from a DataLoader's worker resumes only as it was taken, but {changed}. "
                "To resume on other ranks or batches, iterate the ShardDataset directly (it has num_workers= too)."
            )
        self.cursor.go_to(position)
        self._loaded = position, own["step"]
        step = self._steps(schedule).start
        self._tell("load", step, schedule.position(step) if step < schedule.steps else schedule.end)

    def next_cursor(self) -> Cursor:
        """Return the cursor on which a pass is to begin."""
        cursor = self.cursor
        if self._loaded is not None:
            cursor.go_to(self._loaded[0])
        # What is read ahead for a pass that the loop has left must not move the next.
        return copy.copy(cursor) if self._channel and not self._channel.is_asking else cursor

    def _steps(self, schedule: Schedule) -> range:
        first = self._loaded[1] if self._loaded else None
        return range(schedule.first + self.number if first is None else first, schedule.steps, self._workers)

    def deal(self, own: Pass, schedule: Schedule, shuffled: bool) -> tuple[range, Callable[[], None] | None]:
        """Return this worker's steps of a pass, and what to call at the last of them."""
        if self._link and not self._channel and shuffled and not (self._cursor.choices or self.number):
            warnings.warn(
                "this loader's workers cannot tell a ShardDataset how far they come, so it stays in one epoch. Call "
                "data.set_epoch(epoch) before each pass, and do without persistent workers.",
                stacklevel=2,
            )
        steps = self._steps(schedule)
        self._loaded, self.current = None, (own, steps)
        own.fewest = (schedule.fewest_steps - schedule.first) // self._workers
        self._tell("begin", own.start, own.alone, schedule.first, schedule.steps, schedule.fewest_steps)
        return steps, partial(self._tell, "last", own.start.epoch) if schedule.steps - 1 in steps else None
