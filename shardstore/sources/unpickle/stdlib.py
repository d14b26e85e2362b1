"""Constructors for the builtins and the standard library."""

import datetime
import decimal
import fractions
import pathlib
import re
import uuid
import warnings
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from ...base.limits import MAX_DIGITS, MAX_HEADER, MAX_NAME, past_limit
from ...errors import SourceError
from ...record import METHOD, Placeholder, Record
from ...tree.plain import standard_zone
from ..failures import damaged, exactly, members, needs_code, rejecting
from .by_value import is_code
from .standins import Finisher, Load, Maker, as_bytes, class_name, under

_BASES = {f"builtins.{cls.__name__}": cls for cls in (tuple, int, float, complex, str, bytes, frozenset, list, dict)}
# A C long of 4 bytes, as on Windows, by an array's type code and machine format. Read here, two would become one.
_SHORT_LONGS = {("l", 8): "i", ("L", 6): "I"}


def _mapping(cls: type) -> Maker:
    def make(load: Load, items: Any = ()) -> Any:
        if type(items) is tuple and not items:
            return cls()
        flat: list[Any] = []
        for key, value in map(members, items.items() if type(items) is dict else members(items)):
            flat += key, value
        return load.set_items(cls(), flat)

    return make


def _defaultdict(load: Load, factory: Any = None) -> Any:
    mapping: defaultdict[Any, Any] = defaultdict()
    mapping.default_factory = factory  # unlike the constructor, this takes a stand-in that cannot be called
    return mapping


def _plain(cls: Callable[..., Any], *args: Any) -> Any:
    """Call a class of the standard library that only checks and keeps its arguments."""
    with rejecting(f"a {cls.__name__}", TypeError):
        return cls(*args)


def _encode(load: Load, text: Any = "", encoding: Any = "latin1") -> bytes:
    """Protocols 0 to 2 spell bytes as text. Any other codec's name would import a module."""
    if type(text) is list:
        return bytes(exactly(byte, int) for byte in members(text))
    if exactly(encoding, str) not in ("latin1", "latin-1"):
        raise needs_code(f"the codec {encoding}")
    return bytes(as_bytes(text))


def _numbers(cls: Callable[..., Any], *types: type) -> Maker:
    def make(load: Load, *args: Any) -> Any:
        for arg in args:
            if type(arg) not in types:
                raise damaged(f"{cls.__name__} is given something other than a number")
            if type(arg) is int and arg.bit_length() > 4 * MAX_DIGITS:
                raise past_limit(f"the digits of a number, {MAX_DIGITS:,}")
        return _plain(cls, *args)

    return make


def _text(value: Any, limit: int) -> str:
    if len(exactly(value, str)) > limit:
        raise past_limit(f"the text of a number, name or pattern, {limit:,} characters")
    return value


def _fraction(load: Load, *args: Any) -> Any:
    if len(args) == 1:  # as text, which Fraction would also take with a huge exponent
        args = tuple(map(int, _text(args[0], MAX_DIGITS).split("/")))
    return _numbers(fractions.Fraction, int)(load, *args)


def _path(cls: type) -> Maker:
    return lambda load, *parts: cls(*(_text(part, MAX_HEADER) for part in members(parts)))


def _pattern(load: Load, pattern: Any, flags: Any) -> Any:
    _text(pattern.decode("latin-1") if type(pattern) is bytes else pattern, MAX_HEADER)
    with warnings.catch_warnings(action="ignore"), rejecting("a regular expression", re.error):
        return re.compile(pattern, exactly(flags, int) & ~re.DEBUG)


def _zone(load: Load, key: Any, cached: Any = None) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo.no_cache(_text(key, MAX_NAME))
    except zoneinfo.ZoneInfoNotFoundError:
        raise SourceError(
            f"its time zone {key} is not known on this machine", advice="Install the tzdata package."
        ) from None


def _pytz_zone(load: Load, key: Any, offset: Any = None, saving: Any = None, name: Any = None) -> Any:
    zone = _zone(load, key)
    if offset is not None:
        load.notes[id(zone)] = (
            zone,
            datetime.timezone(datetime.timedelta(seconds=exactly(offset, int)), exactly(name, str)),
        )
    return zone


def time_zone(zone: Any) -> Any:
    """Check a tzinfo argument."""
    if type(zone := standard_zone(zone)) is Record:
        raise needs_code(zone.__origin__.name)
    return zone if zone is None or type(zone) is zoneinfo.ZoneInfo else exactly(zone, datetime.timezone)


def _moment(cls: Any) -> Maker:
    def make(load: Load, *args: Any) -> Any:
        if type(args[0]) is int:
            return _plain(cls, *(arg if type(arg) is int else time_zone(arg) for arg in args[:8]))
        value = _plain(cls, bytes(as_bytes(args[0])[:11]), *map(time_zone, args[1:2]))
        cls.fromisoformat(value.isoformat())  # the constructor does not check packed fields
        # In a skipped hour, and after dateutil's tables end, only that library can tell the instant.
        named = cls is datetime.datetime and type(value.tzinfo) is zoneinfo.ZoneInfo and type(args[-1]) is Record
        if named and (value.year > 2037 or value.replace(fold=0).utcoffset() < value.replace(fold=1).utcoffset()):
            raise needs_code(args[-1].__origin__.name)
        if len(args) < 2 or id(args[1]) not in load.notes:
            return value
        # A pytz zone carries the offset that it had, where zoneinfo works it out. The instant must stay.
        fixed = load.notes[id(args[1])][1]
        choices = (value, value.replace(fold=1))
        return next((one for one in choices if one.utcoffset() == fixed.utcoffset(None)), value.replace(tzinfo=fixed))

    return make


