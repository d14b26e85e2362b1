"""Ranged GETs through libcurl. A Python client's work for one takes longer than checking and decoding its bytes."""

import re
import threading
from collections.abc import Mapping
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

    def get(self, url: str, headers: list[bytes], start: int, out: memoryview) -> Bytes:
        """Return the reply to a request for a range, in `out`. Of one that is too long, return a little too much."""
        curl, self._out, self._count, self._excess = self._curl, out, 0, b""
        curl.setopt(pycurl.URL, url)
        curl.setopt(pycurl.HTTPHEADER, headers)
        curl.setopt(pycurl.RANGE, f"{start}-{start + len(out) - 1}")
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
