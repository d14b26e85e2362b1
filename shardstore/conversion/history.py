"""The sources that a store was made from: the one record that reruns, appends and verifying ask."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.generators import Generators
from ..columns.schema import Schema
from ..errors import SourceError
from ..files import Folder
from ..sources.find.search import Source
from ..store.manifest import Manifest
from ..store.records import Conversion, SourceRecord, read_conversions
from ..store.stored import StoredCatalog
from ..store.view import View
from ..tree.fields import ATTRIBUTES
from .checksums import Checksum, changed
from .extract import Extraction, Notes
from .readback import Readback
from .replay import gives_the_same
from .same_function import ROLES
from .same_source import Match, match_sources
from .store_source import conversions_behind, is_whole, stored_view, stores_in

MEANING = ("sides", "split", "fields", *ROLES)  # the options that decide what the samples are


class Held(NamedTuple):
    """A source whose samples a store holds, from sample `first` on."""

    record: SourceRecord
    options: dict[str, Any]
    first: int | None
    is_own: bool  # or else it is behind a store that was a source


class History:
    """The conversions that made a store. `extraction` has what reading a source again takes."""

    def __init__(self, folder: Folder, manifest: Manifest, extraction: Extraction) -> None:
        self.url, self.samples, self.extraction = folder.url, manifest.samples, extraction
        self._catalog = StoredCatalog([(folder, manifest)])
        self.conversions = list(read_conversions(folder, manifest))
        self.held = [held for own in self.conversions for held in _held(own, True)]
        self.has_writer_samples = sum(held.record.samples for held in self.held) != manifest.samples
        self.held += [held for own in self.conversions for one in own.inherited for held in _held(one, False)]

    @classmethod
    def of(cls, source: Source, extraction: Extraction) -> list["History"]:
        """Return the history of each store that a source draws on."""
        return [cls(*store, extraction) for store in stores_in(stored_view(source))]

    @property
    def in_step(self) -> bool:
        """Whether the files of a mapping have gone in one of each side at a time."""
        return not any(held.record.kind == "long sides" for held in self.held)

    def other_code(self, held: Held) -> str | None:
        """Name the function that a source went in with and this call lacks, or the other way round."""
        return next((name for name in ROLES if bool(held.options[name]) != bool(getattr(self.extraction, name))), None)

    def match(self, sources: Sequence[Source]) -> list[Match | None]:
        """Return each source's place in `held`, if it has one."""
        return match_sources(sources, [held.record for held in self.held], self._has)

    def _has(self, source: Source, number: int) -> bool | None:
        held = self.held[number]
        if held.first is None or self.other_code(held):
            return None
        if self.extraction.code and not held.record.checksum:  # 0.1.0 kept no seeds
            return self.replays(source, held)
        with contextlib.suppress(SourceError):
            return self.difference(source, held, Notes(fits={})) is None
        return False

    def failed(self) -> list[SourceRecord]:
        """Return the sources that could not be read when they were last tried."""
        latest = {record.path: record for conversion in self.conversions for record in conversion.sources}
        return [record for record in latest.values() if record.error]

    def view(self, held: Held) -> View:
        """Return a source's samples."""
        assert held.first is not None
        return View.of(self._catalog).subset(range(held.first, held.first + held.record.samples))

    def _as_then(self, held: Held) -> Extraction:
        return replace(self.extraction, split=held.options["split"], fields=held.options["fields"])

    def replays(self, source: Source, held: Held) -> bool:
        """Whether the transform makes of a source's first object what it made then."""
        return gives_the_same(self._as_then(held), source, held.record.seeds, self.view(held))

    def difference(self, source: Source, held: Held, notes: Notes) -> str | None:
        """Compare every value of a source with the store, and say what differs first."""
        generators = Generators(self.extraction.code) if self.extraction.code else None
        found = self._difference(source, held, notes, generators)
        if found and generators and generators.adopt_late():
            return self._difference(source, held, notes, generators)
        return found

    def _difference(self, source: Source, held: Held, notes: Notes, generators: Generators | None) -> str | None:
        stored, total = Readback(self.view(held)), held.record.samples
        with contextlib.ExitStack() as stack:
            if generators:
                stack.enter_context(generators.kept())
                stack.enter_context(generators.seeded(held.record.seeds, []))
            for item in self._as_then(held).samples(source, notes):
                if field := stored.difference(item):
                    return f"sample {(held.first or 0) + total - stored.left:,} of the store differs in {field}"
                if stored.surplus:
                    return f"it has more samples than the {total:,} that the store holds of it"
        return f"it has fewer samples than the {total:,} that the store holds of it" if stored.left else None

    def check_names(self, added: Schema) -> None:
        """Refuse samples that could not share a batch with the store's, only because 0.1.0 named fields otherwise."""
        old, new = set(self._catalog.schema.keys or ()), set(added.keys or ())
        renamed = (new - old) & {*map(str.lower, old - new), ATTRIBUTES}
        if renamed and old and any(conversion.version == 1 for conversion in self.conversions):
            raise SourceError(
                f"version 0.1.0 made it, and its samples lack the field {min(renamed)!r}, which the new ones have",
                place=self.url,
                advice="Convert all its sources anew with overwrite=True (--overwrite).",
            )

    def stored_order(self, fields: list[str] | None) -> list[str] | None:
        """Return named fields in the order of the samples that a record of version 1 has of them, if there is one."""
        if fields and not all(map(str.isdecimal, fields)):
            for conversion in self.conversions:
                if conversion.version == 1 and set(conversion.options["fields"] or ()) == set(fields):
                    return list(conversion.options["fields"])
        return None


def inheritance(
    sources: Iterable[tuple[Source, SourceRecord]], options: dict[str, Any], first: int
) -> Iterator[Conversion]:
    """Yield the conversions behind the stores among these sources, which went in with `options` from sample `first`."""
    for source, record in sources:
        if source.is_store and not record.error:
            view = stored_view(source)
            in_place = is_whole(view) and not (options["split"] or options["transform"])
            conversions = list(conversions_behind(view))
            if Checksum(source).finish() != record.checksum:
                raise changed(source)
            for one in conversions:
                start = first + one.first if in_place and one.first is not None else None
                yield Conversion(both_options(one.options, options), start, one.sources, [])
        first += record.samples


def both_options(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Return the options of samples that were converted twice. A store has no use for a reader."""
    return {name: later[name] or earlier[name] for name in MEANING} | {"reader": earlier["reader"]}


def _held(conversion: Conversion, is_own: bool) -> Iterator[Held]:
    return (Held(record, conversion.options, first, is_own) for record, first in conversion.placed())
