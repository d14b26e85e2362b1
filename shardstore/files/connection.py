"""Requests through fsspec: retried where that can help, and reported without credentials."""

import contextlib
import errno
import ftplib
import os
import random
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote

from ..base.extras import install_advice
from ..errors import MissingExtraError, ShardstoreError, printable
from .location import Location
from .urls import is_s3, is_web, links_of, protocol_of, shown

T = TypeVar("T")

CONCURRENCY = 64
ATTEMPTS = 8
FIRST_PAUSE = 0.1  # seconds; it doubles, so all pauses together take up to 13 s

_CONNECT_SECONDS, _READ_SECONDS = 10, 30
_COLONS = "\0"  # stands for a "::" in a name while fsspec, which would cut the URL there, takes it apart
_THREAD_SAFE = ("hf", "memory")
_SSH = ("sftp", "ssh")
_turns: dict[tuple[int, str], Any] = {}  # by process and server
_jitter = random.SystemRandom()  # the global generator is the user's

# A child must not collect its parent's HTTP sessions: closing one takes its sockets out of their shared poller.
_sessions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited: dict[int, list[Any]] = {}  # by the process that forked
os.register_at_fork(
    before=lambda: _inherited.update({os.getpid(): list(_sessions.values())}),
    after_in_parent=lambda: _inherited.pop(os.getpid(), None),
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.unwanted = threading.Event()


_thread = _Thread()


def give_up_at(event: threading.Event) -> None:
    """Make this thread stop retrying once an event is set."""
    _thread.unwanted = event


class _Inline(ThreadPoolExecutor):
    """asyncio looks host names up in a pool, and Python shuts all pools when the main thread ends."""

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **options))
        return future


class RemoteError(ShardstoreError, OSError):
    """A server cannot be reached, or keeps failing."""


class RefusedError(RemoteError, PermissionError):
    """A server refuses access."""


class UnknownProtocolError(ShardstoreError, ValueError):
    """A URL starts with a protocol that fsspec does not have."""


class ShortReply(Exception):
    """Fewer bytes came than the file has."""


def is_folder(info: Mapping[str, Any]) -> bool:
    """Whether a listing's entry is a folder, or the empty object that stands for one in a bucket."""
    return bool(info["type"] == "directory" or (info["name"].endswith("/") and not info.get("size")))


def _with_defaults(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    protocol = protocol_of(url)
    options = dict(options) if url.startswith(("sftp:", "ssh:")) else {"use_listings_cache": False, **options}
    if protocol and len(links := links_of(url)) > 1:  # in a chain, the server's options stand under its protocol
        options[protocol] = _with_defaults(links[-1], options.get(protocol, {}))
    elif is_s3(url):
        # Retries are ours: those of botocore would multiply them.
        config = {"max_pool_connections": CONCURRENCY, "retries": {"total_max_attempts": 1}}
        config |= {"connect_timeout": _CONNECT_SECONDS, "read_timeout": _READ_SECONDS}
        options["config_kwargs"] = config | options.get("config_kwargs", {})
    elif protocol in _SSH:
        options = {"timeout": _READ_SECONDS} | options
    elif is_web(url):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True} | options.get("client_kwargs", {})
    return options


