"""A conversion that meets a store: whether it would give that very store, and what an append should add."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import DestinationError, ShardstoreError, SourceError
from ..sources.find.search import Source, find_sources
from ..sources.row_check import ROWS_SEEN, Outline, glance, outline_of
from ..store.records import path_digest
from .checksums import Checksum
from .history import MEANING, Held, History, both_options
from .same_function import ROLES, Difference, function_difference
from .same_source import Match, match_sources
from .store_source import is_whole, items_in, spans_of, stored_view

Options = dict[str, Any]

_WHOLE, _SINGLE = "whole objects, as files hold them", "single samples of a store"  # what a transform gets
_LOOKED_FOR = 20  # stored sources that the call does not name


class Rerun:
    """A call's sources and options beside a store's history."""

    def __init__(self, history: History, sources: Sequence[Source], options: Options, same_functions: bool) -> None:
        self._history, self._sources, self._options = history, sources, options
        self._same_functions, self._matches = same_functions, history.match(sources)

    def difference(self, retry: Callable[[str], bool]) -> Difference | None:
        """Say why converting these sources would not give this store. None if it would. `retry` judges an error."""
        stored = [conversion.options for conversion in self._history.conversions]
        if self._history.has_writer_samples or not stored:
            return Difference("it holds samples from a Writer")
        causes = (_other_option(options, self._options) for options in stored)
        if cause := next(filter(None, causes), None) or self._other_sources(retry):
            return Difference(cause)
        unwaived = (function_difference(options, self._options, lambda: None, True) for options in stored)
        return next(filter(None, unwaived), None) or self._unlike_all(stored, self._options)

    def _other_sources(self, retry: Callable[[str], bool]) -> str | None:
        history = self._history
        failed, new = history.failed(), [one for one, match in zip(self._sources, self._matches) if not match]
        for source, match in zip(self._sources, self._matches):
            if match and match.verdict != "same":
                name = history.held[match.record].record.label
                return f"{source.name} " + ("has changed since" if match.verdict == "edited" else f"went in as {name}")
        for source, match in zip(new, match_sources(new, failed)):
            if not match or match.verdict in ("unclear", "shared"):
                return f"{source.name} is not in it"
            if match.verdict == "edited":
                return f"{source.name} has changed since"
            if retry(failed[match.record].error):
                return f"{source.name} was skipped"
        numbers = dict.fromkeys(match.record for match in self._matches if match)
        matched = [history.held[number] for number in numbers]
        if extra := [held for number, held in enumerate(history.held) if held.is_own and number not in numbers]:
            return f"it also holds {extra[0].record.name}"
        own = [held for held in history.held if held.is_own]
        if [held.record.checksum or held for held in own] != [held.record.checksum or held for held in matched]:
            return "its sources came in another order"
        return None

    def can_append(self) -> bool:
        """Whether an append would add some of these sources."""
        try:
            return bool(self.new_sources())
        except ShardstoreError:
            return False

    def new_sources(self) -> list[Source]:
        """Return the sources that an append should take. One that failed before is tried again."""
        for source, match in zip(self._sources, self._matches):
            if match and match.verdict != "same":
                raise self._refusal(source, match)
        stored = _meanings(self._history)
        for meaning in self._given_meanings() if stored else ():
            if other := self._unlike_all(stored, meaning):
                raise DestinationError(
                    f"{self._history.url} cannot be appended to like this: {other.cause}, and its samples would be of "
                    "two kinds",
                    advice=[
                        "Pass the same split, fields and transform as before; or convert all its sources anew with "
                        "overwrite=True (--overwrite); or convert into a store of its own, and open both as a list.",
                        other.advice,
                    ],
                )
        new = [source for source, match in zip(self._sources, self._matches) if not match]
        stores = [source for source in new if source.is_store]
        copies = set(self._copies(stores)) if stores else set()
        return [source for source in new if source.key not in copies]

    def _refusal(self, source: Source, match: Match) -> SourceError:
        url, old = self._history.url, self._history.held[match.record].record.label
        if match.verdict == "shared":
            return SourceError(
                f"one of these files is in {url} already, as {'a part of ' * bool(source.sides)}{old}",
                place=source.name,
                advice="Name only the new files. If a new one has the very bytes of a stored one, name that one's pair "
                "too. To pair the files anew, use overwrite=True (--overwrite)."
                if source.sides
                else "Leave the archive out, or unpack it and append its files.",
            )
        if match.verdict == "edited":
            return SourceError(
                f"it has changed since it went into {url} as {old}, and appending it again could repeat samples",
                place=source.name,
                advice="Leave it out, give it another name if it is all new data, or convert all the store's "
                "sources anew with overwrite=True (--overwrite).",
            )
        return SourceError(
            f"it has the same bytes as {old}, which is in {url}, so it may be a copy or new data",
            place=source.name,
            advice="If it is a copy, leave it out. If it is new, name the store's earlier sources in the same call, "
            f"{old} among them: equal files in one call are all data.",
        )

    def _given_meanings(self) -> Iterator[Options]:
        """Yield the options that this call's samples would have. A store that is only copied brings its own."""
        own = {name: self._options[name] for name in MEANING}
        if not all(source.is_store for source in self._sources):
            yield own | {"input": _WHOLE}
        for source, match in zip(self._sources, self._matches):
            with contextlib.suppress(ShardstoreError):  # reading it will say what is wrong
                if source.is_store and any(own.values()):
                    behind = [held for one in self._behind(source) for held in one.held]
                    yield own | {"input": _input_of([both_options(one.options, own) for one in behind])}
                elif source.is_store and not match:
                    found = [meaning for one in self._behind(source) for meaning in _meanings(one)]
                    for theirs in found or [{"transform": None}]:
                        yield {name: theirs[name] for name in ("transform", "input") if name in theirs}

    def _behind(self, source: Source) -> list[History]:
        return History.of(source, self._history.extraction)

    def _unlike_all(self, stored: list[Options], given: Options) -> Difference | None:
        """Return None if some samples of the store were made like this, or else how the nearest were made."""
        causes = [_other_option(options, given) for options in stored]
        differences = [
            function_difference(options, given, lambda: self._other_values, self._same_functions)
            for options, cause in zip(stored, causes)
            if not cause
        ] or [Difference(str(causes[-1]))]
        return differences[-1] if all(differences) else None

    @cached_property
    def _other_values(self) -> str | None:
        """Run the functions again, on the first stored source at hand and on one of the latest conversion."""
        history = self._history

        def is_fit(held: Held) -> bool:
            return held.first is not None and held.record.samples > 0 and not history.other_code(held)

        if not history.extraction.code:
            return None
        given = sorted((match.record, position) for position, match in enumerate(self._matches) if match)
        known = [(self._sources[position], history.held[n]) for n, position in given if is_fit(history.held[n])]
        known = known or self._nearby(list(filter(is_fit, history.held)))
        latest = [pair for pair in known if pair[1].options is known[-1][1].options is not known[0][1].options]
        return next((source.name for source, held in known[:1] + latest[:1] if not history.replays(source, held)), None)

    def _nearby(self, wanted: list[Held]) -> list[tuple[Source, Held]]:
        """Look for a stored source that the call does not name: in its folders, and above and beside them."""
        folders: set[Path] = set()
        for root in {source.root for source in self._sources if not source.given.is_remote}:
            if Path(root) not in folders:
                folders.update([Path(root), *Path(root).parents])
                with contextlib.suppress(OSError):
                    folders.update(Path(root).parent.iterdir())
        by_digest = {path_digest(str(folder)): folder for folder in folders}
        near = [
            held
            for held in wanted
            if held.record.folder in by_digest and held.record.name and ".." not in held.record.name.split("/")
        ]
        for held in near[:_LOOKED_FOR] + near[_LOOKED_FOR:][-_LOOKED_FOR:]:
            if os.path.exists(path := by_digest[held.record.folder] / held.record.name):
                with contextlib.suppress(SourceError):
                    found = find_sources(path, any_file=True).sources[:1]
                    if match_sources(found, [held.record]) == [Match("same", 0)]:
                        return [(found[0], held)]
        return []

    def _copies(self, stores: list[Source]) -> Iterator[str]:
        """Yield the keys of the stores that were made from sources which this one has. Raise for a part of them."""

        def content(held: Held) -> tuple[Any, ...]:
            meaning = held.options["split"], str(held.options["fields"]), held.options["transform"] is None
            return held.record.name.rpartition("/")[2], held.record.checksum or held.record.stamp, meaning

        def versions(held: Held) -> set[tuple[str, str | None]]:
            return {
                (held.record.path, held.record.stamp),
                (held.record.path, held.record.checksum or held.record.stamp),
            }

        contents = {content(held) for held in self._history.held if held.first is not None}
        places = {version for held in self._history.held for version in versions(held)}
        checksums, drawn = {held.record.checksum for held in self._history.held}, defaultdict(list)
        for span in (span for conversion in self._history.conversions for span in conversion.drawn_from):
            drawn[span.store].append(span)
        for source in stores:
            try:
                view, histories = stored_view(source), self._behind(source)
                # An equal store beside a stored one is more data.
                spans = [] if Checksum(source).finish() in checksums else list(spans_of(view, left_out=False))
            except ShardstoreError:  # reading it will say what is wrong
                continue
            behind = [held for one in histories for held in one.held]
            known = [held for held in behind if content(held) in contents]
            totals = [sum(held.record.samples for held in known if (held.record.kind == "store") == s) for s in (0, 1)]
            is_copy = bool(known) and is_whole(view) and len(view) in totals
            shared = [held for held in behind if not places.isdisjoint(versions(held))]
            overlaps = any(one.start < old.stop and old.start < one.stop for one in spans for old in drawn[one.store])
            if is_copy and not any(held.options["transform"] for held in known):
                yield source.key
            elif is_copy or shared or overlaps:
                origin = (shared or known)[0].record.label if shared or is_copy else "a store"
                raise SourceError(
                    f"it was made from {origin}, which {self._history.url} holds in whole or in part, so appending it "
                    "could repeat samples",
                    place=source.name,
                    advice="Append its other sources themselves, or open both stores as a list, or convert all the "
                    "parts in one call.",
                )

    def stored_rows(self) -> tuple[Outline, str] | None:
        """Return the outline of the rows that the store has, and where they are from."""
        for held in self._history.held:
            if held.options["split"] == "rows" and held.first is not None and held.record.samples:
                first = islice(items_in(self._history.view(held)), ROWS_SEEN)
                outline = outline_of(map(glance, first), held.record.name)
                return outline and (
                    outline._replace(rows=held.record.samples),
                    f"{held.record.name}, which is in the store,",
                )
        return None


