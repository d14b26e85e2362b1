"""Telling the kind of a file from its first bytes."""

import io
import pickletools
import re
import warnings

from ...errors import SourceError
from ..failures import RESTORE

HEAD = 1024  # enough bytes to tell
NPY_MAGIC = b"\x93NUMPY"
DGL_MAGIC = (0xDD2E4FF046B4A13F).to_bytes(8, "little")

_SIGNATURES = {
    "pickle": rb"\x80[\x02-\x05]",
    "npy": re.escape(NPY_MAGIC),
    "zip": rb"PK\x03\x04|PK\x05\x06",
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0|\]\0\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "zfile": rb"ZF0x",  # joblib before 0.10
    "dgl": re.escape(DGL_MAGIC),
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (kind.encode(), text) for kind, text in _SIGNATURES.items()))

_SAFETENSORS = re.compile(rb'(?s:...)[\0-\5]\0{4}\{"')
_OTHER_DATA = {
    re.compile(rb"(?s:.{512})?\x89HDF"): "an HDF5 file",
    re.compile(rb"PAR1"): "a Parquet file",
    re.compile(rb"ARROW1|FEA1|\xff{4}(?s:...)\0\x10\0\0\0"): "an Arrow file",
    _SAFETENSORS: "a safetensors file",
}
_OTHER_FORMATS = {
    b"MATLAB": "a MATLAB file",
    b"SQLite format": "an SQLite database",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!": "a RAR archive",
}


def is_tar_header(block: bytes) -> bool:
    """Whether a block carries the checksum of a tar header."""
    digits = block[148:156].strip(b" \0")
    if len(block) < 512 or not digits or digits.strip(b"01234567"):
        return False
    return int(digits, 8) == sum(block[:148]) + 8 * ord(" ") + sum(block[156:512])


def sniff(head: bytes) -> str | None:
    """Return the kind that the first bytes announce. Pickle protocols 0 and 1 announce nothing.

    >>> sniff(b"\\x80\\x04K\\x01."), sniff(b"hello")
    ('pickle', None)
    """
    if is_tar_header(head):  # a tar starts with a name, which may look like anything
        return "tar"
    match = _SIGNATURE.match(head)
    # A safetensors file starts with a length, which may look like a short signature.
    return match.lastgroup if match and not _SAFETENSORS.match(head) else None


def other_data(head: bytes) -> str | None:
    """Return what a file is, if it is of a common format for samples that shardstore does not read."""
    return next((name for magic, name in _OTHER_DATA.items() if magic.match(head)), None)


def is_old_pickle(head: bytes) -> bool:
    """Whether these bytes read as the start of a pickle of protocol 0 or 1."""
    stream, names = io.BytesIO(head), []
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in what is not a pickle after all
            for opcode, _, _ in pickletools.genops(stream):
                names.append(opcode.name)
    except ValueError:
        # Prose can pass for an instruction or two, but a pickler soon remembers what it has made.
        return any(name.endswith("PUT") for name in names[:6]) and (len(names) > 6 or stream.tell() == len(head))
    return len(names) > 2 or (len(names) == 2 and stream.tell() == len(head))


def is_lfs_pointer(head: bytes) -> bool:
    """Whether this is the note that Git LFS leaves in place of a file."""
    return head.startswith(b"version https://git-lfs")


def not_data(head: bytes) -> SourceError | None:
    """Return the error for a file that is plainly something else."""
    if not head:
        return SourceError("it is empty", advice=RESTORE)
    if is_lfs_pointer(head):
        return SourceError("it is a Git LFS pointer, not the data", advice="Fetch the data with `git lfs pull`.")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return SourceError(
            "it is an HTML or XML page, not the data: probably a failed download", advice="Download it again."
        )
    if name := next((name for magic, name in _OTHER_FORMATS.items() if head.startswith(magic)), other_data(head)):
        return SourceError(
            f"it is {name}, which shardstore does not read",
            advice="Load it and use shardstore.Writer, or leave it out by naming the other files, as with a glob.",
        )
    if not head[:16].strip(b"\0"):
        return SourceError("it starts with zero bytes where its data should be", advice=RESTORE)
    return None
