"""The calls for each batch on all threads, as `sys.setprofile` counts them."""

from ..figures import Column, table
from ..roster import OURS
from ..run import Contest, Results, Run

WORKLOADS = ("table", "graphs", "fingerprints")
SMALL = "shardstore, batch 32"


def measure(run: Run, workload: str) -> Results:
    with Contest(1) as contest:
        contest.enter(OURS.name, run.reader(OURS, workload))
        if workload == "table":
            contest.enter(SMALL, run.reader(OURS, workload, batch_size=32))
        return contest.take_turns(lambda _, process: process.call("calls"))


def details(results: dict[str, Results]) -> str:
    return f"""{table(results, Column("Calls for each batch", "calls"))}

Calls of Python and of C functions, over one whole shuffled epoch after the first."""
