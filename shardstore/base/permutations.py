"""Seeded permutations from integer arithmetic alone, so that no library's version can change an order."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from .values import Array

_SLICE = 1 << 15  # hashing a slice at a time stays in the cache
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6


def derive_key(*parts: int | str) -> int:
    """Return a 64-bit key. Keys from different parts are unrelated, however close the parts are."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8], "little")


def mix(x: Array) -> Array:
    """The finaliser of SplitMix64, in place."""
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def hashes(numbers: Array, key: int | Array) -> Array:
    """Return 64 random bits for each of these uint64 numbers. Each may have a key of its own."""
    states = numbers * _GOLDEN
    states += np.asarray(key, np.uint64)
    return mix(states)


def permutation(count: int, key: int, out: Array | None = None) -> Array:
    """Return the numbers below `count` in the order of their hashes. `out` is 8 * count bytes to use.

    >>> permutation(6, derive_key("example")).tolist()
    [3, 0, 1, 4, 5, 2]
    """
    keys = np.empty(count, np.uint64) if out is None else out.view(np.uint64)
    low = np.uint64(_low_bits(count))
    for start, own in _sort_keys(count, key):
        keys[start : start + _SLICE] = own
    keys.sort()
    keys &= low
    return keys.view(np.int64)


def _sort_keys(count: int, key: int) -> Iterator[tuple[int, Array]]:
    """With the number in the low bits all keys differ, so any sort gives one result, and no argsort is needed."""
    low = np.uint64(_low_bits(count))
    for start in range(0, count, _SLICE):
        numbers = np.arange(start, min(start + _SLICE, count), dtype=np.uint64)
        numbers |= hashes(numbers, key) & ~low
        yield start, numbers


def permutations(counts: Array, keys: Sequence[int]) -> Array:
    """Return the `permutation` of each count and key, end to end.

    >>> permutations(np.array([2, 6]), [0, derive_key("example")]).tolist()
    [0, 1, 3, 0, 1, 4, 5, 2]
    """
    bounds = np.append(0, counts.cumsum())
    return sorted_as_in_permutations(np.arange(bounds[-1]) - bounds[:-1].repeat(counts), bounds, counts, keys)


def sorted_as_in_permutations(numbers: Array, bounds: Array, counts: Array, keys: Sequence[int]) -> Array:
    """Sort the numbers between each two bounds as they come in a `permutation`, without working out the rest of it.

    >>> numbers, key = np.array([2, 3, 4]), derive_key("example")
    >>> sorted_as_in_permutations(numbers, np.array([0, 3]), np.array([6]), [key]).tolist()
    [3, 4, 2]
    """
    lengths, own = np.diff(bounds), numbers.view(np.uint64)
    low = np.array([_low_bits(count) for count in counts.tolist()], np.uint64).repeat(lengths)
    found = hashes(own, np.array(keys, np.uint64).repeat(lengths)) & ~low | own
    for start, stop in pairwise(bounds.tolist()):
        found[start:stop].sort()
    return (found & low).view(np.int64)


def _low_bits(count: int) -> int:
    return (1 << (count - 1).bit_length()) - 1


def parts_of_permutation(count: int, key: int, cuts: Array) -> Iterator[tuple[int, Array]]:
    """If `permutation` were cut at these places, which part would each number be in? Yield that, some at a time.

    The permutation is never held: a histogram of the keys shows the few among which a cut falls.
    """
    shift, histogram = np.uint64(48), np.zeros((1 << 16) + 1, np.int64)
    for _, keys in _sort_keys(count, key):
        histogram[1:] += np.bincount((keys >> shift).view(np.int64), minlength=1 << 16)
    before, cuts = histogram.cumsum(), cuts[cuts < count]
    bins = before.searchsorted(cuts, "right") - 1
    wanted = np.isin(np.arange(1 << 16), bins)
    near = np.concatenate(
        [np.empty(0, np.uint64), *(keys[wanted[keys >> shift]] for _, keys in _sort_keys(count, key))]
    )
    near.sort()
    firsts = near[near.searchsorted(bins.astype(np.uint64) << shift) + cuts - before[bins]]
    for start, keys in _sort_keys(count, key):
        yield start, firsts.searchsorted(keys, "right")


def permutation_at(indices: Array, count: int, key: int) -> Array:
    """Return a permutation that is too large to hold, at some indices: a Feistel network, walked until in range."""
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_key(key, number)) for number in range(_ROUNDS)]
    result = indices.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for round_key in keys:
            left, right = right, left ^ (mix(right + round_key) & mask)
        result[pending] = left << half | right
        pending = pending[result[pending] >= count]
    return result.view(np.int64)
