"""All access to a store's files: plain system calls on a local disk, and fsspec for any other URL."""

from .connection import Connection, give_up_at, is_folder
from .folder import Bytes, Folder, StoredFile, writing
from .local import LocalFolder
from .location import Location, dumps_for_worker
from .opening import open_file
from .remote import RemoteFolder
from .urls import PathLike, identity, is_remote, is_web, local_path, not_a_path, shown, stamp_of, without_credentials

__all__ = [
    "Bytes",
    "Connection",
    "Folder",
    "Location",
    "PathLike",
    "RemoteFolder",
    "StoredFile",
    "dumps_for_worker",
    "folder_at",
    "give_up_at",
    "identity",
    "is_folder",
    "is_remote",
    "is_web",
    "local_path",
    "not_a_path",
    "open_file",
    "shown",
    "stamp_of",
    "without_credentials",
    "writing",
]


def folder_at(location: Location) -> Folder:
    """Return the folder at a path or URL, without touching it."""
    return RemoteFolder(location) if location.is_remote else LocalFolder(local_path(location.url))
