"""Time and peak memory of conversion: many tiny files, one huge array, and ten times the data.

    python -m tools.bench.convert_scaling [--folder DIR] [--only tiny huge growth]

Each conversion is one process (workers=1), so its peak is the whole cost. It needs about 7 GB of disk.
"""

import argparse
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from shardstore.base.sizes import format_size

CONVERT = """
import json, sys, time
import shardstore
from shardstore.base.machine import peak_memory
started = time.perf_counter()
store = shardstore.convert(*sys.argv[1:3], workers=1, **json.loads(sys.argv[3]))
print(json.dumps([len(store), time.perf_counter() - started, time.process_time(), peak_memory()]))
"""
ROW = "{:<32} {:>10} {:>11} {:>6} {:>8} {:>8} {:>10}"


def measure(title, sources, **options):
    dest = sources.with_name("store")
    command = [sys.executable, "-c", CONVERT, str(sources), str(dest), json.dumps(options)]
    samples, seconds, cpu, peak = json.loads(subprocess.check_output(command))
    size, shards = sum(file.stat().st_size for file in sources.iterdir()), len(list(dest.glob("shards/*.index")))
    figures = (format_size(size), f"{samples:,}", shards, f"{seconds:.1f} s", f"{cpu:.1f} s", format_size(peak))
    print(ROW.format(title, *figures), flush=True)
    shutil.rmtree(dest)


def dump(value, path):
    with path.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def tiny(sources, rng):
    for number in range(100_000):
        dump({"x": rng.random(16, np.float32), "label": number}, sources / f"{number}.pkl")
    measure("100,000 tiny files", sources)


def huge(sources, rng):
    array = rng.integers(0, 16, (2**21 + 1024, 1024), np.uint8)
    dump(array, sources / "array")
    measure("a 2 GiB pickled array", sources)
    measure("  as webdataset", sources, format="webdataset")
    with (sources / "array").open("wb") as file:
        np.save(file, array)
    del array
    measure("the same as .npy, by rows", sources, split="rows")


def growth(sources, rng):
    for title, numbers in (("1x, by rows", range(12)), ("10x, by rows", range(12, 120))):
        for number in numbers:
            x = rng.random((500_000, 7), np.float32)
            dump({"x": x, "y": np.round(x[:, :4], 1)}, sources / f"{number}.pkl")
        measure(title, sources, split="rows")


def main():
    cases = {case.__name__: case for case in (tiny, huge, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", help="where to make the data (default: a temporary folder)")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    options = parser.parse_args()
    print(ROW.format("", "sources", "samples", "shards", "time", "CPU", "peak"))
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            Path(folder, "sources").mkdir()
            cases[name](Path(folder, "sources"), np.random.default_rng(0))


if __name__ == "__main__":
    main()
