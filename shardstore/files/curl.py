"""Ranged GETs through libcurl. A Python client's work for one takes longer than checking and decoding its bytes."""

import re
import select
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ..base.extras import require
from ..base.sizes import KIB
from .failures import StatusError
from .folder import Bytes

pycurl = require("pycurl", "s3", "Reading from S3")

_OPTIONS = {
    "BUFFERSIZE": 256 * KIB,
    "FOLLOWLOCATION": True,
    "HTTP_VERSION": pycurl.CURL_HTTP_VERSION_1_1,  # a handle has one request at a time, so HTTP/2 would only cost
    "MAXAGE_CONN": 15,  # seconds. A router may forget an older idle connection, and tell neither side.
    "NOSIGNAL": True,
    "PATH_AS_IS": True,  # a key may have ".." in it
    "REDIR_PROTOCOLS": pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    "XFERINFOFUNCTION": lambda *_: None,  # lets Python notice Ctrl-C while a server is silent
}
_NOTHING = memoryview(b"")


class Handle:
    """One request at a time, over connections that stay open. `options` are libcurl's, by name."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._curl = pycurl.Curl()
        for name, value in {**_OPTIONS, **options}.items():
            self._curl.setopt(getattr(pycurl, name), value)
        self._curl.setopt(pycurl.WRITEFUNCTION, self._write, use_memoryview=True)
        self._out, self._count, self._excess = _NOTHING, 0, b""

    def _write(self, data: memoryview) -> int | None:
        start = self._count
        self._count = end = start + len(data)
        if end > len(self._out):
            self._excess = b"".join((self._out[:start], data))
            return 0  # hangs up
        self._out[start:end] = data
        return None

    def _prepare(self, url: str, headers: list[bytes], start: int, out: memoryview) -> Any:
        curl, self._out, self._count, self._excess = self._curl, out, 0, b""
        curl.setopt(pycurl.URL, url)
        curl.setopt(pycurl.HTTPHEADER, headers)
        curl.setopt(pycurl.RANGE, f"{start}-{start + len(out) - 1}")
        return curl

    def get(self, url: str, headers: list[bytes], start: int, out: memoryview) -> Bytes:
        """Return the reply to a request for a range, in `out`. Of one that is too long, return a little too much."""
        curl = self._prepare(url, headers, start, out)
        curl.setopt(pycurl.NOPROGRESS, threading.current_thread() is not threading.main_thread())
        try:
            curl.perform()
        except pycurl.error:
            if not self._excess:
                raise
        finally:
            body, self._out, self._excess = self._excess or out[: self._count], _NOTHING, b""
        if (status := curl.getinfo(pycurl.RESPONSE_CODE)) not in (200, 206):
            code = re.search(rb"<Code>(\w+)<", body)  # the rest may repeat the request, with its credentials
            raise StatusError(status, code[1].decode() if code else "no reason was given")
        return body


class Multi:
    """Many requests at once on the calling thread, which saves the switches between a thread for each."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options, self._idle = options, list[Handle]()
        self._multi, self._poll = pycurl.CurlMulti(), select.poll()  # libcurl's own wait fails past descriptor 1023
        self._multi.setopt(pycurl.M_MAXCONNECTS, 64)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)

    def _watch(self, what: int, descriptor: int, *_: Any) -> None:
        if what == pycurl.POLL_REMOVE:
            self._poll.unregister(descriptor)
        else:
            reads, writes = what != pycurl.POLL_OUT, what != pycurl.POLL_IN
            self._poll.register(descriptor, select.POLLIN * reads | select.POLLOUT * writes)

    def fill(self, requests: Iterator[tuple[str, list[bytes], int, memoryview]], at_once: int) -> bool:
        """Return whether each request got just its range. It gives up at the first that does not."""
        multi, busy = self._multi, dict[Any, Handle]()
        try:
            while True:
                while len(busy) < at_once and (request := next(requests, None)):
                    handle = self._idle.pop() if self._idle else Handle(self._options)
                    multi.add_handle(curl := handle._prepare(*request))
                    busy[curl] = handle
                if not busy:
                    return True
                wait = multi.timeout()
                for descriptor, _ in self._poll.poll(wait if wait >= 0 else 1000) or [(pycurl.SOCKET_TIMEOUT, 0)]:
                    multi.socket_action(descriptor, 0)
                _, ended, failed = multi.info_read()
                for curl in ended:
                    if curl.getinfo(pycurl.RESPONSE_CODE) != 206 or busy[curl]._count != len(busy[curl]._out):
                        return False
                    self._release(busy.pop(curl))
                if failed:
                    return False
        finally:
            for handle in busy.values():
                self._release(handle)

    def _release(self, handle: Handle) -> None:
        self._multi.remove_handle(handle._curl)
        handle._out = _NOTHING
        self._idle.append(handle)
