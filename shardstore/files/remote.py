"""Files that fsspec serves: object storage, web servers and the rest."""

import contextlib
import errno
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..errors import WriteError
from .connection import CONCURRENCY, Connection, ShortReply, is_folder
from .folder import Bytes, Folder
from .location import Location
from .urls import is_s3, is_web, links_of, shown

T = TypeVar("T")


def _signed_reader(fs: Any) -> Any:
    """It lives with its filesystem, which is one process's own."""
    if "_shardstore_reader" not in vars(fs):
        from .s3 import SignedReader

        vars(fs).setdefault("_shardstore_reader", SignedReader(fs))
    return fs._shardstore_reader


class RemoteFolder(Folder):
    """A URL's files. Only whole objects are written, so a failure never leaves a part of one."""

    concurrency = CONCURRENCY
    request_bytes = 1 << 19

    def __init__(self, location: Location) -> None:
        self.url = shown(location.url).rstrip("/")
        self._on_web, self._on_s3 = is_web(location.url), is_s3(location.url) and len(links_of(location.url)) == 1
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
        if not self._on_s3:
            return self._connection.read(self.locate(name), self._path(name), start, length)
        out = memoryview(bytearray(length))
        return bytes(out[: self._from_s3(name, start, out)])

    def _from_s3(self, name: str, start: int, out: memoryview) -> int:
        return self._call(name, lambda fs, path: _signed_reader(fs).read_into(path, start, out)) if len(out) else 0

    def read_latest(self, name: str, limit: int) -> bytes:
        def request(fs: Any, path: str) -> bytes:
            data = fs.cat_file(path)
            size = fs.info(path)["size"]
            if size is not None and len(data) < size:
                raise ShortReply(f"{len(data)} bytes came in place of {size}")
            return data[:limit]

        return self._call(name, request)

    def read_into(self, name: str, start: int, out: memoryview, size: int) -> bool:
        if self._on_s3:
            return self._from_s3(name, start, out) == len(out)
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
            if any(name in fs.protocol for name in ("file", "ftp", "sftp")):  # these have real folders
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
