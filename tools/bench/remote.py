"""An epoch of `table` from a server on this host, with and without 30 ms added to each request.

python -m tools.bench.remote [--scale 1.0] [--endpoint URL]
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time

import shardstore
from tools import servers, workloads

DELAYS = (0.0, 0.03)


def epoch(url: str, options: dict, shuffle: bool) -> float:
    started = time.perf_counter()
    store = shardstore.open(url, storage_options=options)
    rows = sum(len(batch["x"]) for batch in shardstore.ShardDataset(store, batch_size=128_000, shuffle=shuffle))
    assert rows == len(store)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--endpoint", help="an S3 server on this host with a bucket called bucket; default: plain HTTP")
    given = parser.parse_args()
    os.environ.update(servers.ENVIRONMENT)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        dest, options = ("s3://bucket/table", servers.s3_options(given.endpoint)) if given.endpoint else (folder, None)
        with shardstore.Writer(dest, overwrite=True, storage_options=options) as writer:
            for part in workloads.table(given.scale):
                writer.add_rows(part)
        places = []
        for delay in DELAYS:
            port = servers.free_port()
            command = [sys.executable, "-m", "tools.servers", given.endpoint or folder, str(port), str(delay)]
            front = stack.enter_context(servers.listening(command, port))
            places.append((dest, servers.s3_options(front)) if given.endpoint else (front, {}))
        for shuffle in (True, False):
            rounds = [[epoch(*place, shuffle) for place in places] for _ in range(given.rounds)]
            quick, slow = map(statistics.median, zip(*rounds))
            order = "shuffled" if shuffle else "in order"
            print(f"{order}: {quick:.2f} s with no delay, {slow:.2f} s with 30 ms: {slow / quick:.2f} times as long")


if __name__ == "__main__":
    main()
