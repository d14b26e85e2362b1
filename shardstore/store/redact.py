"""Names and errors as a store may hold them: stores get published, so they tell of no folder above the sources."""

import os
import re
from collections.abc import Iterable, Sequence

from ..sources.find.search import Source
from .records import Skipped

_URL = re.compile(r"\b[a-zA-Z][\w+.-]+://(?:[^\s'\"?]*/(?=[^\s'\"/]))?(?:[^\s'\"/]*@)?([^\s'\"?]*)(?:\?[^\s'\"]*)?")
_FOLDERS = re.compile(r"(?<=['\"])[^'\"\n]*/(?=[^'\"/\n]+['\"])|(?<![\w./-])(?:~|\.\.?)?/(?:[^\s/'\"]+/)+")


def _above(source: Source) -> list[str]:
    return [path.removesuffix(source.relative) for path in (source.url, source.name)]


def published_text(text: str, source: Source | None = None) -> str:
    """Return an error with each path or URL in it cut down to its last part.

    >>> published_text("no file '/home/a b/mean.npy' (see /home/me/job.py, or https://me:pw@host/a/b.txt?token=1 )")
    "no file 'mean.npy' (see job.py, or b.txt )"
    """
    text = _URL.sub(r"\1", text)
    # These may have spaces in them, or be relative, so that no pattern would find their ends.
    known = [*(_above(source) if source else ()), f"{os.getcwd()}/", os.path.expanduser("~/")]
    for folder in sorted((one for one in known if one.endswith("/") and len(one) > 1), key=len, reverse=True):
        text = re.sub(rf"(?<![\w./-]){re.escape(folder)}", "./", text)
    return re.sub(r"(?<![\w./-])\./", "", _FOLDERS.sub("", text))


def published_files(files: Iterable[Skipped], sources: Sequence[Source]) -> list[Skipped]:
    """Return the files that were left out among these sources, named as they are."""
    folders = {folder for source in sources for folder in _above(source)}

    def below(path: str) -> str:
        ends = [at + 1 for at, letter in enumerate(path) if letter == "/"]
        start = next((end for end in reversed([0, *ends]) if path[:end] in folders), ends[-1] if ends else 0)
        return path[start:]

    return [Skipped(below(path), reason) for path, reason in files]
