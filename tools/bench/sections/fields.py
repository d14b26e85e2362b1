"""Making a new field with `map`, streaming with it, and asking which samples a step has."""

import contextlib
import math
from collections.abc import Iterator

from ..figures import Column, median, megabytes, table
from ..peers import peers_python, variables
from ..process import Process
from ..roster import OURS
from ..run import Contest, Results, Run

WORKLOADS = ("table", "images")
MAP, BY_HAND = "map", "a loop and a Writer"
DATASETS = {format: f"datasets.Dataset.map in its {format} format" for format in ("numpy", "arrow")}
JOINED, ONE_STORE = "with_fields", "one store with both"
LATE, FIRST = "indices, late in the epoch", "indices, first step"
_ROWS = 200_000_000
_INSTALLS = ("datasets==5.2.0",)


@contextlib.contextmanager
def _datasets(run: Run, format: str) -> Iterator[Process]:
    """It has an environment of its own, since it pins fsspec and pyarrow."""
    python, scratch = peers_python(run.peers.parents[1] / "datasets", installs=_INSTALLS), run.new_folder()
    environment = variables(scratch) | {"HF_HOME": str(scratch / "home"), "HF_HUB_OFFLINE": "1"}
    with Process(python, "new_fields:Datasets", environment, run.logs / "datasets.log") as process:
        process.call("__init__", run.legacy("table"), scratch, format)
        yield process


def measure(run: Run, workload: str) -> Results:
    source = run.folder(OURS, workload)
    with Contest(run.rounds) as contest:
        if workload == "images":
            for name in (ONE_STORE, JOINED):
                contest.enter(name, run.process("new_fields:Epochs", source, run.new_folder(), name == JOINED))
        else:
            for name, kind in ((BY_HAND, "Writing"), (MAP, "Mapping")):
                contest.enter(name, run.process(f"new_fields:{kind}", source, run.new_folder()))
            for format, name in DATASETS.items() if run.peers and not run.quick else ():
                contest.enter(name, _datasets(run, format))
            rows = run.new_folder() / "rows"
            for name, way in ((FIRST, 0), (LATE, 0.9)):
                contest.enter(name, run.process("new_fields:Indices", rows, int(_ROWS * run.scale), way))
        results = contest.take_turns(lambda _, process: process.call("turn"))
        expected = median(next(iter(results.values())), "check")
        for name, result in results.items():
            if not all(math.isclose(value, expected, rel_tol=1e-9) for value in result.get("check", ())):
                contest.fail(name, "its values are not confirmed by the first contender's")
    return results


def details(results: dict[str, Results]) -> str:
    columns = Column("Time, s", "seconds"), Column("CPU, s", "cpu", spread=False), megabytes("Written", "disk")
    return f"""{table(results, *columns)}

On `table` the new field is the product of two features. `datasets` reads and writes uncompressed Arrow, in batches as
large as ours; its arrow format is its fastest, and needs a function written for pyarrow.
On `images` it is an embedding of 768 floats, and the time is that of a later shuffled epoch. `indices`
is asked of a store of {_ROWS:,} rows times the scale; at the first step it plans just one window."""
