"""Processes that make batches, for a transform that needs the interpreter for long."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any

import cloudpickle
import torch

from ..base.references import INSTALLED
from ..base.values import TORCH_CARRIERS
from ..errors import portable_error
from ..files import dumps_for_worker
from ..tree.leaves import to_tensor
from ..tree.objects import lighten
from .autograd import walk_graph
from .functions import Step

Make = Callable[[Step], Any]

_NOT_THE_USERS = (*INSTALLED, os.path.dirname(os.path.dirname(__file__)))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends tensors by value. torch's shared memory would hold a descriptor for each one that the caller keeps."""

    main_names: Container[str] = ()  # what the receiver's script defines
    differentiable: list[torch.Tensor]  # those sent that require a gradient

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            self.differentiable.append(value)
        scripted = isinstance(value, type) and value.__module__ in ("__main__", "__mp_main__")
        if (
            scripted
            and "<locals>" not in value.__qualname__
            and value.__qualname__.partition(".")[0] in self.main_names
        ):
            return _class_of_main, (value.__qualname__,)  # by value, it would arrive as another class
        dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
        plain = dense and value.device.type == "cpu" and not vars(value)  # torch's own pickling keeps attributes
        if plain and str(value.dtype).removeprefix("torch.") in TORCH_CARRIERS:
            data = lighten(value)
            return to_tensor, (data.array, data.dtype, data.requires_grad)
        return super().reducer_override(value)


def _class_of_main(name: str) -> type:
    return attrgetter(name)(sys.modules["__main__"])


def _dump(value: Any, main_names: Container[str] = (), differentiable: list[torch.Tensor] | None = None) -> memoryview:
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5)
    pickler.main_names, pickler.differentiable = main_names, [] if differentiable is None else differentiable
    pickler.dump(value)
    return file.getbuffer()


def _die_with(parent: int) -> None:
    """A forked worker holds both ends of its pipe, so it would wait on it for ever after its parent was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve(pipe: Connection, make: Make | None, parent: int, main_names: Container[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)
    gc.freeze()  # so that collecting is quick
    pickled = b""
    with contextlib.suppress(EOFError, OSError):  # the parent is gone
        while True:
            message = pipe.recv_bytes()
            if not message:  # a pass begins
                make, pickled = None, pipe.recv_bytes()
                gc.collect()  # cloudpickle would update the last pass's classes, which keeps deleted attributes
                continue
            try:
                make = make or _unpickled(pickled)
                reply = _reply(make, message, main_names)
            except Exception as error:
                reply = _dump((None, portable_error(error)), main_names)
            pipe.send_bytes(reply)


def _unpickled(make: bytes) -> Make:
    try:
        return pickle.loads(make)
    except Exception as error:
        raise _cannot_start("a spawned worker cannot unpickle the transform or collate function", error) from error


def _reply(make: Make, message: bytes, main_names: Container[str]) -> memoryview:
    """Return a pickled batch. A gradient cannot come back from there, so no tensor may be waiting for one."""
    sent: list[torch.Tensor] = []
    reply = _dump((make(pickle.loads(message)), None), main_names, sent)
    if sent:
        sources = walk_graph([tensor.grad_fn for tensor in sent if tensor.grad_fn])[0]
        is_linked = not set(map(id, sources)).isdisjoint(map(id, sent))
        leaves = list(map(weakref.ref, sources + [tensor for tensor in sent if tensor.is_leaf]))
        del sources, sent[:]
        if any(leaf() is not None for leaf in leaves):  # a batch's own are gone by now, or held by a cycle
            gc.collect()
        if is_linked or any(leaf() is not None for leaf in leaves):
            raise RuntimeError(
                "the transform or collate function uses a tensor that requires a gradient, and none can flow back "
                "from a worker process. Use num_workers=0, or do that step in the model. If no gradient is wanted, "
                "detach() the result."
            )
    return reply


def _cannot_start(cause: str, error: Exception | None = None) -> RuntimeError:
    detail = f" ({type(error).__name__}: {error})" if error else ""
    return RuntimeError(
        f"the ShardDataset's num_workers cannot start: {cause}{detail}. "
        "num_workers=0 runs the transform in this process."
    )


class _Worker:
    """It has one step's samples at a time, so neither side can block on a full pipe while the other does too."""

    def __init__(self, make: Make) -> None:
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        context = multiprocessing.get_context("spawn" if method == "forkserver" else method)  # to be its parent
        if multiprocessing.current_process().daemon:
            raise _cannot_start("this process is daemonic, as a Pool's workers are, and may have no children")
        self.is_forked, self._unsent = method == "fork", list[bytes]()
        self.begin(make)
        main_names = {name for name, value in vars(sys.modules["__main__"]).items() if isinstance(value, type)}
        self._owner = os.getpid()
        try:
            self._pipe, theirs = context.Pipe()
            arguments = (theirs, make if self.is_forked else None, self._owner, main_names)
            self._process = context.Process(target=_serve, args=arguments, daemon=True)  # type: ignore[attr-defined]
            with theirs:
                self._process.start()
        except Exception as error:
            raise _cannot_start("no process could be started", error) from error

    def begin(self, make: Make) -> None:
        """Get ready for a pass. Not as arguments: start() would wait for ever to hand large ones to a dead process."""
        try:
            self._unsent = [] if self.is_forked else [b"", dumps_for_worker(make)]
        except Exception as error:
            raise _cannot_start("spawning them needs a transform and collate that can be pickled", error) from error

    def is_usable(self) -> bool:
        return os.getpid() == self._owner and bool(self._process.is_alive())

    def send(self, part: Step) -> None:
        try:
            while self._unsent:
                self._pipe.send_bytes(self._unsent.pop(0))
            self._pipe.send_bytes(_dump(part))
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


