"""A conversion that meets a store: whether it would give that very store, and what an append should add."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import DestinationError, ShardstoreError, SourceError
from ..sources.find.search import Source, find_sources
from ..store.records import path_digest
from .checksums import Checksum
from .given import is_whole
from .history import CODE, MEANING, Held, History
from .likeness import ROWS_SEEN, Outline, glance, outline_of
from .matching import Match, match_sources
from .readback import items_in
from .transforms import may_be_same

_APART = "convert into a store of its own, and open both as a list"
_LOOKED_FOR = 20  # stored sources that the call does not name


class Rerun:
    """A call's sources and options beside a store's history."""

    def __init__(self, history: History, sources: Sequence[Source], options: dict[str, Any]) -> None:
        self._history, self._sources, self._options = history, sources, options
        self._matches = history.match(sources)

    def difference(self, retry: Callable[[str], bool]) -> str | None:
        """Say why converting these sources would not give this store. None if it would. `retry` judges an error."""
        history = self._history
        if history.has_writer_samples or not history.conversions:
            return "it holds samples from a Writer"
        for conversion in history.conversions:
            if other := self._other_option(conversion.options, self._options):
                return other
        failed, new = history.failed(), [one for one, match in zip(self._sources, self._matches) if not match]
        for source, match in zip(self._sources, self._matches):
            if match and match.verdict != "same":
                name = history.held[match.record].record.name
                return f"{source.name} " + ("has changed since" if match.verdict == "edited" else f"went in as {name}")
        for source, match in zip(new, match_sources(new, failed)):
            if not match or match.verdict == "unclear":
                return f"{source.name} is not in it"
            if match.verdict == "edited":
                return f"{source.name} has changed since"
            if retry(failed[match.record].error):
                return f"{source.name} was skipped"
        matched = [history.held[match.record] for match in self._matches if match]
        numbers = {match.record for match in self._matches if match}
        if extra := [held for number, held in enumerate(history.held) if held.is_own and number not in numbers]:
            return f"it also holds {extra[0].record.name}"
        own = [held for held in history.held if held.is_own]
        if [held.record.checksum or held for held in own] != [held.record.checksum or held for held in matched]:
            return "its sources came in another order"
        return self._other_results()

    def can_append(self) -> bool:
        """Whether an append would add some of these sources."""
        try:
            return bool(self.new_sources())
        except ShardstoreError:
            return False

    def new_sources(self) -> list[Source]:
        """Return the sources that an append should take. One that failed before is tried again."""
        url = self._history.url
        for source, match in zip(self._sources, self._matches):
            if match and match.verdict != "same":
                raise self._refusal(source, match)
        if other := self._other_meaning() or self._other_results():
            raise DestinationError(
                f"{url} cannot be appended to like this: {other}, and its samples would be of two kinds",
                advice="Pass the same split, fields and transform as before; or convert all its sources anew with "
                f"overwrite=True (--overwrite); or {_APART}.",
            )
        new = [source for source, match in zip(self._sources, self._matches) if not match]
        self._refuse_shared_sides(new)
        stores = [source for source in new if source.is_store]
        copies = set(self._copies(stores)) if stores else set()
        return [source for source in new if source.key not in copies]

    def _refuse_shared_sides(self, new: list[Source]) -> None:
        """A mapping's source is several files, so a stored file with another partner looks new."""
        matched = {match.record for match in self._matches if match}
        names = {
            part: held.record.name
            for number, held in enumerate(self._history.held)
            if held.record.kind.endswith("sides") and number not in matched
            for part in re.split("[ +]", held.record.checksum or "")
        }
        for source in new if names else ():
            if known := names.keys() & set(re.split("[ +]", Checksum(source).finish())):
                raise SourceError(
                    f"one of these files is in {self._history.url} already, as a part of {names[min(known)]}",
                    place=source.name,
                    advice="Name only the new files. If a new one has the very bytes of a stored one, name that "
                    "one's pair too. To pair the files anew, use overwrite=True (--overwrite).",
                )

    def _refusal(self, source: Source, match: Match) -> SourceError:
        url, old = self._history.url, self._history.held[match.record].record.name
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

    @staticmethod
    def _other_option(stored: dict[str, Any], given: dict[str, Any]) -> str | None:
        for name, value in given.items():
            before = stored.get(name)
            if name not in CODE and before != value:
                if name == "sides":
                    return (
                        f"it was made from a mapping of sources with the keys {before}"
                        if before
                        else "it was made from no mapping of sources"
                    )
                return f"it was made with {name}={before!r}"
            if name in CODE and not may_be_same(before, value):
                if before is None:
                    return f"it was made without a {name}"
                edited = value is not None and before["name"] == value["name"]
                called = f"the {name} {before['name']}" if before["name"] else f"a {name}"
                return f"it was made with {called}" + ", whose source text was another" * edited
        return None

    def _other_meaning(self) -> str | None:
        """Name an option that no earlier source had. A store that is only copied brings its own."""
        given, stored = [{name: self._options[name] for name in MEANING}], self._history.meanings()
        if not any(given[0].values()):
            given *= not all(source.is_store for source in self._sources)
            for source, match in zip(self._sources, self._matches):
                if source.is_store and not match:
                    with contextlib.suppress(ShardstoreError):  # reading it will say what is wrong
                        theirs = History.of(source, self._history.extraction).meanings() or [{"transform": None}]
                        given += [{"transform": meaning["transform"]} for meaning in theirs]
        for meaning in given:
            others = [self._other_option(before, meaning) for before in stored]
            if others and all(others):
                return others[-1]
        return None

    def _other_results(self) -> str | None:
        """Run the user's code again, on the first stored source that is at hand and on one of the latest conversion."""
        history, code = self._history, [name for name in CODE if self._options[name]]

        def is_alike(held: Held, *also: str) -> bool:
            return all(may_be_same(held.options[name], self._options[name], *also) for name in CODE)

        def is_fit(held: Held) -> bool:
            return held.first is not None and held.record.samples > 0 and is_alike(held)

        if not code:
            return None
        given = sorted((match.record, position) for position, match in enumerate(self._matches) if match)
        known = [(self._sources[position], history.held[n]) for n, position in given if is_fit(history.held[n])]
        known = known or self._nearby(list(filter(is_fit, history.held)))
        if (
            not known
            and any(map(is_alike, history.held))
            and not any(is_alike(one, "settings") for one in history.held)
        ):
            return f"its {' or '.join(code)} had other settings"
        latest = [pair for pair in known if pair[1].options is known[-1][1].options is not known[0][1].options]
        for source, held in known[:1] + latest[:1]:
            if not history.replays(source, held):
                return f"its {' or '.join(code)} gave other values for {source.name} than this one does"
        return None

    def _nearby(self, wanted: list[Held]) -> list[tuple[Source, Held]]:
        """Look for a stored source that the call does not name: in its folders, and above and beside them."""
        folders: set[Path] = set()
        for root in {source.root for source in self._sources if not source.given.is_remote}:
            if Path(root) not in folders:
                folders.update([Path(root), *Path(root).parents])
                with contextlib.suppress(OSError):
                    folders.update(Path(root).parent.iterdir())
        by_digest = {path_digest(str(folder)): folder for folder in folders}
        near = [held for held in wanted if held.record.folder in by_digest and ".." not in held.record.name.split("/")]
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
        for source in stores:
            try:
                theirs = History.of(source, self._history.extraction)
            except ShardstoreError:  # reading it will say what is wrong
                continue
            known = [held for held in theirs.held if content(held) in contents]
            totals = [sum(held.record.samples for held in known if (held.record.kind == "store") == s) for s in (0, 1)]
            is_copy = bool(known) and theirs.samples in totals
            shared = [held for held in theirs.held if not places.isdisjoint(versions(held))]
            is_copy &= source.view is None or is_whole(source.view)
            if is_copy and not any(held.options["transform"] for held in known):
                yield source.key
            elif is_copy or shared:
                raise SourceError(
                    f"it was made from {(shared or known)[0].record.name}, which {self._history.url} holds in whole or "
                    "in part, so appending it could repeat samples",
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
