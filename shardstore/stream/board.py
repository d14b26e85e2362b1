"""What a dataset and its copies in a torch DataLoader's workers tell one another, through shared memory."""

import contextlib
import json
import os
import weakref
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..plan.position import Position
from ..plan.state import position_from_json, position_to_json
from ..values import Array

_WORKERS = 512
# Room for thousands of legs. From 32 KiB on, torch would fill and copy it on OpenMP threads, which hang after a fork.
_TEXT_BYTES = 24 << 10
_POSTING, _LENGTH, _BEGUN, _SPENT = range(4)
SAMPLES_REPEAT, EPOCH_REPEATS = 4, 5  # the warnings that all workers together give once
_FINISHED = 6
_TEXT = _FINISHED + _WORKERS


class Board:
    """The parent posts where the next pass starts. Workers note which posting they have begun and finished."""

    def __init__(self, position: Position) -> None:
        self._renew(position)
        _boards.add(self)

    def _renew(self, position: Position) -> None:
        self._memory = _shared(torch.zeros(_TEXT + _TEXT_BYTES // 8, dtype=torch.int64, device="cpu"))
        self._owner = os.getpid()
        self.post(position)

    def claim(self) -> None:
        """Take memory of its own in a rank that got the board from its launcher, or all ranks would share one."""
        if self._owner != os.getpid() and get_worker_info() is None:
            self._renew(self._posted)

    def __getstate__(self) -> dict[str, Any]:
        self.claim()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _shared(self._memory)  # a plain pickle has made a private copy
        _boards.add(self)

    @property
    def _numbers(self) -> Array:
        self.claim()
        return self._memory.numpy()

    def post(self, position: Position) -> None:
        text, numbers = zlib.compress(json.dumps(position_to_json(position)).encode()), self._numbers
        numbers[_TEXT:].view(np.uint8)[: len(text)] = np.frombuffer(text, np.uint8)
        numbers[_LENGTH] = len(text)
        numbers[_POSTING] += 1
        self._posted = position

    def read(self) -> tuple[Position, int]:
        """Return the posted position, and the number of the posting."""
        numbers = self._numbers
        text = numbers[_TEXT:].view(np.uint8)[: numbers[_LENGTH]].tobytes()
        return position_from_json(json.loads(zlib.decompress(text))), int(numbers[_POSTING])

    @property
    def begun(self) -> bool:
        """Whether any worker has begun a pass from the posted position."""
        return bool(self._numbers[_BEGUN] == self._numbers[_POSTING])

    @property
    def spent(self) -> bool:
        """Whether all of a DataLoader's workers have finished one."""
        return bool(self._numbers[_SPENT] == self._numbers[_POSTING])

    def note_begun(self, posting: int) -> None:
        self._numbers[_BEGUN] = posting

    def note_finished(self, posting: int, worker: int, workers: int) -> None:
        finished = self._numbers[_FINISHED:_TEXT]
        finished[worker % _WORKERS] = posting
        if (finished[:workers] == posting).all():
            self._numbers[_SPENT] = posting

    def first_time(self, warning: int) -> bool:
        """Return True once for each warning."""
        first = not self._numbers[warning]
        self._numbers[warning] = 1
        return first


def _shared(memory: torch.Tensor) -> torch.Tensor:
    with contextlib.suppress(RuntimeError):  # no shared memory here, so there can be no DataLoader workers either
        memory.share_memory_()
    return memory


def _claim_all() -> None:
    for board in list(_boards):
        board.claim()


_boards: weakref.WeakSet[Board] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_claim_all)
