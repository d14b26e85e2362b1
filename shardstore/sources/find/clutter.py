"""Which files of a folder or an archive are data, and in what order they are taken.

Doubt goes to data: a damaged file that is taken gives an error, while one that is skipped is lost.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from ...base.library import all_libraries
from ...errors import SourceError
from ..bytestream import Stream
from ..readers.compression import DECOMPRESSORS, decompress
from ..readers.others import is_lfs_pointer
from ..registry import HEAD, all_kinds, kind_of

PROBE = 4096  # the bytes that `holds_data` wants
REPLACED = "replaced by a later member of its name"
TAKEN_ONCE = "which is taken once"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPRESSED = _words("gz gzip bz2 xz lzma zst zstd lz4 z")
_ZIPPED_DOCUMENTS = _words("docx xlsx pptx odt ods odp jar whl epub")
_NOT_DATA = _ZIPPED_DOCUMENTS | _words(
    "txt md rst html htm pdf json jsonl yaml yml toml ini cfg xml csv tsv log out err py pyc ipynb sh "
    "png jpg jpeg gif svg md5 sha1 sha256 lock"
)
_HOUSEKEEPING = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|authors|citation|makefile|dockerfile|md5sums?|sha\d*sums?"
    r"|_success|thumbs\.db|desktop\.ini)(?![a-z])",
    re.IGNORECASE,
)
_README_OR_LICENCE = re.compile(
    r"(readme(-\w+|[._][a-z]{2})?|licen[cs]e(-(mit|apache|bsd|[al]?gpl|mpl|cc|isc|od[bc]l?|code|data)(?![a-z])[\w-]*(\.\d+)?)?"
    r"|copying)(\.(md|markdown|txt|rst|html|pdf))?",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"([0-9]+)")


@cache
def _data_suffixes() -> frozenset[str]:
    return _words(" ".join(kind.suffixes for kind in all_kinds()))


@cache
def _side_files() -> dict[str, str]:
    return {name: what for library in all_libraries() for name, what in library.side_files.items()}


def natural_key(path: str) -> tuple[Any, ...]:
    """A sort key that compares paths part by part, and numbers by value.

    >>> sorted(["b10", "b2", "a/z"], key=natural_key)
    ['a/z', 'b2', 'b10']
    """
    key: list[Any] = _DIGITS.split(path.replace("/", "\0"))
    key[1::2] = map(int, key[1::2])
    return key, path


def is_hidden(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that tools leave behind."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "__pycache__")


def _suffix(name: str) -> str:
    """The extension that tells what a file holds: "pkl" for "a.pkl.gz", but "gz" for "a.gz"."""
    _, *suffixes = name.lower().split(".")
    if len(suffixes) > 1 and suffixes[-1] in COMPRESSED and suffixes[-2] in _data_suffixes() | _NOT_DATA:
        return suffixes[-2]
    return suffixes[-1] if suffixes else ""


def is_housekeeping(path: str) -> bool:
    """Whether this is the name of a README, a licence or the like."""
    return bool(_HOUSEKEEPING.match(path.rpartition("/")[2]))


def is_dispensable(path: str, reason: str) -> bool:
    """Whether a file or an archive's member that was left out can be deleted with no data lost."""
    name = re.split("/|: ", path)[-1]
    return (
        reason in ("hidden", REPLACED)
        or reason.endswith(TAKEN_ONCE)
        or name in _side_files()
        or bool(_README_OR_LICENCE.fullmatch(name))
    )


def named_as_data(path: str) -> bool:
    """Whether the name alone makes a file data, whatever it holds."""
    suffix = _suffix(path.rpartition("/")[2])
    return suffix in _data_suffixes() or suffix in COMPRESSED


def holds_data(path: str, head: bytes) -> bool:
    """Whether the first bytes of a file with some other name are those of data."""
    suffix, kind = _suffix(path.rpartition("/")[2]), kind_of(head)
    if suffix in _NOT_DATA and kind and kind.name in DECOMPRESSORS:  # such as notes.txt.gz
        try:
            head = decompress(Stream.over(head), kind.name).file.read(HEAD)
        except SourceError:
            return False
        kind = kind_of(head)
    return suffix not in _ZIPPED_DOCUMENTS if kind else is_lfs_pointer(head) and suffix not in _NOT_DATA


def find_notes(paths: Iterable[str]) -> dict[str, str]:
    """Return the READMEs and licences among these paths, each with the reason."""
    return {path: "a README or a licence" for path in paths if _README_OR_LICENCE.fullmatch(path.rpartition("/")[2])}


def find_clutter(paths: Iterable[str], probe: Callable[[str], bool]) -> dict[str, str]:
    """Return the paths that are not data, each with the reason. `probe` is `holds_data` for a path."""
    clutter, data, others = {}, [], []
    for path in paths:
        if path.rpartition("/")[2] in _side_files():
            clutter[path] = _side_files()[path.rpartition("/")[2]]
        elif named_as_data(path) or probe(path):
            data.append(path)
        else:
            others.append(path)
    if others:
        names = {path.rpartition("/")[2] for path in data}
        patterns, suffixes = {_DIGITS.sub("0", name) for name in names}, set(map(_suffix, names)) - _NOT_DATA
        for path in others:
            name = path.rpartition("/")[2]
            if is_housekeeping(name) or not (_DIGITS.sub("0", name) in patterns or _suffix(name) in suffixes):
                clutter[path] = "not a kind of data that shardstore reads"
    return clutter
