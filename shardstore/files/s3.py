"""Ranges of S3 objects, without botocore's work for each request.

botocore makes and signs the request for a whole object, with its credentials, region and options. A signature does not
cover the Range header, so that request is then sent again and again, for minutes, through plain connections.
"""

import contextvars
import os
import ssl
import time
from typing import Any
from urllib.parse import urlsplit

from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies
from fsspec.asyn import sync

from ..base.lru import Lru
from .connection import status_of
from .ranges import Origin, StatusError

_SIGNED_FOR = 120  # seconds. S3 allows at least 300, and botocore renews credentials 600 before they expire.
_STALE = (301, 307, 400, 403)  # what another signature may cure

_signing = contextvars.ContextVar("signing", default=False)


class _Signed(Exception):
    """Carries a request out of botocore in place of sending it."""


def _intercept(request: Any, **_: Any) -> None:
    if _signing.get():
        raise _Signed(request)


class SignedReader:
    """Reads through one s3fs filesystem, in one process."""

    def __init__(self, fs: Any) -> None:
        self._fs, self._requests, self._origins = fs, Lru(2000), dict[str, Origin]()
        self._asked: set[str] = set()  # buckets: botocore learns a region from its first answer

    async def _sign(self, path: str) -> tuple[Any, Any]:
        bucket, key, _ = self._fs.split_path(path)
        await self._fs.set_session()
        client = await self._fs.get_s3(bucket)
        client.meta.events.register("before-send.s3.GetObject", _intercept, unique_id="shardstore")
        _signing.set(True)
        try:
            await self._fs._call_s3("get_object", Bucket=bucket, Key=key, **self._fs.req_kw)
        except _Signed as signed:
            return signed.args[0], client.meta.config
        raise RuntimeError("botocore sent a request without announcing it")

    def _request(self, path: str, again: bool) -> tuple[Origin, bytes]:
        held: list[Any] = self._requests.get(path, lambda: ([0, None], 1))
        if again or time.time() > held[0]:
            if again or path.partition("/")[0] not in self._asked:  # this also raises what botocore makes of a refusal
                try:
                    self._fs.cat_file(path, start=0, end=1)
                except OSError as error:
                    if status_of(error) != 416:  # an empty object, which the caller will find too short
                        raise
                self._asked.add(path.partition("/")[0])
            request, config = sync(self._fs.loop, self._sign, path)
            headers = {name: one.decode() if isinstance(one, bytes) else one for name, one in request.headers.items()}
            origin = self._origin(request.url, config)
            held[:] = time.time() + _SIGNED_FOR, (origin, origin.request(request.url, headers))
        return held[1]

    def _origin(self, url: str, config: Any) -> Origin:
        scheme, host, *_ = urlsplit(url)
        if host not in self._origins:
            proxy = (get_environ_proxies(url) if config.proxies is None else config.proxies).get(scheme)
            tls = self._tls(config) if scheme == "https" else None
            self._origins.setdefault(host, Origin(url, proxy, tls, (config.connect_timeout, config.read_timeout)))
        return self._origins[host]

    def _tls(self, config: Any) -> ssl.SSLContext:
        """Trust what botocore does."""
        verify = self._fs.client_kwargs.get("verify")
        if verify is None:
            verify = self._fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True
        path = get_cert_path(verify or True)
        tls = ssl.create_default_context(**{"capath" if os.path.isdir(path) else "cafile": path})
        if not verify:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if own := config.client_cert:
            tls.load_cert_chain(*([own] if isinstance(own, str) else own))
        return tls

    def read_into(self, path: str, start: int, out: memoryview, again: bool = False) -> int:
        """Fill `out` with a range of an object, and return how many bytes came."""
        origin, request = self._request(path, again)
        try:
            return origin.read_into(request, start, out)
        except StatusError as error:
            if error.status == 404:
                raise FileNotFoundError(path) from None
            if again or error.status not in _STALE:
                raise
        return self.read_into(path, start, out, again=True)
