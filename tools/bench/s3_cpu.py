"""The CPU time of an epoch of `table` from S3, against that of plain s3fs for the same ranges.

python -m tools.bench.s3_cpu [--scale 1.0] [--rounds 3]

The server is tools/servers.py in a process of its own, which serves a folder as a bucket and checks no signature.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import s3fs

import shardstore
from shardstore.files.s3 import SignedReader
from tools import servers, workloads


def epoch(options: dict) -> None:
    store = shardstore.open("s3://bucket/table", storage_options=options)
    assert sum(len(batch["x"]) for batch in shardstore.ShardDataset(store, batch_size=128_000, shuffle=True)) == len(
        store
    )


def plainly(options: dict, ranges: list[tuple[str, int, int]]) -> None:
    fs = s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 64})
    for first in range(0, len(ranges), 512):
        paths, starts, ends = map(list, zip(*ranges[first : first + 512]))
        assert list(map(len, fs.cat_ranges(paths, starts, ends, batch_size=64))) == [
            b - a for a, b in zip(starts, ends)
        ]


def timed(function, *arguments) -> tuple[float, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    function(*arguments)
    return time.process_time() - cpu, time.perf_counter() - wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    given, port, ranges, read = parser.parse_args(), servers.free_port(), [], SignedReader.get
    os.environ.update(servers.ENVIRONMENT)

    def noted(reader, path, start, out):
        ranges.append((path, start, start + len(out)))
        return read(reader, path, start, out)

    with tempfile.TemporaryDirectory() as folder:
        with shardstore.Writer(f"{folder}/bucket/table") as writer:
            for part in workloads.table(given.scale):
                writer.add_rows(part)
        with servers.listening([sys.executable, "-m", "tools.servers", folder, str(port), "0"], port) as endpoint:
            options = servers.s3_options(endpoint)
            one_by_one = mock.patch.object(SignedReader, "fill", return_value=False)
            with mock.patch.object(SignedReader, "get", noted), one_by_one:
                epoch(options)
            rounds = [(*timed(epoch, options), *timed(plainly, options, ranges)) for _ in range(given.rounds)]
    cpu, wall, plain_cpu, plain_wall = map(statistics.median, zip(*rounds))
    print(f"{len(ranges):,} ranges, {sum(end - start for _, start, end in ranges) / 1e6:.0f} MB")
    print(f"shardstore: {cpu:.2f} s of CPU in {wall:.2f} s; s3fs: {plain_cpu:.2f} s of CPU in {plain_wall:.2f} s")
    print(f"ratio of CPU times: {statistics.median(one[0] / one[2] for one in rounds):.2f} (target: at most 0.25)")


if __name__ == "__main__":
    main()
