"""Legacy files to a store."""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from ..errors import DestinationError, SourceError
from ..files import PathLike, folder_at, writing
from ..sizes import whole_number
from ..sources.find import Source
from ..store.commit import Destination
from ..store.manifest import UNFINISHED, Manifest
from ..store.reader import Store, field_names, open
from ..store.records import Conversion, Skipped
from ..store.sink import DEFAULT_FORMAT, DEFAULT_SHARD_SIZE, ShardOptions
from .choose import choose_sources
from .company import Company, company
from .extract import Extraction, TransformError
from .fingerprint import digest, function_digest
from .history import History
from .pool import count_workers, run_tasks
from .summary import Summary, counted, progress_bar, wants_progress
from .tasks import Outcome, Runner, Task, group_sources, saved_outcome


def convert(
    sources: PathLike | Iterable[PathLike],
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
) -> Store:
    """Convert legacy files to a store, and open it. If this is cut off, the same call goes on where it stopped.

    Args:
        sources: A file, folder, glob or URL, or a list of them. They are never changed.
        dest: The store's folder or URL.
        split: What one sample is: each object (None), each of its "items", or each of its "rows".
        fields: The top-level fields to keep.
        transform: Maps each object, before `fields` and `split`.
        format: "zarr" or "webdataset".
        codec: A compressor with an optional level, such as "zstd:5".
        shard_size: The data in one shard, before compression.
        append: Add the sources that are not in the store yet.
        overwrite: Replace a store that is there.
        on_error: "skip" goes on without a source that cannot be read, and lists it in `Store.skipped`.
        trust: Let files run their own code where nothing else can load them.
        workers: At most this many processes. By default, as many as cores and memory allow.
        distributed: Share the work among the ranks of torch.distributed. All of them must make this call.
        progress: Show a bar and a summary. By default, on a terminal.
        storage_options: For fsspec.
    """
    job = ConversionJob(
        sources,
        Destination(folder_at(dest, storage_options), append=append, overwrite=overwrite),
        Extraction(split, field_names(fields), transform, bool(trust), storage_options),
        (format, codec, shard_size),
        on_error,
        workers,
    )
    shown = wants_progress(progress)
    summary = job.run(distributed, shown)
    if summary is not None and shown:
        print(summary, file=sys.stderr)
    elif summary is not None:
        if summary.failed:
            message = f"skipped {counted(len(summary.failed), 'source')} that could not be read: see Store.skipped"
            warnings.warn(message, stacklevel=2)
        if summary.warning:
            warnings.warn(summary.warning, stacklevel=2)
    return open(dest, storage_options=storage_options)


