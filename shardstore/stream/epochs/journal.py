"""What datasets and their copies in a torch DataLoader's workers tell one another.

All append to one nameless file and read it in the same order, so they agree without a lock, which a killed worker
could keep. One file serves all the datasets of a process.
"""

import fcntl
import functools
import os
import pickle
import struct
import tempfile
from collections.abc import Iterator
from multiprocessing.reduction import DupFd
from typing import Any

_HEADER = struct.Struct("<QI")  # whose event it is, and its length


class Journal:
    """It can be inherited by a fork, or pickled for a process that is being spawned."""

    def __init__(self, descriptor: int, inherited: int = 0) -> None:
        self._descriptor = descriptor
        self.inherited = inherited  # the size when the last process was started

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._descriptor), self.size())

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def append(self, topic: int, event: tuple[Any, ...]) -> None:
        body = pickle.dumps(event)
        record = _HEADER.pack(topic, len(body)) + body
        if os.write(self._descriptor, record) < len(record):
            raise OSError(f"{tempfile.gettempdir()} is full, so a ShardDataset cannot tell its workers the epoch")

    def read(self, topic: int, start: int, stop: int) -> Iterator[tuple[int, tuple[Any, ...] | None]]:
        """Yield where each whole record ends, with its event if it is of this topic."""
        data, offset = os.pread(self._descriptor, stop - start, start), 0
        while (body := offset + _HEADER.size) <= len(data):
            whose, length = _HEADER.unpack_from(data, offset)
            if (offset := body + length) <= len(data):
                yield start + offset, pickle.loads(data[body:offset]) if whose == topic else None


def _received(descriptor: Any, size: int) -> Journal:
    return Journal(descriptor.detach(), size)


@functools.cache
def journal_of(process: int) -> Journal:
    """Return the journal of this process, given its id."""
    with tempfile.TemporaryFile() as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        return Journal(os.dup(file.fileno()))
