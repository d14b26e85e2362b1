"""A copy of shard files on a local disk, shared by all processes of a node.

An entry is a sparse file that is filled in range by range. Nothing records which ranges are there: every read is
checked anyway, and a hole, a torn write or damage fails that check and is fetched. So readers need no lock, and a
killed process leaves nothing that misleads. An entry is named for its file's content, so none is ever stale.
"""

import contextlib
import copy
import hashlib
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..errors import printable
from .folder import Folder, StoredFile
from .local import LocalFolder
from .urls import PathLike, is_remote, local_path

T = TypeVar("T")

_ENTRY = re.compile(r"[0-9a-f]{40}")
_USAGE, _USAGE_BYTES = "usage", 20
_REST_SECONDS = 30  # how long a process adds no entries after it found no room, or could not get the lock
_LOCK_SECONDS = 5
_LEFT_FREE, _LEFT_FREE_BYTES = 0.05, 20 * 10**9  # of the disk, for checkpoints and the like: the smaller counts


class Cache:
    """A folder of entries. Each counts at its full length against `limit` from the moment that it is made."""

    def __init__(self, path: PathLike, limit: int | None) -> None:
        if is_remote(os.fspath(path)):
            raise ValueError("cache_dir must be a folder on a local disk, not a URL")
        self.entries = LocalFolder(os.path.join(local_path(os.fspath(path)), "shardstore-cache"))
        self._limit = limit
        self._opened = time.time()
        self._no_room = (0, 0.0)  # for this size, until then
        try:
            with contextlib.suppress(TimeoutError), self._usage() as usage:
                if limit is not None:  # it may have been larger, or had no limit, before
                    usage[0] = self._evict(limit, float("inf"))
        except OSError as error:
            message = f"the cache {self.entries.url} cannot be written ({error.strerror}), so nothing is added to it"
            warnings.warn(printable(message), stacklevel=3)

    def _path(self, key: str) -> str:
        return f"{self.entries.path}/{key}"

    def fetch(self, origin: Folder, file: StoredFile, start: int, out: memoryview, use: Callable[[], T]) -> T:
        """Do what `origin.fetch` does, from the cache where it can."""
        key = hashlib.sha256(ascii(file).encode()).hexdigest()[:40]
        with contextlib.suppress(OSError, ValueError):
            result = self.entries.fetch(file._replace(name=key), start, out, use)
            with contextlib.suppress(OSError):  # it may be another user's
                os.utime(self._path(key))
            return result
        result = origin.fetch(file, start, out, use)
        with contextlib.suppress(OSError):  # a full or failing cache only costs speed
            self._store(key, file.size, start, out)
        return result

    def _store(self, key: str, size: int, start: int, data: memoryview) -> None:
        """Keep checked bytes, if there is room."""
        if self._limit is None:
            os.makedirs(self.entries.path, exist_ok=True)
            disk = shutil.disk_usage(self.entries.path)
            if disk.free < min(_LEFT_FREE * disk.total, _LEFT_FREE_BYTES):
                return
        if not os.path.exists(self._path(key)) and not self._create(key, size):
            return
        descriptor = os.open(self._path(key), os.O_WRONLY)
        try:
            if os.fstat(descriptor).st_size != size:
                os.ftruncate(descriptor, size)
            os.pwrite(descriptor, data, start)
        finally:
            os.close(descriptor)

    def _create(self, key: str, size: int) -> bool:
        if size >= self._no_room[0] and time.monotonic() < self._no_room[1]:
            return False
        with self._usage() as usage:
            if os.path.exists(self._path(key)):
                return True
            if self._limit is not None and usage[0] + size > self._limit:
                # What has been used since this process came stays. An epoch touches every entry, so evicting the
                # least recently used would always evict the one that is needed next.
                usage[0] = self._evict(self._limit - size, self._opened) if size < self._limit else usage[0]
                if usage[0] + size > self._limit:
                    self._no_room = (size, time.monotonic() + _REST_SECONDS)
                    return False
            usage[0] += size
            with open(self._path(key), "wb") as file:
                file.truncate(size)
        return True

    def _evict(self, goal: float, unused_since: float) -> int:
        """Remove the least recently used entries until `goal` bytes are left, and return what is left."""
        entries = []
        for key in filter(_ENTRY.fullmatch, self.entries.names()):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._path(key))
                entries.append((status.st_mtime, status.st_size, key))
        total = _USAGE_BYTES + sum(size for _, size, _ in entries)
        for used, size, key in sorted(entries):
            if total > goal and used < unused_since:
                self.entries.remove(key)
                total -= size
        return total

    @contextlib.contextmanager
    def _usage(self) -> Iterator[list[int]]:
        """Lock the count of bytes, and yield it to be changed. It is blank meanwhile: after a kill it is recounted."""
        from filelock import FileLock

        os.makedirs(self.entries.path, exist_ok=True)
        try:
            # Not for long: a stopped process may hold it, and reading can do without the cache.
            held = FileLock(self._path("lock"), _LOCK_SECONDS, 0o666).acquire(poll_interval=0.002)
        except TimeoutError:  # or every read would wait as long again
            self._no_room = (0, time.monotonic() + _REST_SECONDS)
            raise
        with held, open(os.open(self._path(_USAGE), os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0) as file:
            text = file.read(_USAGE_BYTES)
            usage = [int(text) if text.isdigit() else self._evict(float("inf"), 0)]
            os.pwrite(file.fileno(), b" " * _USAGE_BYTES, 0)
            yield usage
            os.pwrite(file.fileno(), b"%020d" % usage[0], 0)


def with_cache(folder: Folder, cache: Cache) -> Folder:
    """Return a folder whose shard files are read through a cache."""
    cached = copy.copy(folder)
    cached.through = cache.fetch
    return cached
