"""Processes that make batches, for a transform that needs the interpreter for long."""

import io
import multiprocessing
import os
import pickle
import random
import signal
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch

from ..adapters.torch import take_apart, to_tensor
from ..errors import portable_error
from ..permute import derive_key
from ..values import TORCH_CARRIERS
from ..workspace import PLAIN
from .feed import Portion

Make = Callable[[Portion], Any]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends tensors by value. torch's shared memory would hold a descriptor for each one that the caller keeps."""

    def reducer_override(self, value: Any) -> Any:
        dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
        if dense and value.device.type == "cpu" and str(value.dtype).removeprefix("torch.") in TORCH_CARRIERS:
            data = take_apart(value)
            return to_tensor, (data.array, data.dtype, data.requires_grad)
        return super().reducer_override(value)


def _dump(value: Any) -> memoryview:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getbuffer()


def _serve(pipe: Connection, make: Make | bytes, key: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    torch.set_num_threads(1)
    while os.getppid() == parent:
        if not pipe.poll(1):
            continue
        try:
            portion = pickle.loads(pipe.recv_bytes())
        except (EOFError, OSError):
            return
        try:
            make = pickle.loads(make) if isinstance(make, bytes) else make
            seed = derive_key(key, portion.step)
            random.seed(seed)
            np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
            torch.default_generator.manual_seed(seed)
            reply = _dump((make(portion), None))
        except Exception as error:
            reply = _dump((None, portable_error(error)))
        pipe.send_bytes(reply)


class _Worker:
    """It has one portion at a time, so neither side can block on a full pipe while the other does too."""

    def __init__(self, make: Make, key: int) -> None:
        context = multiprocessing.get_context(multiprocessing.get_start_method(allow_none=True))
        method = context.get_start_method()
        context = multiprocessing.get_context("spawn" if method == "forkserver" else method)  # to be its parent
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, make if method == "fork" else cloudpickle.dumps(make), key, os.getpid())
        self._process = context.Process(target=_serve, args=arguments, daemon=True)  # type: ignore[attr-defined]
        self._owner = os.getpid()
        with theirs:
            self._process.start()

    def send(self, portion: Portion) -> None:
        if portion.row is not None:
            portion = Portion(portion.step, portion.samples.take(slice(portion.row, portion.row + 1), PLAIN))
        try:
            self._pipe.send_bytes(_dump(portion))
        except OSError:
            raise self._died() from None

    def receive(self) -> Any:
        try:
            while not self._pipe.poll(1):
                if not self._process.is_alive():
                    raise EOFError
            reply = self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise self._died() from None
        batch, error = pickle.loads(reply)
        if error is not None:
            raise error
        return batch

    def _died(self) -> RuntimeError:
        self._process.join(5)
        return RuntimeError(
            f"a ShardDataset worker process died with exit code {self._process.exitcode}. Code -9 usually means that "
            'memory ran out; under the spawn start method, a script needs `if __name__ == "__main__":`. '
            "num_workers=0 runs the transform in this process."
        )

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._process.kill()
            self._process.join()
            self._process.close()
            self._pipe.close()


def in_workers(make: Make, portions: Iterator[Portion], count: int, key: int) -> Iterator[Any]:
    """Yield `make(portion)` in order. Each batch seeds the random generators from `key` and its step."""
    workers: list[_Worker] = []
    busy: deque[_Worker] = deque()
    failures: list[Exception] = []

    def hand_to(worker: _Worker) -> None:
        try:
            if not failures and (portion := next(portions, None)) is not None:
                worker.send(portion)
                busy.append(worker)
        except Exception as error:  # it waits for its turn
            failures.append(error)

    try:
        for _ in range(count):  # before the first portion starts any thread, which a fork would cut off
            workers.append(_Worker(make, key))
        for worker in workers:
            hand_to(worker)
        while busy:
            ready = [busy[0].receive()]
            hand_to(busy.popleft())
            yield ready.pop()
        if failures:
            raise failures.pop()
    finally:
        for worker in workers:
            worker.close()
