"""Local folders and fsspec's, listed in one way."""

import glob
import os
import stat
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...files import Connection, Location, PathLike, identity, is_folder, is_remote, is_web, local_path, shown, stamp_of

_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "mtime",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "created",
)


class Entry(NamedTuple):
    """A file or folder. `key`, `stamp` and `inode` are those of a `Source`."""

    path: str
    key: str
    kind: str  # "file", "folder" or "special"; then also "zarr" or "store"
    size: int
    stamp: str
    inode: str = ""

    @property
    def base(self) -> str:
        return self.path.rpartition("/")[2]


class Disk:
    """Listing local files."""

    def __init__(self, path: str) -> None:
        self.root = local_path(path).rstrip("/") or "/"

    def entry(self, path: str, key: str | None = None) -> Entry:
        status = os.stat(path)
        kind = "file" if stat.S_ISREG(status.st_mode) else "folder" if stat.S_ISDIR(status.st_mode) else "special"
        inode = f"{status.st_ino}-{status.st_mtime_ns}"  # the number alone is used again after a deletion
        return Entry(path, key or os.path.realpath(path), kind, status.st_size, stamp_of(status), inode)

    def _listed(self, path: str, key: str | None = None) -> Entry:
        try:
            return self.entry(path, key)
        except OSError:  # a broken link may stand for data; reading it will say what is wrong
            return Entry(path, os.path.realpath(path), "file", 0, "")

    def children(self, folder: Entry) -> list[Entry]:
        with os.scandir(folder.path) as listing:
            return [self._listed(e.path, None if e.is_symlink() else os.path.join(folder.key, e.name)) for e in listing]

    def matches(self) -> list[Entry]:
        return [self._listed(path.rstrip("/")) for path in glob.glob(self.root, recursive=True)]

    def head(self, path: str, count: int) -> bytes:
        with open(path, "rb") as file:
            return file.read(count)

    def locate(self, path: str) -> tuple[str, str]:
        """Return a path's name for messages, and the path or URL that opens it."""
        return path, os.path.abspath(path)


class Remote:
    """Listing what fsspec serves, with the methods of `Disk`."""

    def __init__(self, location: Location) -> None:
        self._url = location.url
        self._connection = Connection(location)
        self._fs, root = self._connection.filesystem()
        self.root: str = root.rstrip("/") or root

    def _call(self, request: Callable[[Any], Any]) -> Any:
        return self._connection.call(shown(self._url), request)

    def _describe(self, path: str, info: Mapping[str, Any]) -> Entry:
        kind = "folder" if is_folder({**info, "name": path}) else "file"
        if kind == "file" and is_web(self._url) and "url" not in info:  # a page of links gives no size or version
            info = self._call(lambda fs: fs.info(path))
        path, size = path.rstrip("/") or path, int(info.get("size") or 0)
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        return Entry(path, self.locate(path)[0], kind, size, f"{size}-{version}")

    def entry(self, path: str) -> Entry:
        return self._describe(path, self._call(lambda fs: fs.info(path)))

    def children(self, folder: Entry) -> list[Entry]:
        entries = [
            self._describe(info["name"], info) for info in self._call(lambda fs: fs.ls(folder.path, detail=True))
        ]
        return [entry for entry in entries if entry.path != folder.path]

    def matches(self) -> list[Entry]:
        return [self._describe(*match) for match in self._call(lambda fs: fs.glob(self.root, detail=True)).items()]

    def head(self, path: str, count: int) -> bytes:
        return self._connection.read(self.locate(path)[0], path, 0, count)

    def locate(self, path: str) -> tuple[str, str]:
        # The host and the credentials are in the given URL only, so the path is put in there.
        url, inner = self._fs.unstrip_protocol(path), self.root.lstrip("/").partition("/")[2]
        before, found, after = self._url.rpartition(self.root.lstrip("/") or "\0")
        if self._url.partition("://")[2].startswith(self.root.partition("/")[0] + "@"):
            # abfss://container@account/inner has the root container/inner.
            url = f"{self._url.rstrip('/').removesuffix(inner).rstrip('/')}/{path.partition('/')[2]}"
        elif found:
            url = before + path.lstrip("/") + after.lstrip("/")
        return identity(url), url


def lister(location: Location) -> Disk | Remote:
    """Return what lists the files at a path, glob or URL."""
    return Remote(location) if location.is_remote else Disk(location.url)


def key_of(path: PathLike) -> str:
    """Return the one spelling of a path or URL, so that two can be compared."""
    text = os.fspath(path)
    return shown(text).rstrip("/") if is_remote(text) else text and os.path.realpath(local_path(text))


def common_folder(names: list[str]) -> str:
    """Return the deepest folder that holds all these paths or URLs, with its slash.

    >>> common_folder(["s3://bucket/a/1.pkl", "s3://bucket/ab/2.pkl"]), common_folder(["1.pkl"])
    ('s3://bucket/', '')
    """
    start = os.path.commonprefix(names)  # noqa: RUF071 - commonpath would rewrite a URL's "//"
    return start[: start.rfind("/") + 1]
