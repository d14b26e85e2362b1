"""All access to a store's files: plain system calls on a local disk, and fsspec for any other URL."""

import os
from collections.abc import Mapping
from typing import Any

from .connection import Connection, give_up_at
from .folder import Bytes, Folder, StoredFile, writing
from .local import LocalFolder
from .location import dumps_for_worker
from .opening import open_file
from .remote import RemoteFolder
from .urls import PathLike, identity, is_remote, is_web, local_path, not_a_path, shown, stamp_of, without_credentials

__all__ = [
    "Bytes",
    "Connection",
    "Folder",
    "PathLike",
    "RemoteFolder",
    "StoredFile",
    "dumps_for_worker",
    "folder_at",
    "give_up_at",
    "identity",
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


def folder_at(url: PathLike, storage_options: Mapping[str, Any] | None = None) -> Folder:
    """Return the folder at a path or URL, without touching it."""
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"a store's location must be a path or a URL, not {type(url).__name__}")
    text = os.fspath(url)
    if not text:
        raise ValueError("a store's location must not be empty")
    return RemoteFolder(text, storage_options) if is_remote(text) else LocalFolder(local_path(text))
