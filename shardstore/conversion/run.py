"""Legacy files to a store."""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import add
from typing import Any, NamedTuple

from ..base.function_settings import Settings
from ..base.generators import Generators, Seeds
from ..base.sizes import whole_number
from ..errors import CorruptStoreError, DestinationError, ShardstoreError, SourceError
from ..files import Location, PathLike, folder_at, writing
from ..sources.find.search import Source
from ..sources.row_check import Outline, RowsCheck
from ..sources.zipping import Unaligned
from ..store.commit import Destination
from ..store.manifest import UNFINISHED, Manifest
from ..store.records import Conversion, Skipped, SourceRecord, digest
from ..store.redact import published_files
from ..store.sink import DEFAULT_FORMAT, DEFAULT_SHARD_SIZE, ShardOptions, codec_of
from ..store.store import Store, field_names, open
from .extract import Extraction, TransformError
from .history import History, inheritance
from .ranks import ConversionGroup, conversion_group
from .replay import gives_the_same
from .rerun import Rerun
from .same_function import ROLES, Function, function_difference
from .source_list import SourceList, Sources, choose_sources
from .store_source import spans_of, stored_view
from .summary import Summary, counted, progress_bar, wants_progress
from .tasks import Outcome, Runner, Task, group_sources, saved_outcome
from .workers import count_workers, run_tasks


def convert(
    sources: Sources,
    dest: PathLike,
    *,
    split: str | None = None,
    fields: Iterable[Any] | None = None,
    transform: Callable[[Any], Any] | None = None,
    format: str = DEFAULT_FORMAT,
    codec: str | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    append: bool = False,
    overwrite: bool = False,
    on_error: str = "raise",
    trust: bool = False,
    workers: int | None = None,
    distributed: bool = False,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    reader: Callable[[str], Iterable[Any]] | None = None,
    same_functions: bool = False,
    chunks: Mapping[str, Sequence[int]] | None = None,
) -> Store:
    """Convert legacy files to a store, and open it. If this is cut off, the same call goes on where it stopped.

    Args:
        sources: A file, folder, glob, URL or `Store`, or a list of them. They are never changed. Those of a mapping
            are read side by side, and each object is then a dict with its keys.
        dest: The store's folder or URL.
        split: What one sample is: each object (None), each of its "items", or each of its "rows".
        fields: The fields to keep: keys, or dotted paths.
        transform: Maps each object, before `fields` and `split`.
        format: "zarr" or "webdataset".
        codec: A compressor with an optional level, such as "zstd:5". An append, or a copy of a store, keeps its own.
        shard_size: The data in one shard, before compression.
        append: Add the sources that are not in the store yet.
        overwrite: Replace a store that is there.
        on_error: "skip" goes on without a source that cannot be read, and lists it in `Store.skipped`.
        trust: Let files run their own code where nothing else can load them.
        workers: At most this many processes. By default, as many as cores and memory allow.
        distributed: Share the work among the ranks of torch.distributed. All of them must make this call.
        progress: Show a bar and a summary. By default, on a terminal.
        storage_options: For fsspec.
        reader: Gets each file's local path and yields its objects, in place of shardstore's decoders.
        same_functions: `transform` and `reader` do what they did, so a rerun or an append need not compare them.
        chunks: For some fields, the tiles in which to store their last axes, so that patches of them read little.
    """
    job = ConversionJob(
        SourceList(sources, storage_options),
        Destination(folder_at(Location(dest, storage_options)), append=append, overwrite=overwrite),
        Extraction(split, field_names(fields), transform, bool(trust), reader),
        (format, codec, shard_size, chunks),
        on_error,
        workers,
        bool(same_functions),
    )
    shown = wants_progress(progress)
    summary = job.run(distributed, shown)
    if summary is not None and shown:
        print(summary, file=sys.stderr)
    elif summary is not None and summary.failed:
        message = f"skipped {counted(len(summary.failed), 'source')} that could not be read: see Store.skipped"
        warnings.warn(message, stacklevel=2)
    return open(dest, storage_options=storage_options)


