"""Which files at a destination are a store's own. No other file is ever removed."""

import re
from collections.abc import Callable

from ..files import Folder
from ..formats import index
from .manifest import NAME, RECORDS, SHARDS, UNFINISHED, Manifest, has_signature

# Takes a file's name, and the generation that it was written for.
Unwanted = Callable[[str, int], bool]

# Each name starts with its generation.
_PREFIX = r"(\d{4,})(?:-[0-9a-f]{12})?"
_OWN_FILES = {
    SHARDS: re.compile(_PREFIX + r"(?:-\d{5,})?-\d{4,}\.(?:zarr|tar|side|index)"),
    RECORDS: re.compile(_PREFIX + r"\.json"),
    UNFINISHED: re.compile(_PREFIX + r"(?:-\d{5,}\.json|\.commit)"),
}
_DRAFT = re.compile(r"(?:manifest\.json|[0-9a-f-]+\.(?:json|commit))\.[0-9a-f]{32}\.tmp")
_MARKER = f"{UNFINISHED}/README"
_MARKER_TEXT = b"A conversion is under way or was cut off. The same command goes on with it.\n"


def _head(folder: Folder, name: str) -> bytes:
    try:
        return folder.read_latest(name, 256)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


def mark(folder: Folder) -> None:
    """Leave the marker that lets a later writer into a folder that has files and no manifest."""
    if _head(folder, _MARKER) != _MARKER_TEXT:
        folder.write(_MARKER, [_MARKER_TEXT])


def is_vacant(folder: Folder) -> bool:
    """Whether a folder without a manifest has the marker, nothing at all, or only a marker that was cut off."""
    marker = _head(folder, _MARKER)
    return marker == _MARKER_TEXT or (
        set(folder.names()) <= {UNFINISHED}
        and all(f"{UNFINISHED}/{name}" == _MARKER for name in folder.names(UNFINISHED))
        and _MARKER_TEXT.startswith(marker)
    )


def was_a_store(folder: Folder) -> bool:
    """Whether a manifest that cannot be read is a damaged store's, and not another program's file of that name."""
    return has_signature(folder) or any(name.endswith(index.SUFFIX) for name in own_files(folder, SHARDS))


def own_files(folder: Folder, under: str) -> dict[str, int]:
    """Return the files in a subfolder that some writer made, each with its generation."""
    matches = map(_OWN_FILES[under].fullmatch, folder.names(under))
    return {f"{under}/{match[0]}": int(match[1]) for match in matches if match}


def generation_of(name: str) -> int:
    """Return the generation that a shard or a record of a manifest was written for."""
    match = re.match(r"\d{1,18}", name.partition("/")[2])
    return int(match[0]) if match else 0


def last_generation(folder: Folder) -> int:
    """Return the latest generation that may have been committed, where no manifest says so."""
    shards, records, progress = (set(own_files(folder, under).values()) for under in (SHARDS, RECORDS, UNFINISHED))
    return max(records | (shards - progress), default=0)  # a conversion writes its record last


def stems_of(manifest: Manifest | None) -> set[str]:
    """Return the names, without suffixes, of the files that a manifest refers to."""
    if manifest is None:
        return set()
    return {shard.name for shard in manifest.shards} | {_stem(record.name) for record in manifest.records}


def _stem(name: str) -> str:
    return name.partition(".")[0]


def remove_own(folder: Folder, unwanted: Unwanted, kept: set[str], *subfolders: str) -> None:
    """Remove the unwanted files whose stems are not `kept`: from these subfolders, or else from all."""
    for under in subfolders or _OWN_FILES:
        for name, generation in own_files(folder, under).items():
            if _stem(name) not in kept and unwanted(name, generation):
                folder.remove(name)


def sweep(folder: Folder, manifest: Manifest | None, unwanted: Unwanted, *, locked: bool) -> None:
    """Remove the unwanted files that a manifest does not refer to, then the marker and folders that were for them."""
    remove_own(folder, unwanted, stems_of(manifest))
    for under in ("", UNFINISHED) if locked else ():  # without a lock, a draft may be a live writer's
        for name in filter(_DRAFT.fullmatch, folder.names(under)):
            folder.remove(f"{under}/{name}".lstrip("/"))
    marked = _OWN_FILES if manifest is None else [UNFINISHED]
    if not any(own_files(folder, under) for under in marked):
        folder.remove(_MARKER)
    for under in _OWN_FILES:
        folder.remove_if_empty(under)


def other_files(folder: Folder) -> list[str]:
    """Return what a store's folder holds besides the store."""
    own = {NAME, _MARKER, *_OWN_FILES, *(name for under in _OWN_FILES for name in own_files(folder, under))}
    names = [*folder.names(), *(f"{under}/{name}" for under in _OWN_FILES for name in folder.names(under))]
    return [name for name in names if name not in own and not _DRAFT.fullmatch(name.rpartition("/")[2])]
