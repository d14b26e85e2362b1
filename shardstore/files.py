"""All access to a store's files: plain system calls on a local disk, and fsspec for any other URL."""

import contextlib
import errno
import fcntl
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .errors import MissingExtraError, ShardstoreError, WriteError

PathLike = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview

_REMOTE = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(://|::.*://)")


def is_remote(url: str) -> bool:
    """Whether this is a URL for fsspec rather than a local path."""
    return bool(_REMOTE.match(url)) and not url.startswith("file://")


def local_path(url: str) -> str:
    """Return the path that a local path or file:// URL means."""
    return os.path.expanduser(url.removeprefix("file://"))


def shown(url: str) -> str:
    """Return a URL without its password or query, fit for messages and manifests.

    >>> shown("https://me:secret@host/data?token=1")
    'https://host/data'
    """
    return re.sub(r"(?<=://)[^/@]*@", "", url).partition("?")[0] if is_remote(url) else url


def stamp_of(status: os.stat_result) -> str:
    """Return what changes when a local file does."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def connect(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """Return the fsspec filesystem and the path for a URL."""
    import fsspec

    try:
        return fsspec.url_to_fs(url, **(storage_options or {}))
    except ImportError as error:
        advice = "Install the extra shardstore[s3]" if url.startswith("s3") else "Install that package"
        raise MissingExtraError(f"{shown(url)} needs a package that is missing ({error}). {advice}.") from error


class Folder(ABC):
    """The files under one path or URL. Names are relative, with "/" between their parts."""

    url: str  # for messages
    request_bytes = 1 << 20  # adjacent chunks are read together up to this size
    concurrency = 0  # how many requests to keep under way; 0 where a read costs CPU time rather than waiting

    def locate(self, name: str) -> str:
        """Return a file's full name, for messages."""
        return f"{self.url}/{name}"

    def uncached(self) -> "Folder":
        """Return the folder itself, where this is a cache of it."""
        return self

    @abstractmethod
    def read(self, name: str, start: int, length: int) -> bytes:
        """Return a part of a file that never changes. It is short if the file is."""

    def read_latest(self, name: str, limit: int) -> bytes:
        """Return a file that may have been replaced, or its first `limit` bytes."""
        return self.read(name, 0, limit)

    @abstractmethod
    def read_into(self, name: str, start: int, out: memoryview, size: int) -> bool:
        """Fill `out` from `start` on. False if the file turns out not to be `size` bytes long."""

    @abstractmethod
    def size(self, name: str) -> int:
        """Return a file's length."""

    def exists(self, name: str = "") -> bool:
        """Whether a file or folder is there."""
        try:
            self.size(name)
        except FileNotFoundError:
            return False
        return True

    @abstractmethod
    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        """Write a file that nothing refers to yet. A failure may leave part of it."""

    @abstractmethod
    def publish(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        """Make a file appear whole or not at all. With `exclusive`, raise FileExistsError rather than replace."""

    @abstractmethod
    def names(self, under: str = "") -> list[str]:
        """Return the files and folders directly in a folder: none if it is absent."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, or a folder with all in it, if it is there."""

    def remove_if_empty(self, name: str = "") -> None:  # noqa: B027 - object storage has no folders
        """Delete a folder that holds nothing."""

    def flush(self, names: Iterable[str]) -> None:  # noqa: B027 - an upload is durable when it ends
        """Make written files survive a power cut."""

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        """Keep other writers out; yields whether that is possible here. BlockingIOError if one is in."""
        yield False


class LocalFolder(Folder):
    """A folder on a local or network disk. No descriptor outlives a call, so forks are safe."""

    def __init__(self, path: str) -> None:
        self.url = path.rstrip("/") or "/"
        self.path = os.path.abspath(path)

    def read(self, name: str, start: int, length: int) -> bytes:
        with open(f"{self.path}/{name}", "rb") as file:
            left = max(0, os.fstat(file.fileno()).st_size - start)
            file.seek(start)
            return file.read(min(left, length))

    def read_into(self, name: str, start: int, out: memoryview, size: int) -> bool:
        descriptor = os.open(f"{self.path}/{name}", os.O_RDONLY)
        try:
            done = 0
            while done < len(out) and (count := os.preadv(descriptor, [out[done:]], start + done)):
                done += count
            return done == len(out) and os.lseek(descriptor, 0, os.SEEK_END) == size
        finally:
            os.close(descriptor)

    def size(self, name: str) -> int:
        return os.path.getsize(f"{self.path}/{name}")

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        path = f"{self.path}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(pieces)

    def publish(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        draft = f"{name}.{uuid.uuid4().hex}.tmp"
        source, target = f"{self.path}/{draft}", f"{self.path}/{name}"
        try:
            self.write(draft, [data])
            self.flush([draft])
            try:
                (os.link if exclusive else os.replace)(source, target)
            except OSError as error:
                if not exclusive or error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                os.close(os.open(target, os.O_CREAT | os.O_EXCL))  # a disk without hard links
                os.replace(source, target)
            self.flush([name])
        finally:
            self.remove(draft)

    def names(self, under: str = "") -> list[str]:
        try:
            return sorted(os.listdir(f"{self.path}/{under}"))
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        path = f"{self.path}/{name}"
        if os.path.isdir(path) and not os.path.islink(path):
            for child in self.names(name):
                self.remove(f"{name}/{child}")
            os.rmdir(path)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def remove_if_empty(self, name: str = "") -> None:
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(self.path, name))

    def flush(self, names: Iterable[str]) -> None:
        paths = {"/".join(parts[:depth]) for parts in (n.split("/") for n in names) for depth in range(len(parts) + 1)}
        for path in sorted(paths, reverse=True):
            descriptor = os.open(f"{self.path}/{path}", os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network disks cannot sync a folder
                    raise
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        # The kernel drops this lock when its holder dies, so a killed writer blocks nobody.
        os.makedirs(self.path, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                locked = True
            except BlockingIOError:
                raise
            except OSError:  # some network disks have no locks
                locked = False
            yield locked
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would otherwise keep it
            os.close(descriptor)


class RemoteFolder(Folder):
    """A folder that fsspec serves."""

    concurrency = 32

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self.url = shown(url).rstrip("/")
        self._address = (url.rstrip("/"), dict(storage_options or {}))
        self._connection: tuple[int, Any, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, self._address

    def _find(self, name: str) -> tuple[Any, str]:
        if self._connection is None or self._connection[0] != os.getpid():  # connections do not survive a fork
            self._connection = (os.getpid(), *connect(*self._address))
        _, fs, root = self._connection
        return fs, f"{root}/{name}".rstrip("/")

    def read(self, name: str, start: int, length: int) -> bytes:
        fs, path = self._find(name)
        if length == 0:
            return b""
        data = fs.cat_file(path, start=start, end=start + length)
        return data[start : start + length] if len(data) > length else data  # the server ignored the range

    def read_latest(self, name: str, limit: int) -> bytes:
        fs, path = self._find(name)
        fs.invalidate_cache()
        return fs.cat_file(path)[:limit]

    def read_into(self, name: str, start: int, out: memoryview, size: int) -> bool:
        data = self.read(name, start, len(out))
        out[: len(data)] = data
        return len(data) == len(out)

    def size(self, name: str) -> int:
        fs, path = self._find(name)
        fs.invalidate_cache()
        return int(fs.size(path) or 0)

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        fs, path = self._find(name)
        with fs.open(path, "wb") as file:
            for piece in pieces:
                file.write(piece)

    def publish(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        fs, path = self._find(name)
        fs.pipe_file(path, data, mode="create" if exclusive else "overwrite")

    def names(self, under: str = "") -> list[str]:
        fs, path = self._find(under)
        fs.invalidate_cache()
        try:
            return sorted(entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False))
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        fs, path = self._find(name)
        fs.invalidate_cache()
        for file in fs.find(path):  # rm() would read brackets in a name as a pattern
            fs.rm_file(file)


@contextlib.contextmanager
def writing(folder: Folder) -> Iterator[None]:
    """Say which destination a failed write was for."""
    try:
        yield
    except ShardstoreError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Make room" if full else "Check the path and its permissions"
        failure = WriteError(f"{folder.url} cannot be written: {error.strerror or error}. {advice}, and try again.")
        failure.errno = error.errno
        raise failure from error


def folder_at(url: PathLike, storage_options: Mapping[str, Any] | None = None) -> Folder:
    """Return the folder at a path or URL, without touching it."""
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"a store's location must be a path or a URL, not {type(url).__name__}")
    text = os.fspath(url)
    if not text:
        raise ValueError("a store's location must not be empty")
    return RemoteFolder(text, storage_options) if is_remote(text) else LocalFolder(local_path(text))
