"""The unit of parallel and resumable work: consecutive sources, which become their own shards.

Tasks are cut by the sources' sizes alone, so a store does not depend on how many workers made it.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import CorruptStoreError, SourceError
from ..files import Folder, stamp_of, writing
from ..formats.entry import ShardEntry
from ..formats.read import Shard
from ..lru import Lru
from ..sizes import MIB
from ..sources.failures import without_skip_advice
from ..sources.find import Source
from ..store.manifest import MAX_BYTES, SHARDS, is_sealed, seal
from ..store.records import Skipped, Taken
from ..store.sink import ShardOptions, ShardSink, Written
from ..tree.flatten import Flat
from ..tree.rows import Slab, count_of
from ..tree.schema import Schema
from ..workspace import PLAIN
from .extract import Extraction, Notes
from .fingerprint import content_crc

_MAX_SOURCES = 32_768
_HELD_BACK = 8 * MIB

Report = Callable[[int, int], None]  # bytes of sources that are done, and samples


class Task(NamedTuple):
    """`name` starts the names of its shards. `fingerprint` covers its sources and all options."""

    name: str
    progress: str  # the file that its Outcome is saved in, which a later run of the same task finds
    fingerprint: str
    sources: Sequence[Source]


@dataclass
class Outcome:
    """A task's progress. It is saved after each shard, for a later run to go on from."""

    written: Written = field(default_factory=lambda: Written([], Schema()))
    failed: dict[str, str] = field(default_factory=dict)  # errors, by the source's key
    taken: list[Taken] | None = None  # once the task is done
    notes: Notes = field(default_factory=Notes)


def group_sources(sources: Sequence[Source], shard_size: int) -> Iterator[Sequence[Source]]:
    """Yield consecutive sources that are together about as large as a shard."""
    first = size = 0
    for number, source in enumerate(sources):
        if number > first and (size + source.size > shard_size or number - first == _MAX_SOURCES):
            yield sources[first:number]
            first, size = number, 0
        size += source.size
    if sources:
        yield sources[first:]


def saved_outcome(folder: Folder, task: Task) -> Outcome:
    """Return what an earlier run of this very task finished."""
    try:
        data = folder.read_latest(task.progress, MAX_BYTES)
    except FileNotFoundError:
        return Outcome()
    fields = json.loads(data) if is_sealed(data) else {}
    if fields.get("fingerprint") != task.fingerprint:
        return Outcome()
    return Outcome(
        Written([ShardEntry.from_json(entry) for entry in fields["shards"]], Schema.from_json(fields["schema"])),
        fields["failed"],
        fields["taken"] and [Taken(*row) for row in fields["taken"]],
        Notes([Skipped(*row) for row in fields["skipped"]], fields["fits"]),
    )


@dataclass(frozen=True)
class Runner:
    """Runs tasks. It is sent to each worker."""

    folder: Folder
    extraction: Extraction
    options: ShardOptions
    skip_errors: bool

    def __call__(self, task: Task, report: Report) -> Outcome:
        outcome = saved_outcome(self.folder, task)
        if not all(map(self._is_sound, outcome.written.shards)) or (outcome.failed and not self.skip_errors):
            outcome = self._start_over(task, outcome, {})
        if outcome.taken is not None:
            report(sum(source.size for source in task.sources), outcome.written.samples)
        while outcome.taken is None:
            outcome = self._attempt(task, outcome, report)
        return outcome

    def _is_sound(self, entry: ShardEntry) -> bool:
        try:
            return not any(Shard(self.folder, entry, self.options.format, Lru(0)).problems())
        except CorruptStoreError:
            return False

    def _start_over(self, task: Task, outcome: Outcome, failed: dict[str, str]) -> Outcome:
        with writing(self.folder):
            self.folder.remove(task.progress)
            if outcome.written.shards:
                for name in self.folder.names(SHARDS):
                    if name.startswith(f"{task.name}-"):
                        self.folder.remove(f"{SHARDS}/{name}")
        return Outcome(failed=failed)

    def _save(self, task: Task, outcome: Outcome) -> None:
        fields = {
            "fingerprint": task.fingerprint,
            "shards": [shard.to_json() for shard in outcome.written.shards],
            "schema": outcome.written.schema.to_json(),
            "failed": outcome.failed,
            "taken": outcome.taken,
            **vars(outcome.notes),
        }
        with writing(self.folder):
            self.folder.publish(task.progress, seal(fields))

    def _attempt(self, task: Task, outcome: Outcome, report: Report) -> Outcome:
        """Convert the sources. If one is skipped after some of its samples went in, return a fresh start without it."""
        sink = ShardSink(self.folder, task.name, self.options, outcome.written, lambda: self._save(task, outcome))
        stored = outcome.written.samples  # by an earlier run: they are read again, and passed over
        outcome.notes = Notes()
        taken: list[Taken] = []
        for source in task.sources:
            samples, crc = 0, None
            try:
                if source.key not in outcome.failed:
                    for item in self._held_back(source, outcome.notes):
                        count = count_of(item)
                        if stored < count:
                            sink.add(item, stored)
                        samples, stored = samples + count, max(0, stored - count)
                        report(0, count)
                        del item  # or it would live on while the next is read
                    crc = _checksum(source)
            except SourceError as error:
                if not self.skip_errors:
                    self._start_over(task, outcome, {})  # what a source gave before it failed is not to be trusted
                    raise
                outcome.failed[source.key] = without_skip_advice(str(error)).removeprefix(f"{source.name}: ")
                if samples or stored:  # the shards so far may hold some of it
                    report(-sum(one.size for one in taken), -samples - sum(one.samples for one in taken))
                    return self._start_over(task, outcome, outcome.failed)
            taken.append(Taken(source.key, source.size, source.stamp, crc, samples, outcome.failed.get(source.key, "")))
            report(source.size, 0)
        sink.flush()
        outcome.taken = taken
        self._save(task, outcome)
        return outcome

    def _held_back(self, source: Source, notes: Notes) -> Iterator[Flat | Slab]:
        """Yield a source's samples. A small source gives all or nothing, so skipping it is cheap."""
        samples, held, size = self.extraction.samples(source, notes), [], 0
        while self.skip_errors and size < _HELD_BACK:
            if (item := next(samples, None)) is None:
                break
            size += item.nbytes + 200 * len(item.nodes)
            # A transform may reuse its arrays for the next object.
            held.append(_copied(item) if self.extraction.transform is not None and size < _HELD_BACK else item)
            del item
        held.reverse()
        while held:
            yield held.pop()
        yield from samples


def _copied(item: Flat | Slab) -> Flat | Slab:
    if isinstance(item, Slab):
        return Slab(item.nodes, [column.take(slice(0, item.count), PLAIN) for column in item.columns], item.count)
    return Flat(item.nodes, [leaf._replace(data=bytes(leaf.raw())) for leaf in item.leaves])


def _checksum(source: Source) -> int | None:
    with contextlib.suppress(OSError):
        crc = content_crc(source)
        if crc is None or stamp_of(os.stat(source.location)) == source.stamp:
            return crc
    raise SourceError(f"{source.name}: it changed while it was being read. Convert it once it is complete.")
