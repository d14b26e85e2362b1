"""Paths and URLs."""

import os
import re

PathLike = str | os.PathLike[str]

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
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0] if is_remote(url) else url


def stamp_of(status: os.stat_result) -> str:
    """Return what changes when a local file does, even if its modification time is set back."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
