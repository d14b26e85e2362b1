"""The loader."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..files import PathLike
from ..plan.cursor import Cursor
from ..plan.planner import Schedule
from ..plan.position import Position
from ..plan.state import decode_state, encode_state
from ..ranks import Place, find_place, group_place
from ..sizes import parse_size, whole_number
from ..store.reader import Store, open, view_of
from .board import Board
from .options import Options, parse_device, parse_limits, parse_place
from .pipeline import Pipeline


class ShardDataset(IterableDataset[Any]):
    """Yields this rank's batches, ready for a model. It is the loader: it needs no DataLoader or sampler.

    Args:
        store_or_url: A `Store`, or what `open` takes.
        batch_size: Samples in each of this rank's batches. With None, and no `batch_limit`, single samples.
        batch_limit: Fill batches up to every limit: "nodes", "edges", "bytes", or a field's name for its length.
        shuffle: A new order in each epoch, from `seed`.
        shuffle_window: Blocks are permuted, and then the samples within about this many bytes.
        tail: "even" for equal steps on all ranks, "exact" for never a repeat or a drop, "drop" for full batches only.
        memory: The most that streaming may hold. The default is 256 MiB, or the least that works.
        transform: Maps each batch.
        collate: Makes a batch from a list of samples, in place of stacking.
        num_workers: Processes for a `transform` or `collate` that spends its time in Python.
        device: Where batches go, ahead of the step that needs them.
        rank: With `world_size`, overrides torch.distributed and torchrun's variables.
    """

    def __init__(
        self,
        store_or_url: Store | PathLike | Sequence[PathLike],
        *,
        batch_size: int | None = None,
        batch_limit: Mapping[str, int | str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_window: int | str = "64MiB",
        tail: str = "even",
        memory: int | str | None = None,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        batch_size = None if batch_size is None else whole_number(batch_size, "batch_size", 1)
        self._options = Options(
            batch_size,
            parse_limits(batch_limit, batch_size),
            bool(shuffle),
            whole_number(seed, "seed"),
            parse_size(shuffle_window, "shuffle_window"),
            tail,
            None if memory is None else parse_size(memory, "memory"),
            transform,
            collate,
            whole_number(num_workers, "num_workers", 0),
            parse_device(device),
            parse_place(rank, world_size),
        )
        self._view = view_of(store_or_url if isinstance(store_or_url, Store) else open(store_or_url))
        self._pipeline = Pipeline(self._view, self._options)
        self._pipeline.warn_of_oversized()
        self._cursor = Cursor()
        self._shared = Board(self._cursor.upcoming)
        self._inherited: Place | None = None
        self._warned = self._lost = False
        # Only in a DataLoader's worker: where it started and its next step, and whether that is for the next pass.
        self._progress: tuple[Position, int] | None = None
        self._resuming = False

    def __getstate__(self) -> dict[str, Any]:
        _refuse_second_sharding(self._options.place or group_place())
        return {**vars(self), "_inherited": group_place() or self._inherited}

    @property
    def num_samples(self) -> int:
        """The samples of all ranks."""
        return len(self._view)

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, where Lightning and loops written for a DistributedSampler look for it."""
        return _Sampler(self)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        place = self._place()
        return self._pipeline.planner.length(self._options.batching(place.world), place.rank)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. The epoch of a state that was just loaded keeps its position."""
        epoch, board, cursor = whole_number(epoch, "epoch", 0), self._board, self._cursor
        if board.finished():  # a DataLoader's workers have used up what was posted
            cursor.begin()
        self._lost = (self._lost or board.begun()) and epoch == cursor.upcoming.epoch
        cursor.set_epoch(epoch)
        board.post(cursor.upcoming)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out: small JSON, the same on every rank."""
        if (worker := get_worker_info()) is not None:  # torchdata's StatefulDataLoader asks each worker
            position, step = self._progress or (self._shared.read()[0], None)
            return encode_state(position, self._settings) | {"worker": [worker.id, worker.num_workers, step]}
        if self._lost or self._board.begun():
            raise RuntimeError(
                "a DataLoader's workers iterate copies of this ShardDataset, so it cannot know its position. Iterate "
                "it directly (it has num_workers= too), or use torchdata's StatefulDataLoader."
            )
        return encode_state(self._cursor.reported, self._settings)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, on any number of ranks."""
        position, worker = decode_state(state, self._settings), get_worker_info()
        if list(state.get("worker", ())[:2]) != ([worker.id, worker.num_workers] if worker else []):
            raise ValueError("this state was taken with another number of DataLoader workers")
        if worker is not None:
            self._progress, self._resuming = (position, state["worker"][2]), True
            return
        self._cursor.load(position)
        self._board.post(self._cursor.upcoming)
        self._lost = False

    def __iter__(self) -> Iterator[Any]:
        # This is a generator, so a pass takes its ranks, epoch and position at its first next().
        place = self._place()
        _refuse_second_sharding(place)
        worker = get_worker_info()
        if worker is None:
            schedule, steps, note = self._begin(place)
        else:
            schedule, steps, note = self._begin_in_worker(place, worker.id, worker.num_workers)
        if schedule.repeats and not self._warned and (not worker or (not worker.id and self._shared.first_warning())):
            self._warned = True
            warnings.warn(
                f"{schedule.remainder.count} samples do not give {place.world} ranks equal steps, so "
                f'{schedule.repeats} repeat in each epoch. tail="exact" never repeats one; "drop" leaves some out.',
                stacklevel=2,
            )
        with contextlib.closing(self._pipeline.batches(schedule, steps)) as batches:
            for step in steps:
                ready = [next(batches)]
                if step == steps[-1]:
                    batches.close()  # callers that know the length never come back
                note(step)
                yield ready.pop()
        note(None)

    def _begin(self, place: Place) -> tuple[Schedule, range, Callable[[int | None], None]]:
        cursor, board = self._cursor, self._board
        schedule = self._schedule(cursor.upcoming, place)
        cursor.begin()
        board.post(cursor.upcoming)
        moves, self._lost = cursor.moves, False

        def note(step: int | None) -> None:
            last = step is None or step == schedule.steps - 1
            # A rank with one step less reports the epoch's end only when its loop ends, as the others do.
            if (
                step is not None
                or schedule.first >= schedule.steps
                or cursor.reported == schedule.position(schedule.steps)
            ):
                cursor.advance(moves, schedule.position(schedule.deal.steps if step is None else step + 1), last)
                if last:
                    board.post(cursor.upcoming)

        return schedule, range(schedule.first, schedule.steps), note

    def _begin_in_worker(
        self, place: Place, me: int, workers: int
    ) -> tuple[Schedule, range, Callable[[int | None], None]]:
        board, first = self._shared, None
        position, posting = board.read()
        if self._resuming and self._progress:
            (position, first), self._resuming = self._progress, False
        elif board.finished(me):
            position = Position(position.epoch)
            if self._options.shuffle and not me and board.first_warning(repeat=True):
                warnings.warn(
                    "this shuffled epoch repeats the last one: inside a DataLoader with workers, call "
                    "dataset.set_epoch(epoch) before each pass, or iterate the ShardDataset directly.",
                    stacklevel=3,
                )
        board.note(me, posting, finished=False)
        schedule = self._schedule(position, place)
        steps = range(schedule.first + me if first is None else first, schedule.steps, workers)

        def note(step: int | None) -> None:
            if step is not None:
                self._progress = (position, step + workers)
            if step is None or step == steps[-1]:
                board.note(me, posting, finished=True)

        self._progress = (position, steps.start)
        return schedule, steps, note

    def _schedule(self, position: Position, place: Place) -> Schedule:
        return self._pipeline.planner.schedule(position, self._options.batching(place.world), place.rank)

    def _place(self) -> Place:
        return self._options.place or find_place(self._inherited)

    @property
    def _board(self) -> Board:
        if self._shared.owner != os.getpid() and not get_worker_info():  # a rank that got the dataset from its launcher
            self._shared = Board(self._cursor.upcoming)
        return self._shared

    @property
    def _settings(self) -> dict[str, Any]:
        options = self._options
        store = {"store": self._view.identity, "samples": len(self._view)}
        return store | {"seed": options.seed, "shuffle": options.shuffle, "shuffle_window": options.window}

    @cached_property
    def _in_order(self) -> Pipeline:
        return Pipeline(self._view, replace(self._options, shuffle=False)) if self._options.shuffle else self._pipeline


class _Sampler:
    def __init__(self, dataset: ShardDataset) -> None:
        self.set_epoch = dataset.set_epoch


def _refuse_second_sharding(place: Place | None) -> None:
    frame = inspect.currentframe() if place and place.world > 1 else None
    while frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            raise ValueError(
                "Accelerate is dividing a ShardDataset among ranks that has divided itself already, which would lose "
                "most of the data. Do not pass its DataLoader to accelerator.prepare(): iterate the dataset directly."
            )
        frame = frame.f_back


def pipeline_of(dataset: ShardDataset) -> Pipeline:
    """Return what a dataset streams through."""
    return dataset._pipeline


class FullPass:
    """Every sample once, in the store's order, whatever a dataset's tail, shuffle and epoch."""

    def __init__(self, dataset: ShardDataset) -> None:
        if not isinstance(dataset, ShardDataset):
            raise TypeError(f"dataset must be a ShardDataset, not a {type(dataset).__name__}: use ShardDataset(store)")
        self.options, self.identity, self.samples = dataset._options, dataset._view.identity, dataset.num_samples
        self._pipeline = dataset._in_order

    def share(self, place: Place) -> Generator[tuple[Any, int], None, None]:
        """Yield each of a rank's batches with its number of samples."""
        schedule = self._pipeline.planner.schedule(Position(0), self.options.batching(place.world, "exact"), place.rank)
        with contextlib.closing(self._pipeline.batches(schedule, range(schedule.steps))) as batches:
            for step in range(schedule.steps):
                yield next(batches), schedule.size(step)
