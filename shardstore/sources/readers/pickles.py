"""Pickles: loaded with our own constructors, or with the file's code where that is trusted and needed."""

import io
import pickle
import pickletools
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ...base.library import OnlyCodeKnows, as_dataset, library_named
from ...errors import SourceError
from ..bytestream import Stream
from ..failures import NeedsCode, summary
from ..job import Job
from ..registry import HEAD, Kind
from ..unpickle.unpickler import Unpickler, windows_line_endings
from .others import not_data, unknown

_PROTOCOL = re.compile(rb"\x80[\x02-\x05]").match


def _is_old_pickle(head: bytes) -> bool:
    """Whether these bytes read as the start of a pickle of protocol 0 or 1, which announce nothing."""
    stream, names = io.BytesIO(head), []
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in what is not a pickle after all
            for opcode, _, _ in pickletools.genops(stream):
                names.append(opcode.name)
    except ValueError:
        # Prose can pass for an instruction or two, but a pickler soon remembers what it has made.
        return any(name.endswith("PUT") for name in names[:6]) and (len(names) > 6 or stream.tell() == len(head))
    return len(names) > 2 or (len(names) == 2 and stream.tell() == len(head))


def _read(stream: Stream, job: Job) -> Iterator[Any]:
    yield load_pickle(stream, job)


def _read_unlikely(stream: Stream, job: Job) -> Iterator[Any]:
    if error := not_data(head := stream.ahead(HEAD)):
        raise error
    if b"\r\n" in head and _is_old_pickle(head.replace(b"\r\n", b"\n")):
        raise windows_line_endings()
    try:
        yield load_pickle(stream, job)
    except SourceError:
        raise unknown(head, job.names[-1]) from None


KINDS = [
    Kind(
        "pickle",
        _read,
        lambda head: _PROTOCOL(head) or _is_old_pickle(head),
        suffixes="pkl pickle pckl pck pk pkz pklz p cpkl cloudpickle gpickle pbz2 pgz dill sav bin dat data",
        repeats=True,
    ),
    Kind("unknown", _read_unlikely, repeats=True),  # what no other kind has recognised
]


def load_pickle(stream: Stream, job: Job) -> Any:
    """Return the next pickle's value."""
    job.note("pickle")
    return load_either_way(stream, job, lambda: Unpickler(stream, job).load(), _load_with_its_code)


def load_either_way(stream: Stream, job: Job, safely: Callable[[], Any], with_its_code: Callable[[Stream], Any]) -> Any:
    """Run the file's code if nothing else can load it, or if real objects are wanted and that code is here."""
    if not job.trust:
        return safely()
    with stream.holding() as start:
        needed = False
        try:
            value = safely()
            if not (job.real or _has_own_samples(value)):
                return value
            del value
        except NeedsCode:
            needed = True
        stream.seek(start)
        try:
            value = with_its_code(stream)
        except MemoryError:
            raise
        except Exception as error:  # the file's code may raise anything
            if needed:
                raise SourceError(
                    f"loading it with its own code failed ({summary(error)})",
                    advice="The modules that it names must be importable here, in versions that can read it.",
                ) from error
            stream.seek(start)
            return safely()
    job.is_real = True
    return value


def _has_own_samples(value: Any) -> bool:
    """Whether a value is a dataset whose samples only its file's classes can give."""
    try:
        as_dataset(value)
    except SourceError as error:  # any other fault matters only if it is split
        return isinstance(error, OnlyCodeKnows)
    return False


class OwnLoader(Exception):
    """Raised by a library's `trusted` hook for a pickle that only this function, given a file, can load."""


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("__builtin__", "__main__"):  # dill's name for the script's globals
            return vars(sys.modules["__main__"])
        library = library_named(module)
        return (library and library.trusted(f"{module}.{name}")) or super().find_class(module, name)


def _load_with_its_code(stream: Stream) -> Any:
    start = stream.tell()
    try:
        return _TrustingUnpickler(stream, encoding="latin-1").load()
    except OwnLoader as needed:
        stream.seek(start)
        return load_from_rest(needed.args[0], stream)


def load_from_rest(load: Callable[[io.BytesIO], Any], stream: Stream) -> Any:
    """Call a library's own loader, and leave the stream where that stopped. It must be holding its position."""
    start, rest = stream.tell(), io.BytesIO(stream.read())
    value = load(rest)
    stream.seek(start + rest.tell())
    return value
