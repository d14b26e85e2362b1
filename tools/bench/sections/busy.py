"""Epochs whose steps run Python, and so hold the interpreter lock."""

from ..figures import Column, table
from ..roster import OURS
from ..run import Contest, Results, Run

STEPS = {"table": 0.010, "graphs": 0.005, "fingerprints": 0.015}  # seconds
WORKLOADS = tuple(STEPS)


def measure(run: Run, workload: str) -> Results:
    with Contest(run.rounds) as contest:
        contest.enter(OURS.name, run.reader(OURS, workload))
        return contest.take_turns(lambda _, process: process.call("busy", STEPS[workload]))


def details(results: dict[str, Results]) -> str:
    times = table(results, Column("Epoch, s", "epoch"), Column("Its steps alone, s", "alone"))
    steps = ", ".join(f"{seconds * 1000:g} ms on `{workload}`" for workload, seconds in STEPS.items())
    return f"""{times}

Each step is a Python loop of a fixed length, which takes about {steps}."""