def _other_option(stored: Options, given: Options) -> str | None:
    """Say how two sets of options differ, but for their functions."""
    for name, value in given.items():
        if name not in (*ROLES, "input") and (before := stored.get(name)) != value:
            mapping = f"from a mapping of sources with the keys {before}" if before else "from no mapping of sources"
            return f"it was made {mapping if name == 'sides' else f'with {name}={before!r}'}"
    return None


def _input_of(behind: list[Options]) -> str:
    """Say what a transform gets of a store that these conversions made."""
    return _WHOLE if behind and not any(one["split"] for one in behind) else _SINGLE


def _meanings(history: History) -> list[Options]:
    """Return each set of options that a store's samples were made with, and what its transform got. A copy is none."""
    found: list[Options] = []
    for own in history.conversions:
        conversions = [*own.inherited, own]
        of_stores = [one.options["transform"] for one in conversions if any(s.kind == "store" for s in one.sources)]
        for conversion in conversions:
            meaning, kinds = {name: conversion.options[name] for name in MEANING}, {s.kind for s in conversion.sources}
            inputs = []
            if kinds - {"store"}:  # what is behind a store has the transform of that store's conversion too
                behind_store = conversion.first is None and meaning["transform"] and meaning["transform"] in of_stores
                inputs.append(_input_of([meaning]) if behind_store else _WHOLE)
            if "store" in kinds and any(meaning.values()):
                inputs.append(_input_of([one.options for one in own.inherited]))
            found += [new for one in inputs if (new := meaning | {"input": one}) not in found]
    return found
