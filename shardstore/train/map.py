"""A function's results over every sample, into a new store."""

import contextlib
import marshal
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from ..columns.rows import split_rows
from ..columns.slab import Slab, count_of
from ..columns.template import RowTemplate
from ..conversion.progress import is_sound
from ..conversion.ranks import ConversionGroup
from ..conversion.results import Finished, Plan, ResultStore, RowWriter, missing_rows
from ..conversion.summary import progress_bar, wants_progress
from ..distributed.rank import Rank
from ..distributed.twins import Twins
from ..errors import SourceError, amended
from ..files import Folder, Location, PathLike, folder_at
from ..record import map_movable
from ..sources.find.listing import key_of
from ..store.sink import DEFAULT_FORMAT, DEFAULT_SHARD_SIZE, ShardOptions
from ..store.store import Store, open
from ..store.writer import own_advice
from ..stream.dataset import ShardDataset
from ..stream.full_pass import FullPass
from ..tree.flatten import Flat, flatten
from ..tree.objects import MAPPINGS
from .results import check_function, plain_tensor
from .shares import Shares


def map(
    fn: Callable[[Any], Any],
    dataset: ShardDataset,
    dest: PathLike,
    *,
    group: Any = None,
    lockstep: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    format: str = DEFAULT_FORMAT,
    codec: str | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    storage_options: Mapping[str, Any] | None = None,
    chunks: Mapping[str, Sequence[int]] | None = None,
) -> Store:
    """Apply `fn` to each batch, with every sample in exactly one, and store the results in the store's order.

    All ranks make this call, and each gets the new store. `Store.with_fields` adds it to the samples.

    Args:
        fn: Returns what `Writer.add_rows` takes, with a row for each sample of the batch. With `batch_size=None`,
            it returns one sample. Tensors are stored detached.
        dataset: Its tail, shuffle and epoch make no difference.
        dest: The new store's folder or URL, the same for all ranks.
        group: The ranks that share the work; by default the dataset's group, or all.
        lockstep: All ranks call `fn` equally often, as an FSDP model needs. The extra calls' results are dropped.
        resume: Go on from the shards that an earlier call finished, on any number of ranks. `fn` must be the same.
        overwrite: Replace a store that is there.
        progress: Show a bar. By default, on a terminal.
        format: "zarr" or "webdataset".
        codec: A compressor with an optional level, such as "zstd:5".
        shard_size: The most data in one shard, before compression.
        storage_options: For fsspec.
        chunks: For some fields, the tiles in which to store their last axes, as with a `Writer`.
    """
    check_function(fn)
    data, folder = FullPass(dataset), folder_at(Location(dest, storage_options))
    options, shares = ShardOptions.of(format, codec, shard_size, chunks), Shares(data, group, data.options.device)
    shares.ranks.check_same("destinations or formats", (folder.url, options.format), "They write one store together.")
    ranks = ConversionGroup(*shares.ranks.rank, together=shares.ranks.together)
    result = ResultStore(folder, data.view, options, bool(resume), bool(overwrite))
    with Twins(shares.ranks, f"{key_of(folder.url)} {data.identity}") as twins, contextlib.ExitStack() as stack:
        if not twins.is_first:  # it holds other parts of the model, so it calls fn on the same batches
            shares.is_sender = False
            while plan := twins.hear():
                _Work(shares, RowWriter(folder, data.view, options, plan), plan.finished).run(fn, bool(lockstep), False)
        elif plan := ranks.led(lambda: result.begin(stack)):
            try:
                finished = _merged(ranks.together(lambda: _sound(folder, plan, options.format, ranks)))
                ranks.led(lambda: result.keep_only(finished))
                twins.tell(plan._replace(finished=finished))
                work = _Work(shares, RowWriter(folder, data.view, options, plan), finished)
                made = work.run(fn, bool(lockstep), wants_progress(progress) and not ranks.rank)
                ranks.led(lambda: result.commit(_merged([finished, *made])))
            except BaseException as error:
                if not ranks.rank:
                    result.after_failure(error)
                raise
    return open(dest, storage_options=storage_options)


def _sound(folder: Folder, plan: Plan, format: str, ranks: ConversionGroup) -> Finished:
    mine = list(plan.finished.items())[ranks.rank :: ranks.world]
    return {start: written for start, written in mine if is_sound(folder, written, format)}


def _merged(parts: Iterable[Finished]) -> Finished:
    return {start: written for part in parts for start, written in part.items()}


class _Stretch(NamedTuple):
    """Consecutive steps of one share, numbered through all shares, and which of their rows are still to be written."""

    steps: range
    rows: range