def connect(location: Location) -> tuple[Any, str]:
    """Return the fsspec filesystem and the path for a URL."""
    import fsspec

    url = location.url
    links = [link.replace("::", _COLONS) for link in links_of(url)]
    if _COLONS in links[-1] and any(link.startswith(("zip", "tar", "libarchive")) for link in links[:-1]):
        raise ShardstoreError(
            'fsspec cannot look into an archive with "::" in its name',
            place=shown(url),
            advice="Give the archive's own URL.",
        )
    if is_web(url):  # the HTTP client would drop a line break or a tab, and ask for another file
        links[-1] = re.sub(r"[\t\n\r]", lambda control: quote(control[0]), links[-1])
    try:
        fs, path = fsspec.url_to_fs("::".join(links), **_with_defaults(url, location.options))
    except ImportError as error:
        advice = install_advice("s3") if is_s3(url) else install_advice("http") if is_web(url) else "Install it."
        raise MissingExtraError(f"{shown(url)} needs a package that is missing ({error})", advice=advice) from error
    except ValueError as error:
        if not (unknown := re.match(r"Protocol not known: (\S+)", str(error))):
            raise
        raise UnknownProtocolError(
            f"fsspec knows no protocol {unknown[1]!r}",
            place=shown(url),
            advice="Check its spelling (s3://, gs://, https:// and the like), install the package that provides it, "
            "or give a local path.",
        ) from None
    server = getattr(fs, "fs", fs)  # a caching filesystem wraps that of the server
    if is_s3(url):
        server.retries = 1
    if server.protocol == _SSH:  # paramiko's own timeout is only for connecting
        server.ftp.get_channel().settimeout(server.ssh_kwargs.get("timeout"))
    if server.async_impl:
        _sessions[id(server)] = server
    return fs, path.replace(_COLONS, "::")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of aiohttp, botocore or fsspec."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        if isinstance(status := status or getattr(cause, "status", None), int):
            return status
        if type(cause).__module__.startswith("gcsfs") and isinstance(status := getattr(cause, "code", None), int):
            return status
        if type(cause) is OSError and str(cause).startswith("Forbidden: "):  # gcsfs again
            return 403
    return None


