"""From the legacy pickles to compressed shards."""

import shutil

from ..figures import Column, megabytes, table
from ..process import Process
from ..roster import LITDATA, MOSAIC, OURS
from ..run import Contest, Results, Run
from ..system import warm

WORKLOADS = ("fingerprints", "graphs")


def measure(run: Run, workload: str) -> Results:
    legacy = run.legacy(workload)

    def turn(_: str, process: Process) -> dict[str, float]:
        warm(legacy)
        folder = run.new_folder()
        try:
            return process.call("write", legacy, folder / "converted")
        finally:
            shutil.rmtree(folder)

    with Contest(run.rounds) as contest:
        for entry in run.present([OURS, LITDATA, MOSAIC]):
            contest.enter(entry.name, run.runner(entry, workload))
        return contest.take_turns(turn)


def details(results: dict[str, Results]) -> str:
    return f"""{table(results, Column("Time, s", "seconds"), megabytes("On disk", "disk"))}

Each has a worker for every core: shardstore by default, litdata through `num_workers`, and Mosaic, whose writer has
none, through a process pool and `merge_index`. Starting the workers is timed. The peers' are forked, with torch and
PyG imported already; they use `pickle.load`, flatten each sample and compress with zstd."""
