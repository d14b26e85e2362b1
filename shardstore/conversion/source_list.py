"""The `sources` argument, and which of the files that it names are a conversion's sources."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import DestinationError, ShardstoreError, SourceError, amended, printable
from ..files import Location, PathLike, is_remote
from ..sources.find.listing import key_of
from ..sources.find.search import Found, Source, find_sources, source_locations
from ..sources.find.sides import joined
from ..store.commit import Destination
from ..store.records import Skipped, SourceRecord, path_digest
from ..store.store import Store, view_of
from .extract import Extraction
from .history import History
from .store_source import as_source

Side = PathLike | Store | Iterable[PathLike | Store]
Sources = Side | Mapping[Any, Side]


class SourceList:
    """The checked argument. Without a mapping, there is one side under the key None."""

    def __init__(self, sources: Sources, storage_options: Mapping[str, Any] | None) -> None:
        self._is_mapping = isinstance(sources, Mapping) and bool(sources)
        sides = sources if isinstance(sources, Mapping) and sources else {None: sources}
        self._sides = {key: _checked(side, storage_options) for key, side in sides.items()}
        self.keys = list(map(str, sides)) if self._is_mapping else None
        everything = [one for side in self._sides.values() for one in side]
        self.locations = [one for one in everything if isinstance(one, Location)]
        self.named = {key_of(one.url) for one in self.locations} | {
            key_of(folder.url) for one in everything if isinstance(one, Source) for folder, _ in one.view.catalog.stores
        }

    def find(self, exclude: str, on_excluded: Callable[[], None], any_file: bool, in_step: bool) -> Found:
        """Return the sources in order. With `in_step`, a mapping's files are taken to be cut alike."""
        sides = {key: find_sources(side, exclude, on_excluded, any_file) for key, side in self._sides.items()}
        skipped = list(dict.fromkeys(one for side in sides.values() for one in side.skipped))
        if not self._is_mapping:
            return sides[None]
        return Found(joined({key: side.sources for key, side in sides.items()}, in_step), skipped)


def _checked(side: Any, storage_options: Mapping[str, Any] | None) -> list[Location | Source]:
    listed = side = [side] if isinstance(side, Store) else list(side) if isinstance(side, Iterator) else side
    if isinstance(listed, list | tuple) and any(isinstance(one, Store) for one in listed):
        return [
            as_source(view_of(one)) if isinstance(one, Store) else source_locations([one], storage_options)[0]
            for one in listed
        ]
    return list(source_locations(side, storage_options))


def choose_sources(
    given: SourceList, destination: Destination, extraction: Extraction, in_step: bool
) -> tuple[list[Source], list[Skipped]]:
    """Return the sources in order, and the files that are left out."""
    named = given.named
    dest, met = destination.folder.url, []
    if key_of(dest) in named:
        raise ValueError(
            printable(f"{dest} is both a source and the destination. Choose another folder for the store.")
        )
    try:
        sources, clutter = given.find(dest, lambda: met.append(dest), extraction.reader is not None, in_step)
    except SourceError as error:
        if not is_remote(dest):
            try:
                destination.inspect()
            except ShardstoreError as obstacle:  # the arguments may be swapped
                raise amended(error, f"Also, {obstacle}") from None
        raise
    if met and destination.overwrite and (manifest := destination.inspect()) is not None:
        _check_nothing_is_lost(History(destination.folder, manifest, extraction), sources)
    sources, stores = without_own_stores(sources, named, extraction)
    return sources, clutter + stores


def _check_nothing_is_lost(history: History, sources: Sequence[Source]) -> None:
    """A destination among the sources may be meant as one of them, unless they are what it was made from."""
    missing = _missing(history, sources)
    if missing or history.has_writer_samples:
        raise DestinationError(
            f"{history.url} is both a source and the destination: it lies among the sources, and holds samples from "
            f"{missing[0].label if missing else 'a Writer'}, which the others lack",
            advice="To keep those, pass append=True (--append) instead, or choose another destination. To drop "
            "them, delete the store first.",
        )


def _missing(history: History, sources: Sequence[Source]) -> list[SourceRecord]:
    """Return a store's sources that are not among these, in any version. The files behind a store stand for it."""
    there = {match.record for match in history.match(sources) if match}
    missing = [held for number, held in enumerate(history.held) if number not in there]
    behind = [
        number in there for number, held in enumerate(history.held) if not held.is_own and held.record.kind != "store"
    ]
    has_files = bool(behind) and all(behind)
    return [held.record for held in missing if held.is_own and not (held.record.kind == "store" and has_files)]


def _was_found(source: Source, named: Container[str]) -> bool:
    """Whether a source is a store that the user did not name."""
    return source.is_store and source.view is None and source.key not in named


def without_own_stores(
    sources: list[Source], named: Container[str], extraction: Extraction
) -> tuple[list[Source], list[Skipped]]:
    """Leave out a store that lies among the files that it was made from: every sample would be there twice."""
    if not any(_was_found(source, named) for source in sources):
        return sources, []
    at_path = {path_digest(source.key): source for source in sources}
    alike: dict[tuple[str, int], list[Source]] = defaultdict(list)
    for source in sources:
        alike[source.relative.rpartition("/")[2], source.size].append(source)
    kept, skipped = [], []
    for source in sources:
        try:
            history = next(iter(History.of(source, extraction)), None) if _was_found(source, named) else None
        except ShardstoreError:  # reading it will say what is wrong
            history = None
        if history is not None:
            records = [held.record for held in history.held]
            beside = [at_path[record.path] for record in records if at_path.get(record.path, source) is not source]
            marks = {(record.name.rpartition("/")[2], record.size) for record in records}
            others = {*beside, *(one for mark in marks for one in alike.get(mark, ()))} - {source}
            ordered = sorted(others, key=lambda one: one.key)
            if others and not history.has_writer_samples and not _missing(history, ordered):
                skipped.append(Skipped(source.name, "a store that was made from these sources"))
                continue
            if beside:
                raise SourceError(
                    f"it is a store that holds {beside[0].name}, which is among the sources too, and other samples "
                    "besides",
                    place=source.name,
                    advice="Taking both would repeat samples: name the one or the other.",
                )
        kept.append(source)
    return kept, skipped
