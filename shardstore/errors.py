"""The exceptions that shardstore raises."""

import pickle
import traceback
from typing import Any


def printable(*lines: str) -> str:
    r"""Join lines, with the control codes in each escaped, so that a name cannot start a line or steer a terminal.

    >>> print(printable("a\x1b[2J\nb", "c"))
    a\x1b[2J\nb
    c
    """
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


class ShardstoreError(Exception):
    """Something is wrong with data or with a store. The message says where, why and what to do.

    Each argument is one line of it. A line break inside of one is taken for a part of a name, and is escaped.
    """

    def __init__(self, *lines: str) -> None:
        super().__init__(printable(*lines))

    @property
    def lines(self) -> list[str]:
        """The message, for an error that adds to it."""
        return str(self).split("\n")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.lines), vars(self)


class SourceError(ShardstoreError):
    """A source file or a sample cannot be converted."""


class CorruptStoreError(ShardstoreError):
    """A file of a store is missing, short, altered or swapped."""


class NoStoreError(ShardstoreError, FileNotFoundError):
    """There is no store at a path."""


class DestinationError(ShardstoreError, FileExistsError):
    """A destination is taken, by other data or by another writer."""


class WriteError(ShardstoreError, OSError):
    """A destination cannot be written: its disk is full, say."""


class MissingExtraError(ShardstoreError, ImportError):
    """An optional package is needed and is not installed."""


def portable_error(error: Exception) -> Exception:
    """Return an error that a worker process can send to its parent, with the traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:  # its constructor takes other arguments than it keeps, say
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(printable("In a shardstore worker process:", *trace.split("\n")))
    return error
