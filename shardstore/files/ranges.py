"""A range of a remote file. Whatever the server sends, little more than the range is held."""

import asyncio
from typing import Any

from ..base.sizes import MIB
from .failures import RemoteError, ShortReply, status_of
from .folder import Bytes

_PASSED_OVER = MIB  # the most that is downloaded to get to a range, where a server only sends whole files


async def _from_web(fs: Any, path: str, start: int, length: int) -> bytes:
    """fsspec's `cat_file` would take in all that comes."""
    wanted = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    options = fs.kwargs | {"headers": {**fs.kwargs.get("headers", {}), **wanted}}
    async with (await fs.set_session()).get(fs.encode_url(path), **options) as reply:
        reply.raise_for_status()
        try:
            return await reply.content.readexactly(length + 1)
        except asyncio.IncompleteReadError as end:
            return end.partial


def signed_reader(fs: Any) -> Any:
    """Return an S3 filesystem's reader, or None. It lives with the filesystem, which is one process's own."""
    if fs.protocol == ("s3", "s3a") and "_shardstore_reader" not in vars(fs):
        from .s3 import SignedReader

        vars(fs).setdefault("_shardstore_reader", SignedReader(fs))
    return vars(fs).get("_shardstore_reader")


def _reply(fs: Any, path: str, start: int, length: int, out: memoryview | None) -> Bytes:
    if reader := signed_reader(fs):
        return reader.get(path, start, out or memoryview(bytearray(length)))
    if fs.protocol == ("http", "https"):
        from fsspec.asyn import sync

        return sync(fs.loop, _from_web, fs, path, start, length)
    options = {"cache_type": "none"} if fs.protocol == "hf" else {}  # it would read 5 MiB ahead
    return fs.cat_file(path, start=start, end=start + length, **options)


def read_range(fs: Any, url: str, path: str, start: int, length: int, out: memoryview | None = None) -> Bytes:
    """Return a range of a file, perhaps in `out`. It is short only if the file is. `url` names the file in errors."""
    try:
        data = _reply(fs, path, start, length, out)
    except Exception as error:
        if status_of(error) != 416:  # the range starts past the end
            raise
        return b""
    if len(data) == length:
        return data
    size = fs.info(path)["size"] if len(data) < length else None
    if start and (len(data) > length or len(data) == size):
        if start > _PASSED_OVER:
            raise RemoteError(
                "the server ignores the Range header, so each read would download the file from its start",
                place=url,
                advice="Use a server that sends ranges, which `python -m http.server` does not, or copy the files.",
            )
        return read_range(fs, url, path, 0, start + length)[start:]
    if size is not None and start + len(data) < size:
        raise ShortReply(f"{len(data)} bytes came in place of {length}")
    return data[:length]
