"""What a failed request means, whichever library made it, and how it is reported without credentials."""

import errno
import ftplib
from collections.abc import Iterator

from ..errors import ShardstoreError
from .location import Location


class RemoteError(ShardstoreError, OSError):
    """A server cannot be reached, or keeps failing."""


class RefusedError(RemoteError, PermissionError):
    """A server refuses access."""


class ShortReply(Exception):
    """Fewer bytes came than the file has."""


class StatusError(Exception):
    """A server answered with an HTTP error."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of aiohttp, botocore, fsspec or ours."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        if isinstance(status := status or getattr(cause, "status", None), int):
            return status
        if type(cause).__module__.startswith("gcsfs") and isinstance(status := getattr(cause, "code", None), int):
            return status
        if type(cause) is OSError and str(cause).startswith("Forbidden: "):  # gcsfs again
            return 403
    return None


def is_transient(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if _is_refusal(error):
        return False
    if (status := status_of(error) or 0) >= 400:
        timed_out = status == 400 and any("RequestTimeout" in str(cause) for cause in _causes(error))
        return status in (408, 409, 429) or (status >= 500 and status != 501) or timed_out
    if isinstance(error, FileNotFoundError):
        # fsspec's HTTP says so of any failure, and keeps the real one as its cause.
        absent = FileNotFoundError | LookupError | StopIteration | ftplib.error_perm
        return error.__cause__ is not None and not isinstance(error.__cause__, absent)
    final = (FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
    return not isinstance(error, (*final, ValueError, TypeError)) and "Param" not in type(error).__name__


def _is_refusal(error: Exception) -> bool:
    named = any(word in type(error).__name__ for word in ("Credential", "Authentication"))  # botocore's, paramiko's
    at_login = isinstance(error, ftplib.error_perm) and str(error).startswith("530")
    return named or at_login or isinstance(error, PermissionError) or status_of(error) in (401, 403)


def summary(error: BaseException, location: Location) -> str:
    """Return another library's error in a few words."""
    return f"{type(error).__name__}: {location.without_secrets(str(error))}"[:300]


def reported(error: Exception, location: Location, url: str, attempts: int = 1) -> OSError:
    """Return what to raise in place of a library's error. Do so outside the handler: that may hold credentials."""
    status, refused = status_of(error), _is_refusal(error)
    if isinstance(error, FileExistsError) or status == 412:
        return FileExistsError(errno.EEXIST, "It exists", url)
    if (isinstance(error, FileNotFoundError) or status == 404) and not refused and not is_transient(error):
        return FileNotFoundError(errno.ENOENT, "No such object or bucket", url)
    detail = f"{f'HTTP {status}, ' if status else ''}{summary([*_causes(error)][-1], location)}"
    if refused:
        return RefusedError(
            f"access was refused ({detail})", place=url, advice="Check the credentials and storage_options."
        )
    tries = f" {attempts} times" if attempts > 1 else ""
    return RemoteError(
        f"the request failed{tries} ({detail})", place=url, advice="Check the URL, the network and the server."
    )
