"""Ten times the data under one memory budget."""

from ..figures import Column, megabytes, table
from ..process import Process
from ..roster import OURS
from ..run import Contest, Results, Run
from ..system import disk_bytes
from . import closure

WORKLOADS = ("table", "fingerprints")
FACTORS = (1, 10)
MEMORY = "256MiB"


def label(work: str, factor: float) -> str:
    return f"{work}, {factor:g}x the data"


def measure(run: Run, workload: str) -> Results:
    sizes = {}

    def turn(name: str, player: Process | list[Process]) -> dict[str, float]:
        if isinstance(player, list):
            return closure.evaluate(player) | {"data": sizes[name]}
        figures = player.call("turn", False)
        return figures | {"seconds": figures["later"], "data": sizes[name]}

    with Contest(run.rounds) as contest:
        for factor in FACTORS:
            players = {"epoch": run.reader(OURS, workload, factor, memory=MEMORY)}
            if workload in closure.WORKLOADS:
                players["closure"] = closure.ranks(run, "Streamed", factor=factor, memory=MEMORY)
            for work, player in players.items():
                sizes[label(work, factor)] = disk_bytes(run.legacy(workload, factor))
                contest.enter(label(work, factor), player)
        return dict(sorted(contest.take_turns(turn).items()))


def details(results: dict[str, Results]) -> str:
    times = table(
        results,
        megabytes("Legacy files", "data"),
        Column("Time, s", "seconds"),
        megabytes("Peak RSS", "peak"),
        megabytes("Rise", "rise"),
    )
    return f"""{times}

With `memory="{MEMORY}"`. The rise is the peak RSS less the resident size just before the dataset was first built. It
includes the batch that the loop holds, and for the closure the model's activations."""
