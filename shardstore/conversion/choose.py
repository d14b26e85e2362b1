"""Which of the files that the user named are a conversion's sources."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ShardstoreError, SourceError
from ..files import PathLike, folder_at, is_remote
from ..sources.find import Source, find_sources, source_paths
from ..sources.listing import key_of
from ..store.commit import Destination
from ..store.manifest import read_manifest
from ..store.reader import Store
from ..store.records import Skipped
from .history import History


def choose_sources(
    given: PathLike | Iterable[PathLike], destination: Destination, storage_options: Mapping[str, Any] | None
) -> tuple[list[Source], list[Skipped]]:
    """Return the sources in order, and the files that are left out."""
    if isinstance(given, Store):
        raise TypeError("to convert a store, pass its path. To copy a subset, add its samples to a shardstore.Writer.")
    paths = source_paths(given)
    named = set(map(key_of, paths))
    dest = destination.folder.url
    if key_of(dest) in named:
        raise ValueError(f"{dest} is both a source and the destination. Choose another folder for the store.")
    try:
        sources, clutter = find_sources(paths, storage_options, exclude=dest)
    except SourceError as error:
        if not is_remote(dest):
            try:
                destination.inspect()
            except ShardstoreError as obstacle:  # the arguments may be swapped
                raise SourceError(*error.lines, f"Also, {obstacle}") from None
        raise
    return without_own_stores(sources, clutter, named, storage_options)


def without_own_stores(
    sources: list[Source], skipped: list[Skipped], named: set[str], storage_options: Mapping[str, Any] | None
) -> tuple[list[Source], list[Skipped]]:
    """Leave out a store that lies among the files that it was made from: every sample would be there twice."""
    keys, kept = {source.key for source in sources}, []
    for source in sources:
        if source.is_store and source.key not in named:
            with contextlib.suppress(ShardstoreError):  # reading it will say what is wrong
                folder = folder_at(source.location, storage_options)
                if History(folder, read_manifest(folder)).made_from(keys):
                    skipped.append(Skipped(source.name, "a store that was made from these sources"))
                    continue
        kept.append(source)
    return kept, skipped
