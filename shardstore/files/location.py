"""A URL with its storage_options. Their credentials go to worker processes and copies, and into no other pickle."""

import io
import os
import re
import uuid
from collections import ChainMap
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any
from urllib.parse import unquote

from .urls import PathLike, check_password, credentials_in, is_remote, shown, without_credentials

# Any other text may be a secret: each filesystem has its own names for them, and a header can have any name.
_PUBLIC = frozenset(
    "endpoint_url region_name profile profile_name signature_version addressing_style mode verify acl ACL "  # noqa: SIM905
    "StorageClass ServerSideEncryption default_cache_type project default_location account_name host username "
    "key_filename timeout cache_storage target_protocol User-Agent".split()
)
_SECRET = re.compile(r"key|secret|token|pass|auth|^pin$", re.IGNORECASE)
_WAYS_TO_SIGN_IN = ("anon", "google_default", "cache", "cloud")  # what gcsfs takes in place of a token

# Those that were pickled, by a random ticket that the pickle holds. So this process and its copies can load it whole.
_pickled: dict[str, "Location"] = {}


class Location:
    """A path or URL with its options. If it was loaded from a pickle without its credentials, `lost` names them."""

    def __init__(
        self, url: PathLike, storage_options: Mapping[str, Any] | None = None, lost: tuple[str, ...] = ()
    ) -> None:
        if not isinstance(url, str | os.PathLike):
            raise TypeError(f"a location must be a path or a URL, not {type(url).__name__}")
        if not isinstance(storage_options, Mapping | None):  # it may hold a secret, so it is not repeated
            raise TypeError('storage_options must be a dict, such as {"anon": True}')
        self.url, self.options, self.lost = os.fspath(url), dict(storage_options or {}), lost
        if not self.url:
            raise ValueError("a path or URL must not be empty")
        self.is_remote = is_remote(self.url)
        if not self.is_remote and is_remote(bare := re.sub(r"^[\s\ufeff\u200b'\"]+", "", self.url)):
            raise ValueError(f"{shown(bare)!r} has a blank or a quote before its protocol. Remove it.")
        if self.is_remote:
            check_password(self.url)
        self._ticket = ""

    def __repr__(self) -> str:
        return f"Location({shown(self.url)!r})"

    def at(self, url: str) -> "Location":
        """Return another path or URL with the same options."""
        return Location(url, self.options, self.lost)

    def __reduce__(self) -> tuple[Any, ...]:
        secrets = dict(_secret_options(self.options))
        names = (*map(".".join, secrets), *["the URL's password or query"] * bool(credentials_in(self.url)))
        if not names:
            return _load, (self._ticket, self.url, self.options, self.lost)
        return _load, (self._keep(), shown(self.url), _public_options(self.options), names)

    def _keep(self, ticket: str = "") -> str:
        self._ticket = self._ticket or ticket or uuid.uuid4().hex
        _pickled[self._ticket] = self
        return self._ticket

    def without_secrets(self, text: str) -> str:
        """Return another library's text without these credentials."""
        given = [*credentials_in(self.url), *(t for _, value in _secret_options(self.options) for t in _texts(value))]
        forms = {form for one in given for form in (one, unquote(one), repr(one)[1:-1], *one.split()[-1:])}
        for secret in sorted(forms, key=len, reverse=True):
            # A short one would match inside of any word.
            pattern = re.escape(secret) if len(secret) > 3 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text) if secret else text
        return without_credentials(text)


def _is_public(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return True
    if isinstance(value, int | float):
        return not _SECRET.search(name)
    if name == "token" and value in _WAYS_TO_SIGN_IN:
        return True
    return name in _PUBLIC and not any(map(credentials_in, _texts(value)))


def _secret_options(options: Mapping[Any, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value, (*above, str(name)))
        elif not _is_public(str(name), value):
            yield (*above, str(name)), value


def _public_options(options: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        name: _public_options(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if isinstance(value, Mapping) or _is_public(str(name), value)
    }


def _texts(value: Any) -> list[str]:
    if isinstance(value, list | tuple):  # a name and a password, or headers as pairs
        return [text for item in value for text in _texts(item)]
    return [value.decode("latin-1") if isinstance(value, bytes) else str(value)]


def _load(ticket: str, url: str, options: dict[str, Any], lost: tuple[str, ...]) -> Location:
    """Pickles name this function, so it keeps its name and place."""
    if ticket in _pickled:
        return _pickled[ticket]
    location = Location(url, options, lost)
    location._ticket = ticket  # back in the process that has the credentials, it finds them again
    return location


def _for_worker(location: Location) -> tuple[Any, ...]:
    if location.lost:
        return location.__reduce__()
    return _in_worker, (location._keep(), location.url, location.options)


def _in_worker(ticket: str, url: str, options: dict[str, Any]) -> Location:
    location = Location(url, options)
    location._keep(ticket)
    return location


ForkingPickler.register(Location, _for_worker)  # multiprocessing's, and so torch's, way to another process


def dumps_for_worker(value: Any) -> bytes:
    """Return `cloudpickle.dumps(value)`, with the credentials of any store in it. It must never reach a file."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = ChainMap({Location: _for_worker}, cloudpickle.Pickler.dispatch_table)  # noqa: RUF012

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