class _Work:
    """One rank's part of the steps that have missing rows. Where all are missing, that is its own share."""

    def __init__(self, shares: Shares, writer: RowWriter, finished: Finished) -> None:
        self._shares, self._data, self._writer = shares, shares.data, writer
        place = shares.place
        self._length, self._start_of = shares.data.step_starts(place.world)
        every = range(self._length * place.world + 1)
        gaps = [
            _Stretch(every[bisect_right(every, rows[0], key=self._start_of) - 1 : self._first_from(every, rows)], rows)
            for rows in missing_rows(finished, self._data.samples)
        ]
        total = sum(len(gap.steps) for gap in gaps) if finished else len(every) - 1
        first, last = (total * number // place.world for number in (place.number, place.number + 1))
        self._stretches = []
        for steps, rows in gaps:
            self._stretches += [_Stretch(own, rows) for own in self._by_share(steps[max(0, first) : max(0, last)])]
            first, last = first - len(steps), last - len(steps)

    def _first_from(self, every: range, rows: range) -> int:
        return bisect_left(every, rows.stop, key=self._start_of)

    def _by_share(self, steps: range) -> Iterator[range]:
        while steps:
            own = steps[: self._length - steps.start % self._length]
            steps, is_short = steps[len(own) :], self._start_of(own[-1]) == self._start_of(own.stop)
            if own := own[: len(own) - is_short]:  # a share's last step may be empty
                yield own

    def run(self, fn: Callable[[Any], Any], lockstep: bool, shown: bool) -> list[Finished]:
        """Return the shards that each share made."""
        samples = sum(self._start_of(steps.stop) - self._start_of(steps.start) for steps, _ in self._stretches)

        def visit(call: Callable[[Any], Any], epoch: int) -> None:
            try:
                with progress_bar(samples, shown, "mapping", " samples") as report:
                    for stretch in self._stretches:
                        self._visit(stretch, call, epoch, lambda count: report(count, 0))
            except BaseException:
                with contextlib.suppress(Exception):  # the rows so far are right, and may have taken hours
                    self._writer.flush()
                raise

        def total() -> Finished:
            self._writer.flush()
            return self._writer.finished

        steps = sum(len(stretch.steps) for stretch in self._stretches)
        return self._shares.run(lambda batch: _stored(fn(batch)), visit, steps, total, lockstep)

    def _visit(self, stretch: _Stretch, call: Callable[[Any], Any], epoch: int, report: Callable[[int], None]) -> None:
        number, first = divmod(stretch.steps.start, self._length)
        row, place = self._start_of(stretch.steps.start), Rank(number, self._shares.place.world)
        with contextlib.closing(self._data.share(place, first, epoch, first + len(stretch.steps))) as batches:
            for batch, count in batches:
                result = call(batch)
                del batch  # or it would live on while the next is made
                for item in _rows_of(result, row, count, self._data.options.single):
                    if self._shares.is_sender:
                        self._writer.add(item, row, stretch.rows)
                    row += count_of(item)
                del result, item
                report(count)


def _stored(result: Any) -> Any:
    """A mapping of another class is a tokenizer's or a model's output, whose items are the fields."""
    return _detached(dict(result) if isinstance(result, Mapping) and type(result) not in MAPPINGS else result)


def _detached(value: Any, levels: int = 3) -> Any:
    """Lists of numbers would take far longer to look through than to store, so those near the top are passed by."""
    if type(value) is list and _is_plain(value):
        return value
    if levels and type(value) is dict:
        return {key: _detached(one, levels - 1) for key, one in value.items()}
    if levels and type(value) in (list, tuple):
        return type(value)([_detached(one, levels - 1) for one in value])
    return map_movable(value, _detach)


def _is_plain(values: list[Any]) -> bool:
    """Whether it holds only Python's own values and numpy's arrays. `marshal` finds that out at the speed of C."""
    try:
        return bool(marshal.dumps(values, 2))
    except ValueError:
        return False


def _detach(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return plain_tensor(value)
    return value.detach() if hasattr(value, "detach") else value


def _rows_of(result: Any, first: int, count: int, single: bool) -> Iterator[Flat | Slab]:
    """Yield a result's rows, but none unless they are `count`: what is written outlasts an error."""
    try:
        if result is None:
            raise SourceError("it returned None", advice="It must return what to store.")
        items = iter([flatten(result)]) if single else split_rows(result)
        head = list(islice(items, 2))
        if (rows := RowTemplate(result).count if head[1:] else sum(count_of(item) for item in head)) != count:
            advice = "It must return a row for each sample. To leave some out, store a mask and take a subset() by it."
            raise SourceError(f"it returned {rows:,} rows", advice=advice)
        yield from chain(head, items)
    except SourceError as error:
        place = f"for the sample at {first}" if single else f"for the {count} samples from {first} on"
        with own_advice("map"):
            raise amended(error, place=f"map's fn, {place}") from error.__cause__
