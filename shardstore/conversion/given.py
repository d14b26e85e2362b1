"""A `sources` argument: paths, globs, URLs and open stores, or a mapping of such."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..files import Location, PathLike
from ..sources.find.listing import key_of
from ..sources.find.search import Found, Source, find_sources, source_locations
from ..sources.find.sides import joined
from ..store.records import digest
from ..store.store import Store, view_of
from ..store.view import View

Side = PathLike | Store | Iterable[PathLike | Store]
Sources = Side | Mapping[Any, Side]


class Given:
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
            _as_source(view_of(one)) if isinstance(one, Store) else source_locations([one], storage_options)[0]
            for one in listed
        ]
    return list(source_locations(side, storage_options))


def is_whole(view: View) -> bool:
    """Whether a view is all of one store, as its path would give it."""
    is_all = not view.scattered and len(view) == len(view.catalog)
    return is_all and len(view.catalog.stores) == 1 and view.assembler.fields is None


def _as_source(view: View) -> Source:
    keys = [key_of(folder.url) for folder, _ in view.catalog.stores]
    stamp = digest(view.identity, view.assembler.fields)
    part = "" if is_whole(view) else f" ({len(view):,} samples, {stamp[:8]})"
    root, _, name = keys[0].rpartition("/")
    size = sum(entry.stored for entry in view.catalog.entries) * len(view) // max(1, len(view.catalog))
    place = view.catalog.stores[0][0].url, Location(keys[0]), root, name + part, ""
    return Source(view.catalog.name + part, " + ".join(keys) + part, size, stamp, "store", *place, view=view)
