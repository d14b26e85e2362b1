"""What a dataset and its copies in a torch DataLoader's workers tell one another, through shared memory."""

import json
import os
from typing import Any

import numpy as np
import torch

from ..plan.position import Position
from ..plan.state import position_from_json, position_to_json

_WORKERS = 512
_TEXT_BYTES = 1 << 18
_VERSION, _LENGTH, _WARNED, _BEGUN, _FINISHED = 0, 1, 2, 4, 4 + _WORKERS
_NUMBERS = _FINISHED + _WORKERS


class Board:
    """The parent posts where the next pass starts. Each worker notes which posting it has begun and finished."""

    def __init__(self, position: Position) -> None:
        self._memory = torch.zeros(_NUMBERS + _TEXT_BYTES // 8, dtype=torch.int64, device="cpu")
        self._share()
        self.owner = os.getpid()
        self.post(position)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share()  # a plain pickle has made a private copy

    def _share(self) -> None:
        try:
            self._memory.share_memory_()
        except RuntimeError:  # no shared memory here, so there can be no DataLoader workers either
            return

    @property
    def _numbers(self) -> np.ndarray[Any, Any]:
        return self._memory.numpy()

    def post(self, position: Position) -> None:
        text = json.dumps(position_to_json(position)).encode()
        numbers = self._numbers
        numbers[_NUMBERS:].view(np.uint8)[: len(text)] = np.frombuffer(text, np.uint8)
        numbers[_LENGTH] = len(text)
        numbers[_VERSION] += 1

    def read(self) -> tuple[Position, int]:
        """Return the posted position, and the number of the posting."""
        numbers = self._numbers
        text = numbers[_NUMBERS:].view(np.uint8)[: numbers[_LENGTH]].tobytes()
        return position_from_json(json.loads(text)), int(numbers[_VERSION])

    def begun(self, worker: int | None = None) -> bool:
        """Whether this worker, or any, has begun a pass from the posted position."""
        return self._noted(_BEGUN, worker)

    def finished(self, worker: int | None = None) -> bool:
        return self._noted(_FINISHED, worker)

    def _noted(self, first: int, worker: int | None) -> bool:
        notes = self._numbers[first : first + _WORKERS]
        return bool(((notes if worker is None else notes[worker % _WORKERS]) == self._numbers[_VERSION]).any())

    def note(self, worker: int, posting: int, *, finished: bool) -> None:
        self._numbers[(_FINISHED if finished else _BEGUN) + worker % _WORKERS] = posting

    def first_warning(self, *, repeat: bool = False) -> bool:
        """Return True once for each of the two warnings, for all processes together."""
        first = not self._numbers[_WARNED + repeat]
        self._numbers[_WARNED + repeat] = 1
        return first
