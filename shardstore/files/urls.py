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
_REMOTE = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(://|::.*://)", re.DOTALL)
# Filesystems that wrap the next one in a chain. After any other protocol, "::" is a part of a name.
_WRAPS = "(?:zip|tar|libarchive|dir|reference|dask|simplecache|filecache|blockcache|cached)"
_WRAPPER = re.compile(rf"([a-zA-Z][\w+.-]+|{_WRAPS}://(?:.*?(?=::(?:[\w+.-]+://|{_WRAPS}::))|.*))::", re.DOTALL)
_AZURE = ("abfs", "abfss", "az", "wasb", "wasbs")
_ONE_SLASH = re.compile(r"^(https?|s3a?|gc?s|s?ftp):/(?!/)")  # what pathlib makes of a URL
_AUTHORITY = re.compile(r"(?:([^/?#]*)@)?([^/?#]*)(.*)", re.DOTALL)  # user and password, host and port, the rest
_PLAIN_HOST = r"(?:\[.*\]|[\w-]+(?:\.[\w-]+)+|localhost)(?::\d+)?"  # one that a part of a password hardly looks like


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
    if _ONE_SLASH.match(url) and not os.path.exists(url.partition("/")[0]):
        raise ValueError(
            f"{shown(url)!r} was given with one slash after its protocol. Pass a URL as a str, not a Path."
        )
    return os.path.expanduser(url.removeprefix("file://"))


def links_of(url: str) -> list[str]:
    """Return the links of an fsspec chain. The last one is the server's.

    >>> links_of("simplecache::zip://a::b.pkl::s3://bucket/b::c.zip")
    ['simplecache', 'zip://a::b.pkl', 's3://bucket/b::c.zip']
    """
    wrapper = _WRAPPER.match(url)
    return [wrapper[1], *links_of(url[wrapper.end() :])] if wrapper else [url]


def _has_unclear_password(address: str) -> bool:
    """Whether what follows "://" has a password with a bare "/", "?" or "#", so that a part of it passes for a host."""
    _, host, rest = _AUTHORITY.findall(address)[0]
    if "@" not in rest or not re.match(r"(?!arn:)[^/?#[]*:", address) or re.fullmatch(_PLAIN_HOST, host):
        return False
    return not re.fullmatch(r"[\w-]+(:\d+)?", host) or bool(re.search(rf"@({_PLAIN_HOST}|[\w-]+:\d+)/", rest))


def check_password(url: str) -> None:
    """Refuse a URL that would send a part of its password to a wrong host, or into that host's error."""
    if _has_unclear_password(links_of(url)[-1].partition("://")[2]):
        raise ValueError(
            f"{shown(url)!r}: it is not clear where the password in this URL ends. In a password or a path, write "
            '"@" as %40; in a password, write "/" as %2F, "?" as %3F and "#" as %23. Or put it in storage_options.'
        )


def _apart(url: str) -> tuple[str, str, str]:
    """Return a URL without its user, password and query; then the user and password; then the query."""
    *wrappers, last = links_of(url)
    protocol, mark, address = last.partition("://")
    if _has_unclear_password(address):
        return "::".join([*wrappers, f"{protocol}://***"]), address, ""
    user, host, rest = _AUTHORITY.findall(address)[0]
    if protocol.lower() in _AZURE and user and ":" not in user:  # it is the container, and no secret
        user, host = "", f"{user}@{host}"
    path, query = re.findall(r"([^?#]*)(.*)", rest, re.DOTALL)[0]
    if not is_web(url) and not any(map(_SIGNATURE.match, query[1:].split("&"))):
        path, query = rest, ""
    return "::".join([*wrappers, protocol + mark + host + path]), user, query[1:]


def shown(url: str) -> str:
    """Return a URL without its password or query, fit for messages and manifests.

    >>> shown("https://me:secret@host/data?token=1")
    'https://host/data'
    """
    url = _ONE_SLASH.sub(r"\1://", url)
    return _apart(url)[0] if is_remote(url) else url


def credentials_in(url: str) -> list[str]:
    """Return the parts of a URL that may be secret.

    >>> credentials_in("https://me:secret@host/data?token=1"), credentials_in("sftp://me@host/what?")
    (['me:secret', 'secret', 'token=1'], [])
    """
    if not is_remote(url):
        return []
    _, user, query = _apart(url)
    user = user if ":" in user or is_web(url) else ""  # a web server may take a token as the user's name
    return [part for part in (user, user.partition(":")[2], query) if part]


def without_credentials(text: str) -> str:
    """Return another library's text with each URL in it as `shown` gives it."""
    return re.sub(r"\b[a-zA-Z][a-zA-Z0-9+.-]{1,20}://\S*[^\s'\"),]", lambda url: shown(url[0]), text)


def protocol_of(url: str) -> str:
    """Return the protocol of the server that a URL reaches: in an fsspec chain, the last one.

    >>> protocol_of("simplecache::s3://bucket/key"), protocol_of("https://host/get?from=s3://bucket")
    ('s3', 'https')
    """
    protocol, mark, _ = links_of(url)[-1].partition("://")
    return protocol.lower() if mark else ""


def is_s3(url: str) -> bool:
    return protocol_of(url) in ("s3", "s3a")


def is_web(url: str) -> bool:
    """Whether a URL is a web server's. Elsewhere a "?" is part of a name."""
    return protocol_of(url) in ("http", "https")


def identity(url: str) -> str:
    """Return `shown(url)`, and a hash of any query that picks the file. A signature changes, and does not count.

    >>> identity("https://host/get?id=1") == identity("https://host/get?id=1&token=2") != identity("https://host/get?id=2")
    True
    """
    query = _apart(url)[2] if is_remote(url) else ""
    if is_web(url):  # elsewhere, all of it is a part of a name
        query = "&".join(part for part in query.split("&") if part and not _SIGNATURE.match(part))
    return shown(url) + (f"?{hashlib.sha256(query.encode()).hexdigest()[:8]}" if query else "")


def stamp_of(status: os.stat_result) -> str:
    """Return what changes when a local file does, even if its modification time is set back."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
