"""One whole file at a path or URL, opened for reading."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..base.sizes import MIB
from .connection import Connection
from .failures import ShortReply
from .location import Location
from .urls import is_web, shown

_REQUEST_BYTES = 8 * MIB

OnRead = Callable[[int, bytes], None]  # takes an offset, and the bytes that came from there


class _RangedFile(io.RawIOBase):
    """An object whose every read is a request of its own, and so can be retried."""

    def __init__(self, connection: Connection, url: str, size: int, on_read: OnRead | None) -> None:
        self._connection, self._url, self._size = connection, url, size
        self._position, self._on_read = 0, on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, out: Any) -> int:
        length = max(0, min(len(out), self._size - self._position, 4 * _REQUEST_BYTES))
        data = self._connection.read(self._url, self._connection.filesystem()[1], self._position, length)
        out[: len(data)] = data
        if self._on_read:
            self._on_read(self._position, data)
        self._position += len(data)
        return len(data)


@contextlib.contextmanager
def open_file(location: Location, size: int, on_read: OnRead | None = None) -> Iterator[IO[bytes]]:
    """Yield a seekable file. `size` is what a listing said of it. `on_read` sees what is downloaded."""
    url = location.url
    if not location.is_remote:
        with open(url, "rb") as local:
            yield local
        return
    connection = Connection(location)
    if not is_web(url):
        with io.BufferedReader(_RangedFile(connection, shown(url), size, on_read), _REQUEST_BYTES) as remote:
            yield remote
        return
    # Many web servers can give neither a range nor a size, so their files are downloaded first.
    with tempfile.NamedTemporaryFile() as copy:

        def download(fs: Any) -> None:
            fs.get_file(connection.filesystem()[1], copy.name)
            if os.path.getsize(copy.name) < size:
                raise ShortReply(f"{os.path.getsize(copy.name)} bytes came in place of {size}")

        connection.call(shown(url), download)
        while on_read and (data := copy.read(_REQUEST_BYTES)):
            on_read(copy.tell() - len(data), data)
        copy.seek(0)
        yield copy.file
