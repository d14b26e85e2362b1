"""Worker processes. They are fresh interpreters that never import the user's script, so it needs no main guard."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from types import FunctionType
from typing import Any

from ..base.machine import free_memory, usable_cores
from ..base.sizes import MIB
from ..errors import ShardstoreError, portable_error
from ..files import dumps_for_worker
from ..sources.find.search import Source
from ..sources.readers.compression import DECOMPRESSORS
from ..sources.registry import HEAD, kind_of
from .store_source import stored_view
from .tasks import Outcome, Report, Runner, Task

_START = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = json.loads(sys.argv[1]); "
    "from shardstore.conversion.workers import serve; serve(int(sys.argv[2]))"
)
_WORTH_A_PROCESS = 16 * MIB
_INTERPRETER, _WITH_TORCH = 80 * MIB, 400 * MIB
_STORE_READS = 32 * MIB
_EXPANSION = 8  # assumed of a compressed source


def count_workers(runner: Runner, tasks: Sequence[Task], asked: int | None, sharers: int) -> int:
    """Return how many processes to start: 0 to work in this one. `sharers` ranks divide the host."""
    sources = list(dict.fromkeys(source for task in tasks for source in task.sources))
    if not tasks or (asked is not None and asked <= 1):
        return 0
    if any("memory://" in url for url in (runner.folder.url, *(source.url + source.key for source in sources))):
        return 0  # no other process can see it
    if asked is None and sum(task.size for task in tasks) < _WORTH_A_PROCESS and len(sources) < 1000:
        return 0
    heavy = bool(runner.extraction.code) or runner.extraction.trust
    largest = max(map(_expanded_size, sorted(sources, key=lambda source: source.size)[-16:]))
    each = (_WITH_TORCH if heavy else _INTERPRETER) + (2 + heavy) * largest + runner.options.shard_size * 5 // 4
    count = min(asked or usable_cores() // sharers, len(tasks), free_memory() // sharers // each)
    return 0 if asked is None and count <= 1 else max(1, count)


def _expanded_size(source: Source) -> int:
    if source.is_store:  # it is read a few blocks at a time, or one large sample
        with contextlib.suppress(ShardstoreError):
            entries = stored_view(source).catalog.entries
            return _STORE_READS + max((size for entry in entries for size, _ in entry.sizes), default=0)
    with contextlib.suppress(OSError), open(source.url, "rb") as file:
        head = file.read(HEAD)
        kind = found.name if (found := kind_of(head)) else ""
        deflated_zip = kind == "zip" and head[8:10] != b"\0\0"  # the method of its first member
        return source.size * (_EXPANSION if deflated_zip or kind in DECOMPRESSORS else 1)
    return source.size


def run_tasks(
    runner: Runner, tasks: Sequence[Task], workers: int, report: Report, insist: bool
) -> Generator[Outcome, None, None]:
    """Yield each task's outcome, in order. Unless told to `insist`, work here if the transform cannot be sent."""
    try:
        job = (dumps_for_worker(runner), _main_definitions() if runner.extraction.trust else {}) if workers else None
    except Exception as error:
        if insist:
            raise ValueError(
                f"the transform or reader cannot be sent to workers ({error}). Pass workers=1 (--workers 1)."
            ) from error
        job = None
    if job is None:
        yield from (runner(task, report) for task in tasks)
        return
    outcomes: dict[int, Outcome] = {}
    waiting, done = list(enumerate(tasks))[::-1], 0
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(contextlib.closing(_Worker())) for _ in range(workers)]
        busy: dict[Any, tuple[_Worker, int]] = {}
        for worker in idle:
            worker.send(job)
        while waiting or busy:
            while waiting and idle:
                worker, (number, task) = idle.pop(), waiting.pop()
                worker.task = task
                worker.send(task)
                busy[worker.pipe] = (worker, number)
            for pipe in wait(list(busy)):
                worker, number = busy[pipe]
                message = worker.receive()
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, Outcome):
                    outcomes[number] = message
                    idle.append(busy.pop(pipe)[0])
                else:
                    report(*message)
            while done in outcomes:
                yield outcomes.pop(done)
                done += 1


def _main_definitions() -> dict[str, bytes]:
    """Return the script's own classes and functions, which a trusted pickle may name."""
    definitions = {}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if isinstance(value, type | FunctionType) and not name.startswith("__"):
            with contextlib.suppress(Exception):  # most are not needed, and a pickle that needs one will say so
                definitions[name] = dumps_for_worker(value)
    return definitions


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P: a file in the current folder must not stand in for a module that the first line imports.
            command = [sys.executable, "-P", "-c", _START, json.dumps(list(map(str, sys.path))), str(theirs.fileno())]
            threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=threads | dict(os.environ)
            )
        self.pipe = Connection(ours.detach())
        self.task: Task | None = None

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # if it has died, receiving says so
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            names = [source.name for source in self.task.sources] if self.task else [""]
            place = names[0] if len(names) == 1 else f"one of {names[0]} to {names[-1]}"
            raise ShardstoreError(
                f"a worker died with exit code {self._process.wait()} while converting {place}",
                advice="Code -9 usually means that memory ran out: use fewer workers. The same command goes on from "
                "the finished shards.",
            ) from None

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self.pipe.close()


def serve(descriptor: int) -> None:
    """Run tasks until the parent goes away."""

    def follow_parent() -> None:
        os.read(0, 1)  # returns when the parent ends, however it ends
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    pipe = Connection(descriptor)
    totals, due = [0, 0], 0.0

    def report(size: int, samples: int, now: bool = False) -> None:
        nonlocal totals, due
        totals = [totals[0] + size, totals[1] + samples]
        if now or time.monotonic() > due:
            pipe.send(totals)
            totals, due = [0, 0], time.monotonic() + 0.1

    with contextlib.suppress(EOFError, ConnectionError):
        job, definitions = pipe.recv()
        for name, definition in definitions.items():
            with contextlib.suppress(Exception):
                setattr(sys.modules["__main__"], name, pickle.loads(definition))
        runner = None
        while True:
            task = pipe.recv()
            try:
                runner = runner or pickle.loads(job)
                result = runner(task, report)
            except Exception as error:
                result = portable_error(error)
            report(0, 0, now=True)
            sys.stdout.flush()  # what a transform printed
            pipe.send(result)
