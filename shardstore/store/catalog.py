"""The shards of one or more stores, numbered as one."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import add

import numpy as np

from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array
from ..columns.gather import expand_runs, running_total
from ..errors import CorruptStoreError
from ..files import Folder
from ..formats.shard import Shard
from .manifest import Manifest, read_manifest
from .records import Conversion, Skipped, read_conversion, read_conversions


class Catalog:
    """A snapshot of some manifests. Shards are opened when they are first read."""

    def __init__(self, stores: Sequence[tuple[Folder, Manifest]]) -> None:
        self.stores = list(stores)
        self.entries = [entry for _, manifest in stores for entry in manifest.shards]
        self.schema = reduce(add, (manifest.schema for _, manifest in stores))
        self.bounds = running_total(np.array([entry.samples for entry in self.entries], np.int64))
        self.block = np.array([entry.block for entry in self.entries], np.int64)
        self._first_blocks = running_total(-(-np.diff(self.bounds) // self.block))
        self._homes = [store for store in stores for _ in store[1].shards]
        self._cache = Lru(12 * MIB)

    def __reduce__(self) -> tuple[object, ...]:
        return Catalog, (self.stores,)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def name(self) -> str:
        named = len(self.stores) if len(self.stores) <= 4 else 3
        rest = f" + {len(self.stores) - named:,} more stores" if named < len(self.stores) else ""
        return " + ".join(folder.url for folder, _ in self.stores[:named]) + rest

    @property
    def concurrency(self) -> int:
        return max(folder.concurrency for folder, _ in self.stores)

    @cached_property
    def identity(self) -> str:
        """Equal for stores with the same samples in the same shards, wherever they are."""
        text = repr([(entry.samples, entry.index.header_crc) for entry in self.entries])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def opened(self, number: int) -> Shard | None:
        """Return a shard, if that takes no reading."""
        return self._cache.peek(number)

    def shard(self, number: int) -> Shard:
        def open_shard() -> tuple[Shard, int]:
            folder, manifest = self._homes[number]
            shard = Shard(folder, self.entries[number], manifest.format, self._cache)
            return shard, shard.weight

        return self._cache.get(number, open_shard)

    def block_around(self, samples: Array) -> tuple[Array, Array]:
        """Return where the block of each of these samples starts and stops."""
        shards = self.bounds.searchsorted(samples, "right") - 1
        starts = samples - (samples - self.bounds[shards]) % self.block[shards]
        return starts, np.minimum(starts + self.block[shards], self.bounds[shards + 1])

    def pieces(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """Cut runs of samples at the borders of blocks. Return each piece's shard, its start there, and its length."""
        ends = np.array([starts, stops - 1])[:, stops > starts]
        shards = self.bounds.searchsorted(ends, "right") - 1
        firsts, lasts = self._first_blocks[shards] + (ends - self.bounds[shards]) // self.block[shards]
        if firsts.tobytes() == lasts.tobytes():
            return shards[0], ends[0] - self.bounds[shards[0]], ends[1] - ends[0] + 1
        blocks, ends = expand_runs(firsts, lasts - firsts + 1), ends.repeat(lasts - firsts + 1, axis=1)
        shards = self._first_blocks.searchsorted(blocks, "right") - 1
        lows = self.bounds[shards] + (blocks - self._first_blocks[shards]) * self.block[shards]
        highs = np.minimum(np.minimum(lows + self.block[shards], self.bounds[shards + 1]), ends[1] + 1)
        lows = np.maximum(lows, ends[0])
        return shards, lows - self.bounds[shards], highs - lows

    def conversions(self) -> Iterator[Conversion]:
        for folder, manifest in self.stores:
            yield from read_conversions(folder, manifest)

    def skipped(self) -> list[Skipped]:
        """Return the files that conversions left out, but for those that a later one took."""
        skipped: dict[object, Skipped] = {}
        for conversion in self.conversions():
            skipped.update((item.source, item) for item in conversion.skipped)
            for source in conversion.sources:
                skipped.pop(source.name, None)
                skipped.pop((source.path,), None)
                if source.error:
                    skipped[source.path,] = Skipped(source.name, source.error)
        return list(skipped.values())

    def problems(self) -> Iterator[CorruptStoreError]:
        """Check every file anew, past any cache, and yield an error for each bad one."""
        for cached, manifest in self.stores:
            folder = cached.uncached()
            for file in (None, *manifest.records, *manifest.shards):
                try:
                    if file is None:
                        read_manifest(folder)
                    elif isinstance(file, tuple):
                        read_conversion(folder, file)
                    else:
                        yield from Shard(folder, file, manifest.format, Lru(0)).problems()
                except CorruptStoreError as error:
                    yield error


def damage_report(problems: Sequence[CorruptStoreError]) -> CorruptStoreError:
    """Return one error for all that verifying found. Each by itself would advise verifying."""
    findings = [f"{problem.cause}." for problem in problems]
    advice = (
        f"Restore {'it' if len(problems) == 1 else 'them'} from a copy, or convert again with overwrite=True "
        "(--overwrite). If the store was overwritten while open, open it again."
    )
    return CorruptStoreError(*findings, advice)
