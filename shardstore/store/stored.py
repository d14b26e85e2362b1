"""The shards of one or more stores, numbered as one."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import add

import numpy as np

from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array
from ..base.workspace import Workspace
from ..columns.boxes import Boxes
from ..columns.gather import expand_runs, running_total
from ..columns.table import Samples, Table
from ..errors import CorruptStoreError
from ..formats.entry import ShardEntry
from ..formats.shard import Shard
from ..read.load import Choice, load_runs
from ..read.replay import Replay
from .catalog import Catalog, Concatenation, Reroute, Stores
from .manifest import read_manifest
from .records import Conversion, Skipped, read_conversion, read_conversions

_KEPT_OPEN = 16
_WORTH_REPLAYING = 128  # times as many bytes in a load as it takes to remember its plan
_COLUMN_BYTES = 3000  # in an open shard: its part of the header, and its chunks


def wide_index_bytes(entries: Sequence[ShardEntry], opened: int = 0) -> int:
    """Return what the open shards of wide tables take: so many, or the few that stay open. Narrow ones do not count."""
    widest = max((entry.nodes for entry in entries if entry.layout), default=0)
    return min(len(entries), max(opened, _KEPT_OPEN)) * max(0, widest - 100) * _COLUMN_BYTES


class StoredCatalog(Catalog):
    """A snapshot of some manifests. Shards are opened when they are first read."""

    def __init__(self, stores: Stores) -> None:
        entries = [entry for _, manifest in stores for entry in manifest.shards]
        super().__init__(stores, entries, reduce(add, (manifest.schema for _, manifest in stores)))
        self._first_blocks = running_total(-(-np.diff(self.bounds) // self.block))
        self._homes = [store for store in stores for _ in store[1].shards]
        self._cache = Lru(12 * MIB + wide_index_bytes(entries))

    def __reduce__(self) -> tuple[object, ...]:
        return StoredCatalog, (self.stores,)

    @cached_property
    def identity(self) -> str:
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

    @property
    def seams(self) -> Array:
        return np.cumsum([manifest.samples for _, manifest in self.stores])[:-1]

    def rerouted(self, reroute: Reroute) -> Catalog:
        return StoredCatalog([(reroute(folder), manifest) for folder, manifest in self.stores])

    def load(self, starts: Array, stops: Array, choose: Choice, space: Workspace) -> Samples:
        run = (starts.item(), stops.item()) if starts.size == 1 else None  # several hardly ever meet again
        if run and (known := self._cache.peek(run)) and known.chosen == choose(known.layout):
            return known.read(space)
        samples, plan = load_runs(self, starts, stops, choose, space)
        if run and plan and isinstance(samples, Table) and sum(map(len, plan.targets)) >= MIB:
            replay = Replay(samples, plan, choose(samples.layout))
            if replay.nbytes >= _WORTH_REPLAYING * replay.weight:
                self._cache.get(run, lambda: (replay, replay.weight))
        return samples

    def crop(self, starts: Array, stops: Array, boxes: Boxes, choose: Choice, space: Workspace) -> Samples:
        return load_runs(self, starts, stops, choose, space, boxes)[0]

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


def concatenated(parts: Sequence[Catalog]) -> Catalog:
    """Return catalogs end to end. Stored samples load together, whichever stores they are in."""
    if all(isinstance(part, StoredCatalog) for part in parts):
        return StoredCatalog([store for part in parts for store in part.stores])
    return Concatenation(parts) if parts[1:] else parts[0]


def damage_report(problems: Sequence[CorruptStoreError]) -> CorruptStoreError:
    """Return one error for all that verifying found. Each by itself would advise verifying."""
    findings = [f"{problem.cause}." for problem in problems]
    advice = (
        f"Restore {'it' if len(problems) == 1 else 'them'} from a copy, or convert again with overwrite=True "
        "(--overwrite). If the store was overwritten while open, open it again."
    )
    return CorruptStoreError(*findings, advice)
