"""Requests through fsspec: one filesystem for each process, and retries where they can help."""

import os
import random
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote

from ..base.extras import install_advice
from ..errors import MissingExtraError, ShardstoreError, printable
from .failures import RefusedError, is_transient, reported, summary
from .location import Location
from .ranges import read_range
from .urls import is_s3, is_web, links_of, protocol_of, shown

T = TypeVar("T")

CONCURRENCY = 64
FILE_SERVERS = ("sftp", "ssh", "ftp")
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


class UnknownProtocolError(ShardstoreError, ValueError):
    """A URL starts with a protocol that fsspec does not have."""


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
        if process not in self._open:
            with self._locks.setdefault(process, threading.Lock()):
                self._open[process] = self._open.get(process) or self._connect()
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
                printable(f"{url} cannot be opened ({summary(error, self.location)}). Check it and its options.")
            )
        except Exception as error:  # some filesystems sign in when they are made
            failure = reported(error, self.location, url)
        raise failure

    def call(self, url: str, request: Callable[[Any], T]) -> T:
        """Return `request(filesystem)`. `url` names the object in errors. Only a real absence is FileNotFoundError."""
        fs, attempt = self.filesystem()[0], 1
        while True:
            if not threading.main_thread().is_alive() and hasattr(fs, "loop"):
                fs.loop.set_default_executor(_Inline())
            try:
                if fs.async_impl or fs.protocol in _THREAD_SAFE:
                    return request(fs)
                with self._turn():
                    if protocol_of(self.location.url) in FILE_SERVERS:
                        fs = self._current(failed=fs if attempt > 1 else None)
                    return request(fs)
            except ShardstoreError:
                raise
            except Exception as error:
                if not is_transient(error) or attempt == ATTEMPTS:
                    failure = reported(error, self.location, url, attempt)
                    break
            if _thread.unwanted.wait(FIRST_PAUSE * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1)):
                raise CancelledError
            attempt += 1
        raise failure

    def _turn(self) -> Any:
        """A synchronous filesystem, such as sftp's or a tar's, has one connection or position for all its URLs."""
        server = links_of(self.location.url)[-1].partition("://")[2].partition("/")[0]
        return _turns.setdefault((os.getpid(), server), threading.RLock())

    def _current(self, failed: Any) -> Any:
        """Return the filesystem, after connecting again if it is the one that failed: these never do so themselves."""
        import fsspec

        if self.filesystem()[0] is failed:
            failed.clear_instance_cache()
            fsspec.get_filesystem_class(protocol_of(self.location.url)).clear_instance_cache()
            self._open[os.getpid()] = connect(self.location)
        return self.filesystem()[0]

    def read(self, url: str, path: str, start: int, length: int) -> bytes:
        """Return a range of an object. It is short only if the object is."""
        return bytes(self.call(url, lambda fs: read_range(fs, url, path, start, length))) if length else b""
