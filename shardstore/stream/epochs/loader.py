"""Following the loop over a DataLoader with workers. They read ahead, so only its own process knows how far it came.

That process keeps the cursors. It sends them to the workers at the start of each pass, hears which passes they begin,
and counts the batches itself.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...distributed.agreement import Agreement
from ...plan.position import Position
from .channel import Channel
from .cursor import Pass
from .launch import datasets


def loader_batches(workers: int, batch_size: int | None, drop_last: bool, steps: int) -> int:
    """Return how many batches a DataLoader with workers makes of a dataset's steps. Each worker joins its own."""
    size = batch_size or 1
    spare = 0 if drop_last else size - 1
    return sum((len(range(first, steps, workers)) + spare) // size for first in range(workers))


def follow(iterator: Any) -> Channel:
    """Begin to follow a DataLoader's iterator that is starting its workers."""
    if not isinstance(iterator, _Followed):
        iterator.shardstore_follower = _Follower(iterator._dataset)
        iterator.__class__ = _followed(iterator.__class__)
    return iterator.shardstore_follower.channel


@functools.cache
def _followed(kind: type) -> type:
    return type(kind.__name__, (_Followed, kind), {})


class _Followed:
    shardstore_follower: "_Follower"

    def _reset(self, loader: Any, *arguments: Any, **options: Any) -> None:
        self.shardstore_follower.reset(loader)
        super()._reset(loader, *arguments, **options)  # type: ignore[misc]
        self.shardstore_follower.hear_of_loads()

    def _next_index(self) -> Any:
        self.shardstore_follower.ask()
        return super()._next_index()  # type: ignore[misc]

    def __next__(self) -> Any:
        self.shardstore_follower.compare()
        try:
            batch = super().__next__()  # type: ignore[misc]
        except StopIteration:
            self.shardstore_follower.count(is_over=True)
            raise
        self.shardstore_follower.count(is_over=False)
        return batch


class _Follower:
    """A pass of the loader is a pass of its dataset, or of any number of those that are inside that."""

    def __init__(self, given: Any) -> None:
        self._passes: dict[int, tuple[Any, Pass]] = {}  # by the dataset's number, with its cursor
        self._given = given
        self._batches_of: Any = None
        self.channel = Channel()
        self._start()
        self._is_asking = True
        self.channel.send("ask")

    def _start(self) -> None:
        self._close()
        cursors = {number: dataset._cursor for number, dataset in datasets.items()}
        self._then = {number: (cursor.begun, cursor.choices) for number, cursor in cursors.items()}
        self._loads: dict[int, tuple[int, Position]] = {}
        self._made: set[tuple[int, int]] = set()  # the datasets and epochs whose last batch a worker has made
        self._unread: list[tuple[Any, ...]] = []
        self._taken, self._due, self._is_asking = 0, 0, False
        self._length = -1  # unknown, unless the loader was given the ShardDataset itself
        self._agreement: Agreement | None = None
        self.channel.send("start", cursors)

    def reset(self, loader: Any) -> None:
        if self._batches_of is not None:  # persistent workers
            self._start()
        self._batches_of = functools.partial(loader_batches, loader.num_workers, loader.batch_size, loader.drop_last)

    def ask(self) -> None:
        """Persistent workers may have been busy with the last pass until now. What they said of that is void."""
        if not self._is_asking:
            self._is_asking = True
            self.channel.receive()
            self.channel.send("ask")

    def hear_of_loads(self) -> None:
        """A StatefulDataLoader gives its state to the workers alone."""
        self._unread = self.channel.receive()
        loads = sorted((message[1:] for message in self._unread if message[0] == "load"), reverse=True)
        # Batches are taken in turn, so the earliest of their steps is the next.
        self._loads = {number: (step, position) for number, step, position in loads if number in datasets}
        for number, (_, position) in self._loads.items():
            (cursor := datasets[number]._cursor).load(position)
            self._then[number] = cursor.begun, cursor.choices

    def compare(self) -> None:
        if self._agreement is not None and self._taken >= self._due:
            self._due = self._agreement.check(self._taken, self._length)

    def count(self, is_over: bool) -> None:
        messages, self._unread = self._unread + self.channel.receive(), []
        self._taken += not is_over
        for kind, *parts in messages:
            if kind == "begin" and parts[0] in datasets and parts[0] in self._then:
                self._begin(*parts)
            elif kind == "last":
                self._made.add((parts[0], parts[1]))
        for number, (cursor, own) in self._passes.items():
            if not own.finished:
                own.taken = self._taken
                cursor.switch_to(own)
                if self._length < 0:
                    is_whole = (number, own.start.epoch) in self._made
                else:
                    is_whole = is_over or self._taken == self._length
                if is_whole and (is_over or self._taken > 1):  # an only batch may be a look
                    cursor.finish(own)
        if is_over:
            self._close()

    def _begin(self, number: int, start: Position, alone: bool, first: int, steps: int, fewest: int) -> None:
        dataset, (made_at, choice) = datasets[number], self._then[number]
        cursor, last = self._passes.get(number, (dataset._cursor, None))
        if last is not None:
            if start.epoch <= last.start.epoch:  # every worker tells of it
                return
            cursor.close(last)
        first, start = self._loads.pop(number, (first, start))
        if dataset is self._given and dataset._options.shuffle and cursor.is_zipped(made_at):
            raise RuntimeError(
                "two DataLoader iterators over this ShardDataset were made together, as by zip(loader, loader), and "
                "their workers give the same batches. Make a second ShardDataset with another seed=, or iterate this "
                "one directly (it has num_workers= too)."
            )
        if choice == cursor.choices and start.epoch > cursor.upcoming().epoch:  # a wrapper has gone on, or chosen it
            cursor.go_to(start)
        own = cursor.begin(alone) if start == cursor.upcoming() else Pass(start, alone, choice)
        self._passes[number] = cursor, own
        if dataset is self._given:
            self._length, own.fewest = self._batches_of(steps - first), self._batches_of(fewest - first)
            self._agreement = dataset._agreement(start)
        elif first >= steps:
            self._made.add((number, start.epoch))

    def _close(self) -> None:
        passes, self._passes = self._passes, {}
        for cursor, own in passes.values():
            cursor.close(own)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self._close()