def _getattr(load: Load, owner: Any, name: Any, default: Any = None) -> Any:
    """An attribute of a class is one more name: a method, a nested class or a member of an enum."""
    if type(owner) is Placeholder:
        return load.named(f"{owner.stored_name}.{exactly(name, str)}")
    if is_code(owner):
        return owner
    if type(owner) is Record and default is None:  # how pickle saves a bound method
        return load.record(METHOD, "call", (owner, exactly(name, str)))
    raise needs_code("builtins.getattr")


def _reconstruct(load: Load, cls: Any, base: Any, content: Any) -> Record:
    """How protocols 0 and 1 make an instance."""
    if class_name(base) == "builtins.object":
        return load.record(class_name(cls), "new", ())
    builtin = _BASES.get(class_name(base))
    if builtin is None:
        raise needs_code(class_name(cls))
    exactly(content, builtin)
    if builtin not in (list, dict):
        return load.record(class_name(cls), builtin.__name__, (content,))
    record = load.record(class_name(cls), "new", ())
    record.__origin__.items = content.copy()
    return record


def cython_object(load: Load, cls: Any, checksum: Any, state: Any) -> Any:
    """How Cython's classes are made."""
    record = load.new(cls, ())
    return record if state is None else load.build(record, state)


def _array(load: Load, cls: Any, typecode: Any, machine_format: Any, content: Any) -> Record:
    if exactly(machine_format, int) > 1 and machine_format % 2:  # big-endian
        raise needs_code("array._array_reconstructor")
    typecode = _SHORT_LONGS.get((exactly(typecode, str), machine_format), typecode)
    return load.record(class_name(cls), "call", (typecode, exactly(content, bytes)))


def _uuid(load: Load, record: Record, state: Any) -> uuid.UUID:
    return uuid.UUID(int=exactly(exactly(state, dict)["int"], int))


MAKERS: dict[str, Maker] = {
    "_codecs.encode": _encode,
    "array._array_reconstructor": _array,
    "builtins.bytearray": lambda load, text="", encoding="latin1": bytearray(_encode(load, text, encoding)),
    "builtins.bytes": _encode,
    "builtins.complex": _numbers(complex, float, int),
    "builtins.dict": _mapping(dict),
    "builtins.frozenset": lambda load, items=(): frozenset(load.keys(members(items))),
    "builtins.getattr": _getattr,
    "builtins.list": lambda load, items=(): list(members(items)),
    "builtins.object": lambda load: load.record("builtins.object", "new", ()),
    "builtins.range": _numbers(range, int),
    "builtins.set": lambda load, items=(): set(load.keys(members(items))),
    "builtins.slice": lambda load, *args: _plain(slice, *args),
    "builtins.tuple": lambda load, items=(): tuple(members(items)),
    "builtins.type": lambda load, value: (
        load.named("builtins.NoneType") if value is None else load.refuse("builtins.type")
    ),
    "collections.Counter": _mapping(Counter),
    "collections.OrderedDict": _mapping(OrderedDict),
    "collections.defaultdict": _defaultdict,
    "collections.deque": lambda load, items=(), maxlen=None: _plain(deque, members(items), maxlen),
    "copyreg.__newobj__": lambda load, cls, *args: load.new(cls, args),
    "copyreg.__newobj_ex__": lambda load, cls, args, kwargs: load.new(cls, args, kwargs),
    "copyreg._reconstructor": _reconstruct,
    "datetime.date": _moment(datetime.date),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.time": _moment(datetime.time),
    "datetime.timedelta": _numbers(datetime.timedelta, int),
    "datetime.timezone": lambda load, *args: _plain(datetime.timezone, *args),
    "decimal.Decimal": lambda load, text: decimal.Decimal(_text(text, MAX_DIGITS)),
    "fractions.Fraction": _fraction,
    "pytz.FixedOffset": lambda load, minutes: datetime.timezone(datetime.timedelta(minutes=exactly(minutes, int))),
    "pytz._UTC": lambda load: datetime.UTC,
    "pytz._p": _pytz_zone,
    "re._compile": _pattern,
    "zoneinfo.ZoneInfo._unpickle": _zone,
    **under(
        "pathlib pathlib._local",
        {
            "Path": _path(pathlib.PosixPath),
            "PosixPath": _path(pathlib.PosixPath),
            "PurePosixPath": _path(pathlib.PurePosixPath),
            "PureWindowsPath": _path(pathlib.PureWindowsPath),
            "WindowsPath": _path(pathlib.PureWindowsPath),
        },
    ),
}
FINISHERS: dict[str, Finisher] = {"uuid.UUID": _uuid}
CONSTANTS: dict[str, Callable[[], Any]] = {"builtins.Ellipsis": lambda: ...}
# Classes that only hold their arguments, and so may become Records.
PASSIVE = frozenset(
    {
        "argparse.Namespace",
        "array.array",
        "functools.partial",
        "ipaddress.IPv4Address",
        "ipaddress.IPv6Address",
        "operator.attrgetter",
        "operator.itemgetter",
        "random.Random",
        "time.struct_time",
        "types.SimpleNamespace",
    }
)
