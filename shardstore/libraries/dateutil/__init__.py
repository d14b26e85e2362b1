"""dateutil: its time zones become those of the standard library."""

import datetime
import zoneinfo
from contextlib import suppress
from typing import Any

from ...base.library import Library
from ...errors import SourceError


def _zone(name: str, attributes: dict[str, Any]) -> datetime.tzinfo:
    with suppress(KeyError, TypeError, ValueError, AttributeError, OSError):
        match name.rpartition(".")[2]:
            case "tzutc":
                return datetime.UTC
            case "tzoffset":
                return datetime.timezone(attributes["_offset"], *filter(None, [attributes["_name"]]))
            case "tzlocal" if attributes["_std_offset"] == attributes["_dst_offset"]:
                return datetime.timezone(attributes["_std_offset"])
            case "tzfile":
                return zoneinfo.ZoneInfo(attributes["_filename"].rpartition("zoneinfo/")[2])
    raise SourceError(
        f"its time zone, a {name}, has neither a fixed offset nor a name in the time zone database",
        advice="With trust=True (--trust), convert its times to UTC in transform= (--transform).",
    )


LIBRARY = Library(zone=_zone)
