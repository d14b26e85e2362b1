"""Whether a store holds every value that reading its sources gives, bit for bit."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..errors import SourceError
from ..files import Folder, folder_at
from ..sources.find.clutter import is_dispensable, is_hidden
from ..sources.find.search import Source
from ..store.ownership import other_files
from ..store.records import Skipped
from ..store.store import Store, view_of
from .extract import Extraction, Notes
from .history import Held, History
from .same_function import ROLES
from .same_source import match_sources
from .source_list import SourceList, Sources, without_own_stores


class Comparison:
    """Compares sources with a store, under the `split` and `fields` that each was converted with."""

    def __init__(
        self,
        store: Store,
        transform: Callable[[Any], Any] | None,
        trust: bool,
        reader: Callable[[str], Any] | None = None,
    ) -> None:
        self._extraction = Extraction(None, None, transform, trust, reader)
        ((folder, manifest),) = view_of(store).catalog.stores
        self._folder, self._history = folder, History(folder, manifest, self._extraction)
        self.sources = self.samples = 0  # that were found equal
        self.caveats: dict[str, None] = {}
        self.left_out: list[Skipped] = []  # files among the sources that hold no data

    def problems(self, sources: Sources, storage_options: Mapping[str, Any] | None = None) -> Iterator[str]:
        """Yield a line for each source that the store does not hold exactly, and for each other file that it lacks."""
        history = self._history
        stores_met: list[Folder] = []
        found, skipped = SourceList(sources, storage_options).find(
            history.url, lambda: stores_met.append(self._folder), self._extraction.reader is not None, history.in_step
        )
        for folder in stores_met[:1] + [folder_at(source.location) for source in found if source.is_store]:
            for name in other_files(folder):
                reason = "hidden" if is_hidden(name.rpartition("/")[2]) else "not a part of the store around it"
                skipped.append(Skipped(folder.locate(name), reason))
        matches = history.match(found)
        kept, stores = without_own_stores(
            found, {one.key for one, match in zip(found, matches) if match}, self._extraction
        )
        skipped += stores
        keys, failed = {source.key for source in kept}, history.failed()
        new = [source for source, match in zip(found, matches) if not match]
        errors = {one.key: failed[match.record].error for one, match in zip(new, match_sources(new, failed)) if match}
        for source, match in zip(found, matches):
            if source.key not in keys:
                continue
            if source.key in errors:
                yield f"{source.name}: it is not in the store. It was skipped: {errors[source.key]}"
            elif match is None or match.verdict == "shared":
                yield f"{source.name}: it is not one of the sources that the store was made from."
            elif problem := self._compare(source, history.held[match.record], skipped):
                yield problem
            else:
                self.sources += 1
                self.samples = min(history.samples, self.samples + history.held[match.record].record.samples)
        for one in skipped:
            if is_dispensable(*one):
                self.left_out.append(one)
            else:
                yield f"{one.source}: it is not in the store ({one.reason}). Move it out of the sources to keep it."

    def _compare(self, source: Source, held: Held, skipped: list[Skipped]) -> str | None:
        options = held.options
        if held.first is None:
            return (
                f"{source.name}: it went into another store, which was then transformed, split or taken in part. "
                "Verify that store against it."
            )
        if name := self._history.other_code(held):
            advice = f"Pass the same one with --{name}" if options[name] else f"Leave --{name} out"
            return f"{source.name}: it was converted {'with' if options[name] else 'without'} a {name}. {advice}."
        if options["reader"] and not held.record.samples:
            return f"{source.name}: it is not in the store, since the reader yielded nothing for it."
        if options["fields"]:
            self.caveats[f"That is of the fields {options['fields']}: the conversion left any others out."] = None
        for name in filter(options.get, ROLES):
            self.caveats[f"That is after the {name}: what it leaves out is not in the store."] = None
        try:
            difference = self._history.difference(source, held, Notes(skipped, fits={}))
        except SourceError as error:
            return str(error)
        return difference and f"{source.name}: {difference}."
