"""Loading one pickled object: with our own constructors, or with the file's code where that is trusted and needed."""

from collections.abc import Callable
from typing import Any

from ...base.library import OnlyCodeKnows, as_dataset
from ...errors import SourceError
from ...libraries.torch import files as torchfile
from ...libraries.torch.storages import MAGIC_NUMBER
from ..failures import NeedsCode
from ..job import Job
from ..stream import Reader
from ..unpickle.machine import Unpickler
from . import trusted
from .zips import Zip


def _load_safely(reader: Reader, job: Job, found: list[str]) -> Any:
    value = Unpickler(reader, job).load()
    if type(value) is int and value == MAGIC_NUMBER:
        found.append("torch")
        return torchfile.load_legacy(reader, job)
    job.note("pickle")
    return value


def load_pickle(reader: Reader, job: Job) -> Any:
    """Return the next pickle's value, or that of the legacy torch file that it starts."""
    found: list[str] = []
    if not job.trust:
        return _load_safely(reader, job, found)
    with reader.holding() as start:

        def safely() -> Any:
            reader.seek(start)
            return _load_safely(reader, job, found)

        def with_its_code() -> Any:
            reader.seek(start)
            return trusted.load_torch(reader) if found else trusted.load_pickle(reader)

        return _load_either_way(job, safely, with_its_code)


def _load_either_way(job: Job, safely: Callable[[], Any], with_its_code: Callable[[], Any]) -> Any:
    """Run the file's code if nothing else can load it, or if real objects are wanted and that code is here."""
    needed = False
    try:
        value = safely()
        if not (job.trust and (job.real or _has_own_samples(value))):
            return value
        del value
    except NeedsCode:
        if not job.trust:
            raise
        needed = True
    try:
        value = with_its_code()
    except SourceError:
        if needed:
            raise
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


def load_torch_zip(archive: Zip, root: str, job: Job) -> Any:
    """Return the value of a zip that torch.save wrote."""

    def with_its_code() -> Any:
        archive.reader.seek(0)
        return trusted.load_torch(archive.reader)

    return _load_either_way(job, lambda: torchfile.load_zipped(archive, root, job), with_its_code)
