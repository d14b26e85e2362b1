"""Shuffled epochs of samples that are cut from stored samples."""

from ..figures import Column, table
from ..run import Contest, Results, Run

WINDOWS, IN_RAM = "windows of 120 rows", "sliding_window_view in RAM"
PATCHES, TENSORSTORE = "random patches", "TensorStore on the same tiles"
TILED, UNTILED = "whole scans from tiles", "whole scans without tiles"
PACKED, STORED = "packed rows", "rows that were stored packed"
_CONTENDERS = {
    "episodes": {WINDOWS: "Windows", IN_RAM: "WindowsInRam"},
    "scans": {PATCHES: "Patches", TENSORSTORE: "PatchesByTensorStore", TILED: "TiledScans", UNTILED: "PlainScans"},
    "documents": {PACKED: "PackedRows", STORED: "StoredRows"},
}
WORKLOADS = tuple(_CONTENDERS)


def measure(run: Run, workload: str) -> Results:
    folder = run.new_folder()
    with run.process("cuts:Writing", folder, run.scale) as process:
        process.call(workload)
    with Contest(run.rounds) as contest:
        for name, kind in _CONTENDERS[workload].items():
            contest.enter(name, run.process(f"cuts:{kind}", folder))
        return contest.take_turns(lambda _, process: process.call("turn"))


def details(results: dict[str, Results]) -> str:
    columns = (
        Column("Later epoch, s", "later"),
        Column("CPU, s", "cpu", spread=False),
        Column("Batches", "batches", spread=False),
    )
    return f"""{table(results, *columns)}

At full size, the episodes are 3 million rows of 64 bytes in 1,200 runs, taken at stride 4 in batches of 256.
The 16 scans are 160 x 192 x 192, a float32 image and a uint8 mask, in tiles of 32³; patches of 64³ come in batches
of 16 within `memory="96MiB"`, and TensorStore is given all reads of a batch together. The 100,000 documents have
log-normal lengths with a median of 250, in rows of 2,048 and batches of 8."""
