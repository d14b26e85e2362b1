"""One run's settings, data and processes."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .peers import newer_python, variables
from .process import Failed, Process
from .roster import ANNBATCH, OURS, SLOW, Entry

Results = dict[str, dict[str, Any]]  # for each contender, a list of values for each figure, or why it "failed"


@dataclass
class Run:
    """Legacy files and the peers' data are kept under `data`. Our stores go under `scratch`, which is removed."""

    scale: float
    rounds: int
    peers: Path | None
    data: Path
    scratch: Path
    logs: Path
    quick: bool = False

    def present(self, entries: list[Entry]) -> list[Entry]:
        entries = [entry for entry in entries if self.peers or entry.kind != "peer"]
        return [entry for entry in entries if not (self.quick and entry.target.startswith(SLOW))]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @contextlib.contextmanager
    def process(
        self, target: str, *arguments: Any, log: str = "shardstore", peer: bool = False, newer: bool = False
    ) -> Iterator[Process]:
        """Build an object in a process of its own: in our environment, the peers', or theirs with a newer Python."""
        python = newer_python(self.peers) if newer else self.peers if peer else sys.executable
        with Process(python, target, variables(self.scratch), self.logs / f"{log}.log") as process:
            process.call("__init__", *arguments)
            yield process

    @contextlib.contextmanager
    def runner(self, entry: Entry, workload: str, **options: Any) -> Iterator[Process]:
        scratch = self.new_folder()
        arguments = entry.target, workload, scratch, options
        where = {"peer": entry.kind == "peer", "newer": entry == ANNBATCH}
        try:
            with self.process("runner:Runner", *arguments, log=entry.data, **where) as process:
                yield process
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    @contextlib.contextmanager
    def reader(self, entry: Entry, workload: str, factor: float = 1, **options: Any) -> Iterator[Process]:
        """Start a contender on its data, at `factor` times the run's scale."""
        folder = self.folder(entry, workload, factor)
        with self.runner(entry, workload, **options) as process:
            process.call("attach", folder)
            yield process

    def legacy(self, workload: str, factor: float = 1) -> Path:
        from tools import workloads

        scale = self.scale * factor
        return self._made(
            self._place(self.data, workload, factor, "legacy"), lambda to: workloads.write(workload, to, scale)
        )

    def folder(self, entry: Entry, workload: str, factor: float = 1) -> Path:
        """Return the data that a contender reads, and write it first if it is absent."""
        legacy = self.legacy(workload, factor)
        if entry.data == "legacy":
            return legacy
        writer, root = OURS if entry.data == OURS.data else entry, self.data if entry.kind == "peer" else self.scratch

        def write(to: Path) -> None:
            with self.runner(writer, workload) as process:
                process.call("write", legacy, to)

        return self._made(self._place(root, workload, factor, entry.data), write)

    def _place(self, root: Path, workload: str, factor: float, name: str) -> Path:
        return root / f"scale-{self.scale * factor:g}" / workload / name

    def _made(self, folder: Path, write: Callable[[Path], Any]) -> Path:
        if not folder.exists():
            unfinished = self.new_folder() / folder.name
            write(unfinished)
            folder.parent.mkdir(parents=True, exist_ok=True)
            unfinished.rename(folder)
            os.sync()  # or the kernel would write it out during someone's turn
        return folder


class Contest(contextlib.ExitStack):
    """Contenders that take turns. One that fails is noted as such, and the others go on."""

    def __init__(self, rounds: int) -> None:
        super().__init__()
        self.results: Results = {}
        self._rounds = rounds
        self._players: dict[str, Any] = {}

    def enter(self, name: str, player: contextlib.AbstractContextManager[Any]) -> None:
        self.results[name] = {}
        with self._noting_failure(name):
            self._players[name] = self.enter_context(player)

    def each(self, act: Callable[[str, Any], Any], first: int = 0) -> dict[str, Any]:
        """Let everyone act once, and return the answers."""
        names, answers = list(self._players), {}
        for name in names[first:] + names[:first]:
            with self._noting_failure(name):
                answers[name] = act(name, self._players[name])
        return answers

    def take_turns(self, turn: Callable[[str, Any], dict[str, float]]) -> Results:
        """Run the rounds, each begun by another contender, and collect the figures."""
        for number in range(self._rounds):
            for name, figures in self.each(turn, number % max(1, len(self._players))).items():
                for figure, value in figures.items():
                    self.results[name].setdefault(figure, []).append(value)
        return self.results

    def fail(self, name: str, why: str) -> None:
        print(f"  {name} failed: {why}", file=sys.stderr)
        self._players.pop(name, None)
        self.results[name]["failed"] = why

    @contextlib.contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Failed as error:
            self.fail(name, str(error))
