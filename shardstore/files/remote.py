"""Files that fsspec serves: object storage, web servers and the rest."""

import contextlib
import errno
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ..errors import WriteError
from .connection import CONCURRENCY, FILE_SERVERS, Connection, is_folder
from .failures import ShortReply
from .folder import Bytes, Folder
from .location import Location
from .ranges import read_range, signed_reader
from .urls import is_web, shown

T = TypeVar("T")

_LOOKS = 100  # at other writers' tickets, a tenth of a second apart


class RemoteFolder(Folder):
    """A URL's files. Each is uploaded in one request."""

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
        url, path = self.locate(name), self._path(name)
        data = self._connection.call(url, lambda fs: read_range(fs, url, path, start, len(out), out)) if out else b""
        out[: len(data)] = data  # which costs nothing where they are there already
        return len(data) == len(out)

    def read_many(self, ranges: Sequence[tuple[str, int, memoryview]], at_once: int) -> bool:
        if self.through is not None or not (reader := signed_reader(self._connection.filesystem()[0])):
            return False
        paths = [(self._path(name), start, out) for name, start, out in ranges]
        return self._connection.call(self.url, lambda _: reader.fill(paths, at_once))

    def size(self, name: str) -> int:
        def request(fs: Any, path: str) -> int:
            size = fs.info(path)["size"]
            return len(fs.cat_file(path)) if size is None else size

        return self._call(name, request)

    def write(self, name: str, pieces: Iterable[Bytes], **options: str) -> None:
        def request(fs: Any, path: str) -> None:
            if any(name in fs.protocol for name in ("file", "ftp", "sftp")):  # these have real folders
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.pipe_file(path, data, **options)

        data = b"".join(pieces)
        self._call(name, request)

    def publish(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        draft = f"{name}.{uuid.uuid4().hex}.tmp"
        if exclusive:
            self._claim(name, data, draft)
        elif self.url.partition("://")[0] in FILE_SERVERS:  # these write a file in place
            self.write(draft, [data])
            self._call(draft, lambda fs, path: fs.mv(path, self._path(name)))
        else:
            self.write(name, [data])

    def _claim(self, name: str, data: bytes, ticket: str) -> None:
        try:
            if self._is_alone(name, ticket) and not self.exists(name):
                with contextlib.suppress(FileExistsError):  # it may be ours, and the first reply was lost
                    self.write(name, [data], mode="create")
        finally:
            self.remove(ticket, may_be_folder=False)
        with contextlib.suppress(FileNotFoundError):
            if self.read_latest(name, len(data) + 1) == data:
                return
        raise FileExistsError(errno.EEXIST, "It exists", self.locate(name))

    def _is_alone(self, name: str, ticket: str) -> bool:
        """Many servers ignore a write's condition. So each writer leaves a ticket, and all but the first withdraw."""
        self.write(ticket, [b""])
        (under, slash, stem), stays = name.rpartition("/"), True
        for _ in range(_LOOKS):
            tickets = [under + slash + one for one in self.names(under) if one.startswith(f"{stem}.")]
            if not (others := [one for one in tickets if one != ticket]):
                return stays
            if stays and others[0] < ticket:
                self.remove(ticket, may_be_folder=False)
                stays = False
            time.sleep(0.1)
        raise WriteError(
            f"another writer has begun to commit to {self.url}, and does not go on",
            advice=f"If none is running, one was killed at that very step: delete {self.locate(others[0])}.",
        )

    def _children(self, under: str) -> dict[str, bool]:
        """Return the names in a folder, each with whether it is a folder. One may be listed as an object of its own."""
        try:
            entries = [] if self._on_web else self._call(under, lambda fs, path: fs.ls(path, detail=True))
        except FileNotFoundError:
            return {}
        found = {entry["name"].strip("/"): is_folder(entry) for entry in entries}
        if found == {(own := self._path(under).strip("/")): False}:
            raise NotADirectoryError(self.locate(under))
        return {path.rpartition("/")[2]: kind for path, kind in found.items() if path != own}

    def names(self, under: str = "") -> list[str]:
        return sorted(self._children(under))

    def remove(self, name: str, may_be_folder: bool = True) -> None:
        # rm() and find() would read brackets in a name as a pattern. To list a file, s3fs lists all beside it.
        if may_be_folder:
            with contextlib.suppress(NotADirectoryError):
                for child, kind in self._children(name).items():
                    self.remove(f"{name}/{child}", kind)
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
