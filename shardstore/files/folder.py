"""What a store needs of the place that holds its files."""

import contextlib
import copy
import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ..errors import ShardstoreError, WriteError

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview


class StoredFile(NamedTuple):
    """A file that never changes. `version` differs from that of any other file that had its name."""

    name: str
    size: int
    version: str


class Folder(ABC):
    """The files under one path or URL. Names are relative, with "/" between their parts."""

    url: str  # for messages
    request_bytes = 1 << 20  # adjacent chunks are read together up to this size
    concurrency = 0  # how many requests to keep under way; 0 where a read costs CPU time rather than waiting
    through: Callable[..., Any] | None = None  # a cache's `fetch`

    def locate(self, name: str) -> str:
        """Return a file's full name, for messages."""
        return f"{self.url}/{name}"

    def uncached(self) -> "Folder":
        """Return the folder without its cache."""
        direct = copy.copy(self)
        direct.through = None
        return direct

    @abstractmethod
    def above(self, levels: int) -> "Folder":
        """Return the folder whose path or URL lacks the last `levels` parts of this one's."""

    @abstractmethod
    def read(self, name: str, start: int, length: int) -> bytes:
        """Return a part of a file that never changes. It is short if the file is."""

    def read_latest(self, name: str, limit: int) -> bytes:
        """Return a file that may have been replaced, or its first `limit` bytes."""
        return self.read(name, 0, limit)

    @abstractmethod
    def read_into(self, name: str, start: int, out: memoryview, size: int) -> bool:
        """Fill `out` from `start` on. False if the file turns out not to be `size` bytes long."""

    def read_many(self, ranges: Sequence[tuple[str, int, memoryview]], at_once: int) -> bool:
        """Fill each `(name, start, out)`, if that is cheaper than one by one and goes well. Otherwise use `fetch`."""
        return False

    def path_of(self, name: str) -> str | None:
        """Return a shard file's path, if reading that is all that `fetch` does."""
        return None

    def fetch(self, file: StoredFile, start: int, out: memoryview, use: Callable[[], T]) -> T:
        """Fill `out` from a shard's file, and return `use()`, which raises ValueError if the bytes are wrong."""
        if self.through is not None:
            return self.through(self.uncached(), file, start, out, use)
        if not self.read_into(file.name, start, out, file.size):
            raise ValueError("it has the wrong length")
        return use()

    @abstractmethod
    def size(self, name: str) -> int:
        """Return a file's length."""

    def free_space(self) -> int:
        """Return the room for new files. Where that has no end, about what an hour's writing takes."""
        return 10**11

    def exists(self, name: str = "") -> bool:
        """Whether a file or folder is there."""
        try:
            self.size(name)
        except (FileNotFoundError, NotADirectoryError):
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
        failure = WriteError(
            f"{folder.url} cannot be written: {error.strerror or error}", advice=f"{advice}, and try again."
        )
        failure.errno = error.errno
        raise failure from error
