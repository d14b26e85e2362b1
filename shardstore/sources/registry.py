"""Every kind of source, and the reading of any one of them."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from ..base.library import plugins
from ..base.limits import MAX_WRAPPERS, past_limit
from .bytestream import Stream
from .job import Job

HEAD = 1024  # enough bytes to tell a file's kind

# The modules of sources/readers, each with its KINDS. The first that recognises a file gets it: a tar starts with a
# name, which may look like anything.
_READERS = ("tars", "others", "zips", "compression", "zarrs")
_LAST = "pickles"  # after those of the libraries, whose files may start as a pickle does


@dataclass(frozen=True)
class Kind:
    """A kind of source. `read(opened, job)` yields its objects. It is recognised in one of three ways:

    starts    by a file's first bytes; `read` gets a Stream
    zipped    by a zip's members and its name; `read` gets a Zip
    marks     by the name of a file in a folder; `read` gets the Source
    """

    name: str
    read: Callable[[Any, Job], Iterator[Any]]
    starts: Callable[[bytes], Any] | None = None
    zipped: Callable[[Any, str], Any] | None = None
    marks: Set[str] = frozenset()
    suffixes: str = ""  # that make a file data whatever it holds, with spaces between them
    repeats: bool = False  # `read` stops after one save, and another may follow


@cache
def all_kinds() -> list[Kind]:
    """Return the kinds, in the order in which they are tried."""
    own = [import_module(f"{__package__}.readers.{name}") for name in (*_READERS, _LAST)]
    return [kind for module in (*own[:-1], *plugins("files").values(), own[-1]) for kind in module.KINDS]


def kind_of(head: bytes) -> Kind | None:
    """Return the kind that a file's first bytes announce.

    >>> kind_of(b"\\x80\\x04K\\x01.").name, kind_of(b"hello")
    ('pickle', None)
    """
    return next((kind for kind in all_kinds() if kind.starts and kind.starts(head)), None)


def kind_of_folder(names: Set[str]) -> Kind | None:
    """Return the kind of a folder with these files, if it is one source."""
    return next((kind for kind in all_kinds() if kind.marks & names), None)


def read_file(stream: Stream, job: Job) -> Iterator[Any]:
    """Yield the objects of a file of any kind."""
    if job.depth > MAX_WRAPPERS:
        raise past_limit(f"nesting, {MAX_WRAPPERS} layers of compression and archives", "Unpack it first.")
    kind = kind_of(stream.ahead(HEAD)) or all_kinds()[-1]
    job.depth += 1
    yield from kind.read(stream, job)
    while kind.repeats and (head := stream.ahead(HEAD)) not in (b"", b"\n", b"\r\n"):
        *others, pickles, _ = all_kinds()
        kind = next((one for one in others if one.repeats and one.starts and one.starts(head)), pickles)
        yield from kind.read(stream, job)
    job.depth -= 1