class _Work(NamedTuple):
    """What rank 0 decides for all."""

    options: ShardOptions
    tasks: list[Task]
    seeds: Seeds
    fields: list[str] | None
    functions: dict[str, Function]


@dataclass
class ConversionJob:
    """One call of `convert`. Rank 0 plans and commits; every rank runs its share of the tasks."""

    sources: SourceList
    destination: Destination
    extraction: Extraction
    shard_arguments: tuple[str, str | None, int | str, Mapping[str, Sequence[int]] | None]
    on_error: str
    workers: int | None
    same_functions: bool

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {self.on_error!r}')
        if self.workers is not None:
            self.workers = whole_number(self.workers, "workers", 0)
        format, codec, shard_size, chunks = self.shard_arguments
        ShardOptions.of(format, None if self.destination.append else codec, shard_size, chunks)
        self._folder = self.destination.folder
        self._summary = Summary(self._folder.url)
        self._in_step = True
        self._settings = {role: Settings(function) for role, function in self.extraction.functions.items()}
        self._history: History | None = None  # of the store that is appended to
        self._stored_rows: tuple[Outline, str] | None = None

    def run(self, distributed: bool, shown: bool) -> Summary | None:
        """Convert, and return the summary on rank 0."""
        try:
            return self._run(distributed, shown)
        except Unaligned:
            if not self._in_step:
                raise
            self._in_step = False  # the sides may be cut at other places, and still be equally long
            return self._run(distributed, shown)

    def _run(self, distributed: bool, shown: bool) -> Summary | None:
        started = time.perf_counter()
        with conversion_group(distributed) as ranks, contextlib.ExitStack() as stack:
            plan = ranks.led(lambda: self._plan(stack))
            if tasks := plan.tasks:
                try:
                    shares = ranks.together(lambda: self._work(plan, ranks, shown))
                    outcomes = [shares[number % ranks.world][number // ranks.world] for number in range(len(tasks))]
                    ranks.led(lambda: self._commit(plan, outcomes))
                    if self.extraction.code:
                        drawn = (record.seeds for outcome in outcomes for record in outcome.records or ())
                        Generators(self.extraction.code).advance(drawn)
                except DestinationError:
                    if not ranks.rank:  # the writer that won may have gone on from this one's shards
                        self.destination.tidy()
                    raise
                except (SourceError, ValueError) as error:
                    if not ranks.rank:
                        self._after_failure(error, tasks)
                    raise
        self._summary.seconds = time.perf_counter() - started
        return None if ranks.rank else self._summary

    def _plan(self, stack: contextlib.ExitStack) -> _Work:
        destination = self.destination
        if self.sources.keys and not destination.overwrite and (found := destination.inspect()):
            self._in_step &= History(self._folder, found, self.extraction).in_step
        sources, self._summary.clutter = choose_sources(self.sources, destination, self.extraction, self._in_step)
        self._clutter = published_files(self._summary.clutter, sources) if self._summary.clutter else []
        stack.enter_context(destination)
        options = ShardOptions.of(*self.shard_arguments, destination.base, _codec_to_keep(sources, destination))
        functions = {role: Function.of(one, self._settings[role]) for role, one in self.extraction.functions.items()}
        self._options: dict[str, Any] = {
            "split": self.extraction.split,
            "fields": self.extraction.fields,
            "transform": functions.get("transform"),
            "reader": functions.get("reader"),
            "sides": self.sources.keys,
            "format": options.format,
            "codec": str(options.codec),
            "shard_size": options.shard_size,
        } | ({"chunks": {name: list(tile) for name, tile in options.chunks}} if options.chunks else {})
        if destination.found is not None and not destination.overwrite:
            sources = self._still_to_do(sources, destination.found)
            if not sources:
                destination.tidy()  # a run that was killed just after its commit has not
                return _Work(options, [], (), None, {})
        code, tasks, before = self.extraction.code, [], 0
        plain = self._options | {role: role in functions for role in ROLES}  # the functions have their own rules
        with writing(self._folder):
            # A rerun must find the saved progress even after a later source was mended or removed.
            destination.begin(digest(plain, sources[0].key))
            groups = group_sources(sources, self.extraction, options.shard_size, self.on_error == "skip")
            for number, (group, part) in enumerate(groups):
                names = (
                    f"{destination.prefix}-{number:05d}",
                    f"{UNFINISHED}/{destination.shared_prefix}-{number:05d}.json",
                )
                versions = [(one.key, one.relative, one.stamp) for one in group]
                # A source's position decides its seeds, and no two sources may get the same.
                fingerprint = digest(plain, self.extraction.trust, versions, part, bool(code) and before)
                tasks.append(Task(*names, fingerprint, group, (self._first, before), part))
                before += len(group)
            destination.discard_leftovers(self._finished_shards(tasks, options))
        return _Work(options, tasks, Generators(code).peek() if code else (), self.extraction.fields, functions)

    @property
    def _first(self) -> int:
        return 0 if self.destination.base is None else self.destination.base.samples

    def _finished_shards(self, tasks: Sequence[Task], options: ShardOptions) -> set[str]:
        """Return what an earlier run left for this one: nothing, if the transform or the reader is another."""
        saved = [saved_outcome(self._folder, task) for task in tasks]
        done = [(one, outcome) for one, outcome in zip(tasks, saved) if outcome.records and outcome.written.shards]

        @cache
        def other_values() -> str | None:
            task, outcome = done[0]
            source, record = next(pair for pair in zip(task.sources, outcome.records or ()) if pair[1].samples)
            stored = outcome.view(self._folder, options.format).subset(range(record.samples))
            with contextlib.suppress(CorruptStoreError):
                if gives_the_same(self.extraction, source, record.seeds, stored):
                    return None
            return source.name

        replay = other_values if done else lambda: None
        earlier = [outcome.functions for outcome in saved if outcome.functions]
        if any(function_difference(one, self._options, replay, self.same_functions) for one in earlier):
            for task in tasks:
                self._folder.remove(task.progress)
            return set()
        return {shard.name for outcome in saved for shard in outcome.written.shards}

    def _still_to_do(self, sources: list[Source], found: Manifest) -> list[Source]:
        """Return the sources to add to the store that is there, or raise if it is in the way."""

        def worth_a_retry(error: str) -> bool:
            return self.on_error != "skip" or (self.extraction.trust and "trust=True" in error)

        history, summary = History(self._folder, found, self.extraction), self._summary
        if fields := history.stored_order(self.extraction.fields):
            self.extraction, self._options["fields"] = replace(self.extraction, fields=fields), fields
        options = dict(self._options)
        if self.shard_arguments[1] is None and (len(history.conversions) > 1 or all(one.is_store for one in sources)):
            del options["codec"]  # it was left to the store, and 0.2.0 chose otherwise
        rerun, summary.total = Rerun(history, sources, options, self.same_functions), found.samples
        if self.destination.append:
            new, self._history = rerun.new_sources(), history
            summary.known = len(sources) - len(new)
            self._stored_rows = rerun.stored_rows() if new and self.extraction.split == "rows" else None
            return new
        if difference := rerun.difference(worth_a_retry):
            raise self.destination.taken(f", and {difference.cause}", difference.advice, appendable=rerun.can_append())
        summary.failed = [Skipped(record.name, record.error) for record in history.failed()]
        summary.known = sum(held.is_own for held in history.held)
        return []

    def _work(self, plan: _Work, ranks: ConversionGroup, shown: bool) -> list[Outcome]:
        mine = plan.tasks[ranks.rank :: ranks.world]
        if (
            ranks.rank and self.sources.locations
        ):  # the plan came as a pickle, which holds no storage options that may be secret
            mine = [task._replace(sources=[s.under(self.sources.locations[0]) for s in task.sources]) for task in mine]
        extraction = replace(self.extraction, fields=plan.fields, free=self._folder.free_space())
        runner = Runner(self._folder, extraction, plan.options, self.on_error == "skip", plan.seeds, plan.functions)
        workers = count_workers(runner, mine, self.workers, ranks.on_this_host)
        size = sum(task.size for task in mine)
        with (
            progress_bar(size, shown and not ranks.rank) as report,
            contextlib.closing(run_tasks(runner, mine, workers, report, insist=self.workers is not None)) as outcomes,
        ):
            return list(outcomes if ranks.rank else self._checked(mine, outcomes))  # only rank 0 has the first rows

    def _checked(self, tasks: Sequence[Task], outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        """Yield the outcomes, and raise at the first whose rows do not belong with those before."""
        check = RowsCheck(self._stored_rows)
        for task, outcome in zip(tasks, outcomes):
            for outline, (position, member) in outcome.outlines.items():
                check.add(outline, ": ".join(filter(None, [task.sources[position].name, member])))
            yield outcome

    def _after_failure(self, error: Exception, tasks: Sequence[Task]) -> None:
        """Keep the finished shards for a rerun, as an interruption does. If none is of use, leave nothing."""
        with contextlib.suppress(OSError):  # the error that led here says more
            finished = len(tasks) > 1 and any(saved_outcome(self._folder, task).written.shards for task in tasks)
            # Mending a transform may change what it makes of any object, and a rerun tries only one.
            if not finished or isinstance(error, TransformError | Unaligned):
                self.destination.abandon()
            elif isinstance(error, SourceError):
                error.details += ("The finished shards are kept, and the same command goes on from them.",)

    def _commit(self, plan: _Work, outcomes: list[Outcome]) -> None:
        summary, first = self._summary, self._first
        shards = [shard for outcome in self._checked(plan.tasks, outcomes) for shard in outcome.written.shards]
        sources: list[Source] = []
        records: list[SourceRecord] = []
        for task, outcome in zip(plan.tasks, outcomes):
            if task.part and task.part.samples.start:
                records[-1] = records[-1]._replace(samples=records[-1].samples + outcome.written.samples)
            else:
                sources += task.sources
                records += outcome.records or ()
        summary.failed = [Skipped(source.name, one.error) for source, one in zip(sources, records) if one.error]
        members = [one for outcome in outcomes for one in outcome.skipped]
        summary.clutter += members
        if not shards and self.destination.base is None:
            cause = f"{sources[0].name} is empty. Look at it with `shardstore peek`, or try another split."
            if summary.failed:
                cause = f"every source was skipped. {summary.failed[0]}"
            raise SourceError(f"there are no samples to store: {cause}")
        schema = reduce(add, (outcome.written.schema for outcome in outcomes))
        if self._history is not None:
            self._history.check_names(schema)
        options = dict(self._options)
        for role, function in plan.functions.items():
            state = self._settings[role].state().union(*(outcome.functions[role]["state"] for outcome in outcomes))
            options[role] = function.identity(state)
        inherited = list(inheritance(zip(sources, records), options, first))
        views = (stored_view(one) for one, own in zip(sources, records) if one.is_store and not own.error)
        spans = sorted({span for view in views for span in spans_of(view, left_out=True)})
        record = Conversion(options, first, records, self._clutter + members, inherited, drawn_from=spans).encode()
        with writing(self._folder):
            self.destination.commit(plan.options, shards, schema, record)
        summary.samples = sum(shard.samples for shard in shards)
        summary.total, summary.shards = first + summary.samples, len(shards)
        summary.sources = len(records) - len(summary.failed)
        summary.source_bytes = sum(one.size for one in records if not one.error)
        summary.stored_bytes = sum(shard.stored for shard in shards)
        summary.fits = next((outcome.fits for outcome in outcomes if outcome.fits is not None), {})


def _codec_to_keep(sources: Sequence[Source], destination: Destination) -> str | None:
    """Return the codec of the store that is appended to, or the one that all sources have, if they are stores."""
    if destination.base is not None:
        return codec_of(destination.folder, destination.base)
    if all(source.is_store for source in sources):
        with contextlib.suppress(ShardstoreError):  # reading it will say what is wrong
            codecs = {codec_of(*store) for source in sources for store in stored_view(source).catalog.stores}
            return codecs.pop() if len(codecs) == 1 else None
    return None
