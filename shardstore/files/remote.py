"""Files that fsspec serves: object storage, web servers and the rest."""

import contextlib
import errno
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..errors import WriteError
from .connection import CONCURRENCY, Connection, ShortReply
from .folder import Bytes, Folder
from .location import Location
from .urls import is_web, shown

T = TypeVar("T")


class RemoteFolder(Folder):
    """A URL's files. Only whole objects are written, so a failure never leaves a part of one."""

    concurrency = CONCURRENCY
    request_bytes = 1 << 19

    def __init__(self, location: Location) -> None:
        self.url = shown(location.url).rstrip("/")
        self._on_web = is_web(location.url)
        self._connection = Connection(location)

    def above(self, levels: int) -> Folder:
        location = self._connection.location
        path, mark, query = location.url.partition("?") if self._on_web else (location.url, "", "")
        return RemoteFolder(location.at(path.rstrip("/").rsplit("/", levels)[0] + mark + query))

    def _path(self, name: str) -> str:
        root = self._connection.filesystem()[1]
        root, mark, query = root.partition("?") if self._on_web else (root, "", "")  # a token goes with every file
        return f"{root.rstrip('/')}/{name}".rstrip("/") + mark + query

    def _call(self, name: str, request: Callable[[Any, str], T]) -> T:
        path = self._path(name)
        return self._connection.call(self.locate(name), lambda fs: request(fs, path))

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._connection.read(self.locate(name), self._path(name), start, length)

    def read_latest(self, name: str, limit: int) -> bytes:
        def request(fs: Any, path: str) -> bytes:
            data = fs.cat_file(path)
            size = fs.info(path)["size"]
            if size is not None and len(data) < size:
                raise ShortReply(f"{len(data)} bytes came in place of {size}")
            return data[:limit]

        return self._call(name, request)

    def read_into(self, name: str, start: int, out: memoryview, size: int) -> bool:
        data = self.read(name, start, len(out))
        out[: len(data)] = data
        return len(data) == len(out)

    def size(self, name: str) -> int:
        def request(fs: Any, path: str) -> int:
            size = fs.info(path)["size"]
            return len(fs.cat_file(path)) if size is None else size

        return self._call(name, request)

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        self.publish(name, b"".join(pieces))

    def publish(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        def request(fs: Any, path: str) -> None:
            if "file" in fs.protocol or "sftp" in fs.protocol:  # these have real folders
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.pipe_file(path, data, **({"mode": "create"} if exclusive else {}))

        if not exclusive:
            return self._call(name, request)
        # Some servers ignore the condition, so look before and after. That also tells a lost reply from another writer.
        if not self.exists(name):
            with contextlib.suppress(FileExistsError):
                self._call(name, request)
        with contextlib.suppress(FileNotFoundError):
            if self.read_latest(name, len(data) + 1) == data:
                return
        raise FileExistsError(errno.EEXIST, "It exists", self.locate(name))

    def names(self, under: str = "") -> list[str]:
        if self._on_web:
            return []
        try:
            entries = self._call(under, lambda fs, path: fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
        paths = [entry.rstrip("/") for entry in entries]
        if entries == [self._path(under)]:
            raise NotADirectoryError(self.locate(under))
        return sorted({path.rpartition("/")[2] for path in paths if path != self._path(under)})

    def remove(self, name: str) -> None:
        # rm() and find() would read brackets in a name as a pattern.
        with contextlib.suppress(NotADirectoryError):
            children = self.names(name)
            for child in children:
                self.remove(f"{name}/{child}")
            return
        with contextlib.suppress(FileNotFoundError):
            self._call(name, lambda fs, path: fs.rm_file(path))

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        if self._on_web:
            raise WriteError(
                f"{self.url} cannot be written: web servers are read-only", advice="Convert to a folder, and upload it."
            )
        yield False