@dataclass
class ConversionJob:
    """One call of `convert`. Rank 0 plans and commits; every rank runs its share of the tasks."""

    sources: PathLike | Iterable[PathLike]
    destination: Destination
    extraction: Extraction
    shard_arguments: tuple[str, str | None, int | str]
    on_error: str
    workers: int | None

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {self.on_error!r}')
        if self.workers is not None:
            self.workers = whole_number(self.workers, "workers", 0)
        format, codec, shard_size = self.shard_arguments
        ShardOptions.of(format, None if self.destination.append else codec, shard_size)
        self._folder = self.destination.folder
        self._summary = Summary(self._folder.url)

    def run(self, distributed: bool, shown: bool) -> Summary | None:
        """Convert, and return the summary on rank 0."""
        started = time.perf_counter()
        with company(distributed) as ranks, contextlib.ExitStack() as stack:
            options, tasks = ranks.led(lambda: self._plan(stack))
            if tasks:
                try:
                    shares = ranks.together(lambda: self._work(options, tasks, ranks, shown))
                    outcomes = [shares[number % ranks.world][number // ranks.world] for number in range(len(tasks))]
                    ranks.led(lambda: self._commit(options, outcomes))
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

    def _plan(self, stack: contextlib.ExitStack) -> tuple[ShardOptions, list[Task]]:
        destination, extraction, summary = self.destination, self.extraction, self._summary
        sources, summary.clutter = choose_sources(self.sources, destination, extraction.storage_options)
        stack.enter_context(destination)
        options = ShardOptions.of(*self.shard_arguments, destination.base)
        self._recipe = {
            "split": extraction.split,
            "fields": extraction.fields,
            "transform": None if extraction.transform is None else function_digest(extraction.transform),
            "format": options.format,
            "codec": str(options.codec),
            "shard_size": options.shard_size,
        }
        if destination.found is not None and not destination.overwrite:
            sources = self._still_to_do(sources, destination.found)
            if not sources:
                destination.tidy()  # a run that was killed just after its commit has not
                return options, []
        groups = list(group_sources(sources, options.shard_size))
        prints = [digest(self._recipe, extraction.trust, [(one.key, one.stamp) for one in group]) for group in groups]
        with writing(self._folder):
            # A rerun must find the saved progress even after a later source was mended or removed.
            destination.begin(digest(self._recipe, sources[0].key))
            own, shared = destination.prefix, destination.shared_prefix
            tasks = [
                Task(f"{own}-{number:05d}", f"{UNFINISHED}/{shared}-{number:05d}.json", *task)
                for number, task in enumerate(zip(prints, groups))
            ]
            finished = (shard.name for task in tasks for shard in saved_outcome(self._folder, task).written.shards)
            destination.discard_leftovers(set(finished))
        return options, tasks

    def _still_to_do(self, sources: list[Source], found: Manifest) -> list[Source]:
        """Return the sources to add to the store that is there, or raise if it is in the way."""

        def worth_a_retry(error: str) -> bool:
            return self.on_error != "skip" or (self.extraction.trust and "trust=True" in error)

        history, summary = History(self._folder, found), self._summary
        summary.total = found.samples
        if self.destination.append:
            new = history.new_sources(sources)
            summary.known = len(sources) - len(new)
            summary.warning = history.other_split(self.extraction.split, adding=bool(new))
            return new
        if difference := history.difference(sources, self._recipe, worth_a_retry):
            raise self.destination.taken(f", and {difference}", appendable=history.can_append(sources, self._recipe))
        summary.failed = history.failed()
        summary.known = len({source.key for source in sources} - {one.source for one in summary.failed})
        return []

    def _work(self, options: ShardOptions, tasks: Sequence[Task], ranks: Company, shown: bool) -> list[Outcome]:
        mine = tasks[ranks.rank :: ranks.world]
        runner = Runner(self._folder, self.extraction, options, self.on_error == "skip")
        workers = count_workers(runner, mine, self.workers, ranks.on_this_host)
        size = sum(source.size for task in mine for source in task.sources)
        with progress_bar(size, shown and not ranks.rank) as report:
            return run_tasks(runner, mine, workers, report, insist=self.workers is not None)

    def _after_failure(self, error: Exception, tasks: Sequence[Task]) -> None:
        """Keep the finished shards for a rerun, as an interruption does. If none is of use, leave nothing."""
        with contextlib.suppress(OSError):  # the error that led here says more
            finished = any(saved_outcome(self._folder, task).written.shards for task in tasks)
            # A transform may be mended in a module that its digest does not cover, and old shards would pass for new.
            if not finished or isinstance(error, TransformError):
                self.destination.abandon()
            elif isinstance(error, SourceError):
                error.args = (f"{error}\nThe finished shards are kept, and the same command goes on from them.",)

    def _commit(self, options: ShardOptions, outcomes: list[Outcome]) -> None:
        summary, base = self._summary, self.destination.base
        shards = [shard for outcome in outcomes for shard in outcome.written.shards]
        taken = [one for outcome in outcomes for one in outcome.taken or ()]
        summary.failed = [Skipped(one.key, one.error) for one in taken if one.error]
        summary.clutter += [one for outcome in outcomes for one in outcome.notes.skipped]
        if not shards and base is None:
            cause = f"{taken[0].key} is empty. Look at it with `shardstore peek`, or try another split."
            if summary.failed:
                cause = f"every source was skipped. {summary.failed[0]}"
            raise SourceError(f"there are no samples to store: {cause}")
        first = 0 if base is None else base.samples
        record = Conversion(self._recipe, first, taken, summary.clutter).encode()
        with writing(self._folder):
            self.destination.commit(options.format, shards, reduce(add, (o.written.schema for o in outcomes)), record)
        summary.samples = sum(shard.samples for shard in shards)
        summary.total, summary.shards = first + summary.samples, len(shards)
        summary.sources = len(taken) - len(summary.failed)
        summary.source_bytes = sum(one.size for one in taken if not one.error)
        summary.stored_bytes = sum(shard.stored for shard in shards)
        summary.fits = next((outcome.notes.fits for outcome in outcomes if outcome.notes.fits is not None), {})
