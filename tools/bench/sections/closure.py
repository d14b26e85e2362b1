"""One full-batch loss and gradient, with one compute thread in each rank."""

import contextlib
import math
from collections.abc import Iterator

from ..figures import Column, median, megabytes, table
from ..process import Failed, Process
from ..roster import OURS
from ..run import Contest, Results, Run

WORKLOADS = ("fingerprints",)
IN_RAM, ONE_RANK, TWO_RANKS = "plain loop, all batches in RAM", "FullBatch, 1 rank", "FullBatch, 2 ranks"
ONE_CORE = "FullBatch, 1 rank held to one core"
KEPT = 'the same with keep_in_memory="2GB"'
_CHECKED = ("loss", "gradient")
_TURNS = 3  # for each round: they are short, and the targets are narrower than their noise


@contextlib.contextmanager
def ranks(run: Run, kind: str, world: int = 1, factor: float = 1, memory: str | None = None) -> Iterator[list[Process]]:
    """Start the ranks of a closure of `closures.py`, and let them evaluate it once."""
    folder = run.legacy("fingerprints", factor) if kind == "InRam" else run.folder(OURS, "fingerprints", factor)
    meeting = run.new_folder() / "meeting"
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(run.process(f"closures:{kind}", rank, world)) for rank in range(world)]
        _together(processes, "build", folder, meeting, memory)
        evaluate(processes)
        yield processes


def _together(processes: list[Process], *call: object) -> list[dict[str, float]]:
    for process in processes:
        process.send(*call)
    return [process.receive() for process in processes]


def evaluate(processes: list[Process]) -> dict[str, float]:
    """Return each figure of the rank where it is greatest."""
    answers = _together(processes, "evaluate")
    if any(answer[figure] != answers[0][figure] for answer in answers for figure in _CHECKED):
        raise Failed("its ranks differ in their loss or gradient")
    return {figure: max(answer[figure] for answer in answers) for figure in answers[0]}


def measure(run: Run, workload: str) -> Results:
    with Contest(_TURNS * run.rounds) as contest:
        contest.enter(IN_RAM, ranks(run, "InRam"))
        contest.enter(ONE_RANK, ranks(run, "Streamed"))
        if not run.quick:
            contest.enter(ONE_CORE, ranks(run, "OneCore"))
            contest.enter(KEPT, ranks(run, "OneCoreKept"))
            contest.enter(TWO_RANKS, ranks(run, "Streamed", world=2))
        results = contest.take_turns(lambda _, processes: evaluate(processes))
        for name, result in results.items():
            for figure in _CHECKED if "failed" not in result else ():
                expected = median(results[IN_RAM], figure)
                if not all(math.isclose(value, expected, rel_tol=1e-9) for value in result[figure]):
                    contest.fail(name, f"its {figure} is not confirmed by the plain loop's")
    return results


def details(results: dict[str, Results]) -> str:
    times = table(results, Column("One closure, s", "seconds"), megabytes("Peak RSS of a rank", "peak"))
    return f"""{times}

Each contender takes {_TURNS} turns in a round. The loss and the gradient's norm must match the plain loop's."""
