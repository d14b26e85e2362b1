"""Epochs in each order, beside the plain shuffle."""

from ..figures import Column, table
from ..roster import OURS
from ..run import Contest, Results, Run

WORKLOADS = ("table", "graphs")
PLAIN = "shuffle=True"
ORDERS = ("weights for samples", "global_batch_size", "weights for stores", "epoch_size")


def measure(run: Run, workload: str) -> Results:
    with Contest(run.rounds) as contest:
        for name in (PLAIN, *(ORDERS[:2] if run.quick else ORDERS)):
            contest.enter(name, run.reader(OURS._replace(target="ours:Ordered"), workload, order=name))
        return contest.take_turns(lambda _, process: process.call("turn", False))


def details(results: dict[str, Results]) -> str:
    times = table(results, Column("Later epoch, s", "later"), Column("CPU, s", "cpu", spread=False))
    return f"""{times}

Every epoch has as many samples as the store. The weights for samples balance a random tenth against the rest.
The stores are the first four fifths and the last fifth, mixed 70 to 30."""
