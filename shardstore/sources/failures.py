"""The ways in which reading a source fails, and their wording."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

from ..base.library import all_libraries
from ..base.limits import out_of_memory, past_limit
from ..errors import ShardstoreError, SourceError, amended, printable
from ..files import without_credentials

T = TypeVar("T")

_MAX_MESSAGE = 300  # of a library's message that is passed on
RESTORE = "Copy or make it again."
OWN_READER = "Pass a function that yields its objects as reader= (--reader), or leave it out by naming the other files."
NO_DATA = "Check that it is the right one."


class NeedsCode(SourceError):
    """Only code that the file names can rebuild its data."""


class Damaged(SourceError):
    """A file's bytes make no sense as the kind that it starts as."""


def needs_code(name: str) -> NeedsCode:
    """Return the error for a global that would have to be run."""
    advice = "If you trust the file as you would a program, pass trust=True (--trust) to load it with its own code."
    hints = (hint for one in all_libraries() for start, hint in one.unstorable.items() if name.startswith(start))
    if hint := next(hints, None):
        advice = (
            "Such a value cannot be stored as it is. If you trust the file as you would a program, pass trust=True "
            f"(--trust) with a transform= (--transform) that {hint}."
        )
    package, dot, _ = name.partition(".")
    if dot and package.isidentifier() and package not in sys.modules and find_spec(package) is None:
        advice = f"{package} is not installed here. Install it, or convert where it is. Then: {advice}"
    return NeedsCode(
        f"rebuilding it means running {name[:_MAX_MESSAGE]}, and shardstore runs no code that a file names",
        advice=advice,
    )


def raised_by(what: str, error: Exception) -> SourceError:
    """Return the error for the user's own function. The command line shows no traceback, so its line is named."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    place = f" (line {frames[0].lineno} of {frames[0].filename})" if frames else ""
    return SourceError(f"{what} raised {type(error).__name__}: {error}{place}")


def cut_short() -> SourceError:
    """Return the error for data that ends too soon."""
    return Damaged("it ends in the middle of its data: it is truncated or damaged", advice=RESTORE)


def damaged(cause: str) -> SourceError:
    """Return the error for data that makes no sense."""
    return Damaged(f"it is damaged: {cause}", advice=RESTORE)


def _type_name(cls: type) -> str:
    return "another kind of object" if cls.__module__.startswith("shardstore") else cls.__name__


def exactly(value: Any, cls: type[T]) -> T:
    """Check the type of a value from a file, before anything hashes, prints or computes with it."""
    if type(value) is not cls:
        raise damaged(f"found {_type_name(type(value))} where {_type_name(cls)} belongs")
    return value


def members(items: Any) -> Any:
    """Check a collection from a file."""
    if type(items) not in (list, tuple, set, frozenset):
        raise damaged(f"found {type(items).__name__} where a collection belongs")
    return items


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
    text = without_credentials(text[: 20 * _MAX_MESSAGE])
    return f"{type(error).__name__}: {' '.join(text.split())[:_MAX_MESSAGE]}".rstrip(": .")


def unreadable(error: BaseException) -> SourceError:
    """Return the error for a failure of the disk or the network."""
    return SourceError(
        f"it cannot be read ({summary(error)})", advice="Check its path, its permissions and the connection."
    )


@contextmanager
def rejecting(what: str, *errors: type[Exception]) -> Iterator[None]:
    """Hand a part of a file to another library's parser, which raises these errors for one that it cannot take."""
    try:
        yield
    except (ShardstoreError, MemoryError, RecursionError):
        raise
    except errors as error:
        raise damaged(f"{what} cannot be decoded ({summary(error)})") from None


@contextmanager
def located(name: str) -> Iterator[None]:
    """Say where an error is. One that no decoder has raised on purpose is our own fault, and keeps its traceback."""
    try:
        yield
    except ShardstoreError as error:
        raise amended(error, place=name, kind=SourceError) from error.__cause__
    except MemoryError:
        raise amended(out_of_memory(), place=name) from None
    except RecursionError:
        raise amended(past_limit("nesting", "Save it in a flatter form."), place=name) from None
    except OSError as error:
        raise amended(unreadable(error), place=name) from None
    except Exception as error:
        error.add_note(printable(f"shardstore failed while reading {name}. This is a fault in shardstore."))
        raise
