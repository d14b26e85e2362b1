"""Reporting a bad file of a store."""

import contextlib
import zlib
from collections.abc import Iterator

from ..errors import CorruptStoreError
from ..files import Folder

# What malformed JSON or numbers raise on their way through a parser.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, SyntaxError, zlib.error)


def damaged(folder: Folder, name: str, cause: object) -> CorruptStoreError:
    """Return the error for a bad file of a store."""
    return CorruptStoreError(
        f"{folder.locate(name)} is damaged: {cause}",
        advice="Restore it or convert again; `shardstore verify` lists every bad file. If the store was overwritten "
        "while open, open it again.",
    )


@contextlib.contextmanager
def checking(folder: Folder, name: str) -> Iterator[None]:
    """Report a missing or malformed file as damage."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise damaged(folder, name, "it is missing") from error
    except MALFORMED as error:
        raise damaged(folder, name, error if type(error) is ValueError else f"it is malformed ({error!r})") from error
