"""Batches of 32, where the cost of each batch outweighs that of its bytes."""

from ..figures import Column, table
from ..roster import INDEX_SELECT, OURS, PER_ROW, PYG
from ..run import Contest, Results, Run

_ENTRIES = {"table": [OURS, INDEX_SELECT, PER_ROW], "graphs": [OURS, PYG]}
_BATCHES = {"table": 10_000, "graphs": 1_000}
WORKLOADS = tuple(_ENTRIES)


def measure(run: Run, workload: str) -> Results:
    with Contest(run.rounds) as contest:
        for entry in run.present(_ENTRIES[workload]):
            contest.enter(entry.name, run.reader(entry, workload, batch_size=32))
        return contest.take_turns(lambda _, process: process.call("pace", _BATCHES[workload]))


def details(results: dict[str, Results]) -> str:
    times = table(results, Column("Each batch, µs", "batch", 1e-6), Column("Epoch (extrapolated), s", "later"))
    return f"""{times}

Shuffled, over at most {_BATCHES["table"]:,} batches of rows or {_BATCHES["graphs"]:,} of graphs after the first.
The time for each batch includes the few microseconds of touching it, and leaves out whatever was read before the
first was handed out."""
