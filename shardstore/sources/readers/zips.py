"""Zip members. zipfile reads the directory; it would decompress bz2 and LZMA members without a bound."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...base.limits import MAX_DICTIONARY, past_limit
from ...errors import SourceError
from ..bytestream import Raw, Stream
from ..failures import RESTORE, cut_short, damaged, located, rejecting, summary
from ..find.clutter import PROBE, holds_data, natural_key
from ..job import Job
from ..registry import Kind, all_kinds, read_file
from .archives import data_members, visible_members
from .compression import DECOMPRESSORS, Decompressed

_METHODS = {zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bz2", 93: "zstd", 95: "xz"}
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Zip:
    """The files of a zip, by name."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        try:
            listing = zipfile.ZipFile(stream).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise SourceError(
                f"it is a zip or torch file that is truncated or damaged ({summary(error)})", advice=RESTORE
            ) from None
        if min((info.header_offset for info in listing), default=0) > 4:  # zipfile sees only the last of several
            raise SourceError(
                "it holds several torch.save or np.savez results, or zips, one after another",
                advice="Only one to a file can be read: save each in a file of its own.",
            )
        files = [info for info in listing if not info.filename.endswith("/")]
        self.members: dict[str, zipfile.ZipInfo] = {info.filename: info for info in files}
        if len(self.members) != len(files):
            raise SourceError(
                "two of its members have the same name", advice="Unpack the ones that you want, and convert those."
            )
        # A damaged length in the directory can swallow the entries after it, and zipfile does not notice.
        if any(b"PK\x01\x02" in info.comment or b"PK\x01\x02" in info.extra[28:] for info in listing):
            raise damaged("the entries of its directory overlap")

    def _content(self, name: str) -> "_Checked":
        if name not in self.members:
            raise damaged(f"its member {name[:200]} is missing")
        info, stream = self.members[name], self.stream
        if info.flag_bits & 1:
            raise SourceError("it is encrypted", advice="Unpack it first.")
        if info.header_offset < 0:
            raise damaged("its directory points before its start")
        stream.seek(info.header_offset)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(stream.take(_LOCAL_HEADER.size))
        own_name = stream.take(name_length)
        if magic != b"PK\x03\x04" or (own_name.isascii() and own_name.decode() != info.orig_filename):
            raise damaged(f"its member {name[:200]} is not where the directory says")
        raw = stream.window(stream.tell() + extra_length, info.compress_size)
        if info.compress_type == zipfile.ZIP_STORED:
            if info.compress_size != info.file_size:
                raise damaged(f"its member {name[:200]} has two sizes")
            return _Checked(raw, info)
        if info.compress_type == zipfile.ZIP_LZMA:
            start = partial(lzma.LZMADecompressor, lzma.FORMAT_RAW, filters=[_lzma_filter(raw)])
            with rejecting("an LZMA header", lzma.LZMAError, ValueError):
                return _Checked(Decompressed(raw, start), info)
        if info.compress_type not in _METHODS:
            raise SourceError(
                f"it uses zip compression method {info.compress_type}, which is not known", advice="Unpack it first."
            )
        return _Checked(Decompressed(raw, DECOMPRESSORS[_METHODS[info.compress_type]]), info)

    def open(self, name: str) -> Stream:
        """Return a stream of a member. Reading its last byte checks its CRC."""
        return Stream(self._content(name))

    def read(self, name: str) -> bytes:
        """Return a whole member."""
        content, info = self._content(name), self.members[name]
        if info.compress_type == zipfile.ZIP_STORED:
            return content.read(info.file_size)
        return Stream(content).take(info.file_size)


def _lzma_filter(raw: Stream) -> dict[str, Any]:
    _, settings, dictionary = struct.unpack("<IBI", raw.take(9))
    if dictionary > MAX_DICTIONARY:
        raise past_limit(f"an LZMA dictionary, {MAX_DICTIONARY:,} bytes", "Unpack it first.")
    bits = {"lc": settings % 9, "lp": settings // 9 % 5, "pb": settings // 45}
    return {"id": lzma.FILTER_LZMA1, "dict_size": dictionary, **bits}


class _Checked:
    """A member's content, which must have the length and the CRC that the directory gives."""

    def __init__(self, content: Raw, info: zipfile.ZipInfo) -> None:
        self._content, self._info = content, info
        self._left, self._crc = info.file_size, 0

    def seek(self, offset: int, /) -> None:
        self._content.seek(0)
        self._left, self._crc = self._info.file_size, 0

    def read(self, count: int, /) -> bytes:
        if not self._left:
            return b""
        if not (data := self._content.read(min(count, self._left))):
            raise cut_short()
        self._left -= len(data)
        if self._info.CRC:  # torch can be told to write none
            self._crc = zlib.crc32(data, self._crc)
            if not self._left and self._crc != self._info.CRC:
                raise damaged("a zip member fails its CRC check")
        return data


def _read(stream: Stream, job: Job) -> Iterator[Any]:
    with stream.with_random_access() as whole:
        archive = Zip(whole)
        if kind := next((kind for kind in all_kinds() if kind.zipped and kind.zipped(archive, job.names[-1])), None):
            yield from kind.read(archive, job)
            return
        job.note("zip")

        def probe(name: str) -> bool:
            with located(name):
                return holds_data(name, archive.open(name).ahead(PROBE))

        for name in sorted(data_members(visible_members(list(archive.members), job), probe, job), key=natural_key):
            with job.inside(name):
                yield from read_file(archive.open(name), job)


KINDS = [Kind("zip", _read, lambda head: head.startswith((b"PK\3\4", b"PK\5\6")), suffixes="zip")]
