"""From a source to the objects in it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from ..errors import SourceError
from ..files import open_file
from .bytestream import Stream
from .failures import OWN_READER, Damaged, located
from .find.search import Source
from .job import Job
from .readers.custom import read_with
from .registry import all_kinds, read_file


def read_objects(source: Source, job: Job) -> Iterator[Any]:
    """Yield a source's objects one at a time. What is wrong with it is a SourceError that names it."""
    job.names = (source.name,)
    with located(source.name), ExitStack() as stack:
        if source.is_store:
            raise SourceError("it is a store already", advice="Read it with shardstore.open, or see `shardstore info`.")
        if job.reader is not None:
            yield from read_with(job.reader, source, job)
            return
        if source.kind == "file":
            file = stack.enter_context(open_file(source.location, source.size, job.on_read))
            size = file.seek(0, os.SEEK_END)  # a web server may not have told it
            file.seek(0)
            objects = _read(Stream(file, size), job)
        else:
            objects = next(kind for kind in all_kinds() if kind.name == source.kind).read(source, job)
        # An object passes through a list, so that no variable keeps it alive while the next is read.
        while passing := list(islice(objects, 1)):
            yield job.finish(passing.pop())


def _read(stream: Stream, job: Job) -> Iterator[Any]:
    try:
        yield from read_file(stream, job)
    except Damaged:
        # Raw numbers can start as anything does, and these names promise nothing.
        if not job.names[0].lower().endswith((".bin", ".dat", ".data", ".raw")):
            raise
        raise SourceError(
            "it starts as a pickle or a compressed file does, but cannot be read as one, and may be raw numbers",
            advice=f"If it was cut short, copy it again. Otherwise: {OWN_READER}",
        ) from None
