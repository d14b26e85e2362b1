"""The store that `map` makes: any rank writes the shards of any of its rows, and each shard is progress of its own."""

import contextlib
from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ..columns.schema import Schema
from ..columns.slab import Slab, count_of
from ..errors import DestinationError
from ..files import Folder, writing
from ..sources.find.listing import key_of
from ..store.commit import Destination
from ..store.lineage import fingerprint
from ..store.manifest import UNFINISHED, Lineage
from ..store.records import digest
from ..store.sink import ShardOptions, ShardSink, Written
from ..store.versions import earlier_version, version_of
from ..store.view import View
from ..tree.flatten import Flat
from .progress import read_progress, save_progress, written_in

Finished = dict[int, Written]  # shards, by their first row

_RESUME = "Pass resume=True to go on from them, if fn is the same, or overwrite=True to start anew."
_OVERWRITE = "Pass overwrite=True to start anew, or choose another destination."


class Plan(NamedTuple):
    """What rank 0 decides for all."""

    prefix: str  # of the names of shards
    shared_prefix: str  # and of the files of their progress
    fingerprint: str
    finished: Finished


class ResultStore:
    """Rank 0's hold on the destination."""

    def __init__(self, folder: Folder, view: View, options: ShardOptions, resume: bool, overwrite: bool) -> None:
        self._destination = Destination(folder, append=False, overwrite=overwrite)
        self._folder, self._view, self._options, self._resume = folder, view, options, resume
        self._fingerprint = f"{view.identity} {digest(view.assembler.fields, options.format)}"

    def begin(self, stack: contextlib.ExitStack) -> Plan | None:
        """Take the destination until `stack` is closed. Return None if it is resumed, and has the result already."""
        folder, view = self._folder, self._view
        if key_of(folder.url) in {key_of(own.url) for own, _ in view.catalog.stores}:
            raise DestinationError(
                f"{folder.url} is a store that the dataset reads",
                advice="Give map a new folder, and add its result with store.with_fields().",
            )
        destination = stack.enter_context(self._destination)
        self._lineage, found = Lineage(fingerprint(view), version_of(view.catalog.stores)), destination.found
        with writing(folder):
            names = destination.progress()
            saved = [one for name in names if (one := read_progress(folder, name))]
            ours = [one for one in saved if self._resume and one["fingerprint"] == self._fingerprint]
            if not destination.overwrite:
                if others := [one["fingerprint"] for one in saved if one not in ours]:
                    raise self._taken("the finished shards of a run that was cut off", others[0], _RESUME)
                if found is not None and not ours:
                    if not (self._resume and found.made_from and found.made_from.samples == self._lineage.samples):
                        raise self._taken("a store", found.made_from.version if found.made_from else "")
                    destination.tidy()  # a run that was killed just after its commit has not
                    return None
                destination.overwrite = True  # if a store is there, the run that is resumed was to replace it
            destination.begin(digest("map"))
            for name in () if ours else names:
                folder.remove(name)
        finished = {one["start"]: written_in(one) for one in ours}
        return Plan(destination.prefix, destination.shared_prefix, self._fingerprint, finished)

    def _taken(self, what: str, identity: str, advice: str = _OVERWRITE) -> DestinationError:
        if self._resume:
            what, advice = f"{what}, but not of these samples, fields and format", _OVERWRITE
        if version := earlier_version(self._view.catalog.stores, identity):
            advice += f' The dataset\'s store has grown since. As it was then, it is open(..., version="{version}").'
        return DestinationError(f"{self._folder.url} already holds {what}", advice=advice)

    def keep_only(self, finished: Finished) -> None:
        """Remove all else that earlier runs left."""
        with writing(self._folder):
            kept = {_progress_name(self._destination.shared_prefix, start) for start in finished}
            for name in set(self._destination.progress()) - kept:
                self._folder.remove(name)
            self._destination.discard_leftovers({shard.name for one in finished.values() for shard in one.shards})

    def commit(self, finished: Finished) -> None:
        parts = [finished[start] for start in sorted(finished)]
        assert not list(missing_rows(finished, len(self._view)))
        assert sum(part.samples for part in parts) == len(self._view)
        shards, schema = [shard for part in parts for shard in part.shards], reduce(add, (p.schema for p in parts))
        with writing(self._folder):
            self._destination.commit(self._options, shards, schema, made_from=self._lineage)

    def after_failure(self, error: BaseException) -> None:
        """Keep the finished shards. If there are none, leave nothing."""
        with contextlib.suppress(OSError):  # the error that led here says more
            if self._destination.progress():
                error.add_note(f"The finished shards are kept in {self._folder.url}: resume=True goes on from them.")
            else:
                self._destination.abandon()


