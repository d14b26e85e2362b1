"""The exceptions that shardstore raises."""

import pickle
import traceback


def printable(text: str) -> str:
    r"""Escape control codes, so that text from a file cannot steer a terminal. Line breaks stay.

    >>> print(printable("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class ShardstoreError(Exception):
    """Something is wrong with data or with a store. The message says where, why and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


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
    error.add_note(printable(f"In a shardstore worker process:\n{trace}"))
    return error