class IdleWorkers:
    """Spawned workers between a dataset's passes, as starting one takes seconds. Each pass sends its functions anew."""

    def __init__(self) -> None:
        self._idle: list[tuple[Any, _Worker]] = []
        weakref.finalize(self, _close_all, self._idle)

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleWorkers, ()

    def take(self, make: Make, setting: Any) -> _Worker:
        while self._idle:
            started_in, worker = self._idle[-1]
            if started_in == setting and worker.is_usable():
                worker.begin(make)
                return self._idle.pop()[1]
            self._idle.pop()[1].close()
        return _Worker(make)

    def keep(self, worker: _Worker, setting: Any) -> None:
        self._idle.append((setting, worker))


def _close_all(idle: list[tuple[Any, _Worker]]) -> None:
    for _, worker in idle:
        worker.close()


def _setting() -> Any:
    """Return what a worker that is started now would see otherwise than an earlier one. Reloading changes a spec."""
    specs = (getattr(module, "__dict__", {}).get("__spec__") for module in list(sys.modules.values()))
    own = [id(spec) for spec in specs if spec and spec.has_location and not spec.origin.startswith(_NOT_THE_USERS)]
    return own, dict(os.environ), list(sys.path), os.getcwd(), multiprocessing.get_start_method(allow_none=True)


def in_workers(make: Make, parts: Iterator[Step], count: int, idle: IdleWorkers) -> Iterator[Any]:
    """Yield `make(part)` in order."""
    workers: list[_Worker] = []
    busy: deque[_Worker] = deque()
    failures: list[Exception] = []
    setting, unclean = _setting(), set[_Worker]()  # those in the middle of a step

    def hand_to(worker: _Worker) -> None:
        try:
            if not failures and (part := next(parts, None)) is not None:
                unclean.add(worker)
                worker.send(part)
                busy.append(worker)
        except Exception as error:  # it waits for its turn
            failures.append(error)

    try:
        for _ in range(count):  # before the first step's samples starts any thread, which a fork would cut off
            workers.append(idle.take(make, setting))
        for worker in workers:
            hand_to(worker)
        while busy:
            ready = [busy[0].receive()]
            unclean.discard(busy[0])
            hand_to(busy.popleft())
            yield ready.pop()
        if failures:
            raise failures.pop()
    finally:
        for worker in workers:
            if worker.is_forked or worker in unclean:
                worker.close()
            else:
                idle.keep(worker, setting)
