"""A writer's hold on a destination: nothing that it writes counts until the manifest is replaced, in one step."""

import contextlib
import re
import uuid
from collections.abc import Collection, Iterable, Sequence
from typing import Self

from google_crc32c import value as crc32c

from ..errors import CorruptStoreError, DestinationError, NoStoreError
from ..files import Folder, writing
from ..formats.entry import ShardEntry
from ..tree.schema import Schema
from .manifest import NAME, RECORDS, SHARDS, UNFINISHED, FileRef, Manifest, read_manifest

_OWN_FILE = re.compile(r"(\d{4,}(?:-[0-9a-f]+)*)\.(?:zarr|tar|side|index|json)")
_DRAFT = re.compile(re.escape(NAME) + r"\.[0-9a-f]{32}\.tmp")
_MARKER = f"{UNFINISHED}/README"
_CLAIM = f"{UNFINISHED}/commit"


class Destination:
    """A context manager that keeps other writers out, where the disk can, and looks at what is there."""

    def __init__(self, folder: Folder, *, append: bool, overwrite: bool) -> None:
        if append and overwrite:
            raise ValueError("append and overwrite exclude each other")
        self.folder, self.append, self.overwrite = folder, append, overwrite
        self.found: Manifest | None = None
        self.prefix = ""  # of the name of every file that this writer adds
        self._locked = self._created = False
        self._exit = contextlib.ExitStack()

    @property
    def base(self) -> Manifest | None:
        """The store that is being appended to."""
        return self.found if self.append else None

    def __enter__(self) -> Self:
        folder = self.folder
        with writing(folder), contextlib.ExitStack() as stack:
            try:
                self._created = not folder.exists()
                self._locked = stack.enter_context(folder.lock())
            except BlockingIOError:
                raise DestinationError(f"another writer is at work on {folder.url}. Wait until it has ended.") from None
            except (NotADirectoryError, FileExistsError):
                raise DestinationError(
                    f"{folder.url} is a file, and a store is a folder. The sources come first and the destination last."
                ) from None
            self.found = self._inspect()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def _inspect(self) -> Manifest | None:
        folder = self.folder
        try:
            return read_manifest(folder)
        except CorruptStoreError as error:
            ours = any(self._own_files()) or (
                folder.names() == [NAME] and b'"shardstore"' in folder.read_latest(NAME, 64)
            )
            if ours and self.overwrite:
                self._remove([*self._own_files(), NAME])  # nothing can say any more what they hold
                return None
            if ours:
                raise DestinationError(f"{error} To replace the store, pass overwrite=True (--overwrite).") from None
        except NoStoreError:
            names = folder.names()
            if not names or (UNFINISHED in names and (len(names) == 1 or folder.exists(_MARKER))):
                return None
        raise DestinationError(
            f"{folder.url} holds files that are not a store, and they are never overwritten. Choose a new or empty "
            "folder. The sources come first and the destination last."
        )

    def taken(self, detail: str = "") -> DestinationError:
        """Return the error for a store that is in the way."""
        return DestinationError(
            f"{self.folder.url} already holds a store{detail}. Pass overwrite=True (--overwrite) to replace it, "
            "or append=True (--append) to add to it."
        )

    def begin(self, token: str | None = None) -> None:
        """Start to write. Writers with the same `token` must write the same files."""
        if self.found is not None and not (self.append or self.overwrite):
            raise self.taken()
        self.prefix = f"{_generation(self.found) + 1:04d}"
        if not self._locked:  # names must then keep writers apart
            self.prefix += f"-{token or uuid.uuid4().hex[:12]}"
        else:
            self.folder.remove(_CLAIM)
        self.folder.write(_MARKER, [b"A conversion is under way or was cut off. The same command goes on with it.\n"])

    def commit(self, format: str, shards: Sequence[ShardEntry], schema: Schema, record: bytes | None = None) -> None:
        """Make the new shards the store's, then remove what nothing refers to any more."""
        folder, base = self.folder, self.base or Manifest(format)
        records = base.records
        if record is not None:
            records += (FileRef(f"{RECORDS}/{self.prefix}.json", len(record), crc32c(record)),)
            folder.write(records[-1].name, [record])
            folder.flush([records[-1].name])
        generation = _generation(self.found) + 1
        manifest = Manifest(format, generation, (*base.shards, *shards), base.schema + schema, records)
        try:
            folder.publish(_CLAIM, self.prefix.encode(), exclusive=True)
        except FileExistsError:
            raise DestinationError(
                f"another writer is committing to {folder.url}. Try again; if none is running, one was killed at "
                f"that very step: delete {folder.locate(_CLAIM)} first."
            ) from None
        try:
            if _generation(self._current()) != generation - 1:
                raise DestinationError(f"another writer changed {folder.url} meanwhile. Nothing was added: try again.")
            folder.publish(NAME, manifest.encode())
        finally:
            folder.remove(_CLAIM)
        self._tidy(manifest, replaced=_names(self.found))

    def abandon(self) -> None:
        """Remove all that this writer has written, unless it was committed."""
        with contextlib.suppress(OSError):
            self._tidy(self._current())
            if self._created:
                self.folder.remove_if_empty()

    def discard_leftovers(self, finished: Collection[str]) -> None:
        """Remove the files that an earlier try left, but for these shards."""
        kept = _names(self.found) | set(finished)
        self._remove(name for name in self._own_files() if self._is_mine(name) and _stem(name) not in kept)

    def _tidy(self, manifest: Manifest | None, replaced: Collection[str] = ()) -> None:
        # Without a lock, an unknown file may be another writer's.
        kept = _names(manifest)
        self._remove(
            name
            for name in self._own_files()
            if _stem(name) not in kept and (self._locked or self._is_mine(name) or _stem(name) in replaced)
        )
        if self._locked:
            self._remove(filter(_DRAFT.fullmatch, self.folder.names()))
            self.folder.remove(UNFINISHED)
        else:
            self._remove(name for name in self._own_files([UNFINISHED]) if self._is_mine(name))
            if self.folder.names(UNFINISHED) == ["README"]:
                self.folder.remove(_MARKER)
        for name in (UNFINISHED, SHARDS, RECORDS):
            self.folder.remove_if_empty(name)

    def _own_files(self, folders: Iterable[str] = (SHARDS, RECORDS)) -> list[str]:
        return [
            f"{under}/{name}" for under in folders for name in self.folder.names(under) if _OWN_FILE.fullmatch(name)
        ]

    def _is_mine(self, name: str) -> bool:
        return name.partition("/")[2].startswith((f"{self.prefix}-", f"{self.prefix}."))

    def _remove(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.folder.remove(name)

    def _current(self) -> Manifest | None:
        try:
            return read_manifest(self.folder)
        except (NoStoreError, CorruptStoreError):
            return self.found


def _generation(manifest: Manifest | None) -> int:
    return 0 if manifest is None else manifest.generation


def _stem(name: str) -> str:
    return name.partition(".")[0]


def _names(manifest: Manifest | None) -> set[str]:
    if manifest is None:
        return set()
    return {shard.name for shard in manifest.shards} | {_stem(record.name) for record in manifest.records}
