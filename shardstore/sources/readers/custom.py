"""The user's own reader, which gets a file's path in place of our decoders."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from ...errors import SourceError
from ...files import is_web, open_file
from ..failures import raised_by
from ..find.listing import key_of
from ..find.search import Source, files_in
from ..job import Job

Reader = Callable[[str], Any]


@contextlib.contextmanager
def _local_path(source: Source, job: Job) -> Iterator[str]:
    """A remote source is downloaded under its own name, by which a reader may tell its kind."""
    if not source.given.is_remote:
        yield source.url
        return
    with tempfile.TemporaryDirectory(prefix="shardstore-") as folder:
        name = source.relative.partition("?")[0].rpartition("/")[2]
        name = unquote(name).replace("/", "_") if is_web(source.url) else name
        top = os.path.join(folder, name if name.strip(".") else "source")
        files = [("", source.location, source.size)] if source.kind == "file" else files_in(source)
        for below, location, size in files:
            path = os.path.join(top, *(part for part in below.split("/") if part.strip(".")))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open_file(location, size, None if below else job.on_read) as remote, open(path, "wb") as local:
                shutil.copyfileobj(remote, local)
        yield top


def read_with(reader: Reader, source: Source, job: Job) -> Iterator[Any]:
    """Yield what a reader yields for a source."""
    with _local_path(source, job) as path:
        try:
            objects = reader(path)
            # Iterating one object would give its keys or its rows, and they would pass for objects.
            if isinstance(objects, Iterator | list):
                yield from objects
                return
        except MemoryError:
            raise
        except Exception as error:
            failure = raised_by("the reader", error)
            is_found = key_of(source.given.url) != source.key
            advice = 'It gets every file of a folder. To leave this one out, give a glob, such as "clips/*.wav".'
            raise SourceError(failure.cause, advice=advice if is_found else "") from error
        raise SourceError(
            f"the reader returned one {type(objects).__name__}",
            advice="It must yield the file's objects: write `yield`.",
        )
