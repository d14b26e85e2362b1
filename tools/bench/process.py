"""An object in a process of its own, which is idle until one of its methods is called. Calls travel as JSON lines."""

import contextlib
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parents[2]
_PATIENCE = 900  # seconds, so that a peer that hangs does not stop the run


class Failed(Exception):
    """The other process raised, died or hung."""


class Process:
    """Runs the class `target`, a "module:Class" of this package. The first call must be `__init__`."""

    def __init__(self, python: Path | str, target: str, environment: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("a") as output:
            self._child = subprocess.Popen(
                [python, "-m", __name__, target],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=ROOT,
                env=environment,
                text=True,
                start_new_session=True,
            )

    def send(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            print(json.dumps([method, arguments], default=str), file=self._child.stdin, flush=True)

    def receive(self) -> Any:
        if not select.select([self._child.stdout], [], [], _PATIENCE)[0]:
            self._kill()
            raise Failed(f"no answer in {_PATIENCE} s (see {self._log})")
        result, error = json.loads(self._child.stdout.readline() or '[null, "the process died"]')
        if error:
            raise Failed(f"{error} (see {self._log})")
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._child.communicate(timeout=10)  # a clean exit lets Mosaic free its shared memory
        except (subprocess.TimeoutExpired, BrokenPipeError):
            self._kill()
            self._child.wait()


def load(target: str) -> Any:
    """Return the class that a "module:Class" of this package names."""
    module, name = target.split(":")
    return getattr(importlib.import_module(f"tools.bench.{module}"), name)


def _serve(target: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    for line in sys.stdin:
        method, arguments = json.loads(line)
        result = error = None
        try:
            if method == "__init__":
                served = load(target)(*arguments)
            else:
                result = getattr(served, method)(*arguments)
        except Exception as cause:
            traceback.print_exc()
            error = " ".join(f"{type(cause).__name__}: {cause}".split())[:200]
        print(json.dumps([result, error]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
