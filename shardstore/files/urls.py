"""Paths and URLs."""

import hashlib
import os
import re

PathLike = str | os.PathLike[str]

_SIGNATURE = re.compile(
    r"(x-amz-.*|x-goog-.*|\w*token|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|sig|s[etvpr]|spr|sk(oid|tid|[tesv]))=",  # Azure's
    re.IGNORECASE,
)
_PROTOCOL = re.compile(r"(?:^|::)([a-zA-Z][a-zA-Z0-9+.-]+)://")
_REMOTE = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(://|::.*://)")


def not_a_path(what: str, value: object) -> TypeError:
    """Return the error for data that was passed in place of a path."""
    return TypeError(
        f"{what}, not {type(value).__name__}. To make a store, write data that is in memory with shardstore.Writer "
        "(its add or add_rows), and convert files with shardstore.convert."
    )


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
    if not is_remote(url):
        return url
    url = re.sub(r"(?<=://)[^/]*@", "", url)
    return url.partition("?")[0] if is_web(url) else url


def protocol_of(url: str) -> str:
    """Return the protocol of the server that a URL reaches: in an fsspec chain, the last one.

    >>> protocol_of("simplecache::s3://bucket/key"), protocol_of("https://host/get?from=s3://bucket")
    ('s3', 'https')
    """
    return ["", *_PROTOCOL.findall(url)][-1]


def is_web(url: str) -> bool:
    """Whether a URL is a web server's. Elsewhere a "?" is part of a name."""
    return protocol_of(url) in ("http", "https")


def identity(url: str) -> str:
    """Return `shown(url)`, and a hash of any query that picks the file. A signature changes, and does not count.

    >>> identity("https://host/get?id=1") == identity("https://host/get?id=1&token=2") != identity("https://host/get?id=2")
    True
    """
    parts = url.partition("?")[2].split("&") if is_web(url) else []
    query = "&".join(part for part in parts if part and not _SIGNATURE.match(part))
    return shown(url) + (f"?{hashlib.sha256(query.encode()).hexdigest()[:8]}" if query else "")


def stamp_of(status: os.stat_result) -> str:
    """Return what changes when a local file does, even if its modification time is set back."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
