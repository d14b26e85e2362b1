"""The exceptions that shardstore raises."""

import pickle
import traceback
from collections.abc import Sequence
from typing import Any


def printable(*lines: str) -> str:
    r"""Join lines, with the control codes in each escaped, so that a name cannot start a line or steer a terminal.

    >>> print(printable("a\x1b[2J\nb", "c"))
    a\x1b[2J\nb
    c
    """
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


class ShardstoreError(Exception):
    """Something is wrong with data or with a store. Its fields are joined into a message only when it is shown.

    Attributes:
        place: Where, from the outside in: a file, then a member or a field.
        cause: What was found.
        advice: The ways out, as whole sentences.
        details: Further lines, such as one for each bad file.

    >>> print(SourceError("it has 3 rows", place=["7.pkl", "y"], advice="Use fields= to leave it out."))
    7.pkl: y: it has 3 rows. Use fields= to leave it out.
    """

    def __init__(
        self, cause: str, *details: str, place: str | Sequence[str] = (), advice: str | Sequence[str] = ()
    ) -> None:
        super().__init__(printable(cause))
        self.place = _parts(place)
        self.cause = cause
        self.advice = _parts(advice)
        self.details = details

    def __str__(self) -> str:
        cause = self.cause if self.cause.endswith((".", ":", "?")) else f"{self.cause}."
        return printable(" ".join([": ".join([*self.place, cause]), *self.advice]), *self.details)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause,), vars(self)


def _parts(text: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, [text] if isinstance(text, str) else text))


def amended(
    error: ShardstoreError,
    *details: str,
    place: str | Sequence[str] = (),
    advice: str = "",
    kind: type[ShardstoreError] | None = None,
) -> ShardstoreError:
    """Return an error with what only a caller knows: a place around its own, more advice, or more lines."""
    return (kind or type(error))(
        error.cause, *error.details, *details, place=(*_parts(place), *error.place), advice=(*error.advice, advice)
    )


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
