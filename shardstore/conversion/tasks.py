"""The unit of parallel and resumable work: consecutive sources, which become their own shards.

Tasks are cut by the sources' sizes alone, so a store does not depend on how many workers made it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ..base.function_settings import Settings
from ..base.generators import Generators, Seeds, derived_seeds
from ..base.sizes import MIB
from ..base.workspace import PLAIN
from ..columns.schema import Schema
from ..columns.slab import Slab, count_of
from ..errors import ShardstoreError, SourceError
from ..files import Folder, writing
from ..sources.find.search import Source
from ..sources.row_check import MAX_OUTLINES, Outline
from ..sources.zipping import Unaligned
from ..store.manifest import SHARDS, Manifest
from ..store.records import Skipped, SourceRecord, path_digest
from ..store.redact import published_files, published_text
from ..store.sink import ShardOptions, ShardSink, Written
from ..store.stored import StoredCatalog
from ..store.view import View
from ..tree.flatten import Flat
from .checksums import Checksum, unchanged
from .extract import Extraction, Notes
from .progress import is_sound, read_progress, save_progress, written_in
from .readback import Readback
from .same_function import Function, Identity
from .store_source import Part, parts_of

_MAX_SOURCES = 32_768
_HELD_BACK = 8 * MIB
_AS_IT_IS = contextlib.nullcontext()

Report = Callable[[int, int], None]  # bytes of sources that are done, and samples


class Task(NamedTuple):
    """`name` starts the names of its shards. `fingerprint` covers its sources and all options but the functions."""

    name: str
    progress: str  # the file that its Outcome is saved in, which a later run of the same task finds
    fingerprint: str
    sources: Sequence[Source]
    start: tuple[int, int]  # the samples before this conversion, and its sources before these: they vary the seeds
    part: Part | None  # of its one source, if that is a large store

    @property
    def size(self) -> int:
        """Its share of the sources' bytes."""
        size = sum(source.size for source in self.sources)
        return size if self.part is None else size * len(self.part.samples) // self.part.total


@dataclass
class Outcome:
    """A task's progress. It is saved after each shard, for a later run to go on from."""

    written: Written = field(default_factory=lambda: Written([], Schema()))
    failed: dict[str, str] = field(default_factory=dict)  # errors, by the digest of the source's path
    records: list[SourceRecord] | None = None  # once the task is done
    skipped: list[Skipped] = field(default_factory=list)
    fits: dict[str, int] | None = None
    outlines: dict[Outline, tuple[int, str]] = field(default_factory=dict)  # each one's first source and member
    functions: dict[str, Identity] = field(default_factory=dict)  # that made the shards, by role

    def view(self, folder: Folder, format: str) -> View:
        """Return the samples of the finished shards."""
        return View.of(StoredCatalog([(folder, Manifest(format, 0, tuple(self.written.shards), self.written.schema))]))


def group_sources(
    sources: Sequence[Source], extraction: Extraction, shard_size: int, skip_errors: bool
) -> Iterator[tuple[Sequence[Source], Part | None]]:
    """Yield consecutive sources that are together about as large as a shard, or the parts of a larger store."""
    group: list[Source] = []
    size = 0
    for source in sources:
        parts = []
        # A random transform draws in one sequence for each source, and a source is skipped as a whole.
        if source.is_store and not extraction.code and not skip_errors:
            with contextlib.suppress(ShardstoreError):  # reading it will say what is wrong
                parts = parts_of(source, extraction.fields, shard_size)
        if group and (len(parts) > 1 or size + source.size > shard_size or len(group) == _MAX_SOURCES):
            yield group, None
            group, size = [], 0
        if len(parts) > 1:
            yield from (([source], part) for part in parts)
        else:
            group.append(source)
            size += source.size
    if group:
        yield group, None


def saved_outcome(folder: Folder, task: Task) -> Outcome:
    """Return what an earlier run of this very task finished."""
    fields = read_progress(folder, task.progress)
    if fields.get("fingerprint") != task.fingerprint:
        return Outcome()
    return Outcome(
        written_in(fields),
        fields["failed"],
        fields["records"] and [SourceRecord.from_json(row) for row in fields["records"]],
        [Skipped(*row) for row in fields["skipped"]],
        fields["fits"],
        {Outline.from_json(outline): tuple(place) for outline, place in fields["outlines"]},
        fields["functions"],
    )


