"""Immutable standard-library values, as bytes."""

import datetime
import decimal
import fractions
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..base.library import library_named
from ..errors import SourceError
from ..record import Record


class Spelling(NamedTuple):
    """How one type is written. The name is stored, so it never changes."""

    name: str
    write: Callable[[Any], bytes]
    read: Callable[[bytes], Any]


def _text(name: str, write: Callable[[Any], str], read: Callable[[str], Any]) -> Spelling:
    return Spelling(
        name,
        lambda value: write(value).encode("utf-8", "surrogatepass"),
        lambda data: read(data.decode("utf-8", "surrogatepass")),
    )


def _numbers(name: str, cls: type, *attributes: str) -> Spelling:
    return _text(
        name,
        lambda value: " ".join(hex(getattr(value, attribute)) for attribute in attributes),
        lambda text: cls(*(int(word, 16) for word in text.split())),
    )


def standard_zone(zone: Any) -> Any:
    """Return another library's time zone, light or live, as one of the standard library's, and all else as it is."""
    name = zone.__origin__.name if type(zone) is Record else f"{type(zone).__module__}.{type(zone).__name__}"
    library = library_named(name)
    return (library and library.zone(name, getattr(zone, "__dict__", {}))) or zone


def _write_zone(zone: Any) -> str:
    if (zone := standard_zone(zone)) is None:
        return ""
    if type(zone) is zoneinfo.ZoneInfo and zone.key:
        return f"zone {zone.key}"
    if type(zone) is not datetime.timezone:
        raise SourceError(
            f"the time zone {zone!r} cannot be stored", advice="Use datetime.timezone or zoneinfo.ZoneInfo."
        )
    offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
    return " ".join([str(offset // datetime.timedelta(microseconds=1)), *name])


def _read_zone(text: str) -> datetime.tzinfo | None:
    if not text:
        return None
    first, *name = text.split(" ", 1)
    if first == "zone":
        return zoneinfo.ZoneInfo(*name)
    return datetime.timezone(datetime.timedelta(microseconds=int(first)), *name)


def _moment(name: str, cls: Any) -> Spelling:
    def write(value: Any) -> str:
        zone = standard_zone(value.tzinfo)
        if zone is not value.tzinfo and value.utcoffset() not in (None, value.replace(tzinfo=zone).utcoffset()):
            zone = datetime.timezone(value.utcoffset())  # the two libraries disagree, and the instant must stay
        return f"{value.replace(tzinfo=None).isoformat()} {value.fold} {_write_zone(zone)}"

    def read(text: str) -> Any:
        moment, fold, zone = text.split(" ", 2)
        return cls.fromisoformat(moment).replace(fold=int(fold), tzinfo=_read_zone(zone))

    return _text(name, write, read)


def _write_pattern(pattern: re.Pattern[Any]) -> str:
    source = pattern.pattern
    return f"{pattern.flags} s {source}" if isinstance(source, str) else f"{pattern.flags} b {source.decode('latin-1')}"


def _read_pattern(text: str) -> re.Pattern[Any]:
    flags, kind, source = text.split(" ", 2)
    return re.compile(source if kind == "s" else source.encode("latin-1"), int(flags) & ~re.DEBUG)


SPELLINGS: dict[type, Spelling] = {
    str: _text("str", str, str),
    bytes: Spelling("bytes", bytes, bytes),
    bytearray: Spelling("bytearray", bytes, bytearray),
    int: _text("int", hex, lambda text: int(text, 16)),  # those past 64 bits
    range: _numbers("range", range, "start", "stop", "step"),
    type(...): _text("ellipsis", lambda _: "", lambda _: ...),
    np.str_: _text("numpy.str", str.__str__, np.str_),
    np.bytes_: Spelling("numpy.bytes", lambda value: value[:], np.bytes_),
    datetime.date: _text("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.datetime: _moment("datetime", datetime.datetime),
    datetime.time: _moment("time", datetime.time),
    datetime.timedelta: _numbers("timedelta", datetime.timedelta, "days", "seconds", "microseconds"),
    datetime.timezone: _text("timezone", _write_zone, _read_zone),
    zoneinfo.ZoneInfo: _text("zoneinfo", _write_zone, _read_zone),
    decimal.Decimal: _text("decimal", str, decimal.Decimal),
    fractions.Fraction: _numbers("fraction", fractions.Fraction, "numerator", "denominator"),
    uuid.UUID: _text("uuid", str, uuid.UUID),
    re.Pattern: _text("pattern", _write_pattern, _read_pattern),
    pathlib.PosixPath: _text("path", str, pathlib.Path),
    pathlib.PurePosixPath: _text("posixpath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: _text("windowspath", str, pathlib.PureWindowsPath),
}

READERS = {spelling.name: spelling.read for spelling in SPELLINGS.values()}
