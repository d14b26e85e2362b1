"""A writer's hold on a destination: nothing that it writes counts until the manifest is replaced, in one step."""

import contextlib
import os
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

from google_crc32c import value as crc32c

from ..columns.schema import Schema
from ..errors import CorruptStoreError, DestinationError, NoStoreError, amended
from ..files import Folder, is_remote, writing
from ..formats import index
from ..formats.entry import ShardEntry
from .manifest import NAME, RECORDS, SHARDS, UNFINISHED, FileRef, Lineage, Manifest, read_manifest
from .ownership import is_vacant, last_generation, mark, own_files, remove_own, stems_of, sweep, was_a_store
from .sink import ShardOptions

_REPLACE = "To replace the store, pass overwrite=True (--overwrite)."
_ORDER = "The sources come first and the destination last."


class Destination:
    """A context manager that keeps other writers out, where the disk can, and looks at what is there.

    Where it cannot, each writer's files have names of their own, and only the first to commit a generation lands.
    """

    def __init__(self, folder: Folder, *, append: bool, overwrite: bool) -> None:
        if append and overwrite:
            raise ValueError("append and overwrite exclude each other")
        self.folder, self.append, self.overwrite = folder, append, overwrite
        self.found: Manifest | None = None
        self.prefix = ""  # of the name of every file that this writer adds
        self.shared_prefix = ""  # of the files that save its progress: a rerun has the same
        self._locked = self._damaged = False
        self._next = 1  # the generation that this writer commits
        self._exit = contextlib.ExitStack()

    @property
    def base(self) -> Manifest | None:
        """The store that is being appended to."""
        return self.found if self.append else None

    def __enter__(self) -> Self:
        folder = self.folder
        with writing(folder), contextlib.ExitStack() as stack:
            try:
                created = not folder.exists()
                self._locked = stack.enter_context(folder.lock())
            except BlockingIOError:
                advice = ["Wait until it has ended."]
                if os.environ.get("WORLD_SIZE", "1") != "1":
                    advice = [
                        "Write on one rank, or a store on each and open them as a list.",
                        "For ranks to share one conversion, pass distributed=True (--distributed).",
                    ]
                raise DestinationError(f"another writer is at work on {folder.url}", advice=advice) from None
            except (NotADirectoryError, FileExistsError):
                raise _file_in_the_way(folder) from None
            if created:
                stack.callback(folder.remove_if_empty)
            self.found = self.inspect()
            self._next = 1 + (last_generation(folder) if self._damaged else _generation(self.found))
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def inspect(self) -> Manifest | None:
        """Return the store that is there, if any. Raise if something else is in the way."""
        folder, self._damaged = self.folder, False
        try:
            return read_manifest(folder)
        except (CorruptStoreError, NoStoreError) as error:
            try:
                if isinstance(error, NoStoreError) and is_vacant(folder):
                    return None
            except NotADirectoryError:
                raise _file_in_the_way(folder) from None
            self._damaged = was_a_store(folder)
            if self._damaged and self.overwrite:
                return None
            if self._damaged:
                raise amended(error, advice=_REPLACE, kind=DestinationError) from None
        raise DestinationError(
            f"{folder.url} holds files that are not a store, and they are never overwritten",
            advice=f"Choose a new or empty folder. {_ORDER}",
        )

    def taken(self, detail: str = "", advice: str = "", *, appendable: bool = True) -> DestinationError:
        """Return the error for a store that is in the way."""
        other = "append=True (--append) to add to it" if appendable else "choose another destination"
        return DestinationError(
            f"{self.folder.url} already holds a store{detail}",
            advice=[f"Pass overwrite=True (--overwrite) to replace it, or {other}.", advice],
        )

    @property
    def replaces_samples(self) -> bool:
        """Whether a commit would remove samples that are there."""
        return self.overwrite and (self._damaged or (self.found is not None and self.found.samples > 0))

    @property
    def _claim(self) -> str:
        return f"{UNFINISHED}/{self._next:04d}.commit"

    def begin(self, token: str | None = None) -> None:
        """Start to write. Writers with the same hexadecimal `token` may go on from one another's shards."""
        if self.found is not None and not (self.append or self.overwrite):
            raise self.taken()
        own = uuid.uuid4().hex
        self.prefix, self.shared_prefix = (
            f"{self._next:04d}" + ("" if self._locked else f"-{name[:12]}") for name in (own, token or own)
        )
        if not self._damaged:  # with the marker, a store that has lost its manifest would pass for leftovers
            mark(self.folder)
        if self._locked:
            self.folder.remove(self._claim)

    def progress(self) -> list[str]:
        """Return the files in which this writer, or any that was cut off before it, has saved progress."""
        files = own_files(self.folder, UNFINISHED)
        return [name for name, generation in files.items() if generation == self._next and name.endswith(".json")]

    def commit(
        self,
        options: ShardOptions,
        shards: Sequence[ShardEntry],
        schema: Schema,
        record: bytes | None = None,
        made_from: Lineage | None = None,
    ) -> None:
        """Make the new shards the store's, then remove what nothing refers to any more."""
        folder, base = self.folder, self.base or Manifest(options.format)
        options.check_fields(base.schema + schema)
        records = base.records
        if record is not None:
            records += (FileRef(f"{RECORDS}/{self.prefix}.json", len(record), crc32c(record)),)
            folder.write(records[-1].name, [record])
            folder.flush([records[-1].name])
        everything = (*base.shards, *shards), base.schema + schema, records
        data = Manifest(options.format, self._next, *everything, str(options.codec), made_from, options.chunks).encode()
        missing = {shard.name + index.SUFFIX for shard in shards} - own_files(folder, SHARDS).keys()
        try:
            folder.publish(self._claim, self.prefix.encode(), exclusive=True)
        except FileExistsError:
            raise DestinationError(
                f"another writer is committing to {folder.url}",
                advice="Try again; if none is running, one was killed at that very step: delete "
                f"{folder.locate(self._claim)} first.",
            ) from None
        try:
            if _generation(self._current()) != _generation(self.found):
                raise DestinationError(
                    f"another writer changed {folder.url} meanwhile", advice="Nothing was added: try again."
                )
            if missing:
                raise DestinationError(
                    f"{folder.locate(min(missing))} was written, and is not there",
                    advice="Something removed it, or the destination is not one folder for all processes: then use "
                    "a shared disk or a URL.",
                )
            folder.publish(NAME, data)
        finally:
            with contextlib.suppress(OSError):  # a claim on a generation that exists blocks nobody
                folder.remove(self._claim)
        self.tidy()

    def tidy(self) -> None:
        """Remove the files that no commit can refer to any more. A failure here harms nothing."""
        with contextlib.suppress(OSError):
            if (manifest := self._current()) is not None:
                sweep(self.folder, manifest, lambda _, number: number <= manifest.generation, locked=self._locked)

    def abandon(self) -> None:
        """Remove all that this writer has written, unless it was committed."""
        if self.prefix:
            with contextlib.suppress(OSError):
                sweep(self.folder, self._current(), self._is_leftover, locked=self._locked)

    def discard_leftovers(self, finished: Collection[str]) -> None:
        """Remove the shards that an earlier try left, but for these."""
        remove_own(self.folder, self._is_leftover, stems_of(self.found) | set(finished), SHARDS)

    def _is_leftover(self, name: str, generation: int) -> bool:
        # Without a lock, a file under another prefix may be a live writer's.
        return generation == self._next and name.partition("/")[2].startswith((self.prefix, self.shared_prefix))

    def _current(self) -> Manifest | None:
        try:
            return read_manifest(self.folder)
        except (NoStoreError, CorruptStoreError):
            return self.found


def _file_in_the_way(folder: Folder) -> DestinationError:
    for parent in () if is_remote(folder.url) else Path(folder.url).parents:
        if os.path.lexists(parent) and not parent.is_dir():
            return DestinationError(
                f"{folder.url} cannot be made: {parent} is not a folder", advice="Choose another path."
            )
    return DestinationError(f"{folder.url} is a file, and a store is a folder", advice=_ORDER)


def _generation(manifest: Manifest | None) -> int:
    return 0 if manifest is None else manifest.generation
