"""Files that are plainly not what shardstore reads, and why."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...errors import SourceError
from ..bytestream import Stream
from ..failures import OWN_READER, RESTORE
from ..job import Job
from ..registry import Kind

_OTHER_FORMATS = {
    rb"MATLAB": "a MATLAB file",
    rb"SQLite format": "an SQLite database",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"Rar!": "a RAR archive",
    rb"CDF[\1\2\5]": "a NetCDF file",
    rb"(?s:.{344})n[+i]1\0": "a NIfTI image",
    rb"(?s:.{128})DICM": "a DICOM file",
    rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*": "an image",
    rb"RIFF|fLaC|OggS|ID3|(?s:....)ftyp": "an audio or video file",
}


def _unread(what: str) -> SourceError:
    return SourceError(f"it is {what}, which shardstore does not read", advice=OWN_READER)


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
    return next((_unread(what) for magic, what in _OTHER_FORMATS.items() if re.match(magic, head)), None)


def unknown(head: bytes, name: str) -> SourceError:
    """Return the error for a file that no kind can read, with what it seems to be."""
    if not re.search(rb"[\0-\x08\x0e-\x1f]", head):
        return _unread("text, such as CSV or JSON")
    if re.search(r"\.(pkl|pickle|pth?|np[yz]|joblib|zip|tar|t?gz)$", name.lower()):
        start = (
            "starts with zero bytes"
            if not head[:16].strip(b"\0")
            else "is not a pickle or any other kind of file that shardstore reads"
        )
        return SourceError(
            f"it {start}, despite its name", advice=f"If it was one, copy or make it again. Otherwise: {OWN_READER}"
        )
    return SourceError(
        "it is not a pickle or any other kind of file that shardstore reads, and may be raw numbers", advice=OWN_READER
    )
