"""Shuffled epochs: shardstore beside the baselines, the floor and the peers."""

from ..figures import Column, median, megabytes, table
from ..process import Process
from ..roster import FLOOR, PER_ROW, ROSTER
from ..run import Contest, Results, Run

WORKLOADS = tuple(ROSTER)
_SLOW = 5  # seconds for a later epoch. Repeating such peers would take most of the run.


def measure(run: Run, workload: str) -> Results:
    entries = {entry.name: entry for entry in run.present(ROSTER[workload])}

    def turn(name: str, process: Process) -> dict[str, float]:
        if entries[name].kind == "peer" and median(contest.results[name], "later") > _SLOW:
            return {}
        if name == PER_ROW.name:
            return process.call("pace", 2)
        return process.call("turn", not (entries[name].in_ram or run.quick))

    with Contest(run.rounds) as contest:
        for name, entry in entries.items():
            contest.enter(name, run.reader(entry, workload))
        results = contest.take_turns(turn)
        check_content(contest, reference=ROSTER[workload][0].name)
    for name, entry in entries.items():
        results[name] |= {"shuffles": entry.shuffles, "compressed": "yes" if entry.compressed else "no"}
    return results


def check_content(contest: Contest, reference: str) -> None:
    """Fail each contender whose epoch holds other samples than the reference's, and give the others their speed."""
    digests = contest.each(lambda name, process: None if name in (FLOOR.name, PER_ROW.name) else process.call("digest"))
    expected = digests.get(reference)
    for name, found in digests.items():
        if found is None or expected is None:
            contest.results[name]["content"] = "not checked"
        elif found == expected:
            speeds = [found[1] / seconds for seconds in contest.results[name]["later"]]
            contest.results[name] |= {"content": "same", "speed": speeds}
        else:
            contest.results[name]["content"] = "differs"
            contest.fail(name, f"its {found[0]:,} samples differ from the {expected[0]:,} of the legacy files")


def details(results: dict[str, Results]) -> str:
    times = table(
        results,
        Column("First epoch, s", "first"),
        Column("Later epoch, s", "later"),
        Column("GB/s", "speed", 1e9, spread=False),
        Column("Cold epoch, s", "cold"),
        Column("CPU, s", "cpu", spread=False),
        megabytes("Peak RSS", "peak"),
        megabytes("On disk", "disk"),
        megabytes("Read when cold", "fetched"),
        Column("Stays compressed", "compressed"),
        Column("Shuffles", "shuffles"),
        Column("Content", "content"),
    )
    return f"""{times}

- The first epoch includes the open. The cold one follows `posix_fadvise(DONTNEED)` on the contender's files; a
  virtual disk may still have a cache of its own. CPU time is that of a later epoch, over all threads and workers.
- GB/s are the samples' bytes over the time of a later epoch.
- Peak RSS includes the interpreter, its imports and mapped files, but no worker processes. Disk use is after reading.
- A timed epoch reads one value from each page. Content is compared in another epoch, in full and in any order.
- The per-row DataLoader is extrapolated from three batches. Loading into RAM is not timed.
- A peer that needs more than {_SLOW} s for a later epoch takes no more turns, so it may have no spread.
- The floor only decompresses shardstore's chunks, from RAM into one reused buffer for each core.
- `index_select` and the peers run with malloc keeping freed memory, which makes some of them up to three times as fast
  and may raise their RSS. shardstore, and the plain `pickle.load` and zarr-python, have malloc's defaults.
- Peers yield flat dicts of arrays, and batch graphs with hand-written numpy unless marked as stock.
- zarr-python has its default codec, or Blosc with LZ4 as zarrs, TensorStore and annbatch have. A chunk is about 4 MB of
  rows, or 16 slices of a volume, and a batch of volumes is `array[i : i + 2]`. zarrs and TensorStore read ahead.
- annbatch gives one matrix of all columns, and atompack-db joined arrays where shardstore gives a PyG `Batch`.
  atompack-db compresses nothing by default. litdata, Mosaic, webdataset and Lance have zstd."""
