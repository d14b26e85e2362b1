"""The wait for the first batch, and for `shardstore info`, each time in a new process."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from ..figures import Column, table
from ..process import ROOT, Failed
from ..roster import OURS, ROSTER
from ..run import Contest, Results, Run
from ..samples import BATCH_SIZES, OF_GRAPHS
from ..system import warm

WORKLOADS = tuple(ROSTER)


class FirstBatch:
    """Runs in the new process. A training script has imported torch, and PyG if it needs it, anyway."""

    def __init__(self, workload: str) -> None:
        import torch  # noqa: F401

        if workload in OF_GRAPHS:
            import torch_geometric  # noqa: F401
        self._batch_size = BATCH_SIZES[workload]

    def wait(self, folder: str) -> dict[str, float]:
        started = time.perf_counter()
        from shardstore import ShardDataset, open

        imported = time.perf_counter()
        batches = iter(ShardDataset(open(folder), batch_size=self._batch_size, shuffle=True))
        next(batches)
        return {"import": imported - started, "batch": time.perf_counter() - imported}


def _info(store: Path) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "shardstore", "info", store], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"shardstore info: {done.stderr[-200:]!r}")
    return time.perf_counter() - started


def measure(run: Run, workload: str) -> Results:
    def turn(*_: object) -> dict[str, float]:
        store = run.folder(OURS, workload)
        warm(store)
        with run.process("sections.startup:FirstBatch", workload) as process:
            figures = process.call("wait", store)
        return figures | {"info": _info(store)}

    with Contest(run.rounds) as contest:
        contest.enter(OURS.name, contextlib.nullcontext())
        return contest.take_turns(turn)


def details(results: dict[str, Results]) -> str:
    times = table(
        results,
        Column("Importing shardstore, s", "import"),
        Column("`open` to first batch, s", "batch"),
        Column("`shardstore info`, s", "info"),
    )
    return f"{times}\n\ntorch, and PyG for the graphs, are imported first. `info` includes starting Python."
