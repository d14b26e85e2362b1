"""docs/order.md, followed in plain Python, gives the batches that the package does."""

import hashlib
import json
from itertools import accumulate, chain, groupby, pairwise

import numpy as np
import pytest

import shardstore
from tests.stream.jobs import ranks, take

pytestmark = pytest.mark.filterwarnings("ignore:.*of them repeat")


def key(*parts):
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8], "little")


def mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def hashed(i, k):
    return mix(i * 0x9E3779B97F4A7C15 + k)


def permutation(n, k):
    return sorted(range(n), key=lambda i: (hashed(i, k) >> (n - 1).bit_length(), i))


def feistel(i, n, k):
    h = -(-(n - 1).bit_length() // 2)
    high, low = divmod(i, 2**h)
    for r in range(6):
        high, low = low, high ^ mix(low + key(k, r)) % 2**h
    return i if (i := high * 2**h + low) < n else feistel(i, n, k)


def spread(i, n, k):
    low, size = 0, n
    for level in range((n - 1).bit_length()):
        pair, lower = i // 2, (size + 1) // 2
        is_upper = pair < size - lower and i % 2 != mix(low + pair + key(k, level)) >> 63
        low, size, i = (low + lower, size - lower, pair) if is_upper else (low, lower, pair)
    return (low + k) % n


def riffle(n, k):
    height, keys = (n // 256 - 1) | 1, {name: key(k, name) for name in ("orders", "picks", "masks", "cuts", "gaps")}
    within, result = permutation(height, key(k, "pile")), []
    orders = [sorted(range(256), key=lambda pile: hashed(256 * j + pile, keys["orders"])) for j in range(64)]
    for turn in range(height):
        for pile in orders[hashed(turn, keys["picks"]) % 64]:
            pile ^= hashed(turn, keys["masks"]) % 256
            result.append(pile * height + (within[turn] + hashed(pile, keys["cuts"])) % height)
    piled, spare = 256 * height, n - 256 * height
    for j, slot in enumerate(permutation(spare, key(k, "spare"))):
        place = slot * (piled // spare) + hashed(j, keys["gaps"]) % (piled // spare)
        result.append(result[place])
        result[place] = piled + j
    return result


def blocks_of(path):
    """Return each block's samples and weight."""
    blocks, first = [], 0
    for shard in json.loads((path / "manifest.json").read_text())["shards"]:
        for number, start in enumerate(range(0, shard["samples"], shard["block"])):
            samples = range(first + start, first + min(start + shard["block"], shard["samples"]))
            cap = dict(shard["large_blocks"]).get(number, shard["block_bytes"])
            blocks.append((samples, 16 * len(samples) + min(cap, len(samples) * max(shard["sizes"])[0])))
        first += shard["samples"]
    return blocks


def line_of(blocks, k, window, find_cuts):
    """Return the line and its cuts. `find_cuts` gets the samples in the order in which they are cut."""
    blocks = [blocks[spread(i, len(blocks), key(k, "blocks"))] for i in range(len(blocks))]
    inside = [[(i, own[j]) for j in permutation(len(own), key(k, "inside", i))] for i, (own, _) in enumerate(blocks)]
    cut, line = list(chain(*inside)), []
    cuts = [0, *find_cuts([sample for _, sample in cut]), len(cut)]
    for share in filter(None, (cut[low:high] for low, high in pairwise(cuts))):
        mine, these = {sample for _, sample in share}, blocks[share[0][0] : share[-1][0] + 1]
        *before, total = accumulate((weight for _, weight in these), initial=0)
        windows = [weight * -(-total // window) // total for weight in before]
        for _, group in groupby(zip(windows, these), lambda pair: pair[0]):
            listed = [sample for _, (own, _) in group for sample in own]
            order = (riffle if len(listed) >= 65_536 else permutation)(len(listed), key(k, "window", len(line)))
            line += [listed[j] for j in order if listed[j] in mine]
    return line, cuts


def sizes_of(n, world, size):
    steps = -(-n // (world * size))
    late = min(2, steps)
    each, larger = divmod(n - (steps - late) * world * size, late * world)
    return [[size] * (steps - late) + [each + (s * world + r < larger) for s in range(late)] for r in range(world)]


def cut_up(samples, sizes):
    return [samples[low:high] for low, high in pairwise(accumulate(sizes, initial=0))]


def dealt(samples, world, size):
    sizes = sizes_of(len(samples), world, size)
    return list(map(cut_up, cut_up(samples, map(sum, sizes)), sizes))


@pytest.mark.parametrize(("count", "width", "window"), [(3001, 600, 2_000_000), (150_001, 1, 2**26)])
def test_the_shuffle_and_a_resume_on_other_ranks(tmp_path, count, width, window):
    with shardstore.Writer(tmp_path, shard_size="3MB") as writer:
        writer.add_rows({"id": np.arange(count), "x": np.zeros((count, width), "f4")})
    options, size = {"shuffle": True, "seed": 7, "shuffle_window": window}, count // 20
    cuts = list(accumulate(map(sum, sizes_of(count, 2, size))))
    shares = dealt(line_of(blocks_of(tmp_path), key("epoch", 7, 0), window, lambda _: cuts)[0], 2, size)
    datasets = ranks(tmp_path, 2, batch_size=size, **options)
    assert take(datasets, 3) == [share[:3] for share in shares]
    left = [sample for share in shares for batch in share[3:] for sample in batch]
    assert take(ranks(tmp_path, 3, datasets[0].state_dict(), batch_size=size + 1, **options)) == dealt(
        left, 3, size + 1
    )


def test_samples_that_fill_a_block_are_permuted():
    from shardstore.base.permutations import permutation as ours
    from shardstore.base.permutations import permutation_at

    assert ours(1000, key("a")).tolist() == permutation(1000, key("a"))
    assert permutation_at(np.arange(99), 70_000, 5).tolist() == [feistel(i, 70_000, 5) for i in range(99)]


def test_batches_that_are_filled_to_a_limit(tmp_path):
    lengths, limit, world = np.random.default_rng(0).integers(1, 400, 900).tolist(), 3000, 3
    with shardstore.Writer(tmp_path) as writer:
        for number, length in enumerate(lengths):
            writer.add({"id": number, "x": np.zeros(length)})

    def pack(samples):
        batches = [[]]
        for sample in samples:
            batches += [[]] * (sum(lengths[one] for one in [*batches[-1], sample]) > limit)
            batches[-1] = [*batches[-1], sample]
        return batches

    def divide(batches, count):
        while len(batches) < count:
            at = batches.index(longest := max(batches, key=len))
            batches[at : at + 1] = cut_up(longest, [-(-len(longest) // 2), len(longest) // 2])
        return batches

    def by_cost(samples):
        costs = list(accumulate(lengths[sample] for sample in samples))
        return [sum(cost <= costs[-1] * r // world for cost in costs) for r in range(1, world)]

    def draw(*label):
        line, cuts = line_of(blocks_of(tmp_path), key(7, *label), 2**26, by_cost)
        return line, [pack(line[low:high]) for low, high in pairwise(cuts)]

    trials = [draw("trial", t) for t in range(12)]
    busiest = max(len(share) for _, shares in trials for share in shares)
    least = max(-(-len(pack(line)) // world) for line, _ in trials)
    steps = max(least, min(int(1.01 * busiest), int(1.1 * least) + 1))
    shares = next(shares for a in range(8) if max(map(len, shares := draw("epoch", 0, a)[1])) <= steps)
    options = {"shuffle": True, "seed": 7, "collate": lambda samples: {"id": np.array([one["id"] for one in samples])}}
    assert take(ranks(tmp_path, world, batch_limit={"x": limit}, **options)) == [divide(one, steps) for one in shares]
