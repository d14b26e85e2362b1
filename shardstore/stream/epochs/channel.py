"""What the loop over a DataLoader and that loader's workers tell one another."""

import fcntl
import os
import pickle
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

from .cursor import Cursor


class Channel:
    """All append to one nameless file. It needs no lock, which a killed worker could keep, and is never full.

    It can be inherited by a fork, or pickled for a process that is being spawned.
    """

    def __init__(self, inherited: Any = None) -> None:
        if inherited is None:
            with tempfile.TemporaryFile() as file:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = inherited.detach()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._offset = 0
        # In a worker: the loop's cursors that no dataset has taken yet, and whether it is asking for batches.
        self.cursors: dict[int, Cursor] = {}
        self.is_asking = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (DupFd(self._descriptor),)

    def send(self, *message: Any) -> None:
        line = pickle.dumps(message).hex().encode() + b"\n"
        if os.write(self._descriptor, line) < len(line):
            raise OSError(f"{tempfile.gettempdir()} is full, so a ShardDataset cannot tell its workers the epoch")

    def receive(self) -> list[tuple[Any, ...]]:
        """Return the messages, of any sender, that this process has not read."""
        unread = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._offset, self._offset)
        *lines, partial = unread.split(b"\n")
        self._offset += len(unread) - len(partial)
        return [pickle.loads(bytes.fromhex(line.decode())) for line in lines]