def _is_transient(error: Exception, status: int | None) -> bool:
    if status is not None and status >= 400:
        timed_out = status == 400 and "RequestTimeout" in str(error.__cause__)
        return status in (408, 409, 429) or (status >= 500 and status != 501) or timed_out
    if isinstance(error, FileNotFoundError):
        # fsspec's HTTP says so of any failure, and keeps the real one as its cause.
        absent = FileNotFoundError | LookupError | StopIteration | ftplib.error_perm
        return error.__cause__ is not None and not isinstance(error.__cause__, absent)
    final = (FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
    return not isinstance(error, (*final, ValueError, TypeError)) and "Param" not in type(error).__name__


def _is_refusal(error: Exception) -> bool:
    named = any(word in type(error).__name__ for word in ("Credential", "Authentication"))  # botocore's, paramiko's
    at_login = isinstance(error, ftplib.error_perm) and str(error).startswith("530")
    return named or at_login or isinstance(error, PermissionError) or status_of(error) in (401, 403)


def _turn_at(fs: Any, url: str) -> contextlib.AbstractContextManager[Any]:
    """A synchronous filesystem, such as sftp's or a tar's, has one connection or position for all threads."""
    if fs.async_impl or fs.protocol in _THREAD_SAFE:
        return contextlib.nullcontext()
    server = links_of(url)[-1].partition("://")[2].partition("/")[0]  # fsspec shares a filesystem among its URLs
    return _turns.setdefault((os.getpid(), server), threading.RLock())


class Connection:
    """One URL's filesystem. It is made anew in each process, as none survives a fork."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._locks: dict[int, threading.Lock] = {}
        self._open: dict[int, tuple[Any, str]] = {}  # a parent's stays: closing it would wait for a thread that is gone

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.location,)

    def filesystem(self) -> tuple[Any, str]:
        """Return the filesystem, and the URL's path in it."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._open:
                self._open[process] = self._connect()
        return self._open[process]

    def _connect(self) -> tuple[Any, str]:
        url, failure = shown(self.location.url), Exception()
        if self.location.lost:  # to go on without them would be to sign in as whoever this machine names
            raise RefusedError(
                f"{url} was loaded from a pickle or a checkpoint, which never holds credentials "
                f"({', '.join(self.location.lost)})",
                advice="Open the store again with them, and use that one. For a store that can be loaded anywhere, "
                "leave credentials to the environment or to a profile.",
            )
        try:
            return connect(self.location)
        except ShardstoreError:
            raise
        except (ValueError, TypeError) as error:
            failure = ValueError(
                printable(f"{url} cannot be opened ({self._summary(error)}). Check it and its options.")
            )
        except Exception as error:  # some filesystems sign in when they are made
            failure = self._failure(url, error, status_of(error), _is_refusal(error), 1)
        raise failure  # outside the handler, as the original may hold credentials

    def call(self, url: str, request: Callable[[Any], T]) -> T:
        """Return `request(filesystem)`. `url` names the object in errors. Only a real absence is FileNotFoundError."""
        fs, attempt = self.filesystem()[0], 1
        while True:
            if not threading.main_thread().is_alive() and hasattr(fs, "loop"):
                fs.loop.set_default_executor(_Inline())
            try:
                with _turn_at(fs, self.location.url):
                    if protocol_of(self.location.url) in (*_SSH, "ftp"):
                        fs = self._current(failed=fs if attempt > 1 else None)
                    return request(fs)
            except ShardstoreError:
                raise
            except Exception as error:
                status, refused = status_of(error), _is_refusal(error)
                if refused or not _is_transient(error, status) or attempt == ATTEMPTS:
                    failure = self._failure(url, error, status, refused, attempt)
                    break
            if _thread.unwanted.wait(FIRST_PAUSE * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1)):
                raise CancelledError
            attempt += 1
        raise failure  # outside the handler, as the original may hold credentials

    def _current(self, failed: Any) -> Any:
        """Return the filesystem, after connecting again if it is the one that failed: these never do so themselves."""
        import fsspec

        if self.filesystem()[0] is failed:
            failed.clear_instance_cache()
            fsspec.get_filesystem_class(protocol_of(self.location.url)).clear_instance_cache()
            self._open[os.getpid()] = connect(self.location)
        return self.filesystem()[0]

    def _failure(self, url: str, error: Exception, status: int | None, refused: bool, attempts: int) -> OSError:
        if isinstance(error, FileExistsError) or status == 412:
            return FileExistsError(errno.EEXIST, "It exists", url)
        if isinstance(error, FileNotFoundError) and not refused and not _is_transient(error, status):
            return FileNotFoundError(errno.ENOENT, "No such object or bucket", url)
        cause = [*_causes(error)][-1]
        detail = f"{f'HTTP {status}, ' if status else ''}{self._summary(cause)}"
        if refused:
            return RefusedError(
                f"access was refused ({detail})", place=url, advice="Check the credentials and storage_options."
            )
        tries = f" {attempts} times" if attempts > 1 else ""
        return RemoteError(
            f"the request failed{tries} ({detail})", place=url, advice="Check the URL, the network and the server."
        )

    def _summary(self, error: BaseException) -> str:
        return f"{type(error).__name__}: {self.location.without_secrets(str(error))}"[:300]

    def read(self, url: str, path: str, start: int, length: int) -> bytes:
        """Return a range of an object. It is short only if the object is."""

        def request(fs: Any) -> bytes:
            options: dict[str, Any] = {"cache_type": "none"} if fs.protocol == "hf" else {}  # it would read 5 MiB ahead
            if "http" in fs.protocol:  # a range of a compressed reply is of no use
                options = {"headers": {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}}
            try:
                data: bytes = fs.cat_file(path, start=start, end=start + length, **options)
            except Exception as error:
                if status_of(error) != 416:  # the range starts past the end
                    raise
                return b""
            if len(data) == length:
                return data
            if len(data) >= start + length:  # the server ignored the range
                return data[start : start + length]
            size = fs.info(path)["size"]
            if size is not None and len(data) == size:
                return data[start : start + length]
            if size is not None and start + len(data) < size:
                raise ShortReply(f"{len(data)} bytes came in place of {length}")
            return data[:length]

        return self.call(url, request) if length else b""
