"""What a source holds, in a few bytes, and whether that stays so while it is read."""

import contextlib
import hashlib
import os
import tarfile
import zipfile
from collections.abc import Container, Iterable, Iterator
from typing import Any

from google_crc32c import extend

from ..base.sizes import MIB
from ..errors import SourceError
from ..files import Location, is_web, open_file, stamp_of
from ..formats.index import SUFFIX
from ..sources.bytestream import Stream
from ..sources.failures import located
from ..sources.find.search import Source, current_version, files_in
from ..sources.readers.compression import DECOMPRESSORS, decompress
from ..sources.registry import HEAD, kind_of
from .store_source import is_whole, stored_view


class Checksum:
    """The SHA-256 of a source. A remote file's is taken from what is downloaded anyway, as far as that is in order."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._hash, self._done = hashlib.sha256(), 0
        self._result: str | None = None

    def on_read(self, offset: int, data: bytes) -> None:
        if offset <= self._done < offset + len(data):
            self._hash.update(memoryview(data)[self._done - offset :])
            self._done = offset + len(data)

    def finish(self) -> str:
        """Read what has not been seen yet, and return the checksum."""
        source = self._source
        if self._result is not None:
            return self._result
        with located(source.name):
            if source.sides:  # each one's own, so that a later call can tell which it has in common with them
                self._result = " ".join("+".join(Checksum(one).finish() for one in side) for _, side in source.sides)
                return self._result
            if source.is_store:  # an index has the SHA-256 of each file of its shard
                view = stored_view(source)
                for folder, manifest in view.catalog.stores:
                    for shard in manifest.shards:
                        self._hash.update(folder.read(shard.name + SUFFIX, 0, shard.index[0]))
                self._hash.update(b"" if is_whole(view) else source.stamp.encode())
            elif source.kind != "file":
                for name, location, size in files_in(source):
                    self._hash.update(f"{name}\0{size}\0".encode("utf-8", "surrogatepass"))
                    self._add(location, size, 0)
            elif not self._done or self._done < source.size:
                self._add(source.location, source.size, self._done)
        self._result = self._hash.hexdigest()[:32]
        return self._result

    def _add(self, location: Location, size: int, start: int) -> None:
        with open_file(location, size) as file:
            file.seek(start)
            while data := file.read(min(size or MIB, MIB)):
                self._hash.update(data)


def unpacked_checksum(source: Source) -> list[str]:
    """Return the checksum that a source had before it was compressed, if it is compressed and can be read."""
    if source.sides:
        own = [[(unpacked_checksum(one) or [Checksum(one).finish()])[0] for one in side] for _, side in source.sides]
        return [" ".join(map("+".join, own))]
    if source.kind == "file":
        with contextlib.suppress(SourceError), located(source.name), open_file(source.location, source.size) as file:
            if (kind := kind_of((stream := Stream(file)).ahead(HEAD))) and kind.name in DECOMPRESSORS:
                running, inside = hashlib.sha256(), decompress(stream, kind.name).file
                while data := inside.read(MIB):
                    running.update(data)
                return [running.hexdigest()[:32]]
    return []


def checksums_of_members(source: Source, wanted: Container[tuple[str, int]]) -> Iterator[str]:
    """Yield the checksums of those files in a zip or a tar that have a wanted name and size. "" is any name."""
    # Reading the archive will say what is wrong with it.
    with contextlib.suppress(Exception), open_file(source.location, source.size) as file:
        members: Iterator[tuple[str, int, Any]]
        if source.relative.endswith(".zip"):
            open_member: Any = (archive := zipfile.ZipFile(file)).open
            members = ((one.filename, one.file_size, one) for one in archive.infolist())
        else:
            open_member = (tar := tarfile.TarFile.open(fileobj=file)).extractfile
            members = ((one.name, one.size, one) for one in tar if one.isfile())
        for name, size, member in members:
            if (name.rpartition("/")[2], size) in wanted or ("", size) in wanted:
                yield hashlib.file_digest(open_member(member), "sha256").hexdigest()[:32]


def checksums_of_starts(source: Source, sizes: Iterable[int]) -> Iterator[str]:
    """Yield the checksum that a file would have if it were cut off at each of these sizes."""
    running = hashlib.sha256()
    with located(source.name), open_file(source.location, source.size) as file:
        for size in sorted(sizes):
            while data := file.read(min(size - file.tell(), MIB)):
                running.update(data)
            yield running.hexdigest()[:32]


def crc_checksum(source: Source) -> str:
    """Return the checksum that records of version 1 have of a file."""
    crc = 0
    with located(source.name), open_file(source.location, source.size) as file:
        while data := file.read(min(source.size + 1, MIB)):
            crc = extend(crc, data)
    return f"crc32c:{crc:08x}"


@contextlib.contextmanager
def unchanged(source: Source) -> Iterator[None]:
    """Raise if a source changes meanwhile, as its samples may then mix two versions."""
    is_file, remote = source.kind == "file", source.given.is_remote
    # An open store is a snapshot, and a web server's file comes in one reply.
    if source.sides or source.view is not None or (is_file and remote and is_web(source.url)):
        with contextlib.ExitStack() as stack:
            for one in (one for _, side in source.sides for one in side):
                stack.enter_context(unchanged(one))
            yield
        return

    def version() -> tuple[int, str]:
        with located(source.name):
            if is_file and not remote:
                return source.size, stamp_of(os.stat(source.url))
            return current_version(source)

    # A server may spell a version in one way in a listing, and in another when asked for one file.
    before = (source.size, source.stamp) if is_file and not remote else version()
    yield
    if (is_file and before[0] != source.size) or version() != before:
        raise changed(source)


def changed(source: Source) -> SourceError:
    """Return the error for a source that did not hold still."""
    return SourceError(
        "it changed while it was being read", place=source.name, advice="Convert it once it is complete."
    )
