"""The compressed files of joblib before 0.10."""

from collections.abc import Iterator
from typing import Any

from ...sources.bytestream import Stream
from ...sources.job import Job
from ...sources.readers.compression import read_compressed
from ...sources.registry import Kind


def _read(stream: Stream, job: Job) -> Iterator[Any]:
    stream.take(22 if stream.ahead(22)[21:] == b" " else 21)
    return read_compressed("zlib", stream, job)


KINDS = [Kind("joblib", _read, lambda head: head.startswith(b"ZF0x"), suffixes="joblib jbl")]