@dataclass(frozen=True)
class Runner:
    """Runs tasks. It is sent to each worker."""

    folder: Folder
    extraction: Extraction
    options: ShardOptions
    skip_errors: bool
    seeds: Seeds
    functions: dict[str, Function]

    def __call__(self, task: Task, report: Report) -> Outcome:
        outcome = saved_outcome(self.folder, task)
        if not is_sound(self.folder, outcome.written, self.options.format) or (outcome.failed and not self.skip_errors):
            outcome = self._start_over(task, outcome, {})
        if outcome.records is not None:
            report(task.size, outcome.written.samples)
            return outcome
        generators, _ = self._generators, self._settings  # before the functions have run
        with generators.kept() if generators else contextlib.nullcontext():
            while outcome.records is None:
                outcome = self._attempt(task, outcome, report, generators)
        return outcome

    @cached_property
    def _generators(self) -> Generators | None:
        return Generators(self.extraction.code) if self.extraction.code else None

    @cached_property
    def _settings(self) -> dict[str, Settings]:
        return {role: Settings(function) for role, function in self.extraction.functions.items()}

    def _start_over(self, task: Task, outcome: Outcome, failed: dict[str, str]) -> Outcome:
        with writing(self.folder):
            self.folder.remove(task.progress)
            if outcome.written.shards:
                for name in self.folder.names(SHARDS):
                    if name.startswith(f"{task.name}-"):
                        self.folder.remove(f"{SHARDS}/{name}")
        return Outcome(failed=failed)

    def _save(self, task: Task, outcome: Outcome) -> None:
        outcome.functions = {role: self.functions[role].identity(own.state()) for role, own in self._settings.items()}
        fields = {
            "failed": outcome.failed,
            "records": outcome.records,
            "skipped": outcome.skipped,
            "fits": outcome.fits,
            "outlines": list(outcome.outlines.items()),
            "functions": outcome.functions,
        }
        save_progress(self.folder, task.progress, task.fingerprint, outcome.written, **fields)

    def _attempt(self, task: Task, outcome: Outcome, report: Report, generators: Generators | None) -> Outcome:
        """Convert the sources. If the shards so far turn out to hold what they must not, return a fresh start."""
        passed = outcome.written.samples  # by an earlier run: they are read again, and passed over
        # A transform may be random, or have been edited, so that what it gives this time does not go on from them.
        stored = Readback(outcome.view(self.folder, self.options.format)) if generators and passed else None
        save = functools.partial(self._save, task, outcome)
        sink = ShardSink(self.folder, task.name, self.options, task.start[0] > 0, outcome.written, save)
        outcome.skipped, outcome.fits, outcome.outlines = [], None, {}
        records: list[SourceRecord] = []
        samples = 0

        def start_over() -> Outcome:
            report(-sum(one.size for one in records), -samples - sum(one.samples for one in records))
            return self._start_over(task, outcome, outcome.failed)

        for position, source in enumerate(task.sources):
            samples, path, checksum = 0, path_digest(source.key), None
            summer, part = Checksum(source), task.part
            reading = part.of(source) if part else source
            notes = Notes(fits=outcome.fits, on_read=summer.on_read)
            drawn: list[int | None] = []
            seeds = derived_seeds(self.seeds, task.start[0], task.start[1] + position)
            try:
                if path not in outcome.failed:
                    with (
                        unchanged(reading),
                        generators.seeded(seeds, drawn) if generators else _AS_IT_IS,
                    ):
                        for item in self._held_back(reading, notes):
                            count = count_of(item)
                            if stored and passed and stored.difference(item):
                                return start_over()
                            if passed < count:
                                sink.add(item, passed)
                            samples, passed = samples + count, max(0, passed - count)
                            report(0, count)
                            del item  # or it would live on while the next is read
                        checksum = "" if part and part.samples.start else summer.finish()
                    self._note(outcome, notes, source, position)
            except SourceError as error:
                if not self.skip_errors or isinstance(error, Unaligned):  # the rest may be out of step too
                    self._start_over(task, outcome, {})  # what a source gave before it failed is not to be trusted
                    raise
                error.place = tuple(part for part in error.place if part != source.name)  # the record names it
                outcome.failed[path] = published_text(str(error), source)
                if samples or passed:  # the shards so far may hold some of it
                    return start_over()
            if checksum is None:  # to know it again when it has been moved
                with contextlib.suppress(SourceError):
                    checksum = summer.finish()
            place = source.relative, source.kind, path_digest(source.root), path
            content = source.size, source.stamp, source.inode, checksum
            records.append(SourceRecord(*place, *content, samples, outcome.failed.get(path, ""), tuple(drawn)))
            samples = 0
            report(reading.size, 0)
            if generators and position in (0, len(task.sources) - 1) and generators.adopt_late():
                return start_over()
        if passed:
            return start_over()
        sink.flush()
        outcome.records = records
        self._save(task, outcome)
        return outcome

    @staticmethod
    def _note(outcome: Outcome, notes: Notes, source: Source, position: int) -> None:
        outcome.fits = notes.fits
        outcome.skipped += published_files(notes.skipped, [source]) if notes.skipped else ()
        for outline, member in notes.outlines.items():
            if len(outcome.outlines) < MAX_OUTLINES:
                outline = outline._replace(rows=notes.rows[member] if outline.cells else 0)
                outcome.outlines.setdefault(outline, (position, member))

    def _held_back(self, source: Source, notes: Notes) -> Iterator[Flat | Slab]:
        """Yield a source's samples. A small source gives all or nothing, so skipping it is cheap."""
        samples, held, size = self.extraction.samples(source, notes), [], 0
        while self.skip_errors and size < _HELD_BACK:
            if (item := next(samples, None)) is None:
                break
            size += item.nbytes + 200 * len(item.nodes)
            # A reader or transform may reuse its arrays for the next object.
            held.append(_copied(item) if self.extraction.code and size < _HELD_BACK else item)
            del item
        held.reverse()
        while held:
            yield held.pop()
        yield from samples


def _copied(item: Flat | Slab) -> Flat | Slab:
    if isinstance(item, Slab):
        return replace(item, columns=[column.take(slice(0, item.count), PLAIN) for column in item.columns])
    return Flat(item.nodes, [leaf._replace(data=bytes(leaf.raw())) for leaf in item.leaves])
