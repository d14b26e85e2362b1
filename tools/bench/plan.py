"""What planning costs at scale, and how much each rank reads.

    python -m tools.bench.plan [--table STORE] [--volumes STORE]

Without stores of those two workloads, it writes them to a temporary folder first.
"""

import argparse
import contextlib
import os
import tempfile
import time
import tracemalloc
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest import mock

import shardstore
from shardstore.files import LocalFolder, Location, folder_at
from shardstore.formats.base import LENGTH, OFFSET
from shardstore.plan.position import Position
from shardstore.read import engine
from shardstore.read.plan import FILE
from shardstore.store import manifest
from shardstore.stream.dataset import pipeline_of
from tools import workloads

ROWS, RANKS, SHARDS = 10**9, 1024, 10_000


@contextlib.contextmanager
def counting_reads():
    """Yield a list that gets the file and the length of each read from a local store."""
    reads, read, read_into = [], LocalFolder.read, LocalFolder.read_into

    def counted_read(folder, name, *arguments):
        data = read(folder, name, *arguments)
        reads.append((name, len(data)))
        return data

    def counted_read_into(folder, name, start, out, *arguments):
        reads.append((name, len(out)))
        return read_into(folder, name, start, out, *arguments)

    def counted_natively(rows, files, *arguments):
        for file, _, length in dict.fromkeys(map(tuple, rows[:, [FILE, OFFSET, LENGTH]].tolist())):
            if isinstance(files[file][0], bytes):
                reads.append(("shards/" + os.fsdecode(files[file][0]).rpartition("/shards/")[2], length))
        return natively(rows, files, *arguments)

    natively = engine._natively
    with (
        mock.patch.multiple(LocalFolder, read=counted_read, read_into=counted_read_into),
        mock.patch.object(engine, "_natively", counted_natively),
    ):
        yield reads


def bytes_read(url, fields=None, **options):
    """Return what one pass reads, with the shards' indexes."""
    store = url if isinstance(url, shardstore.Store) else shardstore.open(url, fields=fields)
    with counting_reads() as reads:
        for _ in shardstore.ShardDataset(store, **options):
            pass
    return sum(length for _, length in reads)


def index_only(path, model, shards):
    """Write the manifest of a store with so many shards like the first of `model`, and none of the shards."""
    original = manifest.read_manifest(folder_at(Location(model)))
    entries = tuple(replace(original.shards[0], name=f"shards/{number}") for number in range(shards))
    path.mkdir()
    (path / manifest.NAME).write_bytes(replace(original, shards=entries, records=()).encode())
    return path


def plan_epoch(path, rank):
    """Open a store, and work out all that a rank is to read in a shuffled epoch. Return its number of samples."""
    data = shardstore.ShardDataset(path, batch_size=4096, shuffle=True, rank=rank, world_size=RANKS)
    pipeline = pipeline_of(data)
    schedule = pipeline.planner.schedule(Position(0), pipeline.options.batching(RANKS), rank)
    return sum(len(span.rows(None, False)) for span in schedule.spans(0, schedule.steps))


def seconds(function, *arguments):
    """Return the least of a few runs' times."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - started)
    return min(times)


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def report_scale(table, folder):
    per_shard = manifest.read_manifest(folder_at(Location(table))).shards[0].samples
    huge = index_only(folder / "huge", table, -(-ROWS // per_shard))
    print(
        f"planning {len(shardstore.open(huge)):,} rows for one of {RANKS:,} ranks: "
        f"{seconds(plan_epoch, huge, 700):.2f} s, {peak_bytes(plan_epoch, huge, 700) / 1e6:.0f} MB"
    )
    many = index_only(folder / "many", table, SHARDS)
    with counting_reads() as reads:
        shardstore.open(many)
    print(f"opening {SHARDS:,} shards: {seconds(shardstore.open, many):.2f} s, {len(reads)} file read")


def report_resuming(table):
    data = shardstore.ShardDataset(table, batch_size=128_000, shuffle=True)
    states = [data.state_dict() for _ in islice(data, len(data))]

    def resume(state):
        data.load_state_dict(state)
        next(iter(data))

    for share in (0.05, 0.5, 0.95):
        elapsed = seconds(resume, states[int(share * len(states))])
        print(f"first batch after resuming at {share:.0%} of an epoch: {elapsed:.3f} s")


def report_reads(name, store, batch_size, world):
    whole = sum(entry.stored for entry in manifest.read_manifest(folder_at(Location(store))).shards)
    for shuffle in (False, True):
        options = {"batch_size": batch_size, "shuffle": shuffle, "world_size": world}
        read = [bytes_read(store, rank=rank, **options) for rank in range(world)]
        print(
            f"{name} ({whole / 1e6:.1f} MB), shuffle={shuffle}: ranks read {', '.join(f'{r / 1e6:.1f}' for r in read)} "
            f"MB, at most {max(read) * world / whole:.3f} times a share"
        )


def written(name, folder):
    with shardstore.Writer(folder / name) as writer:
        for part in workloads.WORKLOADS[name]():
            (writer.add_rows if name == "table" else writer.add)(part)
    return folder / name


def main(table, volumes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table, volumes = table or written("table", folder), volumes or written("volumes", folder)
        report_scale(table, folder)
        report_resuming(table)
        report_reads("table", table, 128_000, 4)
        report_reads("volumes", volumes, 2, 4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--volumes", type=Path)
    main(**vars(parser.parse_args()))
