"""Ranged GETs over connections that stay open. An HTTP library's work for one takes longer than decoding its bytes.

So the request is ready-made bytes, and the usual reply is recognised by a pattern.
http.client connects, and reads any other.
"""

import base64
import contextlib
import http.client
import io
import re
import socket
import ssl
import time
import weakref
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from .connection import ShortReply

_USUAL = re.compile(rb"HTTP/1\.1 206 [^\r]*(?:\r\n[^\r]+)*\r\n\r\n")
_UNUSUAL = re.compile(rb"\r\n(?:transfer-encoding|connection: *close)")
_IDLE_SECONDS = 15  # a router may forget an older connection, and tell neither side
_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")


class StatusError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class _Line(NamedTuple):
    socket: socket.socket
    file: io.BufferedReader


class Origin:
    """The connections to one server, perhaps through an HTTP proxy. `timeouts` are for connecting and for reading."""

    def __init__(self, url: str, proxy: str | None, tls: ssl.SSLContext | None, timeouts: tuple[float, float]) -> None:
        self._server, self._tls, self._timeouts = urlsplit(url), tls, timeouts
        self._proxy = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        self._for_proxy: dict[str, str] = {}
        if self._proxy and self._proxy.username:
            pair = unquote(f"{self._proxy.username}:{self._proxy.password or ''}").encode()
            self._for_proxy = {"Proxy-Authorization": f"Basic {base64.b64encode(pair).decode()}"}
        self._idle: list[tuple[_Line, float]] = []  # each with when it was last used
        weakref.finalize(self, _close_idle, self._idle)

    def request(self, url: str, headers: Mapping[str, str]) -> bytes:
        """Return a request that lacks only its range."""
        is_relayed = self._proxy and not self._tls
        target = url if is_relayed else url.removeprefix(f"{self._server.scheme}://{self._server.netloc}")
        host = self._server.netloc.removesuffix(":443" if self._tls else ":80")
        fields = {"Host": host, "Accept-Encoding": "identity", **headers, **(self._for_proxy if is_relayed else {})}
        lines = [f"GET {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        if any("\r" in line or "\n" in line for line in lines):
            raise ValueError("a header holds a line break")
        return "".join(f"{line}\r\n" for line in lines).encode("latin-1")

    def _connect(self) -> _Line:
        host = (self._proxy or self._server).netloc.rpartition("@")[2]
        connection = http.client.HTTPConnection(host, timeout=self._timeouts[0])
        if self._proxy and self._tls:
            connection.set_tunnel(self._server.hostname or "", self._server.port or 443, self._for_proxy)
        elif self._tls:
            connection.port = self._server.port or 443
        connection.connect()
        line = (
            self._tls.wrap_socket(connection.sock, server_hostname=self._server.hostname)
            if self._tls
            else connection.sock
        )
        line.settimeout(self._timeouts[1])
        return _Line(line, line.makefile("rb"))

    def _ask(self, request: bytes) -> _Line:
        """Return a line on which the reply has begun. The server may have closed those that were idle."""
        while True:
            try:
                (line, used), is_new = self._idle.pop(), False
            except IndexError:
                line, used, is_new = self._connect(), time.monotonic(), True
            if time.monotonic() - used > _IDLE_SECONDS:
                _close(line)
                continue
            try:
                line.socket.sendall(request)
                if line.file.peek(1):
                    return line
                raise ConnectionResetError("the server closed the connection")
            except BaseException as error:
                _close(line)
                if isinstance(error, TimeoutError):  # the others may be as dead, and each would cost an attempt
                    _close_idle(self._idle)
                if is_new or not isinstance(error, ConnectionError | ssl.SSLError):
                    raise

    def read_into(self, request: bytes, start: int, out: memoryview) -> int:
        """Fill `out` from `start` on, and return how many bytes came. They are too few only if the file ends."""
        line = self._ask(b"%sRange: bytes=%d-%d\r\n\r\n" % (request, start, start + len(out) - 1))
        try:
            head = found[0].lower() if (found := _USUAL.match(line.file.peek(1))) else b""
            wanted = b"\r\ncontent-length: %d\r\n" % len(out), b"\r\ncontent-range: bytes %d-" % start
            if wanted[0] in head and wanted[1] in head and not _UNUSUAL.search(head):
                line.file.read(len(head))
                if (count := line.file.readinto(out)) < len(out):
                    raise ShortReply(f"{count} bytes came in place of {len(out)}")
                self._idle.append((line, time.monotonic()))
                return count
            data = _any_reply(line, start, len(out))
        except BaseException:
            _close(line)
            raise
        _close(line)
        out[: len(data)] = data
        return len(data)


def _any_reply(line: _Line, start: int, length: int) -> bytes:
    source: Any = SimpleNamespace(makefile=lambda *_: line.file)
    (reply := http.client.HTTPResponse(source)).begin()
    if reply.status == 200:  # the range was ignored
        return reply.read()[start : start + length]
    if reply.status == 416:  # it starts past the end
        return b""
    if reply.status != 206:
        raise StatusError(reply.status, reply.reason)
    data, given = reply.read(), _RANGE.match(reply.headers.get("Content-Range", ""))
    if not given or int(given[1]) != start or (len(data) < length and given[2] != str(start + len(data))):
        raise ShortReply(f"{len(data)} bytes came in place of {length}")
    return data[:length]


def _close(line: _Line) -> None:
    line.file.close()
    line.socket.close()


def _close_idle(idle: list[tuple[_Line, float]]) -> None:
    with contextlib.suppress(IndexError):  # other threads take from it too
        while True:
            _close(idle.pop()[0])
