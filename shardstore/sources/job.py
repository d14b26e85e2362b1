"""The options of reading one source, and where that has come to."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.values import PIECE_BYTES
from ..tree.rebuild import materialize
from .failures import located


class Skipped(NamedTuple):
    """A file or an archive member that was left out."""

    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"


@dataclass
class Survey:
    """What `peek` learns on the way. The dicts are ordered sets."""

    kinds: dict[str, None] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)
    refused: dict[str, None] = field(default_factory=dict)  # the names that only trust=True would run


@dataclass
class Job:
    """How to read a source. Objects are light trees, but for those that `trust` or `real` make otherwise."""

    trust: bool = False  # an object that needs its file's code is loaded with it
    piecewise: bool = False  # large arrays come as consecutive pieces of rows
    real: bool = False  # as for a transform: no object is light, and with `trust` its own classes load it if they can
    reader: Callable[[str], Any] | None = None  # the user's, in place of all our kinds
    fields: Collection[str] = ()  # if any, nothing else of an object is going to be used
    room: int | None = None  # on the disk, for its samples
    survey: Survey | None = None  # what needs the file's code becomes a stand-in, and large arrays take no memory
    on_skip: Callable[[Skipped], None] = lambda skipped: None  # hears of the clutter in archives
    on_read: Callable[[int, bytes], None] | None = None  # hears of a remote file's bytes, with their offsets
    on_member: Callable[[str], None] = lambda member: None  # hears of the archive member that comes next

    names: tuple[str, ...] = ()  # the source, then the members that lead to the current one
    depth: int = 0  # the layers of compression and archives around it
    is_real: bool = False  # whether the value that was just loaded has nothing light in it

    def finish(self, value: Any) -> Any:
        """Return the value that was just loaded, as it is wanted: light or real."""
        is_real, self.is_real = self.is_real, False
        # Rebuilding what the file's own code loaded would turn its objects into Records.
        return materialize(value) if self.real and not is_real else value

    def wanted(self, names: set[str]) -> set[str]:
        """Return which of a file's named arrays to read."""
        return set(self.fields) if self.fields and names.issuperset(self.fields) else names

    def note(self, kind: str) -> None:
        if self.survey:
            self.survey.kinds[kind] = None

    @contextmanager
    def inside(self, member: str) -> Iterator[None]:
        """Read an archive's member."""
        self.names += (member,)
        self.on_member(": ".join(self.names[1:]))
        with located(member):
            yield
        self.names = self.names[:-1]

    def skip(self, member: str, reason: str) -> None:
        self.on_skip(Skipped(": ".join((*self.names, member)), reason))


def piece_bounds(rows: int, row_bytes: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Cut rows into the pieces that are read at a time."""
    step = max(1, PIECE_BYTES // max(1, row_bytes) // multiple) * multiple
    return ((start, min(rows, start + step)) for start in range(0, rows, step))