def _progress_name(prefix: str, start: int) -> str:
    return f"{UNFINISHED}/{prefix}-{start:05d}.json"


def missing_rows(finished: Finished, count: int) -> Iterator[range]:
    """Yield the runs of rows that no shard has."""
    stop = 0
    for start in [*sorted(finished), count]:
        if stop < start:
            yield range(stop, start)
        stop = start + (finished[start].samples if start in finished else 0)


class RowWriter:
    """Writes one rank's rows. Those that are narrower than the view's get its shards' and blocks' borders.

    A shuffle reads whole blocks of the view, and so then whole blocks of the result too.
    """

    def __init__(self, folder: Folder, view: View, options: ShardOptions, plan: Plan) -> None:
        self.finished: Finished = {}
        self._view, self._plan = view, plan
        self._sink = ShardSink(folder, "", options, False, on_shard=self._save)
        self._edges = view.selection.count_below(view.catalog.bounds) if view.ascending else np.array([0, len(view)])
        self._start = self._next = -1  # the first row of the open shard, and the one after its last
        self._end = self._anchor = 0  # of the view's shard that it is in: where that ends, and where a block starts
        self._is_whole = True  # no call has failed part-way

    def add(self, item: Flat | Slab, first: int, wanted: range) -> None:
        """Write those rows of an item that are `wanted`. Its first is row `first`."""
        row, stop = max(first, wanted.start), min(first + count_of(item), wanted.stop)
        self._is_whole, sink, width = False, self._sink, item.nbytes / count_of(item)
        while row < stop:
            if row != self._next:
                sink.flush()
                self._begin_shard(row)
            if row != self._next or row == self._end:
                self._enter(row, width)
            block = sink.block
            border = min(self._end, row + block - (row - self._anchor) % block) if block else self._end
            self._next = min(stop, border)
            sink.add(item if isinstance(item, Flat) else item.part(row - first, self._next - first))
            row = self._next
            is_full = (row - self._start + block) * width > sink.options.shard_size
            if block and row == border and (is_full or row == self._end or (self._start - self._anchor) % block):
                sink.flush()
        self._is_whole = True

    def flush(self) -> None:
        """Write the open shard."""
        if self._is_whole:
            self._is_whole = False
            self._sink.flush()

    def _enter(self, row: int, width: float) -> None:
        """Choose the blocks for the rows up to the end of the view's shard. 0 leaves them to the sink."""
        view, number = self._view, int(self._edges.searchsorted(row, "right")) - 1
        entry, (self._anchor, self._end) = view.catalog.entries[number], self._edges[number : number + 2].tolist()
        block = entry.block if view.ascending and width * entry.samples <= entry.bytes else 0
        if block and view.scattered:  # each of its blocks has another number of samples
            block = max(1, block * (self._end - self._anchor) // entry.samples)
        elif block:
            self._anchor = row - int(view.selection.at(np.array(row)) - view.catalog.bounds[number])
        if block:
            self._sink.flush()
        self._sink.block = block

    def _begin_shard(self, start: int) -> None:
        self._start, self._sink.prefix = start, f"{self._plan.prefix}-{start:05d}"
        self._sink.written = Written([], Schema())

    def _save(self) -> None:
        written, start = self._sink.written, self._start
        name = _progress_name(self._plan.shared_prefix, start)
        save_progress(self._sink.folder, name, self._plan.fingerprint, written, start=start)
        self.finished[start] = written
        self._begin_shard(start + written.samples)
