"""Seeded fuzzing of the compiled kernels. `make fuzz` runs it under AddressSanitizer.

python -m tests.read.fuzz FOLDER ROUNDS [SEED]    fails if a kernel crashes, or accepts what Python does not
"""

import collections
import contextlib
import os
import random
import sys
import zlib
from pathlib import Path

import numpy as np
from google_crc32c import value as crc32c
from numcodecs import blosc

from shardstore.base import _kernels as kernels
from shardstore.formats import tar, zarr
from shardstore.read.plan import _rows

ODD = [-1, 0, 1, 2, 3, 4, 15, 16, 17, 19, 20, 255, 256, 2**16, 2**31 - 1, 2**31, 2**32 + 5, 2**62, 2**63 - 1, -(2**63)]


def content(rng):
    size = rng.choice([1, 7, 100, 3072, 5000, 70_000, 300_000])
    return np.random.default_rng(rng.getrandbits(32)).integers(0, rng.choice([1, 4, 256]), size, np.uint8)


def chunk(rng, raw, is_deflated, is_spoilt):
    """Return a stored chunk and its checksum, which is right even if the chunk is spoilt."""
    if is_deflated:
        data = bytearray(zlib.compress(raw, rng.choice([0, 1]), -15))
    else:
        name = rng.choice([b"lz4", b"lz4hc", b"blosclz", b"zlib", b"zstd"])
        settings = rng.choice([0, 1, 5]), rng.randrange(3), rng.choice([0, 256, 4096]), rng.choice([1, 4, 7, 8])
        data = bytearray(blosc.compress(raw, name, *settings))
    for _ in range(rng.randint(1, 3) * is_spoilt):
        at, how = rng.randrange(min(len(data), rng.choice([16, 40, 10**6])) or 1), rng.random()
        if how < 0.5:
            data[at : at + 1] = rng.randbytes(1)
        elif how < 0.8:
            data[at & ~3 : (at & ~3) + 4] = (rng.choice(ODD) % 2**32).to_bytes(4, "little")
        else:
            del data[at:]
            data[12:16] = data[12:16] if is_deflated else len(data).to_bytes(4, "little")
    crc = crc32c(bytes(data))
    return bytes(data) + (b"" if is_deflated else crc.to_bytes(4, "little")), crc


