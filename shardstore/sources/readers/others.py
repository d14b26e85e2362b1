"""Files that are plainly not what shardstore reads, and why."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...errors import SourceError
from ..bytestream import Stream
from ..failures import RESTORE
from ..job import Job
from ..registry import Kind

_OTHER_FORMATS = {
    b"MATLAB": "a MATLAB file",
    b"SQLite format": "an SQLite database",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!": "a RAR archive",
}


def _unread(what: str) -> SourceError:
    return SourceError(
        f"it is {what}, which shardstore does not read",
        advice="Load it and use shardstore.Writer, or leave it out by naming the other files, as with a glob.",
    )


def _refuse(what: str, stream: Stream, job: Job) -> Iterator[Any]:
    raise _unread(what)


# These hold samples, so they must not pass for clutter.
KINDS = [
    Kind(what, partial(_refuse, what), re.compile(start).match, suffixes=suffixes)
    for what, start, suffixes in (
        ("an HDF5 file", rb"(?s:.{512})?\x89HDF", "h5 hdf5 hdf h5ad"),
        ("a Parquet file", rb"PAR1", "parquet pq"),
        ("an Arrow file", rb"ARROW1|FEA1|\xff{4}(?s:...)\0\x10\0\0\0", "arrow feather"),
        ("a safetensors file", rb'(?s:...)[\0-\5]\0{4}\{"', "safetensors"),
    )
]


def is_lfs_pointer(head: bytes) -> bool:
    """Whether this is the note that Git LFS leaves in place of a file."""
    return head.startswith(b"version https://git-lfs")


def not_data(head: bytes) -> SourceError | None:
    """Return the error for a file of no known kind, if its first bytes tell what it is."""
    if not head:
        return SourceError("it is empty", advice=RESTORE)
    if is_lfs_pointer(head):
        return SourceError("it is a Git LFS pointer, not the data", advice="Fetch the data with `git lfs pull`.")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return SourceError(
            "it is an HTML or XML page, not the data: probably a failed download", advice="Download it again."
        )
    if not head[:16].strip(b"\0"):
        return SourceError("it starts with zero bytes where its data should be", advice=RESTORE)
    return next((_unread(what) for magic, what in _OTHER_FORMATS.items() if head.startswith(magic)), None)
