"""Untidy data beside its clean twin: `python -m tools.bench.untidy [--scale 10] [CASE ...]`.

Each figure is the untidy one's over the clean one's: the median of three rounds, in which the two take turns.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import shardstore

Fill = Callable[[Path, bool, int, str], dict[str, Any]]  # writes one twin, and returns the options of its epoch
CASES: dict[str, Fill] = {}


def case(name: str, by_rows: bool = False, **epoch: Any) -> Callable[[Callable[[bool, int], Any]], None]:
    """Register a function that gives a tree of columns, or else samples."""

    def register(make: Callable[[bool, int], Any]) -> None:
        made: dict[bool, Any] = {}

        def fill(path: Path, untidy: bool, scale: int, format: str) -> dict[str, Any]:
            if untidy not in made:
                made[untidy] = make(untidy, scale) if by_rows else list(make(untidy, scale))
            with shardstore.Writer(path, format=format) as writer:
                for one in [made[untidy]] if by_rows else made[untidy]:
                    (writer.add_rows if by_rows else writer.add)(one)
            return epoch

        CASES[name] = fill

    return register


def rng() -> np.random.Generator:
    return np.random.default_rng(0)


def frame(rows: int) -> pd.DataFrame:
    table = pd.DataFrame(rng().random((rows, 10)), columns=list("abcdefghij"))
    return table.assign(label=pd.Series([f"k{n % 50}" for n in range(rows)], dtype=object))


@case("One missing label", by_rows=True)
def _(untidy: bool, scale: int) -> Any:
    table = frame(100_000 * scale)
    table.loc[123, "label"] = None if untidy else "k"
    return table


@case("A tenth of 10 text columns missing", by_rows=True)
def _(untidy: bool, scale: int) -> Any:
    table, draws = frame(30_000 * scale), rng()
    return table.assign(
        **{f"t{n}": table["label"].where(draws.random(len(table)) > 0.1 * untidy, None) for n in range(10)}
    )


@case("One missing nullable number", by_rows=True, collate=len)
def _(untidy: bool, scale: int) -> Any:
    table = frame(20_000 * scale)
    table["count"] = pd.array(table.index, "Int64")
    table.loc[123, "count"] = None if untidy else 0
    return table


@case("Lists of ints and floats")
def _(untidy: bool, scale: int) -> Iterator[Any]:
    for row in rng().random((2000 * scale, 300)).tolist():
        yield {"v": [number if number > 0.3 else 0 if untidy else 0.0 for number in row]}


@case("Lists of words, against lists of floats", collate=len)
def _(untidy: bool, scale: int) -> Iterator[Any]:
    for length in rng().integers(1, 200, 5000 * scale).tolist():
        yield {"v": [f"w{n * length % 999}" if untidy else n * length % 999 / 7 for n in range(length)]}


@case("10 optional fields", collate=len)
def _(untidy: bool, scale: int) -> Iterator[Any]:
    for row in rng().random((5000 * scale, 10)).tolist():
        yield {key: number for key, number in zip("abcdefghij", row) if number > 0.3 * untidy}


@case("A rare extra key", collate=len)
def _(untidy: bool, scale: int) -> Iterator[Any]:
    for n, row in enumerate(rng().random((10_000 * scale, 8))):
        yield {"x": row, "y": n} | ({"note": {"text": "odd"}} if untidy and n % 5000 == 77 else {})


@case("A rare huge sample", collate=len)
def _(untidy: bool, scale: int) -> Iterator[Any]:
    for n, length in enumerate(rng().integers(200, 400, 10_000 * scale).tolist()):
        yield {"x": np.arange(1_000_000 if untidy and n % 10_000 == 77 else length, dtype=np.float32)}


@case("Strings of all lengths", by_rows=True)
def _(untidy: bool, scale: int) -> Any:
    lengths = np.minimum(rng().lognormal(3, 2, 50_000 * scale), 10**6).astype(int)
    ends = np.cumsum(lengths if untidy else np.full(len(lengths), int(lengths.mean())))
    text = rng().integers(97, 123, ends[-1], np.uint8).tobytes().decode()
    return {"text": [text[start:stop] for start, stop in zip([0, *ends.tolist()], ends.tolist())]}


def in_parts(parts: int, columns: int, appended: bool) -> Fill:
    def fill(path: Path, untidy: bool, scale: int, format: str) -> dict[str, Any]:
        values = rng().random((columns, 4_000_000 * scale // columns), np.float32)
        size = values.nbytes // parts if untidy and not appended else "128MiB"
        for part in np.array_split(values, parts if untidy and appended else 1, axis=1):
            with shardstore.Writer(path, format=format, append=path.exists(), shard_size=size) as writer:
                writer.add_rows({f"c{n}": column for n, column in enumerate(part)})
        return {}

    return fill


CASES["20 appends, 100 columns"] = in_parts(20, 100, True)
CASES["20 appends, 4 columns"] = in_parts(20, 4, True)
CASES["100 small shards, 4 columns"] = in_parts(100, 4, False)


def measure(fill: Fill, untidy: bool, scale: int, format: str) -> tuple[float, float, int]:
    """Return the CPU seconds of writing and of a shuffled epoch, and the store's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "store"), time.process_time()
        options = fill(path, untidy, scale, format)
        written = time.process_time()
        gc.collect()  # a full collection that the writing left due takes longer than most of these epochs
        begun = time.process_time()
        for _ in shardstore.ShardDataset(path, batch_size=1024, shuffle=True, **options):
            pass
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        return written - start, time.process_time() - begun, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of their names")
    parser.add_argument("--scale", type=int, default=1)
    arguments = parser.parse_args()
    print("| Data | Zarr: writing | Epoch | Size | Tar: writing | Epoch | Size |\n|---|---|---|---|---|---|---|")
    for name in list(CASES):
        fill, cells = CASES.pop(name), []
        if not any(part in name for part in arguments.cases or [""]):
            continue
        for format in ("zarr", "webdataset"):
            # The first round makes the data and warms up.
            rounds = [[measure(fill, untidy, arguments.scale, format) for untidy in (False, True)] for _ in range(4)][
                1:
            ]
            cells += [f"{statistics.median(odd[n] / clean[n] for clean, odd in rounds):.1f}x" for n in range(3)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