def spoil(rng, numbers):
    if numbers.size:
        at = rng.randrange(numbers.size)
        numbers.flat[at] = rng.choice([*ODD, *[int(numbers.flat[at]) // 2, int(numbers.flat[at]) ^ 1] * 5])
    return numbers


def read(rng, path):
    is_deflated, fault = rng.random() < 0.3, rng.choice(["none", "chunk", "chunk", "row", "row"])
    data, rows, targets = b"", [], []
    for raw in [content(rng) for _ in range(rng.randint(1, 4))]:
        stored, crc = chunk(rng, raw, is_deflated, fault == "chunk" and rng.random() < 0.7)
        for _ in range(rng.randint(1, 2)):
            begin = rng.choice([0, rng.randrange(len(raw))])
            count = rng.choice([len(raw) - begin, rng.randint(1, len(raw) - begin)])
            rows.append([len(data), len(stored), crc, 0, len(raw), 0, begin, count, len(targets), 0])
            targets.append(np.full(count, 0xA5, np.uint8))
        data += stored
    rows, done = np.array(rows), np.zeros(len(rows), bool)
    sizes = max(1, int(rows[:, 1].max())), int(rows[:, 4].max())
    rows = spoil(rng, rows) if fault == "row" else rows
    path.write_bytes(data)
    source = os.fsencode(path) if rng.random() < 0.5 else np.frombuffer(data, np.uint8).copy()
    room = np.full(sum(sizes) * rng.randint(1, 3), 0x5A, np.uint8)
    kernels.read_rows(rows, ((source, 0, len(data), is_deflated),), tuple(targets), done, room, *sizes, bytearray(1))
    assert fault != "none" or done.all()
    written = collections.Counter(rows[:, 8].tolist())
    for offset, length, crc, skip, size, _, begin, count, target, at in rows[done].tolist():
        whole = np.zeros(size, np.uint8)
        (tar if is_deflated else zarr).decode(np.frombuffer(data, np.uint8)[offset:][:length], crc, skip, whole)
        is_exact = fault != "chunk" and written[target] == 1  # a spoilt frame may leave bytes undefined
        assert not is_exact or np.array_equal(targets[target][at : at + count], whole[begin : begin + count])
    return "read" if done.all() else "refused"


def read_boxes(rng):
    """Decode boxes of one chunk into a larger array, perhaps with a wrong number."""
    draws, axes = np.random.default_rng(rng.getrandbits(32)), rng.randrange(1, 4)
    raw = draws.integers(0, 256, (*draws.integers(1, 6, axes), rng.choice([1, 3, 9, 40, 200])), np.uint8)
    stored, crc = chunk(rng, raw.ravel(), False, False)
    target = np.zeros((2, *np.add(raw.shape, 2)), np.uint8)
    expected, rows = target.copy(), []
    for number, own in enumerate(expected):
        sizes = draws.integers(1, np.add(raw.shape, 1))
        begin, at = draws.integers(np.subtract(raw.shape, sizes) + 1), draws.integers(3, size=raw.ndim)
        own[tuple(map(slice, at, at + sizes))] = raw[tuple(map(slice, begin, begin + sizes))]
        box = np.column_stack([sizes, raw.strides, own.strides])[:-1].ravel()
        place = number * own.size + at @ own.strides
        rows.append([0, len(stored), crc, 0, raw.size, 0, begin @ raw.strides, sizes[-1], 0, place, *box])
    rows, done, is_spoilt = np.array(rows), np.zeros(2, bool), rng.random() < 0.7
    file, room = (np.frombuffer(stored, np.uint8).copy(), 0, len(stored), False), np.zeros(1 + raw.size, np.uint8)
    kernels.read_rows(
        spoil(rng, rows) if is_spoilt else rows, (file,), (target,), done, room, 1, raw.size, bytearray(1)
    )
    assert is_spoilt or (done.all() and np.array_equal(target, expected))
    return "read" if done.all() else "refused"


def plan(rng):
    """Plan ranges of arrays whose chunks may leave gaps, and then with a wrong number."""
    draws, cuts, ranges, tables = np.random.default_rng(rng.getrandbits(32)), [0], [], []
    for _ in range(rng.randint(1, 3)):
        table = draws.integers(1, 9, (7, rng.randint(1, 12)))
        table[5] = (table[6] + (draws.random(table.shape[1]) < 0.03)).cumsum() - table[6]
        starts = draws.integers(table[5:, -1].sum(), size=rng.randint(1, 3))
        ranges += [
            (start, rng.randint(1, table[5:, -1].sum() - start), *draws.integers(99, size=2)) for start in starts
        ]
        cuts, tables = [*cuts, len(ranges)], [*tables, table]
    given = np.array(ranges).T.copy(), np.array(cuts), tuple(tables), draws.integers(9, size=len(tables))
    made, expected = kernels.plan_rows(*given), _rows(*given)
    assert isinstance(expected, int) if made is None else made == expected.tobytes()
    spoil(rng, rng.choice([*given[:2], *tables]))
    kernels.plan_rows(*given)
    return "planned" if made else "had a gap"


def long_runs(rng):
    """Gather so much that it is written past the cache."""
    draws = np.random.default_rng(rng.getrandbits(32))
    source, counts = draws.integers(0, 256, 50_000, np.uint8), draws.integers(0, 30_000, 700)
    starts, out = draws.integers(len(source) - counts + 1), np.empty(counts.sum() + 63, np.uint8)[rng.randrange(64) :]
    out = out[: counts.sum()]
    kernels.gather(((source, 1, starts, counts, counts.cumsum() - counts, None, b""),), ((out,),), 2)
    assert np.array_equal(out, np.concatenate([source[start:][:count] for start, count in zip(starts, counts)]))
    return "gathered"


def gather(rng):
    """Call a kernel with arguments that fit, and then with one that may not."""
    draws, count, width = np.random.default_rng(rng.getrandbits(32)), rng.randrange(1, 40), rng.randrange(1, 80)
    numbers, lengths = draws.integers(0, count, count), draws.integers(0, 9, count)

    def empty(size):
        return np.zeros(size, np.uint8)

    def one_gather(*arguments):
        kernels.gather((arguments[:-1],), (arguments[-1:],), 3)

    total, piles, places = int(lengths.sum()), draws.integers(0, 256, 512), lengths.cumsum() - lengths
    kernel, arguments = rng.choice(
        [
            (one_gather, [empty(count * width), width, numbers, None, None, None, empty(0), empty(count * width)]),
            (one_gather, [empty(count + 9), 1, numbers, lengths, places, None, empty(0), empty(total)]),
            (
                one_gather,
                [empty(8 * count + 72), 8, numbers, lengths, 2 * places, numbers, empty(4), empty(16 * total)],
            ),
            (one_gather, [None, 4, numbers, lengths, places, numbers, empty(0), empty(4 * total)]),
            (kernels.shuffle_piles, [empty(3 * count * width), width, numbers, numbers[:3], empty(2 * count * width)]),
            (kernels.deal, [piles, numbers % 2, numbers, numbers, piles[:256] % count, np.zeros(256 * count, int), 3]),
        ]
    )
    kernel(*arguments)
    at = rng.randrange(len(arguments))
    if isinstance(old := arguments[at], int):
        arguments[at] = rng.choice([*ODD, old + 1, old - 1])
    elif old is None:
        arguments[at] = numbers[: rng.choice([count, count - 1])]
    else:
        arguments[at] = spoil(rng, old.copy()) if old.itemsize == 8 and rng.random() < 0.7 else old[:-1].copy()
    with contextlib.suppress(TypeError, ValueError):
        kernel(*arguments)
        return "gathered"
    return "did not fit"


def main(folder, rounds, seed=0):
    outcomes = collections.Counter()
    for number in range(seed, seed + rounds):
        rng = random.Random(number)
        try:
            outcomes.update([read(rng, Path(folder, "chunks")), read_boxes(rng), plan(rng), gather(rng)])
            if number % 100 == 0:
                outcomes[long_runs(rng)] += 1
        except Exception as error:
            raise AssertionError(f"seed {number}") from error
    return outcomes


if __name__ == "__main__":
    print(main(sys.argv[1], *map(int, sys.argv[2:])))
