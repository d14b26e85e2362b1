"""Ranges of S3 objects, without botocore's work for each request.

botocore makes and signs the request for a whole object, with its credentials, region and options. A signature does not
cover the Range header, so libcurl then sends that request again and again, for minutes.
"""

import contextvars
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from botocore.httpsession import ProxyConfiguration, get_cert_path
from botocore.utils import get_environ_proxies
from fsspec.asyn import sync

from ..base.lru import Lru
from .curl import Handle, Multi
from .failures import StatusError
from .folder import Bytes

_SIGNED_FOR = 120  # seconds. S3 allows at least 300, and botocore renews credentials 600 before they expire.
_STALE = (301, 307, 400, 403)  # what another signature may cure

_signing = contextvars.ContextVar("signing", default=False)


class _Signed(Exception):
    """Carries a request out of botocore in place of sending it."""


class _Request(NamedTuple):
    url: str
    headers: list[bytes]
    client: Any  # botocore's
    expires: float


def _intercept(request: Any, **_: Any) -> None:
    if _signing.get():
        raise _Signed(request)


def _curl_options(fs: Any, request: _Request) -> dict[str, Any]:
    """Return botocore's timeouts, proxy and certificates in libcurl's words."""
    meta, verify = request.client.meta, fs.client_kwargs.get("verify")
    if verify is None:
        verify = fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
    config, trusted = meta.config, os.fsencode(get_cert_path(verify or True))
    proxies = get_environ_proxies(meta.endpoint_url) if config.proxies is None else config.proxies
    proxy = ProxyConfiguration(proxies, config.proxies_config)
    options = {
        "CONNECTTIMEOUT_MS": math.ceil(1000 * (config.connect_timeout or 0)),
        "LOW_SPEED_LIMIT": 1,
        "LOW_SPEED_TIME": math.ceil(config.read_timeout or 0),
        "PROXY": proxy.proxy_url_for(request.url) or "",
        "NOPROXY": "",  # or libcurl would read the environment by its own rules
    }
    for side, own in {"": config.client_cert, "PROXY_": proxy.settings.get("proxy_client_cert")}.items():
        options |= {f"{side}SSL_VERIFYPEER": bool(verify), f"{side}SSL_VERIFYHOST": 2 * bool(verify)}
        options |= {f"{side}CAINFO": trusted, f"{side}CAPATH": None}
        files = [own] if isinstance(own, str) else filter(None, own or ())
        options |= zip((f"{side}SSLCERT", f"{side}SSLKEY"), map(os.fsencode, files))
    if also := proxy.settings.get("proxy_ca_bundle"):
        options["PROXY_CAINFO_BLOB"] = b"\n".join(Path(os.fsdecode(one)).read_bytes() for one in (trusted, also))
    return options


class SignedReader:
    """Reads through one s3fs filesystem, in one process."""

    def __init__(self, fs: Any) -> None:
        self._fs, self._requests, self._idle = fs, Lru(2000), list[Handle]()
        self._multis: list[Multi] = []

    async def _sign(self, path: str, ask_first: bool) -> _Request:
        fs, (bucket, key, version) = self._fs, self._fs.split_path(path)
        where = {"Bucket": bucket, "Key": key, **fs.req_kw, **({"VersionId": version} if version else {})}
        if ask_first:  # botocore learns a bucket's region from an answer, and explains a refusal
            (await fs._call_s3("get_object", Range="bytes=0-0", **where))["Body"].close()
        await fs.set_session()
        client = await fs.get_s3(bucket)
        client.meta.events.register("before-send.s3.GetObject", _intercept, unique_id="shardstore")
        _signing.set(True)
        try:
            await fs._call_s3("get_object", **where)
        except _Signed as signed:
            request = signed.args[0]
        else:
            raise RuntimeError("botocore sent a request without announcing it")
        headers = [b"%s: %s" % (os.fsencode(name), os.fsencode(value)) for name, value in request.headers.items()]
        if any(b"\r" in header or b"\n" in header for header in headers):  # libcurl would send it
            raise ValueError("a header holds a line break")
        return _Request(request.url, headers, client, time.time() + _SIGNED_FOR)

    def _signed(self, path: str, again: bool = False) -> _Request:
        held: list[Any] = self._requests.get(path, lambda: ([None], 1))
        if again or held[0] is None or time.time() > held[0].expires:
            held[0] = sync(self._fs.loop, self._sign, path, again)
        return held[0]

    def fill(self, ranges: Sequence[tuple[str, int, memoryview]], at_once: int) -> bool:
        """Try once to read these ranges of objects, as `Multi.fill` does."""
        signed = {path: self._signed(path) for path in {path for path, _, _ in ranges}}
        try:
            multi = self._multis.pop()
        except IndexError:
            multi = Multi(_curl_options(self._fs, signed[ranges[0][0]]))
        try:
            return multi.fill(((*signed[path][:2], start, out) for path, start, out in ranges), at_once)
        finally:
            self._multis.append(multi)

    def get(self, path: str, start: int, out: memoryview, again: bool = False) -> Bytes:
        """Return the reply to a request for a range of an object, as `Handle.get` does."""
        request = self._signed(path, again)
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = Handle(_curl_options(self._fs, request))
        try:
            return handle.get(request.url, request.headers, start, out)
        except StatusError as error:
            if again or error.status not in _STALE:
                raise
        finally:
            self._idle.append(handle)
        return self.get(path, start, out, again=True)
