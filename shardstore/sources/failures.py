"""The ways in which reading a source fails, and their wording."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ..errors import ShardstoreError, SourceError, amended
from ..files import without_credentials
from .limits import MAX_MESSAGE

T = TypeVar("T")

RESTORE = "Copy or make it again."
NO_DATA = "Check that it is the right one."


class NeedsCode(SourceError):
    """Only code that the file names can rebuild its data."""


def needs_code(name: str) -> NeedsCode:
    """Return the error for a global that would have to be run."""
    return NeedsCode(
        f"rebuilding it means running {name[:MAX_MESSAGE]}, and shardstore runs no code that a file names",
        advice="If you trust the file as you would a program, pass trust=True (--trust) to load it with its own code.",
    )


def cut_short() -> SourceError:
    """Return the error for data that ends too soon."""
    return SourceError("it ends in the middle of its data: it is truncated or damaged", advice=RESTORE)


def damaged(cause: str) -> SourceError:
    """Return the error for data that makes no sense."""
    return SourceError(f"it is damaged: {cause}", advice=RESTORE)


def exactly(value: Any, cls: type[T]) -> T:
    """Check the type of a value from a file, before anything hashes, prints or computes with it."""
    if type(value) is not cls:
        raise damaged(f"found {type(value).__name__} where {cls.__name__} belongs")
    return value


def counts(values: Any) -> tuple[int, ...]:
    """Check a shape, or another short sequence of sizes."""
    if type(values) not in (tuple, list) or len(values) > 64:
        raise damaged("a shape is not a short sequence")
    for value in values:
        if type(value) is not int or not 0 <= value < 2**63:
            raise damaged("a shape holds something other than a size")
    return tuple(values)


def summary(error: BaseException) -> str:
    """Return another library's error as one short line, without the secrets that a URL in it may hold."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    text = without_credentials(text[: 20 * MAX_MESSAGE])
    return f"{type(error).__name__}: {' '.join(text.split())[:MAX_MESSAGE]}".rstrip(": .")


def unreadable(error: BaseException) -> SourceError:
    """Return the error for a failure of the disk or the network."""
    return SourceError(
        f"it cannot be read ({summary(error)})", advice="Check its path, its permissions and the connection."
    )


@contextmanager
def located(name: str) -> Iterator[None]:
    """Turn every failure into a SourceError that starts with this name."""
    try:
        yield
    except ShardstoreError as error:
        raise amended(error, place=name, kind=SourceError) from error.__cause__
    except MemoryError:
        raise SourceError(
            "there is not enough memory to read it", place=name, advice="Use fewer workers, or smaller files."
        ) from None
    except RecursionError:
        raise SourceError("it is nested too deeply to read", place=name, advice="Save it in a flatter form.") from None
    except OSError as error:
        raise amended(unreadable(error), place=name) from None
    except Exception as error:
        # Damage can put any value anywhere, so every exception in a decoder means the same.
        trace = "".join(traceback.format_exception(error))
        cause = error if without_credentials(trace) == trace else None
        raise amended(damaged(summary(error)), place=name) from cause
